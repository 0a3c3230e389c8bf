"""Files and collections, in and out."""

import csv
import json
import os
from pathlib import Path
from typing import Any

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.engines import Engine
from anabranch.testing.engine.inputs import on, parts


class StorageTests:
    @pytest.mark.parametrize("block_size", [1, 2, 3, 5, 100])
    def test_lines_ignore_the_block_size(
        self, engine: Engine, tmp_path: Path, block_size: int
    ) -> None:
        (path := tmp_path / "in.txt").write_bytes("é\r\nx\u2028y\n€".encode())
        lines = ab.read_text(path, block_size=block_size).with_engine(engine)
        assert lines.to_list() == ["é", "x\u2028y", "€"]

    def test_a_block_may_end_inside_quotes(self, engine: Engine, tmp_path: Path) -> None:
        (path := tmp_path / "in.csv").write_text('id,t\n1,"x\n2,y"\n')
        rows = ab.read_csv(path, block_size=4).with_engine(engine)
        assert rows.to_list() == [{"id": "1", "t": "x\n2,y"}]

    @pytest.mark.parametrize("name", ["out/", "out.jsonl"])
    def test_output_keeps_order(self, engine: Engine, tmp_path: Path, name: str) -> None:
        on(engine, range(500)).write(sinks.jsonl(f"{tmp_path}/{name}"))
        (output,) = tmp_path.iterdir()
        files = sorted(output.iterdir()) if output.is_dir() else [output]
        lines = [line for file in files for line in file.read_text().splitlines()]
        assert list(map(json.loads, lines)) == list(range(500))

    def test_a_late_field_is_kept_in_csv(self, engine: Engine, tmp_path: Path) -> None:
        on(engine, [{"a": 1}] * 1000 + [{"a": 1, "b": 2}]).write(sinks.csv(tmp_path / "out.csv"))
        with open(tmp_path / "out.csv", newline="") as file:
            assert list(csv.reader(file)) == [["a", "b"], *[["1", ""]] * 1000, ["1", "2"]]

    def test_a_late_field_is_kept_in_parquet(self, engine: Engine, tmp_path: Path) -> None:
        parquet = pytest.importorskip("pyarrow.parquet")
        on(engine, [{"a": 1}] * 1000 + [{"a": 1, "b": 2}]).write(sinks.parquet(tmp_path / "out"))
        expected = [{"a": 1, "b": None}] * 1000 + [{"a": 1, "b": 2}]
        assert parquet.read_table(tmp_path / "out").to_pylist() == expected
        assert ab.read_parquet(tmp_path / "out").with_engine(engine).to_list() == expected

    def test_a_failed_job_leaves_no_output(self, engine: Engine, tmp_path: Path) -> None:
        with pytest.raises(ZeroDivisionError):
            parts(engine, [1], [0]).map(lambda x: 1 / x).write(sinks.text(tmp_path / "out"))
        assert list(tmp_path.iterdir()) == []

    def test_a_collection_is_computed_once(self, engine: Engine, tmp_path: Path) -> None:
        kept = on(engine, "abc").peek(lambda name: (tmp_path / name).mkdir()).persist()
        assert kept.stream().map(str.upper).to_list() == ["A", "B", "C"]
        assert (kept.stream().count(), len(kept), list(kept)) == (3, 3, ["a", "b", "c"])
        assert kept.engine is engine

    def test_a_collection_is_not_changed_by_steps(self, engine: Engine) -> None:
        kept = on(engine, [[1], [2]]).persist()
        kept.stream().for_each(lambda record: record.append(0))
        assert kept.stream().map(list).to_list() == [[1], [2]]

    def test_a_captured_collection_is_readable_in_tasks(self, engine: Engine) -> None:
        names = on(engine, [(1, "one"), (2, "two")]).persist()
        assert on(engine, [2, 1]).map(lambda x: dict(names)[x]).to_list() == ["two", "one"]

    def test_a_by_key_collection_has_three_streams(self, engine: Engine) -> None:
        counts: Any = on(engine, "abaca").collect_to_stream(c.frequencies()).persist()
        assert dict(counts.entry_stream()) == {"a": 3, "b": 1, "c": 1}
        assert sorted(counts.key_stream()) == ["a", "b", "c"]
        assert sorted(counts.value_stream()) == [1, 1, 3]

    def test_a_named_collection_is_found_replaced_and_dropped(self, engine: Engine) -> None:
        name = f"suite-{os.urandom(6).hex()}"
        on(engine, [1, 2]).persist(name)
        try:
            with pytest.raises(ab.OutputExistsError, match="overwrite=True"):
                on(engine, [3]).persist(name)
            engine.collection(name).stream().map(lambda x: x * 2).persist(name, overwrite=True)
            assert engine.collection(name).stream().map(str).to_list() == ["2", "4"]
        finally:
            (found := engine.collection(name)).drop()
        with pytest.raises(ab.CollectionError, match="no collection named"):
            engine.collection(name)
        with pytest.raises(ab.CollectionError, match="dropped"):
            found.stream().count()

    def test_records_cross_to_other_engines_and_back(self, engine: Engine) -> None:
        stream = on(engine, range(100)).map(lambda x: x + 1)
        for other in ("inline", "local"):
            stream = stream.with_engine(other).map(lambda x: x * 2).with_engine(engine).map(abs)
        assert stream.to_list() == [(x + 1) * 4 for x in range(100)]
