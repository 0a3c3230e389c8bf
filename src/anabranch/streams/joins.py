"""Check the arguments of `Stream.join`."""

from typing import Any, TypedDict, get_args

from anabranch.base.errors import UsageError
from anabranch.connectors.sink import Sink
from anabranch.shipping.bindings import freeze
from anabranch.streams.plan import Function, How, JoinStep, Label, Plan, TimedJoinStep, TimeSpec
from anabranch.streams.windows import Duration, bounds_of


class JoinOptions(TypedDict, total=False):
    within: Duration | tuple[Duration, Duration]
    """How far apart in time a pair may be; or the least and the most by which its right record may
    follow its left. A live job forgets what is older."""
    time: Function | tuple[Function, Function]
    """One for both sides, or one for each. This and the next three are as in `window`."""
    lateness: Duration
    idle: Duration
    late: Sink[Any]
    strategy: Any
    name: str


def join_step(
    other: Plan, left_key: Function, right_key: Function, how: How, options: JoinOptions
) -> JoinStep:
    for name in options.keys() - JoinOptions.__annotations__.keys():
        raise TypeError(f"join() got an unexpected keyword argument {name!r}")
    if how not in get_args(How):
        raise UsageError(f"how must be one of {get_args(How)}, not {how!r:.60}.")
    label = Label.here("join")
    left_key, right_key = freeze(left_key, "left_key"), freeze(right_key, "right_key")
    node: dict[str, Any] = {"strategy": options.get("strategy"), "name": options.get("name")}
    time = options.get("time")
    times = time if isinstance(time, tuple) else (time, time)
    lateness, idle, late = options.get("lateness", 0), options.get("idle"), options.get("late")
    left, right = (TimeSpec.of(own, lateness, idle, late) for own in times)
    if (within := options.get("within")) is not None:
        bounds = bounds_of(within)
        return TimedJoinStep(label, other, left_key, right_key, how, bounds, (left, right), **node)
    if time is not None:
        raise UsageError("time= needs within=, the seconds that a pair may be apart.")
    return JoinStep(label, other, left_key, right_key, how, **node)
