"""`Stream`, the public face of a plan. Steps only describe; terminals run a job and block."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Generic, Literal, TypeGuard, TypeVar, get_args, overload

from anabranch.base.bindings import freeze
from anabranch.base.errors import EmptyError, UsageError, require_count
from anabranch.base.extras import import_extra
from anabranch.connectors.sink import Sink
from anabranch.connectors.source import BATCH
from anabranch.streams import collectors, plan, terminals
from anabranch.streams.collection import Collection
from anabranch.streams.collector import ByKeyCollector, Collector, check_collector, optional
from anabranch.streams.engine import Chooser, Engine
from anabranch.streams.plan import Divert, How, Label, Plan, check_divert, check_sink
from anabranch.streams.reductions import Nothing, Reduce
from anabranch.streams.registry import check_engine

T = TypeVar("T", covariant=True)
U = TypeVar("U")
K = TypeVar("K")
R = TypeVar("R")
S = TypeVar("S")


class Stream(Generic[T]):
    """An immutable, lazy description of a sequence of records. It can be run any number of times.

    Results are those of the plain loop, order included, up to the first shuffle. After one, the
    order between keys is unspecified until `sorted`, but each key sees its records in order.

    A function keeps the bindings it had when its step was added. It may run more than once for a
    record, if a worker dies.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def __repr__(self) -> str:
        steps = "".join(f".{step.label.text}" for step in self._plan.steps)
        return f"<Stream {self._plan.source}{steps}>"

    def _then(self, step: plan.Step) -> "Stream[Any]":
        return Stream(self._plan.then(step))

    def _each(
        self, kind: type[plan.RecordStep], name: str, function: Any, on_error: Any, **more: Any
    ) -> "Stream[Any]":
        frozen = freeze(function, f"The function given to {name}")
        return self._then(kind(Label.here(name, function), frozen, check_divert(on_error), **more))

    # Steps for each record

    def map(self, function: Callable[[T], U], *, on_error: Divert | None = None) -> "Stream[U]":
        """Replace each record with `function(record)`."""
        return self._each(plan.Map, "map", function, on_error)

    @overload
    def filter(
        self, predicate: Callable[[T], TypeGuard[U]], *, on_error: Divert | None = None
    ) -> "Stream[U]": ...
    @overload
    def filter(
        self, predicate: Callable[[T], object], *, on_error: Divert | None = None
    ) -> "Stream[T]": ...
    def filter(
        self, predicate: Callable[[T], object], *, on_error: Divert | None = None
    ) -> "Stream[Any]":
        """Keep the records for which `predicate(record)` is true."""
        return self._each(plan.Filter, "filter", predicate, on_error)

    def flat_map(
        self, function: Callable[[T], Iterable[U]], *, on_error: Divert | None = None
    ) -> "Stream[U]":
        """Replace each record with the items of `function(record)`."""
        return self._each(plan.FlatMap, "flat_map", function, on_error)

    def map_batches(
        self,
        function: Callable[[list[T]], Iterable[U]],
        *,
        size: int = BATCH,
        on_error: Divert | None = None,
    ) -> "Stream[U]":
        """Replace each list of up to `size` records of one partition with `function(list)`."""
        require_count("size", size, 1)
        return self._each(plan.MapBatches, "map_batches", function, on_error, size=int(size))

    def peek(self, action: Callable[[T], object], *, on_error: Divert | None = None) -> "Stream[T]":
        """Call `action(record)` as each record passes."""
        return self._each(plan.Peek, "peek", action, on_error)

    def stateful_map(
        self,
        key: Callable[[T], object],
        step: Callable[[S, T], tuple[S, U]],
        *,
        initial: Callable[[], S],
        on_error: Divert | None = None,
    ) -> "Stream[U]":
        """Run `state, output = step(state, record)` over each key's records, from `initial()`."""
        key, initial = freeze(key, "The key"), freeze(initial, "initial, a factory such as int,")
        return self._each(
            plan.StatefulMap, "stateful_map", step, on_error, key=key, initial=initial
        )

    # Steps over the whole stream

    def distinct(self, key: Callable[[T], object] | None = None) -> "Stream[T]":
        """Keep the first of equal records, or of those with equal `key(record)`."""
        return self._then(plan.Distinct(Label.here("distinct", key), optional(key, "key")))

    def sorted(self, key: Callable[[T], Any] | None = None, reverse: bool = False) -> "Stream[T]":
        """Sort the whole stream, stably."""
        return self._then(
            plan.Sorted(Label.here("sorted", key), optional(key, "key"), bool(reverse))
        )

    def limit(self, count: int) -> "Stream[T]":
        """Keep the first `count` records, and stop reading. The input may be endless."""
        require_count("limit", count, 0)
        return self._then(plan.Limit(Label.here("limit", count), int(count)))

    def skip(self, count: int) -> "Stream[T]":
        """Drop the first `count` records."""
        require_count("skip", count, 0)
        return self._then(plan.Skip(Label.here("skip", count), int(count)))

    def concat(self, other: "Stream[U]") -> "Stream[T | U]":
        """Follow these records with those of `other`."""
        return self._then(plan.Concat(Label.here("concat"), plan_of(other)))

    def repartition(self, partitions: int) -> "Stream[T]":
        """Cut the stream into this many even partitions, each a task of its own. Order is kept."""
        require_count("partitions", partitions, 1)
        return self._then(plan.Repartition(Label.here("repartition", partitions), int(partitions)))

    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: Literal["inner"] = "inner",
    ) -> "Stream[tuple[T, U]]": ...
    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: Literal["left"],
    ) -> "Stream[tuple[T, U | None]]": ...
    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: Literal["right"],
    ) -> "Stream[tuple[T | None, U]]": ...
    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: How,
    ) -> "Stream[tuple[T | None, U | None]]": ...
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: How = "inner",
    ) -> "Stream[Any]":
        """Give (left, right) for each two records of equal key.

        `how` also keeps the "left", the "right" or all ("outer") records without a match, paired
        with None. The right side is the one held in memory, so let it be the smaller.
        """
        if how not in get_args(How):
            raise UsageError(f"how must be one of {get_args(How)}, not {how!r:.60}.")
        keys = freeze(left_key, "left_key"), freeze(right_key, "right_key")
        return self._then(plan.Join(Label.here("join"), plan_of(other), *keys, how))

    @overload
    def collect_to_stream(self, collector: ByKeyCollector[T, K, R]) -> "Stream[tuple[K, R]]": ...
    @overload
    def collect_to_stream(self, collector: Collector[T, R]) -> "Stream[R]": ...
    def collect_to_stream(self, collector: Collector[T, Any]) -> "Stream[Any]":
        """Collect, and go on with (key, result) pairs, or with the one result if it has no keys."""
        label = Label.here("collect_to_stream", check_collector(collector).name)
        return self._then(plan.Collect(label, collector))

    @overload
    def group_by(self, key: Callable[[T], K]) -> "Stream[tuple[K, list[T]]]": ...
    @overload
    def group_by(
        self, key: Callable[[T], K], collector: Collector[T, R]
    ) -> "Stream[tuple[K, R]]": ...
    def group_by(
        self, key: Callable[[T], K], collector: Collector[T, Any] | None = None
    ) -> "Stream[Any]":
        """Short for `collect_to_stream(c.group_by(key, collector))`."""
        groups = collectors.group_by(key, collectors.to_list() if collector is None else collector)
        return self._then(plan.Collect(Label.here("group_by", key), groups))

    def with_engine(self, engine: Engine | Chooser | str) -> "Stream[T]":
        """Run the steps after this one on `engine`."""
        return self._then(plan.WithEngine(Label.here("with_engine", engine), check_engine(engine)))

    # Terminals

    def explain(self, collector: Collector[T, Any] | None = None) -> str:
        """Describe the stages of `to_list()` or `collect(collector)`. It lists the input files."""
        checked = None if collector is None else check_collector(collector)
        return terminals.describe(self._plan, Label.here("explain"), checked)

    def collect(self, collector: Collector[T, R]) -> R:
        label = Label.here("collect", check_collector(collector).name)
        result: R = terminals.collect(self._plan, label, collector)
        return result

    def reduce(self, function: Callable[[T, T], T], initial: Any = Nothing) -> T:
        """Like `functools.reduce`, for an associative function of two records."""
        reduction = Reduce("reduce", None, freeze(function), initial)
        result: T = terminals.collect(self._plan, Label.here("reduce", function), reduction)
        return result

    def count(self) -> int:
        return self.collect(collectors.count())

    def to_list(self) -> list[T]:
        return terminals.to_list(self._plan, Label.here("to_list"))

    def to_pandas(self, columns: list[str] | None = None) -> Any:
        """Give a `pandas.DataFrame` with a row for each record."""
        return import_extra("pandas", "pandas").DataFrame(self.to_list(), columns=columns)

    def __iter__(self) -> Iterator[T]:
        """Give the records as their tasks finish. Leaving the loop stops the job."""
        return terminals.iterate(self._plan, Label.here("iter"))

    @overload
    def first(self) -> T: ...
    @overload
    def first(self, default: U) -> T | U: ...
    def first(self, default: Any = Nothing) -> Any:
        """Give the first record. With none it is `default`, or an `ab.EmptyError`."""
        found = self.limit(1).to_list()
        if not found and default is Nothing:
            raise EmptyError("first needs at least one record.\nPass default= for an empty stream.")
        return found[0] if found else default

    def any(self, predicate: Callable[[T], object] = bool) -> bool:
        """Is the predicate true of some record? It stops at the first."""
        return self._finds("any", predicate, True)

    def all(self, predicate: Callable[[T], object] = bool) -> bool:
        """Is the predicate true of every record? It stops at the first exception to that."""
        return not self._finds("all", predicate, False)

    def _finds(self, name: str, predicate: Callable[[T], object], truth: bool) -> bool:
        label = Label.here(name, predicate)
        answers = self._then(plan.Map(label, partial(_is, truth, freeze(predicate))))
        return bool(answers._then(plan.Filter(label, bool)).first(False))

    def for_each(self, action: Callable[[T], object]) -> None:
        """Call `action(record)` on the workers."""
        self._each(plan.Peek, "for_each", action, None).count()

    def write(self, sink: Sink[T]) -> None:
        """Write the records. The output appears whole, or not at all."""
        terminals.write(self._plan, Label.here("write", check_sink(sink)), sink)

    def persist(self, name: str | None = None, *, overwrite: bool = False) -> Collection[T]:
        """Compute the records once and keep them. With a name, they outlive this process."""
        from anabranch.streams.catalog import check_name

        name = None if name is None else check_name(name)
        return terminals.persist(self._plan, Label.here("persist", name), name, overwrite)


def _is(truth: bool, predicate: Callable[[Any], object], record: object) -> bool:
    return bool(predicate(record)) is truth


def plan_of(other: Stream[Any]) -> Plan:
    if not isinstance(other, Stream):
        raise UsageError(
            f"Expected a stream, not {other!r:.60}.\nUse ab.stream(items) or collection.stream()."
        )
    return other._plan
