"""Run hooks in a worker's turn, and carry what they emit to the next nodes."""

import pickle
import traceback
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

from anabranch.base.errors import MessageTooLargeError
from anabranch.base.usercode import is_ours
from anabranch.connectors.source import Batch as Read
from anabranch.flows.context import Context, show
from anabranch.flows.outbox import Sender
from anabranch.flows.strategy import Batch, Strategy, Worker
from anabranch.flows.supply import Deployed, Supply
from anabranch.flows.watermarks import Times
from anabranch.flows.workflow import SIDE_PORTS
from anabranch.vats import verbs
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread

if TYPE_CHECKING:
    from anabranch.flows.worker import WorkerVat

_LARGEST_BATCH = 5000


class Turn:
    """Collects a promise for each thing that it sends. When all resolve, its work is done, through
    to the sinks: that is what throttles sources, and what drains a node."""

    def __init__(self, worker: "WorkerVat", supply: Supply) -> None:
        self.worker, self.supply = worker, supply
        self.promises: list[Promise[Any]] = []
        self.culprit: list[Any] | None = None
        """After an error: the record at fault, if one was found."""
        self.origin: Hashable = None
        """The (reader, track) that its records stem from."""
        self.read = Read([])
        self.times: Times = {}
        self.satisfied = False

    def run(self, node: Deployed, port: str | None, hook: Callable[..., Any], *args: Any) -> Any:
        """Call a hook, and then pass on what it emitted."""
        strategy = node.step.strategy
        try:
            result = hook(ctx := Context(self, node, port), *args)
            for output, records in ctx._emitted.items():
                for start in range(0, len(records), _LARGEST_BATCH):
                    piece = (
                        records[start : start + _LARGEST_BATCH]
                        if len(records) > _LARGEST_BATCH
                        else records
                    )
                    if type(strategy).output is Strategy.output:
                        self.forward(node, output, piece)
                    else:
                        self.run(node, output, strategy.output, Batch(piece, output))
        except Exception as error:
            if self.culprit is None:
                self.culprit = _record_in(error)
                lines = [f"  record: {show(record)}" for record in self.culprit]
                error.add_note("\n".join([f"In the {node.step}", *lines]))
            raise
        return result

    def deliver(self, node: Deployed, port: str, records: list[Any]) -> None:
        self.worker.tally.enter(node.step, port, records)
        self.run(node, port, node.step.strategy.deliver, Batch(records, port))

    def forward(self, node: Deployed, port: str, records: list[Any]) -> None:
        step = node.step
        if isinstance(step.appender, Sender):
            self.promises += step.appender.send(records)
            self.worker.tally.add(step.name, "out", len(records))
            return
        if step.appender is not None:
            self.promises += self.worker.outbox(step.name).add(step.appender, records)
            return
        self.worker.tally.add(step.name, "out", 0 if port in SIDE_PORTS else len(records))
        links = step.links.get(port, ())
        # Copies come first, since a branch that runs in this turn may change its records.
        frozen = (
            thread.scope.dumps(records)
            if len(links) > 1 and any(map(is_mutable, records))
            else None
        )
        for index, (target, input) in enumerate(links):
            own = pickle.loads(frozen) if frozen and index else records
            self.deliver(self.supply.nodes[target], input, own)

    def send(self, node: Deployed, worker: Worker, port: str | None, records: list[Any]) -> None:
        if len(records) <= _LARGEST_BATCH:
            try:
                receiver = node.workers[worker.number]
                self.promises.append(receiver.process(port, records, self.origin))
                self.worker.tally.add(node.step.name, "sent", len(records))
                return
            except MessageTooLargeError:
                if len(records) == 1:
                    raise
        half = len(records) // 2
        self.send(node, worker, port, records[:half])
        self.send(node, worker, port, records[half:])

    def done(self) -> Promise[Any] | None:
        """Its value holds the times that were stamped on the way."""
        if self.times or len(self.promises) > 1:
            return verbs.gather([*self.promises, self.times] if self.times else self.promises)
        return next(iter(self.promises), None)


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
