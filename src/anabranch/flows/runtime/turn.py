"""Run hooks in a worker's turn, and carry what they emit to the next nodes."""

import functools
import logging
import math
import pickle
import traceback
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from anabranch.base.checks import require_seconds
from anabranch.base.chunks import send_in_pieces
from anabranch.base.errors import UsageError
from anabranch.base.seconds import plus
from anabranch.base.usercode import is_ours
from anabranch.connectors.diverting import write_good_records
from anabranch.connectors.sink import Appender
from anabranch.connectors.source import Place, SourceBatch
from anabranch.flows.context import NO_KEY, Batch, Context, Worker
from anabranch.flows.nodes import SIDE_PORTS
from anabranch.flows.runtime.outbox import Sender, refused_entry
from anabranch.flows.runtime.state import WorkerState
from anabranch.flows.runtime.supply import DeployedNode, JobCode
from anabranch.flows.runtime.watermarks import Times
from anabranch.flows.strategy import Strategy
from anabranch.flows.timing import NEVER
from anabranch.vats import verbs
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread

_LARGEST_BATCH = 5000


class Turn:
    """Collects a promise for each thing that it sends. When all resolve, its work is done, through
    to the sinks: that is what throttles sources, and what drains a node."""

    def __init__(self, worker: WorkerState, supply: JobCode) -> None:
        self.worker, self.supply = worker, supply
        self.promises: list[Promise[Any]] = []
        self.culprit: list[Any] | None = None
        """After an error: the record at fault, if one was found."""
        self.origin: Hashable = None
        """The (reader, track) that its records stem from."""
        self.read = SourceBatch([])
        self.times: Times = {}
        self.satisfied = False

    def run(
        self, node: DeployedNode, port: str | None, hook: Callable[..., Any], *args: Any
    ) -> Any:
        """Call a hook, and then pass on what it emitted."""
        strategy = node.spec.strategy
        try:
            result = hook(ctx := _TurnContext(self, node, port), *args)
            for output, records in ctx.emitted.items():
                for piece in _batches(records):
                    if type(strategy).output is Strategy.output:
                        self.forward(node, output, piece)
                    else:
                        self.run(node, output, strategy.output, Batch(piece, output))
        except Exception as error:
            if self.culprit is None:
                self.culprit = _record_in(error)
                lines = [f"  record: {show(record)}" for record in self.culprit]
                error.add_note("\n".join([f"In the {node.spec}", *lines]))
            raise
        return result

    def deliver(self, node: DeployedNode, port: str, records: list[Any]) -> None:
        self.worker.counters.enter(node.spec, port, records)
        self.run(node, port, node.spec.strategy.deliver, Batch(records, port))

    def forward(self, node: DeployedNode, port: str, records: list[Any]) -> None:
        spec = node.spec
        if isinstance(spec.appender, Sender):
            self.promises += spec.appender.send(records)
            self.worker.counters.add(spec.name, "out", len(records))
            return
        if spec.appender is not None:
            self._write(node, spec.appender, records)
            return
        self.worker.counters.add(spec.name, "out", 0 if port in SIDE_PORTS else len(records))
        self._follow_links(spec.links.get(port, ()), records)

    def _write(self, node: DeployedNode, appender: Appender[Any], records: list[Any]) -> None:
        outbox = self.worker.outbox(node.spec.name)
        if "diverted" not in node.spec.links:
            self.promises += outbox.add(appender, records)
            return
        entries: list[dict[str, Any]] = []
        write_good_records(
            lambda batch: self.promises.extend(outbox.add(appender, batch)),
            records,
            lambda record, error: entries.append(refused_entry(node.spec, error, record)),
        )
        if entries:
            self.divert(node, entries)

    def divert(self, sink: DeployedNode, entries: list[dict[str, Any]]) -> None:
        self._follow_links(sink.spec.links["diverted"], entries)

    def _follow_links(self, links: Sequence[tuple[str, str]], records: list[Any]) -> None:
        # Copies come first, since a branch that runs in this turn may change its records.
        frozen = (
            thread.scope.dumps(records)
            if len(links) > 1 and any(map(is_mutable, records))
            else None
        )
        for index, (target, input) in enumerate(links):
            own = pickle.loads(frozen) if frozen and index else records
            self.deliver(self.supply.nodes[target], input, own)

    def send(
        self, node: DeployedNode, worker: Worker, port: str | None, records: list[Any]
    ) -> None:
        receiver = node.workers[worker.number]

        def process(piece: list[Any]) -> Promise[Any]:
            return receiver.process(port, piece, self.origin)

        for batch in _batches(records):
            self.promises += send_in_pieces(batch, process)
        self.worker.counters.add(node.spec.name, "sent", len(records))

    def done(self) -> Promise[Any] | None:
        """Its value holds the times that were stamped on the way."""
        if self.times or len(self.promises) > 1:
            return verbs.gather([*self.promises, self.times] if self.times else self.promises)
        return next(iter(self.promises), None)


class _TurnContext(Context):
    __slots__ = ("_node", "_only", "_turn", "emitted")

    def __init__(self, turn: Turn, node: DeployedNode, port: str | None) -> None:
        spec = node.spec
        self.port = port
        self.operation = spec.operation.on(port) if port in spec.inputs else spec.operation
        self.deployment = node.deployment
        self._turn, self._node = turn, node
        self.emitted: dict[str, list[Any]] = {port: [] for port in spec.operation.outputs}
        main = [records for port, records in self.emitted.items() if port not in SIDE_PORTS]
        self._only: Any = main[0] if len(main) == 1 else None

    # For operations

    def emit(self, record: Any, port: str | None = None) -> None:
        if port is None and self._only is not None:
            self._only.append(record)
        else:
            self._output(port).append(record)

    def emit_all(self, records: Iterable[Any], port: str | None = None) -> None:
        self._output(port).extend(records)

    def set_timer(self, seconds: float, key: Any = NO_KEY) -> None:
        due = verbs.now() + require_seconds("seconds", seconds)
        self._own().timers.set(self._timer_key(key), due)

    def cancel_timer(self, key: Any = NO_KEY) -> None:
        self._own().timers.due.pop(self._timer_key(key), None)

    @property
    def watermark(self) -> float:
        return self._own().watermark

    def wake_at(self, time: float, key: Any = NO_KEY, *, flush: bool = True) -> None:
        worker, key = self._own(), self._timer_key(key)
        if time < worker.deadlines.due.get(key, math.inf):
            worker.deadlines.set(key, time)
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
            thread.scope.notify(logging.WARNING, f"{text}, such as {show(records[0])}. {advice}")

    def stamp(self, times: list[float]) -> list[int]:
        turn, spec = self._turn, self._node.spec
        if not times or spec.operation.timing is None:
            return []
        lateness = spec.operation.timing.lateness
        mark, late = (spec.name, turn.origin), list[int]()
        newest, most = turn.worker.newest.get(mark, NEVER), max(times)
        if spec.in_order and turn.origin is not None and min(times) < max(newest, most) - lateness:
            newests = accumulate(times, max, initial=newest)
            late = [
                n
                for n, (t, top) in enumerate(zip(times, newests, strict=False))
                if t < top - lateness and t < plus(top, -lateness)
            ]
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
        return self._own().timers.due

    @property
    def deadlines(self) -> Mapping[Any, float]:
        return self._own().deadlines.due

    @property
    def last_deadline(self) -> float:
        return self._own().last_deadline

    def send(self, worker: Worker, records: Sequence[Any], port: str | None = None) -> None:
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
        port = port or (self.port if self.port in self.emitted else None)
        self._output(port)
        if records:
            self._turn.forward(self._node, port or next(iter(self.emitted)), list(records))

    def discard_output(self) -> None:
        for records in self.emitted.values():
            records.clear()

    def _output(self, port: str | None) -> list[Any]:
        records = self._only if port is None else self.emitted.get(port)
        if records is None:
            given = "port= is missing" if port is None else f"There is no output {port!r}"
            raise UsageError(f"{given}. The outputs are: {', '.join(self.emitted) or 'none'}.")
        return records

    def _own(self) -> WorkerState:
        if self._turn.worker.node != self._node.spec.name or not self._node.workers:
            raise UsageError("Timers need a strategy with workers, such as Keyed().")
        return self._turn.worker

    def _timer_key(self, key: Any) -> Any:
        if key is NO_KEY and (key := getattr(self, "key", NO_KEY)) is NO_KEY:
            raise UsageError("The strategy has not set ctx.key, so the timer needs key=.")
        return key


def show(record: object) -> str:
    try:
        return f"{record!r:.300}"
    except Exception:
        return f"a {type(record).__name__}"


def _batches(records: list[Any]) -> list[list[Any]]:
    if len(records) <= _LARGEST_BATCH:
        return [records] if records else []
    return [records[n : n + _LARGEST_BATCH] for n in range(0, len(records), _LARGEST_BATCH)]


def _record_in(error: BaseException) -> list[Any]:
    """Find the record in the traceback, so that naming it costs nothing until it is needed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    for frame in frames:
        if "record" in frame.f_locals:
            return [frame.f_locals["record"]]
    for frame in frames:
        if not is_ours(frame.f_code.co_filename) and "ctx" in frame.f_locals:
            ctx = frame.f_locals["ctx"]
            return [_Key(ctx.key)] if hasattr(ctx, "key") else []
    return []


class _Key:
    def __init__(self, key: Any) -> None:
        self._key = key

    def __repr__(self) -> str:
        return f"none; the key is {self._key!r}"
