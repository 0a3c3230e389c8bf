"""Streams over an engine's own data structures, such as an RDD, and the way back into them."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from anabranch.base.errors import UsageError
from anabranch.connectors.source import SourceBatch
from anabranch.streams.engine import Block, Engine
from anabranch.streams.plan import Label, Plan
from anabranch.streams.planning.pieces import EngineSource, records_of
from anabranch.streams.planning.stages import Assignment, Feed, Input, Stage, StageRunner, Wave
from anabranch.streams.running import terminals
from anabranch.streams.stream import Stream, plan_of
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.frames import Frame, checked
from anabranch.streams.tasks.inlets import Partitions

R = TypeVar("R")


def native_stream(engine: Engine, name: str, blocks: Callable[[], Iterable[Block]]) -> Stream[Any]:
    """`blocks()` gives one for each partition. A task reads each as lists of records."""
    source = _Native(engine, name, blocks)
    return Stream(Plan(Label.here("stream", name), source))


def export(stream: Stream[Any], engine: Engine, name: str, adopt: Callable[[list[Input]], R]) -> R:
    """Run the stream, and give what `adopt` makes of its blocks, using `exported_records`."""
    return terminals.export(plan_of(stream), Label.here(name), engine, adopt)


def exported_records(
    frames: Iterable[Frame], rows: int, classes: Mapping[str, type] = {}
) -> Iterator[Any]:
    batches = records_of(checked(frames, rows), classes)
    return (record for _, records in batches for record in records)


class _Native(EngineSource):
    def __init__(self, engine: Engine, name: str, blocks: Callable[[], Iterable[Block]]) -> None:
        self.engine = self.holder = engine
        self._name, self._blocks = name, blocks

    def partitions(self) -> Iterable[Block]:
        return self._blocks()

    def read(self, partition: Block) -> Iterable[Any]:
        raise UsageError(f"Only {self.engine} can read its {self._name}.")

    def feed(self, label: Label) -> Feed:
        return _NativeFeed(label, self)

    def __str__(self) -> str:
        return f"stream({self._name})"


def _from_lists(context: TaskContext, inputs: list[Iterable[list[Any]]], index: int) -> Partitions:
    yield index, map(SourceBatch, inputs[0])


class _NativeFeed(Feed):
    def __init__(self, label: Label, source: _Native) -> None:
        self.label, self.description, self.inlet = label, str(source), _from_lists
        self._source = source

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        blocks = self._source.partitions()
        yield [Assignment((index,), [Input(block, None)]) for index, block in enumerate(blocks)]
