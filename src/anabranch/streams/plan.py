"""A plan is plain data: a source and the steps after it. It knows nothing of how it will run."""

import math
import os
from dataclasses import KW_ONLY, dataclass, field
from datetime import tzinfo
from typing import Any, Literal, NamedTuple

from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.connectors.sink import Divert as Divert
from anabranch.connectors.sink import Sink, check_sink
from anabranch.connectors.source import Source
from anabranch.shipping.bindings import freeze
from anabranch.streams.collecting.collector import Collector
from anabranch.streams.labels import Function as Function
from anabranch.streams.labels import Label as Label
from anabranch.streams.windows import Windows

How = Literal["inner", "left", "right", "outer"]


class TimeSpec(NamedTuple):
    """How a step tells the time of a record. With no `time`, it is the stream's, or else that
    of the record's arrival."""

    time: Function | None
    lateness: float
    idle: float | None
    late: Sink[Any] | None

    @classmethod
    def of(cls, time: Any, lateness: Any, idle: Any, late: Sink[Any] | None) -> "TimeSpec":
        if time is None and (lateness or idle is not None or late is not None):
            raise UsageError(
                "lateness=, idle= and late= need time=. By arrival, nothing is late.\n"
                "If the stream has a time, give them to with_time."
            )
        return cls(
            None if time is None else freeze(time, "time"),
            require_seconds("lateness", lateness),
            None if idle is None else require_seconds("idle", idle),
            None if late is None else check_sink(late),
        )


BY_ARRIVAL = TimeSpec(None, 0.0, None, None)


@dataclass(frozen=True, eq=False)
class Step:
    label: Label
    _: KW_ONLY
    strategy: Any = None
    name: str | None = None
    """These two are for the live engine, where a stateful step is a node."""
    timed: bool = False
    """Whether its records are (seconds, form, record). `time/carrying.py` sets this."""


@dataclass(frozen=True, eq=False)
class RecordStep(Step):
    """A step that runs inside a stage's loop."""

    function: Function
    on_error: Divert | None = None


class MapStep(RecordStep):
    pass


class IntoStep(MapStep):
    """A reader's `into=`. It runs wherever the reading does."""


class FilterStep(RecordStep):
    pass


class FlatMapStep(RecordStep):
    pass


class PeekStep(RecordStep):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class MapBatchesStep(RecordStep):
    size: int
    format: str | None = None
    """With one, `function` converts the records itself, and may be given them in columns."""


@dataclass(frozen=True, eq=False, kw_only=True)
class StatefulMapStep(RecordStep):
    key: Function
    initial: Function
    clock: TimeSpec = BY_ARRIVAL
    ttl: float | None = None


def check_pair(returned: Any) -> Any:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise UsageError(
            f"The step of stateful_map must return (state, output), not {returned!r:.100}."
        )
    return returned


@dataclass(frozen=True, eq=False, kw_only=True)
class ReadTimeStep(RecordStep):
    """Gives each record as (seconds, form, record)."""

    zone: tzinfo | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class WatchTimeStep(RecordStep):
    """Notes how far time has come, and sets aside the records that are late or too far ahead."""

    clock: TimeSpec
    clocks: tuple[str, ...]
    """The names under which a batch job notes the newest time."""
    max_ahead: float | None = None


class ForgetTimeStep(Step):
    """`with_time(None)`. Only `time/carrying.py` sees it."""


def with_time_steps(
    label: Label, clock: TimeSpec, on_error: Divert | None, max_ahead: float | None = None
) -> list[Step]:
    assert clock.time is not None
    name = os.urandom(8).hex()
    watch = WatchTimeStep(label.silent(), bool, clock=clock, clocks=(name,), max_ahead=max_ahead)
    return [ReadTimeStep(label, clock.time, on_error), watch]


@dataclass(frozen=True, eq=False)
class ProcessStep(Step):
    key: Function
    on_record: Function
    on_timer: Function | None
    initial: Function
    on_error: Divert | None
    clocks: tuple[str, ...] = ()
    """Those of the `WatchTimeStep`s that its records' times stem from."""


@dataclass(frozen=True, eq=False)
class MapAsyncStep(Step):
    function: Function
    concurrency: int
    timeout: float | None
    retries: int
    on_error: Divert | None


@dataclass(frozen=True, eq=False)
class DistinctStep(Step):
    key: Function | None


@dataclass(frozen=True, eq=False)
class SortedStep(Step):
    key: Function | None
    reverse: bool


@dataclass(frozen=True, eq=False)
class CountedStep(Step):
    count: int


class LimitStep(CountedStep):
    pass


class SkipStep(CountedStep):
    pass


class RepartitionStep(CountedStep):
    pass


@dataclass(frozen=True, eq=False)
class CollectStep(Step):
    collector: Collector[Any, Any]
    whole: bool = False
    """Whether keys must come out in the order in which they were first seen."""


@dataclass(frozen=True, eq=False, kw_only=True)
class RunningStep(CollectStep):
    """To a batch engine it is a `CollectStep`."""

    every: float


@dataclass(frozen=True, eq=False)
class WindowedStep(Step):
    windows: Windows
    clock: TimeSpec
    key: Function | None
    collector: Collector[Any, Any]
    on_error: Divert | None
    early: float | None = None


@dataclass(frozen=True, eq=False)
class CallStep(Step):
    method: Any
    star: bool
    on_error: Divert | None
    wanted: bool
    """Whether the results go on."""


@dataclass(frozen=True, eq=False)
class TeeStep(Step):
    sink: Sink[Any]
    branch: "Plan"


@dataclass(frozen=True, eq=False)
class ConcatStep(Step):
    other: "Plan"
    in_turn: bool = True
    """Whether the other's records must wait until these have ended."""


@dataclass(frozen=True, eq=False)
class JoinStep(Step):
    other: "Plan"
    left_key: Function
    right_key: Function
    how: How
    right_is_timed: bool = field(default=False, kw_only=True)


class LookupStep(JoinStep):
    pass


@dataclass(frozen=True, eq=False)
class TimedJoinStep(JoinStep):
    bounds: tuple[float, float]
    clocks: tuple[TimeSpec, TimeSpec]


class EngineChoice:
    """The base of `Engine` and `Chooser`. A plan holds one, and never calls it."""


@dataclass(frozen=True, eq=False)
class WithEngineStep(Step):
    engine: EngineChoice | str
    clocks: tuple[str, ...] = ()
    """As in `ProcessStep`."""

    def watching_time(self) -> WatchTimeStep:
        """For timed records that another job made, in any order: none of them is late."""
        clock = TimeSpec(None, math.inf, None, None)
        return WatchTimeStep(self.label.silent(), bool, clock=clock, clocks=self.clocks, timed=True)


class Plan(NamedTuple):
    label: Label
    source: Source[Any]
    on_error: Divert | None = None
    steps: tuple[Step, ...] = ()
    name: str | None = None
    """Of the source's node, in a live job."""
    needs_carrying: bool = False
    """Whether it has a `with_time`, and `time/carrying.py` has yet to rewrite it."""

    def then(self, step: Step) -> "Plan":
        inner = step.branch if isinstance(step, TeeStep) else getattr(step, "other", None)
        needs = isinstance(step, WatchTimeStep | ForgetTimeStep) or bool(
            inner and inner.needs_carrying
        )
        return self._replace(steps=(*self.steps, step), needs_carrying=self.needs_carrying or needs)

    def reads_endless(self, steps: int | None = None) -> bool:
        """May it, or its first so many steps, read a source that has no end?"""
        others = filter(None, (getattr(step, "other", None) for step in self.steps[:steps]))
        return self.source.endless is not False or any(other.reads_endless() for other in others)
