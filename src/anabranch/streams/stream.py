"""The public `Stream` class. Its steps only build a plan. `runnable.py` has its terminals."""

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import reduce
from types import NoneType
from typing import Any, Literal, TypeGuard, TypeVar, Unpack, overload

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import UsageError
from anabranch.base.usercode import name_of
from anabranch.connectors.sink import Sink, check_divert, check_sink
from anabranch.shipping.bindings import freeze
from anabranch.streams import plan
from anabranch.streams.batch_formats import USUAL_SIZE, Format, map_batches_step
from anabranch.streams.calls import CallSink
from anabranch.streams.collecting import standard
from anabranch.streams.collecting.collector import (
    ByKeyCollector,
    Collector,
    check_collector,
    optional,
)
from anabranch.streams.distinct import distinct_steps
from anabranch.streams.engine import Chooser, Engine
from anabranch.streams.joins import JoinOptions, join_step
from anabranch.streams.map_async import AsyncOptions, map_async_step
from anabranch.streams.plan import Divert, How, Label, Plan, TimeSpec
from anabranch.streams.planning.tee import Branch
from anabranch.streams.registry import check_engine
from anabranch.streams.runnable import Runnable, with_calls_as_step
from anabranch.streams.time.process_context import ProcessContext
from anabranch.streams.windowed import WindowedStream
from anabranch.streams.windows import Duration, Windows

T = TypeVar("T", covariant=True)
U = TypeVar("U")
K = TypeVar("K")
R = TypeVar("R")
S = TypeVar("S")


class Stream(Runnable[T]):
    """An immutable, lazy description of a sequence of records. It can be run any number of times.

    Results are those of the plain loop, order included, up to the first shuffle. After one, the
    order between keys is unspecified until `sorted`, but each key sees its records in order.

    A function keeps the bindings it had when its step was added. It may run more than once for a
    record, if a worker dies.
    """

    def __repr__(self) -> str:
        steps = "".join(f".{step.label.text}" for step in self._plan.steps if step.label.is_shown)
        return f"<Stream {self._plan.source}{steps}>"

    def to_plan(self) -> Plan:
        """For anabranch's own modules: give the source and the steps."""
        return self._plan

    def with_step(self, step: plan.Step) -> "Stream[Any]":
        """For anabranch's own modules: give a stream with this step added."""
        return Stream(self._plan.then(step))

    def _with_steps(self, steps: Iterable[plan.Step]) -> "Stream[Any]":
        return Stream(reduce(Plan.then, steps, self._plan))

    def _each(
        self, kind: type[plan.RecordStep], name: str, function: Any, on_error: Any, /, **more: Any
    ) -> "Stream[Any]":
        # The next step may run what map gives, as in .map(fetch).map(asyncio.run). The loop checks.
        frozen = freeze(function, f"The function given to {name}", awaited=kind is plan.MapStep)
        return self.with_step(
            kind(Label.here(name, function), frozen, check_divert(on_error), **more)
        )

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

    @overload
    def map_batches(
        self,
        function: Callable[[list[T]], Iterable[U]],
        *,
        size: int = USUAL_SIZE,
        on_error: Divert | None = None,
    ) -> "Stream[U]": ...
    @overload
    def map_batches(
        self,
        function: Callable[[Any], Any],
        *,
        format: Format,
        size: int = USUAL_SIZE,
        on_error: Divert | None = None,
    ) -> "Stream[dict[str, Any]]": ...
    def map_batches(
        self,
        function: Callable[[Any], Any],
        *,
        format: Format | None = None,
        size: int = USUAL_SIZE,
        on_error: Divert | None = None,
    ) -> "Stream[Any]":
        """Replace each list of up to `size` records of one partition with `function(list)`.

        With `format`, the function gets a table of that kind instead, and returns one. `size` is
        then 65,536 unless it is given.
        """
        return self.with_step(map_batches_step(function, format, size, on_error))

    def peek(self, action: Callable[[T], object], *, on_error: Divert | None = None) -> "Stream[T]":
        """Call `action(record)` as each record passes."""
        return self._each(plan.PeekStep, "peek", action, on_error)

    @overload
    def map_async(
        self, function: Callable[[T], Awaitable[U]], **options: Unpack[AsyncOptions]
    ) -> "Stream[U]": ...
    @overload
    def map_async(
        self, function: Callable[[T], U], **options: Unpack[AsyncOptions]
    ) -> "Stream[U]": ...
    def map_async(
        self,
        function: Callable[[T], Any],
        *,
        concurrency: int = 16,
        timeout: Duration | None = None,
        retries: int = 0,
        on_error: Divert | None = None,
        name: str | None = None,
    ) -> "Stream[Any]":
        """Like `map`, for an `async def` or a function that blocks, with many calls at a time.

        Results keep the order of their records. A call is made at least once, and its result
        counts once.
        """
        step = map_async_step(function, concurrency, timeout, retries, on_error, name)
        return self.with_step(step)

    # Steps that go by time, or have state

    def with_time(
        self,
        time: Callable[[T], Any] | None,
        *,
        lateness: Duration = 0,
        idle: Duration | None = None,
        late: Sink[T] | None = None,
        max_ahead: Duration | None = None,
        on_error: Divert | None = None,
    ) -> "Stream[T]":
        """Read each record's time, seconds or a datetime, for all the steps that follow.

        In a live job, a record more than `lateness` behind the newest of its partition goes to
        `late`, and a partition that has been quiet for `idle` does not hold the watermark back.
        On every engine, a record more than `max_ahead` after the clock goes to `late`.
        With None for `time`, the later steps go by the clock again.
        """
        clock = TimeSpec.of(time, lateness, idle, late)
        if time is None and (max_ahead is not None or on_error is not None):
            raise UsageError("with_time(None) reads no time, so it takes no other argument.")
        if time is None:
            return self.with_step(plan.ForgetTimeStep(Label.here("with_time")))
        ahead = None if max_ahead is None else require_seconds("max_ahead", max_ahead)
        label = Label.here("with_time", time)
        return self._with_steps(plan.with_time_steps(label, clock, check_divert(on_error), ahead))

    def process(
        self,
        key: Callable[[T], object],
        on_record: Callable[[Any, T, ProcessContext], Any],
        *,
        on_timer: Callable[[Any, Any, ProcessContext], Any] | None = None,
        initial: Callable[[], Any] = NoneType,
        on_error: Divert | None = None,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[Any]":
        """Run `on_record(state, record, ctx)` and `on_timer(state, tag, ctx)` for each key.

        Each returns the key's next state, or `ab.DROP` to forget the key and its timers. They give
        output with `ctx.emit`, and set timers with `ctx.at`.
        """
        for function in filter(inspect.isgeneratorfunction, (on_record, on_timer)):
            raise UsageError(f"{name_of(function)} cannot yield. Call ctx.emit(record).")
        step = plan.ProcessStep(
            Label.here("process", on_record),
            freeze(key, "The key"),
            freeze(on_record, "on_record"),
            optional(on_timer, "on_timer"),
            freeze(initial, "initial, a factory such as int,"),
            check_divert(on_error),
            strategy=strategy,
            name=name,
        )
        return self.with_step(step)

    def running(
        self,
        key: Callable[[T], K],
        collector: Collector[T, R],
        *,
        every: Duration = 1,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[tuple[K, R]]":
        """Give (key, result) as it changes: at most once in `every` seconds for each key, and
        always the last. A batch engine gives only the last."""
        groups, label = standard.group_by(key, collector), Label.here("running", key)
        seconds = require_seconds("every", every)
        return self.with_step(
            plan.RunningStep(label, groups, every=seconds, strategy=strategy, name=name)
        )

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

        If the stream has a time, a key sees its records in that order. `time` and the options
        after it are as in `window`. A key that has had no record for `ttl` starts afresh.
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
        early: Duration | None = None,
    ) -> WindowedStream[T]:
        """Cut the stream by its time, or if it has none, by arrival.

        `time` reads the time anew, and it and the next three are as in `with_time`. With `early`,
        a live job also gives a window's result so far, that often.
        """
        if not isinstance(windows, Windows):
            raise UsageError(
                f"window takes ab.tumbling(60), or a sliding or session, not {windows!r:.60}."
            )
        clock = TimeSpec.of(time, lateness, idle, late)
        every = None if early is None else require_seconds("early", early)
        return WindowedStream(self, windows, clock, check_divert(on_error), every)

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
            own, into = with_calls_as_step(branch, sink)
            stream = stream.with_step(plan.TeeStep(Label.here("tee", sink), into, own, name=name))
        return stream

    def call(
        self, method: Any, *, star: bool = False, on_error: Divert | None = None
    ) -> "Stream[Any]":
        """Replace each record with the result of a service's or a vat's `method(record)`, or with
        `star`, of `method(*record)`."""
        return self.with_step(CallSink(method, star=star, on_error=on_error).step(wanted=True))

    def named(self, name: str) -> "Stream[T]":
        """Name the stream's source. A live job finds its position again under that name."""
        return Stream(self._plan._replace(name=name))

    # Steps over the whole stream

    def distinct(
        self,
        key: Callable[[T], object] | None = None,
        *,
        ttl: Duration | None = None,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[T]":
        """Keep the first of equal records, or of those with equal `key(record)`.

        A key that has had no record for `ttl` is forgotten, so its next record is kept.
        """
        return self._with_steps(distinct_steps(key, ttl, strategy, name))

    def sorted(self, key: Callable[[T], Any] | None = None, reverse: bool = False) -> "Stream[T]":
        """Sort the whole stream, stably."""
        return self.with_step(
            plan.SortedStep(Label.here("sorted", key), optional(key, "key"), bool(reverse))
        )

    def limit(self, count: int, *, name: str | None = None) -> "Stream[T]":
        """Keep the first `count` records, and stop reading. The input may be endless."""
        require_count("limit", count, 0)
        return self.with_step(plan.LimitStep(Label.here("limit", count), int(count), name=name))

    def skip(self, count: int, *, name: str | None = None) -> "Stream[T]":
        """Drop the first `count` records."""
        require_count("skip", count, 0)
        return self.with_step(plan.SkipStep(Label.here("skip", count), int(count), name=name))

    def concat(self, other: "Stream[U]") -> "Stream[T | U]":
        """Follow these records with those of `other`."""
        return self.with_step(plan.ConcatStep(Label.here("concat"), plan_of(other)))

    def union(self, other: "Stream[U]") -> "Stream[T | U]":
        """Give the records of both streams, in no order between them. Both may be endless."""
        return self.with_step(plan.ConcatStep(Label.here("union"), plan_of(other), in_turn=False))

    def repartition(self, partitions: int) -> "Stream[T]":
        """Cut the stream into this many even partitions, each a task of its own. Order is kept."""
        require_count("partitions", partitions, 1)
        return self.with_step(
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
        return self.with_step(step)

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
        return self.with_step(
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
        return self.with_step(plan.CollectStep(label, collector, strategy=strategy, name=name))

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
        return self.with_step(plan.CollectStep(label, groups, strategy=strategy, name=name))

    def with_engine(self, engine: Engine | Chooser | str) -> "Stream[T]":
        """Run the steps after this one on `engine`."""
        return self.with_step(
            plan.WithEngineStep(Label.here("with_engine", engine), check_engine(engine))
        )


def plan_of(other: Stream[Any]) -> Plan:
    if not isinstance(other, Stream):
        raise UsageError(
            f"Expected a stream, not {other!r:.60}.\nUse ab.stream(items) or collection.stream()."
        )
    return other.to_plan()
