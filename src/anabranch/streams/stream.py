"""`Stream`, the public face of a plan. Steps only describe; terminals run a job and block."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeGuard, TypeVar, Unpack, overload

from anabranch.base.awaiting import is_true
from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import EmptyError, UsageError
from anabranch.connectors.dataframes import data_frame
from anabranch.connectors.discard import DiscardSink
from anabranch.connectors.sink import Sink, check_divert, check_sink
from anabranch.connectors.source import BATCH
from anabranch.shipping.bindings import freeze
from anabranch.streams import plan
from anabranch.streams.calls import CallSink
from anabranch.streams.collecting import standard
from anabranch.streams.collecting.collector import (
    ByKeyCollector,
    Collector,
    check_collector,
    optional,
)
from anabranch.streams.collecting.reductions import Nothing, Reduce
from anabranch.streams.collection_names import check_name
from anabranch.streams.engine import Chooser, Engine
from anabranch.streams.joins import JoinOptions, join_step
from anabranch.streams.plan import Divert, How, Label, Plan, TimeSpec
from anabranch.streams.planning.planner import flow_of
from anabranch.streams.planning.tee import Branch
from anabranch.streams.planning.whole_plans import plan_engine
from anabranch.streams.registry import check_engine
from anabranch.streams.running import terminals
from anabranch.streams.time.windows import Duration, Windows
from anabranch.streams.windowed import WindowedStream

if TYPE_CHECKING:
    # For the return type of `persist` only. The engine's catalog makes the collection.
    from anabranch.streams.collection import Collection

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

    def to_plan(self) -> Plan:
        """For anabranch's own modules: give the source and the steps."""
        return self._plan

    def with_step(self, step: plan.Step) -> "Stream[Any]":
        """For anabranch's own modules: give a stream with this step added."""
        return self._then(step)

    def _then(self, step: plan.Step) -> "Stream[Any]":
        return Stream(self._plan.then(step))

    def _each(
        self, kind: type[plan.RecordStep], name: str, function: Any, on_error: Any, /, **more: Any
    ) -> "Stream[Any]":
        # The next step may run what map gives, as in .map(fetch).map(asyncio.run). The loop checks.
        frozen = freeze(function, f"The function given to {name}", awaited=kind is plan.MapStep)
        return self._then(kind(Label.here(name, function), frozen, check_divert(on_error), **more))

    # Steps for each record

    def map(self, function: Callable[[T], U], *, on_error: Divert | None = None) -> "Stream[U]":
        """Replace each record with `function(record)`."""
        return self._each(plan.MapStep, "map", function, on_error)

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
        return self._each(plan.FilterStep, "filter", predicate, on_error)

    def flat_map(
        self, function: Callable[[T], Iterable[U]], *, on_error: Divert | None = None
    ) -> "Stream[U]":
        """Replace each record with the items of `function(record)`."""
        return self._each(plan.FlatMapStep, "flat_map", function, on_error)

    def map_batches(
        self,
        function: Callable[[list[T]], Iterable[U]],
        *,
        size: int = BATCH,
        on_error: Divert | None = None,
    ) -> "Stream[U]":
        """Replace each list of up to `size` records of one partition with `function(list)`."""
        require_count("size", size, 1)
        return self._each(plan.MapBatchesStep, "map_batches", function, on_error, size=int(size))

    def peek(self, action: Callable[[T], object], *, on_error: Divert | None = None) -> "Stream[T]":
        """Call `action(record)` as each record passes."""
        return self._each(plan.PeekStep, "peek", action, on_error)

    def stateful_map(
        self,
        key: Callable[[T], object],
        step: Callable[[S, T], tuple[S, U]],
        *,
        initial: Callable[[], S],
        on_error: Divert | None = None,
        ttl: Duration | None = None,
        time: Callable[[T], Any] | None = None,
        lateness: Duration = 0,
        idle: Duration | None = None,
        late: Sink[T] | None = None,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[U]":
        """Run `state, output = step(state, record)` over each key's records, from `initial()`.

        With `time`, a key sees its records in the order of their times; the options after it are
        those of `window`. A key that has had no record for `ttl` starts afresh.
        """
        return self._each(
            plan.StatefulMapStep,
            "stateful_map",
            step,
            on_error,
            key=freeze(key, "The key"),
            initial=freeze(initial, "initial, a factory such as int,"),
            clock=TimeSpec.of(time, lateness, idle, late),
            ttl=None if ttl is None else require_seconds("ttl", ttl),
            strategy=strategy,
            name=name,
        )

    def window(
        self,
        windows: Windows,
        *,
        time: Callable[[T], Any] | None = None,
        lateness: Duration = 0,
        idle: Duration | None = None,
        late: Sink[T] | None = None,
        on_error: Divert | None = None,
    ) -> WindowedStream[T]:
        """Cut the stream by `time(record)`, seconds or a datetime, or else by arrival.

        In a live job, a record more than `lateness` behind the newest of its partition is late,
        and goes to `late`. A partition that has been quiet for `idle` holds no window open.
        """
        if not isinstance(windows, Windows):
            raise UsageError(
                f"window takes ab.tumbling(60), or a sliding or session, not {windows!r:.60}."
            )
        clock = TimeSpec.of(time, lateness, idle, late)
        return WindowedStream(self, windows, clock, check_divert(on_error))

    def tee(
        self,
        *sinks: Sink[Any],
        through: "Callable[[Stream[T]], Stream[Any]] | None" = None,
        name: str | None = None,
    ) -> "Stream[T]":
        """Also write the records to each sink, in the same job; or what `through` makes of them."""
        start: Stream[T] = Stream(Plan(Label.here("tee"), Branch()))
        branch = plan_of(start if through is None else through(start))
        if branch.source is not start.to_plan().source:
            raise UsageError("through= must return a stream that is made from the one it is given.")
        if not sinks or (name is not None and len(sinks) > 1):
            raise UsageError("tee takes one or more sinks, and with name=, exactly one.")
        stream = self
        for sink in map(check_sink, sinks):
            own, into = _with_calls_as_step(branch, sink)
            stream = stream.with_step(plan.TeeStep(Label.here("tee", sink), into, own, name=name))
        return stream

    def call(
        self, method: Any, *, star: bool = False, on_error: Divert | None = None
    ) -> "Stream[Any]":
        """Replace each record with the result of a service's or a vat's `method(record)`, or with
        `star`, of `method(*record)`."""
        return self._then(CallSink(method, star=star, on_error=on_error).step(wanted=True))

    def named(self, name: str) -> "Stream[T]":
        """Name the stream's source. A live job finds its position again under that name."""
        return Stream(self._plan._replace(name=name))

    # Steps over the whole stream

    def distinct(
        self,
        key: Callable[[T], object] | None = None,
        *,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[T]":
        """Keep the first of equal records, or of those with equal `key(record)`."""
        label = Label.here("distinct", key)
        return self._then(
            plan.DistinctStep(label, optional(key, "key"), strategy=strategy, name=name)
        )

    def sorted(self, key: Callable[[T], Any] | None = None, reverse: bool = False) -> "Stream[T]":
        """Sort the whole stream, stably."""
        return self._then(
            plan.SortedStep(Label.here("sorted", key), optional(key, "key"), bool(reverse))
        )

    def limit(self, count: int, *, name: str | None = None) -> "Stream[T]":
        """Keep the first `count` records, and stop reading. The input may be endless."""
        require_count("limit", count, 0)
        return self._then(plan.LimitStep(Label.here("limit", count), int(count), name=name))

    def skip(self, count: int, *, name: str | None = None) -> "Stream[T]":
        """Drop the first `count` records."""
        require_count("skip", count, 0)
        return self._then(plan.SkipStep(Label.here("skip", count), int(count), name=name))

    def concat(self, other: "Stream[U]") -> "Stream[T | U]":
        """Follow these records with those of `other`."""
        return self._then(plan.ConcatStep(Label.here("concat"), plan_of(other)))

    def repartition(self, partitions: int) -> "Stream[T]":
        """Cut the stream into this many even partitions, each a task of its own. Order is kept."""
        require_count("partitions", partitions, 1)
        return self._then(
            plan.RepartitionStep(Label.here("repartition", partitions), int(partitions))
        )

    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: Literal["inner"] = "inner",
        **options: Unpack[JoinOptions],
    ) -> "Stream[tuple[T, U]]": ...
    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: Literal["left"],
        **options: Unpack[JoinOptions],
    ) -> "Stream[tuple[T, U | None]]": ...
    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: Literal["right"],
        **options: Unpack[JoinOptions],
    ) -> "Stream[tuple[T | None, U]]": ...
    @overload
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: How,
        **options: Unpack[JoinOptions],
    ) -> "Stream[tuple[T | None, U | None]]": ...
    def join(
        self,
        other: "Stream[U]",
        left_key: Callable[[T], object],
        right_key: Callable[[U], object],
        how: How = "inner",
        **options: Unpack[JoinOptions],
    ) -> "Stream[Any]":
        """Give (left, right) for each two records of equal key.

        `how` also keeps the "left", the "right" or all ("outer") records without a match, paired
        with None. The right side is the one held in memory, so let it be the smaller.
        """
        step = join_step(plan_of(other), left_key, right_key, how, options)
        return self._then(step)

    def lookup(
        self,
        table: "Stream[U]",
        key: Callable[[T], object],
        table_key: Callable[[U], object],
        how: Literal["left", "inner"] = "left",
        *,
        name: str | None = None,
    ) -> "Stream[tuple[T, U | None]]":
        """Give (record, row) with the table's latest row of that key, or with None if it has none.

        What the table holds at the start is loaded first. "inner" drops records without a row.
        """
        if how not in ("left", "inner"):
            raise UsageError(f'how must be "left" or "inner", not {how!r:.60}.')
        keys = freeze(key, "key"), freeze(table_key, "table_key")
        return self._then(
            plan.LookupStep(Label.here("lookup"), plan_of(table), *keys, how, name=name)
        )

    @overload
    def collect_to_stream(
        self, collector: ByKeyCollector[T, K, R], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[tuple[K, R]]": ...
    @overload
    def collect_to_stream(
        self, collector: Collector[T, R], *, name: str | None = None
    ) -> "Stream[R]": ...
    def collect_to_stream(
        self, collector: Collector[T, Any], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[Any]":
        """Collect, and go on with (key, result) pairs, or with the one result if it has no keys."""
        label = Label.here("collect_to_stream", check_collector(collector).name)
        return self._then(plan.CollectStep(label, collector, strategy=strategy, name=name))

    @overload
    def group_by(
        self, key: Callable[[T], K], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[tuple[K, list[T]]]": ...
    @overload
    def group_by(
        self,
        key: Callable[[T], K],
        collector: Collector[T, R],
        *,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[tuple[K, R]]": ...
    def group_by(
        self,
        key: Callable[[T], K],
        collector: Collector[T, Any] | None = None,
        *,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[Any]":
        """Short for `collect_to_stream(c.group_by(key, collector))`."""
        groups = standard.group_by(key, standard.to_list() if collector is None else collector)
        label = Label.here("group_by", key)
        return self._then(plan.CollectStep(label, groups, strategy=strategy, name=name))

    def with_engine(self, engine: Engine | Chooser | str) -> "Stream[T]":
        """Run the steps after this one on `engine`."""
        return self._then(
            plan.WithEngineStep(Label.here("with_engine", engine), check_engine(engine))
        )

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
        return self.collect(standard.count())

    def to_list(self) -> list[T]:
        return terminals.to_list(self._plan, Label.here("to_list"))

    def to_pandas(self, columns: list[str] | None = None) -> Any:
        """Give a `pandas.DataFrame` with a row for each record."""
        return data_frame(self.to_list, columns)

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
        answers = self._then(plan.MapStep(label, partial(_is, truth, freeze(predicate))))
        return bool(answers.with_step(plan.FilterStep(label, bool)).first(False))

    def for_each(self, action: Callable[[T], object]) -> None:
        """Call `action(record)` on the workers."""
        peeked = self._each(plan.PeekStep, "for_each", action, None)
        if plan_engine(self._plan):
            peeked.with_step(plan.FilterStep(Label.here("for_each"), _never)).write(DiscardSink())
        else:
            peeked.count()

    def write(self, sink: Sink[T]) -> None:
        """Write the records. A batch job's output appears whole, or not at all."""
        whole, into = _with_calls_as_step(self._plan, sink)
        terminals.write(whole, Label.here("write", sink), into)

    def start(
        self, sink: Sink[T] | None = None, *, name: str | None = None, drop: Iterable[str] = ()
    ) -> Any:
        """On the live engine: give the running job. `name` is that of the sink's node, and `drop`
        names the stored nodes that are gone for good."""
        if (engine := plan_engine(self._plan)) is None:
            raise UsageError("start needs .with_engine(engines.Live(...)). A batch job uses write.")
        return engine.start(*_with_calls_as_step(self._plan, sink), name, drop)

    def persist(self, name: str | None = None, *, overwrite: bool = False) -> "Collection[T]":
        """Compute the records once and keep them. With a name, they outlive this process."""
        name = None if name is None else check_name(name)
        label = Label.here("persist", name)
        flow = flow_of(self._plan).require_end(label)
        catalog = flow.engine.catalog(named=name is not None)
        return catalog.persist(flow, label, name, overwrite)


def _with_calls_as_step(whole: Plan, sink: Any) -> tuple[Plan, Any]:
    """Give the plan and the sink to run. Calls become a step, to take part in the job's turns."""
    if isinstance(sink, CallSink):
        return whole.then(sink.step()), DiscardSink()
    return whole, sink


def _never(record: object) -> bool:
    return False


def _is(truth: bool, predicate: Callable[[Any], object], record: object) -> bool:
    result = predicate(record)
    return (result if type(result) is bool else is_true(result)) is truth


def plan_of(other: Stream[Any]) -> Plan:
    if not isinstance(other, Stream):
        raise UsageError(
            f"Expected a stream, not {other!r:.60}.\nUse ab.stream(items) or collection.stream()."
        )
    return other.to_plan()
