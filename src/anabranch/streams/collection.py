"""A stream's records, computed once and kept where an engine can read them again."""

from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from anabranch.base.errors import CollectionError, UsageError
from anabranch.base.locations import Scope
from anabranch.streams.engine import Engine
from anabranch.streams.pieces import Piece, Pieces
from anabranch.streams.plan import Label, Plan

if TYPE_CHECKING:
    from anabranch.streams.stream import Stream

T = TypeVar("T", covariant=True)
K = TypeVar("K")
V = TypeVar("V")


class Stored(Pieces):
    """A collection as a source. A plan that holds it keeps an unnamed collection alive."""

    def __init__(
        self,
        name: str | None,
        pieces: Sequence[Piece],
        engine: Engine | None = None,
        holder: Engine | None = None,
        scope: Scope | None = "anywhere",
        remove: Callable[[], object] | None = None,
    ) -> None:
        """`engine` is the preferred one. The workers of `holder` can read the pieces, and so can
        any others that reach `scope`, unless that is None."""
        super().__init__(pieces)
        self.name, self.engine, self.holder, self.remove = name, engine, holder, remove
        self._scope, self.dropped = scope, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.name, self.pieces)

    def __str__(self) -> str:
        return f"collection({self.name or ''})"

    def partitions(self) -> Sequence[Piece]:
        if self.dropped:
            raise CollectionError(f"This {self} has been dropped.\nPersist the stream again.")
        return self.pieces

    def readable_by(self, engine: Engine) -> bool:
        if engine is self.holder:
            return True
        return engine.in_process if self._scope is None else engine.reaches(self._scope)


class Collection(Generic[T]):
    """What `persist` gives. It never changes.

    A function may capture it: it then travels as a reference, and can be iterated inside tasks.
    An unnamed one lasts while it, or a stream over it, is referenced. A named one lasts until
    `drop`.
    """

    def __init__(self, stored: Stored) -> None:
        self._stored = stored

    @property
    def name(self) -> str | None:
        return self._stored.name

    @property
    def engine(self) -> Engine | None:
        """The engine on which streams over it run, unless `with_engine` says otherwise."""
        return self._stored.engine

    def stream(self) -> "Stream[T]":
        from anabranch.streams.stream import Stream

        return Stream(Plan(Label.here("collection", self.name), self._stored))

    def entry_stream(self: "Collection[tuple[K, V]]") -> "Stream[tuple[K, V]]":
        """The (key, value) pairs of a by-key collection, such as that of `group_by`."""
        return self.stream()

    def key_stream(self: "Collection[tuple[K, V]]") -> "Stream[K]":
        return self.stream().map(itemgetter(0))

    def value_stream(self: "Collection[tuple[K, V]]") -> "Stream[V]":
        return self.stream().map(itemgetter(1))

    def drop(self) -> None:
        """Remove the data. Dropping it twice is harmless."""
        if self._stored.remove is None:
            raise UsageError("A collection cannot be dropped from inside a task.")
        self._stored.dropped = True
        self._stored.remove()

    def __iter__(self) -> Iterator[T]:
        for piece in self._stored.partitions():
            yield from self._stored.read(piece)

    def __len__(self) -> int:
        return sum(piece.rows for piece in self._stored.partitions())

    def __repr__(self) -> str:
        return f"<{self._stored} on {self.engine}>"
