"""A plan is plain data: a source and the steps after it. It knows nothing of how it will run."""

from dataclasses import KW_ONLY, dataclass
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
from anabranch.streams.time.windows import Windows

How = Literal["inner", "left", "right", "outer"]


@dataclass(frozen=True, eq=False)
class Step:
    label: Label
    _: KW_ONLY
    strategy: Any = None
    name: str | None = None
    """These two are for the live engine, where a stateful step is a node."""


@dataclass(frozen=True, eq=False)
class RecordStep(Step):
    """A step that runs inside a stage's loop."""

    function: Function
    on_error: Divert | None = None


class MapStep(RecordStep):
    pass


class FilterStep(RecordStep):
    pass


class FlatMapStep(RecordStep):
    pass


class PeekStep(RecordStep):
    pass


@dataclass(frozen=True, eq=False, kw_only=True)
class MapBatchesStep(RecordStep):
    size: int


@dataclass(frozen=True, eq=False, kw_only=True)
class StatefulMapStep(RecordStep):
    key: Function
    initial: Function
    clock: "TimeSpec | None" = None
    ttl: float | None = None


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


class TimeSpec(NamedTuple):
    """How a step tells the time of a record. With no `time`, it is that of its arrival."""

    time: Function | None
    lateness: float
    idle: float | None
    late: Sink[Any] | None

    @classmethod
    def of(cls, time: Any, lateness: Any, idle: Any, late: Sink[Any] | None) -> "TimeSpec":
        if time is None and (lateness or idle is not None or late is not None):
            raise UsageError("lateness=, idle= and late= need time=. By arrival, nothing is late.")
        return cls(
            None if time is None else freeze(time, "time"),
            require_seconds("lateness", lateness),
            None if idle is None else require_seconds("idle", idle),
            None if late is None else check_sink(late),
        )


@dataclass(frozen=True, eq=False)
class WindowedStep(Step):
    windows: Windows
    clock: TimeSpec
    key: Function | None
    collector: Collector[Any, Any]
    on_error: Divert | None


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


@dataclass(frozen=True, eq=False)
class JoinStep(Step):
    other: "Plan"
    left_key: Function
    right_key: Function
    how: How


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


class Plan(NamedTuple):
    label: Label
    source: Source[Any]
    on_error: Divert | None = None
    steps: tuple[Step, ...] = ()
    name: str | None = None
    """Of the source's node, in a live job."""

    def then(self, step: Step) -> "Plan":
        return self._replace(steps=(*self.steps, step))
