"""What an operation's callbacks and a strategy's hooks can do."""

import functools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.connectors.source import Place
from anabranch.flows.strategy import Worker
from anabranch.flows.supply import Deployed
from anabranch.flows.watermarks import NEVER
from anabranch.flows.workflow import SIDE_PORTS
from anabranch.vats import verbs
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread

if TYPE_CHECKING:
    from anabranch.flows.turn import Turn
    from anabranch.flows.worker import WorkerVat

_NO_KEY: Any = object()


class Context:
    """The `ctx` of callbacks, and of every hook but `deploy`. It lasts for one hook."""

    __slots__ = ("_emitted", "_node", "_only", "_turn", "deployment", "key", "operation", "port")
    key: Any
    """The key whose state a callback was given. It is unset unless the strategy sets it."""

    def __init__(self, turn: "Turn", node: Deployed, port: str | None) -> None:
        step = node.step
        self.port = port
        """The port of the batch."""
        self.operation: Any = step.operation.on(port) if port in step.inputs else step.operation
        self.deployment: Any = node.deployment
        self._turn, self._node = turn, node
        self._emitted: dict[str, list[Any]] = {port: [] for port in step.operation.outputs}
        main = [records for port, records in self._emitted.items() if port not in SIDE_PORTS]
        self._only: Any = main[0] if len(main) == 1 else None

    # For operations

    def emit(self, record: Any, port: str | None = None) -> None:
        """Output a record. It is passed on after the batch, so do not change it meanwhile."""
        if port is None and self._only is not None:
            self._only.append(record)
        else:
            self._output(port).append(record)

    def emit_all(self, records: Iterable[Any], port: str | None = None) -> None:
        self._output(port).extend(records)

    def set_timer(self, seconds: float, key: Any = _NO_KEY) -> None:
        """Have `on_timer` called for the current key, or another. It replaces the key's last."""
        due = verbs.now() + require_seconds("seconds", seconds)
        self._own().alarms.set(self._timer_key(key), due)

    def cancel_timer(self, key: Any = _NO_KEY) -> None:
        self._own().alarms.due.pop(self._timer_key(key), None)

    @property
    def watermark(self) -> float:
        """No record of an earlier time is still to come, unless it is late."""
        return self._own().watermark

    def wake_at(self, time: float, key: Any = _NO_KEY, *, flush: bool = True) -> None:
        """Have `on_watermark` called for the key once the watermark reaches `time`, or at an
        earlier time that was asked for. With `flush`, the end of input brings it that far."""
        worker, key = self._own(), self._timer_key(key)
        if time < worker.deadlines.due.get(key, math.inf):
            worker.deadlines.set(key, time)
        if flush and time > worker.last_deadline:
            worker.last_deadline = time

    def late(self, records: list[Any]) -> None:
        """Count records as late, and pass them to the port "late", or else to the log."""
        step, tally = self._node.step, self._turn.worker.tally
        before = tally.counts.get((step.name, "late"), 0)
        tally.add(step.name, "late", len(records))
        if "late" in step.links:
            self._turn.forward(self._node, "late", records)
        elif not before or len(str(before)) < len(str(before + len(records))):
            text = f"A worker has dropped {before + len(records):,} late records at the {step}"
            advice = "Raise lateness=, or keep them with late=."
            thread.scope.notify(logging.WARNING, f"{text}, such as {show(records[0])}. {advice}")

    def stamp(self, times: list[float]) -> list[int]:
        """For an operation with `timing`: note its batch's times. Give the indexes of the late."""
        turn, step = self._turn, self._node.step
        if not times or step.operation.timing is None:
            return []
        lateness = step.operation.timing.lateness
        mark, late = (step.name, turn.origin), list[int]()
        newest, most = turn.worker.newest.get(mark, NEVER), max(times)
        if step.in_order and turn.origin is not None and min(times) < max(newest, most) - lateness:
            newests = accumulate(times, max, initial=newest)
            late = [
                n
                for n, (t, top) in enumerate(zip(times, newests, strict=False))
                if t < top - lateness
            ]
        turn.worker.newest[mark] = max(newest, most)
        turn.times[mark] = max(turn.times.get(mark, NEVER), most)
        return late

    def place(self, index: int, record: Any) -> Place | None:
        """Say where a record of the batch came from, if it is straight from a source."""
        read = self._turn.read
        return (
            read.locate(index)
            if read.records[index : index + 1] and read.records[index] is record
            else None
        )

    def then(self, promise: Promise[Any], payload: Any) -> None:
        """Have `resume(payload, value, ctx)` called when the promise resolves, in the order of
        these calls. Until then the batch counts as in flight."""
        turn, name = self._turn, self._node.step.name
        ready = verbs.gather([promise, turn.worker.awaiting.get(name)])
        resume = functools.partial(turn.worker._resume, name, turn.origin, payload)
        turn.promises.append(verbs.when(ready, resume, resume))
        turn.worker.awaiting[name] = verbs.when(ready, bool, bool)

    def explain_error(self) -> None:
        """Say that the error being raised has its own note of the record."""
        self._turn.culprit = []

    def enough(self) -> None:
        """End the sources that lead to this node, as though they had run out."""
        self._turn.satisfied = True
        self._turn.supply.controller.enough(self._node.step.name)

    # For strategies

    @property
    def workers(self) -> int:
        return self._node.count

    @property
    def worker(self) -> Worker:
        """The worker whose turn this is. In `deliver` it is the sender, of any node."""
        return self._turn.worker.identity

    @property
    def local(self) -> dict[Any, Any]:
        """This sender's own routing state for the node. It is saved whole, so keep it small."""
        generation, local = self._turn.worker.local.get(self._node.step.name, (None, {}))
        if generation != self._node.generation:
            local = {}
            self._turn.worker.local[self._node.step.name] = self._node.generation, local
        return local

    @property
    def timers(self) -> Mapping[Any, float]:
        """When each of this worker's timers is due, by `ab.now()`."""
        return self._own().alarms.due

    @property
    def deadlines(self) -> Mapping[Any, float]:
        """The watermark at which each of this worker's keys is to be woken."""
        return self._own().deadlines.due

    @property
    def last_deadline(self) -> float:
        """The watermark to which the end of input would bring this worker."""
        return self._own().last_deadline

    def send(self, worker: Worker, records: Sequence[Any], port: str | None = None) -> None:
        """Copy records to one of the node's workers. Their port stays, or takes any name."""
        if not isinstance(worker, Worker) or worker.number not in self._node.workers:
            raise UsageError(f"ctx.send takes a worker of ctx.deployment, not {worker!r:.60}.")
        if not isinstance(records, list | tuple):
            raise UsageError(f"ctx.send takes a list of records, not {records!r:.60}.")
        if records:
            self._turn.send(
                self._node,
                worker,
                port or self.port,
                records if type(records) is list else list(records),
            )

    def forward(self, records: Sequence[Any], port: str | None = None) -> None:
        """Pass records out of the node, past the `output` hook. The port is one of its outputs."""
        port = port or (self.port if self.port in self._emitted else None)
        self._output(port)
        if records:
            self._turn.forward(self._node, port or next(iter(self._emitted)), list(records))

    def discard_output(self) -> None:
        """Drop what the operation has emitted in this hook."""
        for records in self._emitted.values():
            records.clear()

    def _output(self, port: str | None) -> list[Any]:
        records = self._only if port is None else self._emitted.get(port)
        if records is None:
            given = "port= is missing" if port is None else f"There is no output {port!r}"
            raise UsageError(f"{given}. The outputs are: {', '.join(self._emitted) or 'none'}.")
        return records

    def _own(self) -> "WorkerVat":
        if self._turn.worker.node != self._node.step.name or not self._node.workers:
            raise UsageError("Timers need a strategy with workers, such as Keyed().")
        return self._turn.worker

    def _timer_key(self, key: Any) -> Any:
        if key is _NO_KEY and (key := getattr(self, "key", _NO_KEY)) is _NO_KEY:
            raise UsageError("The strategy has not set ctx.key, so the timer needs key=.")
        return key


def show(record: object) -> str:
    try:
        return f"{record!r:.300}"
    except Exception:
        return f"a {type(record).__name__}"
