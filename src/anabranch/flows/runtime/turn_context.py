"""The `ctx` of the hooks that run in a turn."""

import functools
import logging
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from anabranch.base import stored
from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.base.seconds import plus
from anabranch.base.text import shown_record
from anabranch.connectors.source import Place, SourceBatch
from anabranch.flows.context import NO_KEY, Context, Worker
from anabranch.flows.groups import KeyGroups, moves_groups
from anabranch.flows.nodes import SIDE_PORTS
from anabranch.flows.runtime.key_passes import KeyPass
from anabranch.flows.runtime.pacing import Pace
from anabranch.flows.runtime.state import WorkerState
from anabranch.flows.runtime.supply import DeployedNode, JobCode
from anabranch.flows.runtime.watermarks import Times
from anabranch.flows.shortcuts import COMBINED
from anabranch.flows.timing import NEVER
from anabranch.vats import verbs
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread

T = TypeVar("T")


class TurnLike(Protocol):
    """What a context needs of its `Turn`."""

    worker: WorkerState
    supply: JobCode
    promises: list[Promise[Any]]
    culprit: list[Any] | None
    origin: Hashable
    read: SourceBatch
    times: Times
    lowest: Times | None
    satisfied: bool
    key_pass: KeyPass | None

    def forward(self, node: DeployedNode, port: str, records: list[Any]) -> None: ...

    def send(
        self, ctx: Context, node: DeployedNode, worker: Worker, port: str | None, records: list[Any]
    ) -> None: ...


class TurnContext(Context):
    __slots__ = ("_node", "_only", "_owner", "_pace", "_turn", "emitted")

    def __init__(
        self, turn: TurnLike, node: DeployedNode, port: str | None, pace: Pace | None
    ) -> None:
        spec = node.spec
        self.port, self._pace = port, pace
        self._owner: WorkerState | None = None
        has_view = port in spec.inputs or port == COMBINED
        self.operation = spec.operation.on(port) if has_view else spec.operation
        self.deployment = node.deployment
        self._turn, self._node = turn, node
        self.emitted: dict[str, list[Any]] = {port: [] for port in spec.operation.outputs}
        main = [records for port, records in self.emitted.items() if port not in SIDE_PORTS]
        self._only: Any = main[0] if len(main) == 1 else None

    # For operations

    def emit(self, record: Any, port: str | None = None) -> None:
        if port is None and self._only is not None:
            self._only.append(record)
        elif (records := self.emitted.get(port)) is not None:  # type: ignore[arg-type]
            records.append(record)
        else:
            self._output(port).append(record)

    def emit_all(self, records: Iterable[Any], port: str | None = None) -> None:
        self._output(port).extend(records)

    def set_timer(self, seconds: float, key: Any = NO_KEY) -> None:
        due = verbs.now() + require_seconds("seconds", seconds)
        self._own().timers.set(self._timer_key(key), due)

    def cancel_timer(self, key: Any = NO_KEY) -> None:
        self._own().timers.cancel(self._timer_key(key))

    @property
    def watermark(self) -> float:
        return (self._owner or self._own()).watermark

    def wake_at(self, time: float, key: Any = NO_KEY, *, flush: bool = True) -> None:
        worker = self._owner or self._own()
        if time < math.inf:
            worker.deadlines.set_if_earlier(self._timer_key(key) if key is NO_KEY else key, time)
        if flush and time > worker.last_deadline:
            worker.last_deadline = time

    def late(self, records: list[Any], port: str = "late") -> None:
        spec, counters = self._node.spec, self._turn.worker.counters
        before = counters.counts.get((spec.name, "late"), 0)
        counters.add(spec.name, "late", len(records))
        if port in spec.links:
            self._turn.forward(self._node, port, records)
        elif not before or len(str(before)) < len(str(before + len(records))):
            text = f"A worker has dropped {before + len(records):,} late records at the {spec}"
            advice = "Raise lateness=, or keep them with late=."
            thread.scope.notify(
                logging.WARNING, f"{text}, such as {shown_record(records[0])}. {advice}"
            )

    def stamp(self, times: list[float]) -> list[int]:
        turn, spec = self._turn, self._node.spec
        if not times or spec.operation.timing is None:
            return []
        lateness = spec.operation.timing.lateness
        mark, late = (spec.name, turn.origin), list[int]()
        newest = turn.worker.newest.get(mark, NEVER)
        if spec.in_order and turn.origin is not None:
            top = newest
            for n, time in enumerate(times):
                if time >= top:
                    top = time
                elif time < top - lateness and time < plus(top, -lateness):
                    late.append(n)
            most = top if top > newest else max(times)
        else:
            most = max(times)
        if turn.lowest is not None:
            aside = set(late)
            in_time = [t for n, t in enumerate(times) if n not in aside] if aside else times
            turn.lowest[mark] = min([turn.lowest.get(mark, math.inf), *in_time])
        turn.worker.newest[mark] = max(newest, most)
        turn.times[mark] = max(turn.times.get(mark, NEVER), most)
        return late

    def place(self, index: int, record: Any) -> Place | None:
        read = self._turn.read
        return (
            read.locate(index)
            if read.records[index : index + 1] and read.records[index] is record
            else None
        )

    def then(self, promise: Promise[Any], payload: Any) -> None:
        turn, name = self._turn, self._node.spec.name
        ready = verbs.gather([promise, turn.worker.awaiting.get(name)])
        resume = functools.partial(turn.worker.resume, name, turn.origin, payload)
        turn.promises.append(verbs.when(ready, resume, resume))
        turn.worker.awaiting[name] = verbs.when(ready, bool, bool)

    def pace(self, items: Iterable[T], unit: int = 1) -> Iterable[T]:
        pace, self._pace = self._pace, None  # only the outermost loop has the hook's batch
        return items if pace is None else pace.over(items, unit)

    def explain_error(self) -> None:
        self._turn.culprit = []

    def enough(self) -> None:
        self._turn.satisfied = True
        self._turn.supply.controller.enough(self._node.spec.name)

    # For strategies

    @property
    def workers(self) -> int:
        return self._node.count

    @property
    def worker(self) -> Worker:
        return self._turn.worker.identity

    @property
    def local(self) -> dict[Any, Any]:
        generation, local = self._turn.worker.local.get(self._node.spec.name, (None, {}))
        if generation != self._node.generation:
            local = {}
            self._turn.worker.local[self._node.spec.name] = self._node.generation, local
        return local

    @property
    def timers(self) -> Mapping[Any, float]:
        return self._own().timers.as_mapping()

    @property
    def deadlines(self) -> Mapping[Any, float]:
        return self._own().deadlines.as_mapping()

    @property
    def last_deadline(self) -> float:
        return (self._owner or self._own()).last_deadline

    def send(self, worker: Worker, records: Sequence[Any], port: str | None = None) -> None:
        if not isinstance(worker, Worker) or worker.number not in self._node.workers:
            raise UsageError(f"ctx.send takes a worker of ctx.deployment, not {worker!r:.60}.")
        if not isinstance(records, list | tuple):
            raise UsageError(f"ctx.send takes a list of records, not {records!r:.60}.")
        if records:
            self._turn.send(
                self,
                self._node,
                worker,
                port or self.port,
                records if type(records) is list else list(records),
            )

    def forward(self, records: Sequence[Any], port: str | None = None) -> None:
        port = port or (self.port if self.port in self.emitted else None)
        self._output(port)
        if records:
            self._turn.forward(self._node, port or next(iter(self.emitted)), list(records))

    def discard_output(self) -> None:
        for records in self.emitted.values():
            records.clear()

    def fetch_timers(self, keys: list[Any]) -> None:
        self._turn.worker.expect_timers(keys)

    def next_keys(self, states: Mapping[Any, Any]) -> list[Any]:
        if self._turn.key_pass is None:
            raise UsageError("ctx.next_keys is for the hooks finish and rescale.")
        return self._turn.key_pass.next_keys(states)

    def reroute(self, groups: list[Worker], why: str) -> None:
        node, strategy = self._node, self._node.spec.strategy
        current = strategy.key_groups(node.deployment) if moves_groups(strategy) else None
        if current is None or self._turn.worker.node != node.spec.name:
            raise UsageError("ctx.reroute is for the workers of a strategy that has moves_groups.")
        if not isinstance(groups, KeyGroups) or (groups, groups.groups) != (
            current,
            current.groups,
        ):
            raise UsageError("ctx.reroute takes what `moved` of the node's KeyGroups gives.")
        deployment = stored.dumps(strategy.with_key_groups(node.deployment, groups))
        self._turn.supply.controller.reroute(node.spec.name, node.version, deployment, str(why))

    def note(self, text: str) -> None:
        self._turn.worker.counters.note(self._node.spec.name, str(text), verbs.now())

    def _output(self, port: str | None) -> list[Any]:
        records = self._only if port is None else self.emitted.get(port)
        if records is None:
            given = "port= is missing" if port is None else f"There is no output {port!r}"
            raise UsageError(f"{given}. The outputs are: {', '.join(self.emitted) or 'none'}.")
        return records

    def _own(self) -> WorkerState:
        if self._turn.worker.node != self._node.spec.name or not self._node.workers:
            raise UsageError("Timers need a strategy with workers, such as Keyed().")
        self._owner = self._turn.worker
        return self._owner

    def _timer_key(self, key: Any) -> Any:
        if key is NO_KEY and (key := getattr(self, "key", NO_KEY)) is NO_KEY:
            raise UsageError("The strategy has not set ctx.key, so the timer needs key=.")
        return key
