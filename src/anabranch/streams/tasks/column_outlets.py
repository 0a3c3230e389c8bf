"""The outlets that compute something of each record, for stages that give them columns.

Each takes rows as well, in the way of its base class.
"""

from abc import abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

from anabranch.base.sizes import MB
from anabranch.columns import keys
from anabranch.columns.evaluating import evaluate
from anabranch.columns.functions.expressions import Untranslatable
from anabranch.columns.functions.fields import Use
from anabranch.columns.functions.translating import translate
from anabranch.columns.groups import Reducing
from anabranch.columns.joining import KeyFilter
from anabranch.columns.library import Declined
from anabranch.columns.records import Columns, joined, zipped
from anabranch.columns.unused_fields import without_unused
from anabranch.columns.values import NONE, Selection
from anabranch.streams.collecting.in_columns import ColumnCollector
from anabranch.streams.plan import Function, Label
from anabranch.streams.tasks import outlets
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.frames import Frame
from anabranch.streams.tasks.outlet import Outlet

T = TypeVar("T")
_MOST_LISTED_KEYS = 250_000


def _translated(make: Callable[[Any], T], code: Any) -> T:
    try:
        return make(code)
    except Untranslatable:  # a module may differ between the client and a worker
        raise Declined from None


def frames_of(
    context: TaskContext, pairs: Columns, buckets: Iterable[tuple[int, Selection]]
) -> Iterator[Frame]:
    """Like `outlets.scatter`, for (key, value) pairs in columns."""
    weight = pairs.weight_as_rows()
    for bucket, selection in buckets:
        some = pairs.selected(selection)
        payload = some.part(0), some.part(1)
        yield context.frame(bucket, len(some), weight * len(some) // len(pairs), payload)


def frames_by_hash(
    context: TaskContext, key: Columns, values: Columns, buckets: int, shift: int = 0
) -> Iterator[Frame]:
    pairs = zipped([key.value, values.value], len(key))
    return frames_of(context, pairs, keys.by_bucket(key, buckets, shift))


class _Keyed:
    """Pairs each record with its key, leaving out the fields that no later stage uses."""

    def __init__(self, key: Function | None, use: Use) -> None:
        self._key, self._use = key, use

    @cached_property
    def _expression(self) -> Any:
        return _translated(translate, self._key)

    def pairs(self, records: Any) -> Columns:
        key = evaluate(self._expression, records)
        return zipped([key, without_unused(records.value, self._use)], len(records))


class KeepAndSample(outlets.KeepAndSample):
    def __init__(self, context: TaskContext, label: Label, use: Use, key: Function | None) -> None:
        super().__init__(context, label, key)
        self._keyed = _Keyed(key, use)

    def pass_on(self, columns: Any) -> None:
        pairs = self._keyed.pairs(columns)
        keys.sort_columns(pairs.part(0).value)
        super().pass_on(pairs)


class _Scattering(outlets.Buffered):
    """Holds (key, record) pairs back, so that each bucket's frames are large."""

    _fanout: outlets.Fanout
    _held: list[Columns]
    _held_weight = 0

    @abstractmethod
    def _buckets(self, pairs: Columns) -> Iterable[tuple[int, Selection]]: ...

    def _hold(self, pairs: Columns) -> None:
        self._held.append(pairs)
        self._held_weight += pairs.value.weight()
        if self._held_weight > self.context.share(1 / 8, 32 * MB):
            self.before_rows()

    def before_rows(self) -> None:
        if self._held:
            pairs, self._held, self._held_weight = joined(self._held), [], 0
            self._send_columns(pairs)

    def _send_columns(self, pairs: Columns) -> None:
        self.context.report.rows_out += len(pairs)
        self._fanout.send(self.context, frames_of(self.context, pairs, self._buckets(pairs)))

    def finish(self) -> Any:
        self.before_rows()
        super().finish()


class ScatterByKey(_Scattering, outlets.ScatterByKey):
    """`matching` has the keys of a join's other side. Records with other keys may be left out."""

    def __init__(
        self,
        context: TaskContext,
        label: Label,
        use: Use,
        key: Function,
        fanout: outlets.Fanout,
        matching: KeyFilter | None = None,
    ) -> None:
        super().__init__(context, label, key, fanout)
        self._keyed, self._held = _Keyed(key, use), []
        self._matching = matching

    def pass_on(self, columns: Any) -> None:
        pairs = self._keyed.pairs(columns)
        keys.check_keys(pairs.part(0))
        if self._matching and (kept := self._matching.candidates(pairs.part(0).value)):
            pairs = pairs.selected(kept)
        if pairs:
            self._hold(pairs)

    def _buckets(self, pairs: Columns) -> Iterable[tuple[int, Selection]]:
        return keys.by_bucket(pairs.part(0), self._fanout.buckets)


class ScatterAndListKeys(ScatterByKey):
    """The summary is the keys that it has sent, or None if they are many or came as rows."""

    _sent: tuple[Columns, ...] | None = ()

    def flush(self, records: list[Any], weight: int) -> None:
        self._sent = None
        super().flush(records, weight)

    def _send_columns(self, pairs: Columns) -> None:
        sent = None if self._sent is None else (*self._sent, pairs.part(0))
        self._sent = sent if sent and sum(map(len, sent)) <= _MOST_LISTED_KEYS else None
        super()._send_columns(pairs)

    def finish(self) -> Columns | None:
        super().finish()
        return None if self._sent is None else joined(self._sent or [Columns(NONE, 0)])


class ScatterByRange(_Scattering, outlets.ScatterByRange):
    def __init__(self, context: TaskContext, label: Label, use: Use, *arguments: Any) -> None:
        super().__init__(context, label, *arguments)
        self._held = []

    def pass_on(self, columns: Any) -> None:
        key = columns.part(0)
        try:
            sorted([key[0], *self._bounds])
        except Exception:
            raise Declined from None
        if self._held and keys.type_of(key.value) != keys.type_of(self._held[0].part(0).value):
            self.before_rows()
        self._hold(columns)

    def _buckets(self, pairs: Columns) -> Iterable[tuple[int, Selection]]:
        """The sort is stable, so equal keys stay in order."""
        order = keys.sorted_rows(pairs.part(0).value, reverse=False)
        ascending = pairs.part(0).selected(Selection(order))
        edges = [0, *(bisect_left(ascending, bound) for bound in self._bounds), len(pairs)]
        for bucket, (start, stop) in enumerate(pairwise(edges)):
            if start < stop:
                tag = len(self._bounds) - bucket if self._reverse else bucket
                yield tag, Selection(order[start:stop])


class _Accumulating(Outlet):
    """Reduces in columns until rows come. From then on, its state is Python's."""

    _collector: Any
    _has_rows = False
    _reducing: Reducing | None = None

    @cached_property
    def _in_columns(self) -> ColumnCollector:
        return _translated(ColumnCollector, self._collector)

    @abstractmethod
    def _merge(self, table: Columns) -> None:
        """Add a reduced table to the state in Python."""

    def _spill(self, table: Columns) -> None:
        self._merge(table)

    def take_columns(self, batch: Any) -> None:
        if self._has_rows:
            raise Declined
        table = self._in_columns.table(batch.records)
        self._reducing = reducing = self._reducing or Reducing(self._in_columns.parts)
        reducing.add(table)
        if reducing.weight > self.context.share(1 / 24, 256 * MB):
            self._spill(reducing.take())

    def before_rows(self) -> None:
        if self._reducing:
            self._merge(self._reducing.take())
        self._has_rows = True


class Accumulate(_Accumulating, outlets.Accumulate):
    def _merge(self, table: Columns) -> None:
        _, (state,) = self._in_columns.in_python(table)
        self._state[0] = self._collector.combine(self._state[0], state)

    def finish(self) -> None:
        self.before_rows()
        super().finish()


class AccumulateByKey(_Accumulating, outlets.AccumulateByKey):
    def _merge(self, table: Columns) -> None:
        self._collector.merge(self._table, *self._in_columns.in_python(table))

    def _spill(self, table: Columns) -> None:
        before = self.context.report.bytes_out
        self._send(table)
        self.context.report.bytes_spilled += self.context.report.bytes_out - before

    def _send(self, table: Columns) -> None:
        if self._fanout is None or self._in_columns.keeps_many:
            self._merge(table)
            self._flush(self._weigh())
            return
        self.context.report.rows_out += len(table)
        frames = frames_by_hash(self.context, table.part(0), table, self._fanout.buckets)
        self._fanout.send(self.context, frames)

    def finish(self) -> None:
        if self._reducing:
            self._send(self._reducing.take())
        super().finish()
