"""A stream's records, computed once, and the contract of the catalog that keeps them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

from anabranch.base.errors import CollectionError, UsageError
from anabranch.base.system.locations import Reach
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Label, Plan
from anabranch.streams.planning.feeds import SourceFeed
from anabranch.streams.planning.pieces import (
    EngineSource,
    Piece,
    Pieces,
    from_pieces,
    records_of,
    shipping_target,
)
from anabranch.streams.planning.planner import Flow
from anabranch.streams.planning.stages import (
    Assignment,
    Batches,
    Feed,
    Input,
    Stage,
    StageEnd,
    StageRunner,
    Wave,
)
from anabranch.streams.running.job import BatchJob
from anabranch.streams.stream import Stream
from anabranch.streams.tasks.outlet import Outlet

T = TypeVar("T", covariant=True)
K = TypeVar("K")
V = TypeVar("V")


class CollectionSource(Pieces, EngineSource):
    """A collection as a source. A plan that holds it keeps an unnamed collection alive."""

    def __init__(
        self,
        name: str | None,
        pieces: Sequence[Piece],
        engine: Engine | None = None,
        holder: Engine | None = None,
        scope: Reach = "anywhere",
        remove: Callable[[], object] | None = None,
    ) -> None:
        """The workers of `holder` can read the pieces, and so can any that reach `scope`."""
        super().__init__(pieces)
        self.name, self.engine, self.holder, self.remove = name, engine, holder, remove
        self._scope, self.dropped = scope, False
        self.copies: dict[Engine, CollectionSource] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        engine = shipping_target()
        source = self if engine is None or self.readable_by(engine) else self._copy_for(engine)
        return CollectionSource, (self.name, source.partitions())

    def __str__(self) -> str:
        return f"collection({self.name or ''})"

    def partitions(self) -> Sequence[Piece]:
        if self.dropped:
            raise CollectionError(f"This {self} has been dropped.\nPersist the stream again.")
        return self.pieces

    def readable_by(self, engine: Engine) -> bool:
        return engine is self.holder or engine.reaches(self._scope)

    def feed(self, label: Label) -> Feed:
        return _CollectionFeed(label, self)

    def _copy_for(self, engine: Engine) -> "CollectionSource":
        if engine.catalog(named=False).writer is not engine:
            raise CollectionError(
                f"the workers of {engine} cannot reach this {self}; "
                "set ANABRANCH_STAGING to a URL that they can"
            )
        if engine not in self.copies:
            copy = Collection[Any](self).stream().with_engine(engine).persist()
            source = copy.stream().to_plan().source
            assert isinstance(source, CollectionSource)
            self.copies[engine] = source
        return self.copies[engine]


class _CollectionFeed(SourceFeed):
    readable = True

    def __init__(self, label: Label, stored: CollectionSource) -> None:
        super().__init__(label, stored)
        self._stored, self.inlet = stored, from_pieces

    def readable_by(self, engine: Engine) -> bool:
        return self._stored.readable_by(engine)

    def waves(self, job: StageRunner, stage: Stage, paced: bool) -> Iterator[Wave]:
        pieces = self._stored.pieces
        if stage.engine is not self._stored.holder or any(p.block is None for p in pieces):
            return super().waves(job, stage, paced)
        # As blocks, they let the engine run each task where its data is.
        return iter([[Assignment(([],), [Input(piece.block, piece.rows)]) for piece in pieces]])

    def direct(self, job: StageRunner, paced: bool) -> Batches:
        return records_of(frame for piece in self._stored.pieces for frame in piece.frames())


class Collection(Generic[T]):
    """What `persist` gives. It never changes.

    A function may capture it: it then travels as a reference, and can be iterated inside tasks.
    An unnamed one lasts while it, or a stream over it, is referenced. A named one lasts until
    `drop`.
    """

    def __init__(self, stored: CollectionSource) -> None:
        self._stored = stored

    @property
    def name(self) -> str | None:
        return self._stored.name

    @property
    def engine(self) -> Engine | None:
        """The engine on which streams over it run, unless `with_engine` says otherwise."""
        return self._stored.engine

    def stream(self) -> Stream[T]:
        return Stream(Plan(Label.here("collection", self.name), self._stored))

    def entry_stream(self: "Collection[tuple[K, V]]") -> Stream[tuple[K, V]]:
        """The (key, value) pairs of a by-key collection, such as that of `group_by`."""
        return self.stream()

    def key_stream(self: "Collection[tuple[K, V]]") -> Stream[K]:
        return self.stream().map(itemgetter(0))

    def value_stream(self: "Collection[tuple[K, V]]") -> Stream[V]:
        return self.stream().map(itemgetter(1))

    def drop(self) -> None:
        """Remove the data. Dropping it twice is harmless."""
        if self._stored.remove is None:
            raise UsageError("A collection cannot be dropped from inside a task.")
        self._stored.dropped = True
        self._stored.copies.clear()
        self._stored.remove()

    def __iter__(self) -> Iterator[T]:
        for piece in self._stored.partitions():
            yield from self._stored.read(piece)

    def __len__(self) -> int:
        return sum(piece.rows for piece in self._stored.partitions())

    def __repr__(self) -> str:
        return f"<{self._stored} on {self.engine}>"


class Catalog(ABC):
    """Where an engine keeps its collections. `Engine.catalog` gives one."""

    outlet: type[Outlet]
    """How the last stages of `persist` end."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    @property
    def writer(self) -> Engine:
        """The engine on which those stages must run."""
        return self.engine

    def accepts(self, engine: Engine) -> bool:
        """Could stages on this engine write here just as well?"""
        return engine is self.writer

    def persist(
        self, flow: Flow, label: Label, name: str | None, overwrite: bool
    ) -> Collection[Any]:
        """Run the flow as a job, and keep its records here."""
        saving = flow.on(self.writer).short_circuited(self.accepts)
        stages = saving.end(StageEnd(label, label.text, self.outlet))
        with BatchJob(stages) as job:
            return self.save(job, stages, name, overwrite)

    @abstractmethod
    def save(
        self, job: BatchJob, stages: Sequence[Stage], name: str | None, overwrite: bool
    ) -> Collection[Any]: ...

    @abstractmethod
    def find(self, name: str) -> Collection[Any]: ...
