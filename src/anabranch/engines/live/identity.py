"""How the nodes of a restarted live job are matched with their stored state."""

from typing import Any

from anabranch.engines.live import (
    calling,
    counting,
    joining,
    keyed,
    ordered,
    running,
    stamping,
    whole,
    windowing,
)
from anabranch.engines.live.chain import Chain
from anabranch.engines.live.diverting import Unreadable
from anabranch.engines.live.vat_calls import DivertingCall, TimedCall
from anabranch.flows.gathering import DivertLimit
from anabranch.flows.operation import Identity, Operation
from anabranch.streams import plan
from anabranch.streams.collecting.collector import ByKeyCollector

KINDS: dict[type[Operation], str] = {
    Chain: "chain",
    DivertingCall: "call",
    TimedCall: "timedcall",
    Identity: "identity",
    Unreadable: "unreadable",
    counting.Limit: "limit",
    counting.Skip: "skip",
    joining.Lookup: "lookup",
    joining.TableJoin: "join",
    ordered.TimedJoin: "timedjoin",
    keyed.Distinct: "distinct",
    keyed.ExpiringMap: "expiringmap",
    keyed.GroupBy: "groupby",
    keyed.StatefulMap: "statefulmap",
    joining.FullJoin: "join",
    windowing.GridWindows: "window",
    ordered.OrderedMap: "orderedmap",
    windowing.SessionWindows: "session",
    stamping.Stamp: "stamp",
    stamping.AddKey: "key",
    stamping.WatchTime: "time",
    ordered.ClockProcess: "process",
    ordered.TimedProcess: "process",
    running.Running: "running",
    calling.MapAsync: "mapasync",
    whole.Collect: "collect",
    DivertLimit: "divertlimit",
    whole.Repartition: "repartition",
    whole.Sort: "sort",
}
"""What a node with no name is called. Stores find its state by that, so these never change."""


def functions_and_parts(step: plan.Step, sides: list[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """Give a node's `functions` and `state_parts`."""
    functions = tuple(value for value in vars(step).values() if callable(value))
    parts: list[Any] = sides
    if isinstance(step, plan.CollectStep | plan.WindowedStep):
        parts = [*step.collector.state_parts()]
    if isinstance(step, plan.CollectStep) and isinstance(step.collector, ByKeyCollector):
        functions = (step.collector.key,)
    if isinstance(step, plan.WindowedStep | plan.TimedJoinStep):
        # Their keys are computed by the nodes before them, so several may be edited at once.
        return (), [*parts, ("keys", *functions)]
    return functions, parts
