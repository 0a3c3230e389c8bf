"""Processes, crashes and memory. Each test applies where the engine declares the capability."""

import contextlib
import os
import signal
import threading
import time
import types
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.engines import Engine
from anabranch.testing.engine.inputs import needs, on, parts, same


def die_once(marker: Path, now: bool = True) -> None:
    """Kill this process, unless one has already died here."""
    if now:
        with contextlib.suppress(FileExistsError):
            marker.touch(exist_ok=False)
            os.kill(os.getpid(), signal.SIGKILL)


class DyingSink(ab.Sink[Any]):
    """Wraps a sink, and kills one worker just after it has closed its file."""

    def __init__(self, sink: ab.Sink[Any], marker: Path) -> None:
        self.sink, self.marker = sink, marker

    def begin(self) -> Any:
        return self.sink.begin()

    def writer(self, ticket: Any) -> ab.Writer[Any]:
        inner, marker = self.sink.writer(ticket), self.marker

        class Dying(ab.Writer[Any]):
            def write(self, records: Sequence[Any]) -> None:
                inner.write(records)

            def close(self) -> Any:
                receipt = inner.close()
                die_once(marker)
                return receipt

        return Dying()

    def commit(self, ticket: Any, receipts: list[Any]) -> None:
        self.sink.commit(ticket, receipts)

    def end(self, ticket: Any) -> None:
        self.sink.end(ticket)


def spilled() -> int:
    report = ab.last_report()
    assert report is not None
    return sum(stage.bytes_spilled for stage in report.stages)


class FaultTests:
    @pytest.fixture
    def small_memory(self, engine: Engine) -> Iterator[None]:
        needs(engine, "spills")
        memory, engine.memory = engine.memory, 256 * 1024
        yield
        engine.memory = memory

    def test_user_functions_run_in_workers(self, engine: Engine) -> None:
        needs(engine, "processes")

        def mark(pids: set[int], *others: object) -> set[int]:
            pids.update(*(other for other in others if isinstance(other, set)), {os.getpid()})
            return pids

        stream = on(engine, range(8))
        pids = stream.map(lambda _: os.getpid()).collect(c.to_set())
        pids |= stream.collect(ab.Collector(lambda: {os.getpid()}, mark, mark, mark))
        pids |= stream.collect(c.to_dict(lambda _: 0, lambda _: set[int](), mark))[0]
        assert pids
        assert os.getpid() not in pids

    def test_what_cannot_be_shipped_is_named_before_any_work(
        self, engine: Engine, tmp_path: Path
    ) -> None:
        needs(engine, "processes")
        cfg = types.SimpleNamespace(factor=2, lock=threading.Lock())
        first_stage = on(engine, "a").peek(lambda name: (tmp_path / name).touch()).distinct()
        with pytest.raises(ab.ShippingError, match=r"map\(lambda\) at .*faults.py.* cfg\.lock is"):
            first_stage.map(lambda x: x * cfg.factor).to_list()
        assert list(tmp_path.iterdir()) == []

    def test_a_record_that_cannot_be_shipped_is_named(self, engine: Engine) -> None:
        needs(engine, "processes")
        with pytest.raises(ab.ShippingError, match=r"\['lock'\] is a lock"):
            on(engine, [1]).map(lambda _: {"lock": threading.Lock()}).to_list()

    def test_a_captured_object_travels_once_to_each_worker(
        self, engine: Engine, tmp_path: Path
    ) -> None:
        needs(engine, "processes")

        class Table:
            def __reduce__(self) -> tuple[Any, ...]:
                return arrive, ()

        def arrive() -> str:
            with open(tmp_path / "arrivals", "a") as file:
                print(os.getpid(), file=file)
            return "table"

        table = Table()
        assert on(engine, range(40)).repartition(20).map(lambda _: table).count() == 40
        arrivals = (tmp_path / "arrivals").read_text().split()
        assert len(arrivals) == len(set(arrivals))

    def test_a_retried_write_repeats_no_rows(self, engine: Engine, tmp_path: Path) -> None:
        needs(engine, "retries")
        parts(engine, [1], [2]).write(DyingSink(sinks.text(tmp_path / "out"), tmp_path / "died"))
        assert sorted(path.name for path in tmp_path.iterdir()) == ["died", "out"]
        assert [part.read_text() for part in sorted((tmp_path / "out").iterdir())] == ["1\n", "2\n"]

    @pytest.mark.parametrize("stage", [0, 1, 2])
    def test_a_lost_worker_changes_no_result(
        self, engine: Engine, tmp_path: Path, stage: int
    ) -> None:
        needs(engine, "retries")

        def crash_in(number: int) -> Any:
            return lambda x: die_once(tmp_path / "died", number == stage and x == 50)

        stream = on(engine, range(100)).peek(crash_in(0)).distinct().peek(crash_in(1))
        assert sorted(stream.repartition(3).peek(crash_in(2)).to_list()) == list(range(100))
        assert (tmp_path / "died").exists()

    def test_partial_output_never_crosses_to_another_engine(
        self, engine: Engine, tmp_path: Path
    ) -> None:
        needs(engine, "retries")
        stream = on(engine, range(60_000), 2).peek(lambda x: die_once(tmp_path / "x", x == 59_999))
        other = ab.engines.Local(workers=1)
        assert stream.with_engine(other).collect(c.to_list()) == list(range(60_000))
        assert (tmp_path / "x").exists()

    def test_a_task_that_always_kills_its_worker_is_an_error(
        self, engine: Engine, tmp_path: Path
    ) -> None:
        needs(engine, "retries")

        def leave(x: int) -> None:
            if x == 2:
                (tmp_path / str(os.getpid())).touch()
                os._exit(1)

        with pytest.raises(ab.WorkerLostError):
            on(engine, [1, 2, 3]).for_each(leave)
        assert 2 <= len(list(tmp_path.iterdir())) <= 5
        assert on(engine, [1, 2, 3]).map(str).count() == 3

    def test_a_failed_job_stops_its_other_tasks(self, engine: Engine, tmp_path: Path) -> None:
        needs(engine, "cancels")

        def work(x: int) -> None:
            while x:
                (tmp_path / "alive").touch()
                time.sleep(0.02)
            time.sleep(0.5)
            raise KeyError

        with pytest.raises(KeyError):
            parts(engine, [0], [1]).for_each(work)
        for _ in range(30):
            (tmp_path / "alive").unlink(missing_ok=True)
            time.sleep(0.3)
            if not (tmp_path / "alive").exists():
                return
        pytest.fail("A task is still running.")

    @pytest.mark.usefixtures("small_memory")
    def test_grouping_spills(self, engine: Engine) -> None:
        groups = on(engine, range(120_000)).group_by(lambda x: str(x % 60_000)).to_list()
        assert spilled()
        assert sorted(groups) == sorted((str(x), [x, x + 60_000]) for x in range(60_000))

    @pytest.mark.usefixtures("small_memory")
    @pytest.mark.parametrize("keys", [2, 1009])
    def test_sorting_spills(self, engine: Engine, keys: int) -> None:
        def key(x: int) -> int:
            return x * 7919 % keys

        result = on(engine, range(100_000)).sorted(key, reverse=True).to_list()
        assert spilled()
        assert result == sorted(range(100_000), key=key, reverse=True)

    @pytest.mark.usefixtures("small_memory")
    def test_joining_spills_even_one_key(self, engine: Engine) -> None:
        right = ab.stream(range(90_000))
        pairs = (
            on(engine, [-1, 0, 0, 3]).join(right, same, lambda x: x % 3 and x, "outer").to_list()
        )
        assert spilled()
        expected: list[Any] = [(0, x) for x in range(0, 90_000, 3)] * 2 + [(-1, None), (3, None)]
        expected += [(None, x) for x in range(90_000) if x % 3]
        assert sorted(pairs, key=repr) == sorted(expected, key=repr)

    @pytest.mark.usefixtures("small_memory")
    def test_keyed_state_spills(self, engine: Engine) -> None:
        numbers = on(engine, range(90_000))
        seen = numbers.stateful_map(lambda x: x % 30_000, lambda n, x: (n + 1, (x, n)), initial=int)
        result = seen.to_list()
        assert spilled()
        assert sorted(result) == [(x, x // 30_000) for x in range(90_000)]
