"""An error looks the same on every engine, and a diverted record is never lost."""

import json
import traceback
from pathlib import Path
from typing import Any

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.engines import Engine
from anabranch.testing.engine.inputs import on, parts, same


def entries(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


class ErrorTests:
    def test_an_error_keeps_its_type_and_says_where(self, engine: Engine, tmp_path: Path) -> None:
        def parse(word: str) -> int:
            return int(word)

        (path := tmp_path / "in.txt").write_text("1 2\n" * 700 + "3 oops\n4 worse\n")
        words = ab.read_text(path, block_size=500).with_engine(engine).flat_map(str.split)
        with pytest.raises(ValueError, match="invalid literal") as caught:
            words.map(parse).count()
        assert type(caught.value) is ValueError
        (note,) = caught.value.__notes__
        assert note.startswith("In the step map(parse) at ")
        assert note.endswith(f"record: 'oops'\n  from: {path}, line 701")
        assert "errors.py:" in note
        last = traceback.extract_tb(caught.value.__traceback__)[-1]
        assert (last.name, Path(last.filename).name) == ("parse", "errors.py")

    def test_an_awkward_exception_survives_with_its_cause(self, engine: Engine) -> None:
        class RefusedError(Exception):
            def __init__(self, code: int, *, detail: object) -> None:
                super().__init__(f"code {code}")
                self.code, self.detail = code, detail

        def refuse(x: int) -> None:
            raise RefusedError(x, detail=(n for n in "unpicklable")) from KeyError("why")

        with pytest.raises(RefusedError, match=r"^code 7") as caught:
            on(engine, [7]).for_each(refuse)
        assert caught.value.code == 7
        assert repr(caught.value.__cause__) == "KeyError('why')"

    def test_stop_iteration_does_not_end_the_stream(self, engine: Engine) -> None:
        with pytest.raises(StopIteration):
            on(engine, [[1], [], [2]], 1).map(lambda items: next(iter(items))).to_list()

    def test_the_first_error_in_source_order_is_raised(self, engine: Engine) -> None:
        with pytest.raises(ValueError, match="'first'"):
            parts(engine, ["1"] * 50_000 + ["first"], ["second"]).map(int).count()

    def test_an_error_in_a_collector_names_the_record(self, engine: Engine) -> None:
        with pytest.raises(TypeError, match=r"(?s)collect\(sum\).*record: 'x'.*index 2"):
            on(engine, [1, 2, "x"]).collect(c.sum())

    def test_a_key_that_cannot_be_routed_is_named(self, engine: Engine) -> None:
        class Token:
            pass

        with pytest.raises(ab.UnroutableKeyError, match="Token"):
            on(engine, [1]).map(lambda _: Token()).collect(c.frequencies())
        with pytest.raises(ab.UnroutableKeyError, match="list"):
            on(engine, [("a", [1])]).join(ab.stream([1]), same, same).count()

    def test_failing_records_are_diverted_in_order(self, engine: Engine, tmp_path: Path) -> None:
        (path := tmp_path / "in.jsonl").write_text('1\n{oops\n0\n\n2\n"x"\n')
        bad = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
        values = ab.read_jsonl(path, block_size=3, on_error=bad).with_engine(engine)
        assert values.map(lambda x: 2 // x, on_error=bad).to_list() == [2, 1]
        assert [(e["line"], e["error"], e["record"]) for e in entries(tmp_path / "bad.jsonl")] == [
            (2, "ReadError", "{oops"),
            (3, "ZeroDivisionError", 0),
            (6, "TypeError", "x"),
        ]

    def test_the_divert_limit_counts_across_tasks(self, engine: Engine, tmp_path: Path) -> None:
        def run(limit: int) -> int:
            bad = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"), limit=limit)
            return parts(engine, ["x"], ["y", "1"], ["z"]).map(int, on_error=bad).count()

        with pytest.raises(ab.DivertLimitError, match="More than 2"):
            run(2)
        assert list(tmp_path.iterdir()) == []
        assert run(3) == 1

    def test_many_diverted_records_leave_a_collection_whole(
        self, engine: Engine, tmp_path: Path
    ) -> None:
        bad = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
        kept = on(engine, ["1", "x"] * 10_000, 16).map(int, on_error=bad).persist()
        assert kept.stream().collect(c.sum()) == len(entries(tmp_path / "bad.jsonl")) == 10_000

    def test_nothing_beyond_a_limit_is_diverted(self, engine: Engine, tmp_path: Path) -> None:
        bad = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
        stream = parts(engine, "x", "1", "2y3").map(int, on_error=bad)
        assert stream.limit(2).to_list() == [1, 2]
        assert [entry["record"] for entry in entries(tmp_path / "bad.jsonl")] == ["x"]
