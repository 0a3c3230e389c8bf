"""Run hooks in a worker's turn, and carry what they emit to the next nodes."""

import functools
import math
import operator
import pickle
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from anabranch.base.sizes import KB
from anabranch.base.text import shown_record
from anabranch.connectors.diverting import write_good_records
from anabranch.connectors.sink import Appender
from anabranch.connectors.source import SourceBatch, sliced
from anabranch.flows.callbacks import is_paced
from anabranch.flows.context import Batch, Context, Worker
from anabranch.flows.nodes import SIDE_PORTS
from anabranch.flows.runtime.backlog import Backlog, FaithfulPickler, PutOff
from anabranch.flows.runtime.blame import record_in
from anabranch.flows.runtime.key_passes import KeyPass
from anabranch.flows.runtime.outbox import Sender
from anabranch.flows.runtime.pacing import Cost, Pace
from anabranch.flows.runtime.parcels import Parcel, pickled, why_unsendable
from anabranch.flows.runtime.places import as_data
from anabranch.flows.runtime.sink_effects import refused_entry
from anabranch.flows.runtime.state import WorkerState
from anabranch.flows.runtime.supply import DeployedNode, JobCode
from anabranch.flows.runtime.turn_context import TurnContext
from anabranch.flows.runtime.waiting import Pickles
from anabranch.flows.runtime.watermarks import Times, times_in
from anabranch.flows.shortcuts import COMBINED, PASSED_ON, Combiner, allows_shortcuts, combines
from anabranch.flows.strategy import Strategy
from anabranch.vats import verbs
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.core.records import Limits
from anabranch.vats.references import Promise
from anabranch.vats.scope import Pickler, thread

_LARGEST_BATCH = 5000
_UNKNOWN = Cost(seconds=1)
_SMALLEST_PIECE = 1000
_FEWEST_PUT_OFF = 100
_UNCOUNTED = 64
"""Output that is less than this part of the limit is not counted as in flight."""
_PARCEL_BYTES = 128 * KB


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
        self.lowest: Times | None = None
        """If it is wanted: the least time that was stamped, and was not late."""
        self.satisfied = False
        self.key_pass: KeyPass | None = None
        self._within_node: set[int] = set()
        """The `id` of each promise for work that is still to be done in the worker's own node."""
        host = thread.scope.host
        self.is_suspect: bool = host.is_suspect or worker.suspect_records > 0
        self.is_suspect |= worker.skip_request is not None
        """If so, each record gets a turn for each node, so that the one at fault can be named."""
        self._limits: Limits = host.limits
        self._now: float = host.clock.now()
        self._ticks: Callable[[], float] = host.clock.ticks
        self._ends_at = self._ticks() + host.limits.turn_seconds
        self._bytes_written, self._counted_seconds = 0, 0.0
        self._parcels: dict[tuple[str, int], Parcel] = {}
        self._combiners: dict[tuple[str, Hashable], Combiner] = {}

    # Running hooks

    def deliver(self, node: DeployedNode, port: str, records: list[Any]) -> None:
        spec = node.spec
        self.worker.counters.enter(spec, port, records, self._now)
        can_combine = combines(spec.operation, spec.strategy) and not self.is_suspect
        if not can_combine or self.worker.is_blocked(self._address(node, port)):
            self.take(node, "deliver", port, records)
            return
        if (spec.name, self.origin) not in self._combiners:
            combiner = spec.operation.combiner(self.ceiling(spec.name))
            self._combiners[spec.name, self.origin] = combiner
        self.timed(node, self._combiners[spec.name, self.origin].add, records)

    def ceiling(self, node: str) -> float:
        """The node's watermark will not pass this before it has had what this turn sends."""
        deployment, ceiling = self.worker.ceilings.get(node, (None, math.inf))
        return ceiling if deployment == self.supply.number else math.inf

    def take(self, node: DeployedNode, hook: str, port: str | None, records: list[Any]) -> None:
        """Give a batch to one of the strategy's hooks, now or after the node's backlog.

        `on_timer` and `on_watermark` go first, since a record could change what is due.
        """
        has_keys, address = hook not in ("deliver", "process"), self._address(node, port)
        must_wait = not has_keys and self.worker.is_blocked(address)
        may_fail = node.spec.runs_user_code or self.worker.skip_request is not None
        if must_wait or (self.is_suspect and records and may_fail):
            if self._put_off(node, hook, port, records, first=has_keys):
                return
            self._ends_at = math.inf
            while not has_keys and self._has_backlog(address):
                self.go_on(address, node, None)
        self._run_batch(node, hook, port, records)

    def go_on(self, address: str, node: DeployedNode, input: str | None) -> None:
        """Run the first batch of a backlog, which is now that of this node and input."""
        first = self.worker.backlogs[address].batches.pop(0)
        outer, before = (self.origin, self.read, self.times, self.is_suspect), len(self.promises)
        self.origin, self.read, self.times = first.origin, first.batch(), {}
        hook, port, records = first.hook, input or first.port, self.read.records
        must_split = self.is_suspect and not first.is_suspect
        self.is_suspect |= first.is_suspect
        if not (must_split and self._put_off(node, hook, port, records, first=True)):
            self._run_batch(node, hook, port, records)
        self.send_rest()
        times = verbs.when(verbs.gather([*self.promises[before:], self.times]), times_in)
        verbs.when(times, first.resolver.resolve, first.resolver.reject)
        self.origin, self.read, self.times, self.is_suspect = outer

    def run(
        self,
        node: DeployedNode,
        port: str | None,
        hook: Callable[..., Any],
        *args: Any,
        pace: Pace | None = None,
    ) -> Any:
        """Call a hook, and then pass on what it emitted."""
        strategy = node.spec.strategy
        try:
            ctx = TurnContext(self, node, port, pace)
            result = self.timed(node, hook, ctx, *args)
            promises, size = len(self.promises), self._bytes_sent()
            for output, records in ctx.emitted.items():
                for piece in _batches(records):
                    if type(strategy).output is Strategy.output:
                        self.forward(node, output, piece)
                    else:
                        self.run(node, output, strategy.output, Batch(piece, output))
        except Exception as error:
            if self.culprit is None:
                self._blame(error, node)
            raise
        size = self._bytes_sent() - size
        if pace or node.spec.source:
            self.count_in_flight(self._address(node, port), size, self.promises[promises:])
        return result

    def timed(self, node: DeployedNode, function: Callable[..., Any], *args: Any) -> Any:
        """Count the call's time as the node's, less that of later nodes which it runs."""
        name, start, before = node.spec.name, self._ticks(), self._counted_seconds
        outer, thread.step = thread.step, name
        try:
            return function(*args)
        finally:
            seconds = self._ticks() - start - (self._counted_seconds - before)
            thread.step, self._counted_seconds = outer, self._counted_seconds + seconds
            self.worker.counters.add(name, "microseconds", int(seconds * 1e6))

    def done(self) -> Promise[Any] | None:
        """Its value holds the times that were stamped on the way."""
        if self.times or len(self.promises) > 1:
            return verbs.gather([*self.promises, self.times] if self.times else self.promises)
        return next(iter(self.promises), None)

    def output(self) -> list[Promise[Any]]:
        """Give the promises for what has left the worker's own node."""
        return [promise for promise in self.promises if id(promise) not in self._within_node]

    def _run_batch(
        self, node: DeployedNode, hook: str, port: str | None, records: list[Any]
    ) -> None:
        """Run it in slices, and put off what the turn has no room for."""
        function, worker, read = getattr(node.spec.strategy, hook), self.worker, self.read
        if hook == "process" and port is not None:
            given, records = records, worker.without_moved(self, node, port, records)
            if not records and (given or port in (COMBINED, PASSED_ON)):
                return
        may_stop, start = is_paced(function, node.spec.operation), 0
        most = worker.most_records() if may_stop and hook != "deliver" else None
        piece = records if most is None or len(records) <= most else records[:most]
        while True:
            usual, size = node.costs.get(hook, _UNKNOWN), self._bytes_sent()
            pace = Pace(self._ticks, len(piece), usual, self._limits) if may_stop else None
            batch = piece if port is None else Batch(piece, port)
            if hook == "deliver":
                self.run(node, port, function, batch, pace=pace)
            else:
                role = worker.identity.role
                state = self.run(node, port, function, batch, worker.state, role, pace=pace)
                worker.state = worker.state if state is None else state
            if pace is None or not records:
                break
            node.costs[hook] = pace.cost(self._bytes_sent() - size)
            if (start := start + pace.taken) >= len(records):
                break
            piece = records[start : start + pace.taken * max(2, _SMALLEST_PIECE // pace.taken)][
                :most
            ]
            self.read = sliced(read, start, len(records))
            is_full = self._ticks() >= self._ends_at or thread.scope.host.has_used_its_memory
            is_full = is_full or self._has_too_much(self._address(node, port))
            if is_full and self._ends_at < math.inf:
                if self._put_off(node, hook, port, records[start:], first=True):
                    break
                self._ends_at = math.inf
        self.read = read

    def _blame(self, error: Exception, node: DeployedNode) -> None:
        self.culprit = record_in(error)
        lines = [f"  record: {shown_record(record)}" for record in self.culprit]
        error.add_note("\n".join([f"In the {node.spec}", *lines]))
        culprits = list(map(id, self.culprit))
        index = next((n for n, x in enumerate(self.read.records) if id(x) in culprits), None)
        if index is not None and (place := self.read.locate(index)):
            error.add_note(f"  from: {place}")

    def send_rest(self) -> None:
        """Send what was held back to be combined, or to share a message. Call it last."""

        def send(ctx: Context, combiner: Combiner) -> None:
            for port, records in zip(("in", COMBINED), combiner.finish(ctx), strict=True):
                for piece in _batches(records):
                    self.take(node, "deliver", port, piece)

        origin = self.origin
        while self._combiners:
            name, self.origin = key = next(iter(self._combiners))
            self.run(node := self.supply.nodes[name], "in", send, self._combiners.pop(key))
        self.origin = origin
        for address in list(self._parcels):
            self._post_parcel(*address)

    # Putting batches off

    def _put_off(
        self, node: DeployedNode, hook: str, port: str | None, records: list[Any], *, first: bool
    ) -> bool:
        """Give False if the records cannot be stored, and so must run in this turn."""
        size = 1 if self.is_suspect else _LARGEST_BATCH
        if hook != "deliver" and (most := self.worker.most_records()) is not None:
            size = min(size, max(_FEWEST_PUT_OFF, 4 * most))  # or the rest is pickled at each turn
        read = self.read.records
        is_read = len(records) == len(read) and all(map(operator.is_, records, read))
        batch = as_data(self.read)._replace(records=records) if is_read else SourceBatch(records)
        pieces = []
        for start in range(0, len(records) or 1, size):
            piece = as_data(sliced(batch, start, size))
            pickler = FaithfulPickler() if hook == "deliver" else Pickler()
            try:
                pickler.dump(piece.records)
            except Exception:
                return False
            pieces.append((pickler.file.getvalue(), piece.locate))
        added = []
        for data, locate in pieces:
            promise, resolver = verbs.promise()
            self.promises.append(promise)
            if node.spec.name == self.worker.node:
                self._within_node.add(id(promise))
            places = thread.scope.dumps(locate)
            added.append(PutOff(hook, port, self.origin, data, places, resolver, self.is_suspect))
        batches = self._backlog(address := self._address(node, port)).batches
        if first:
            batches[:0] = added
        else:
            batches.extend(added)
        self._bytes_written += sum(len(data) for data, _ in pieces)
        self.worker.call_backlog(address)
        return True

    def _address(self, node: DeployedNode, port: str | None) -> str:
        if node.spec.name == self.worker.node:
            return self.worker.node
        return node.addresses.get(port or "") or next(iter(node.addresses.values()))

    def _backlog(self, address: str) -> Backlog:
        if address not in self.worker.backlogs:
            self.worker.backlogs[address] = Backlog()
        return self.worker.backlogs[address]

    def _has_backlog(self, address: str) -> bool:
        backlog = self.worker.backlogs.get(address)
        return backlog is not None and len(backlog.batches) > 0

    def _has_too_much(self, address: str) -> bool:
        backlog = self.worker.backlogs.get(address)
        return backlog is not None and backlog.bytes_in_flight > self._limits.step_bytes

    def _bytes_sent(self) -> int:
        return int(thread.scope.bytes_sent) + self._bytes_written

    def count_in_flight(self, address: str, size: int, promises: list[Promise[Any]]) -> None:
        if size > self._limits.step_bytes // _UNCOUNTED:
            self._backlog(address).bytes_in_flight += size
            landed = functools.partial(self.worker.bytes_landed, address, size)
            verbs.when(verbs.gather(promises), landed, landed)

    # Passing records on

    def forward(self, node: DeployedNode, port: str, records: list[Any]) -> None:
        spec = node.spec
        if isinstance(spec.appender, Sender):
            self.hand_over(spec.name, spec.appender, records)
            return
        if spec.appender is not None:
            self._write(node, spec.appender, records)
            return
        self.worker.counters.add(spec.name, "out", 0 if port in SIDE_PORTS else len(records))
        self._follow_links(spec.links.get(port, ()), records)

    def hand_over(self, sink: str, sender: Sender, records: list[Any]) -> None:
        self.promises += sender.send(records)
        self.worker.counters.add(sink, "out", len(records))

    def _write(self, node: DeployedNode, appender: Appender[Any], records: list[Any]) -> None:
        outbox = self.worker.outbox(node.spec.name)

        def write(batch: Sequence[Any]) -> None:
            self.append(node.spec.name, outbox.encode(appender, batch), len(batch))

        if "diverted" not in node.spec.links:
            write(records)
            return
        entries: list[dict[str, Any]] = []
        write_good_records(
            write,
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
        self, ctx: Context, node: DeployedNode, worker: Worker, port: str | None, records: list[Any]
    ) -> None:
        for batch in _batches(records):
            for piece, data in pickled(batch):
                if data is None:
                    self._refuse(ctx, node, port, piece[0])
                    continue
                parcel = self._parcel(node, worker, port)
                parcel.pickles.append(data)
                parcel.count, parcel.size = parcel.count + len(piece), parcel.size + len(data)
                is_full = parcel.count > _LARGEST_BATCH // 2 or parcel.size > _PARCEL_BYTES
                if is_full or not allows_shortcuts(node.spec.strategy):
                    self._post_parcel(node.spec.name, worker.number)

    def _parcel(self, node: DeployedNode, worker: Worker, port: str | None) -> Parcel:
        address = node.spec.name, worker.number
        parcel = self._parcels.get(address)
        if parcel is not None and (parcel.port, parcel.origin) != (port, self.origin):
            self._post_parcel(*address)
        if address not in self._parcels:
            self._parcels[address] = Parcel(port, self.origin)
        return self._parcels[address]

    def _post_parcel(self, node: str, worker: int) -> None:
        parcel = self._parcels.pop((node, worker))
        self.post(node, worker, parcel.port, tuple(parcel.pickles), parcel.origin, parcel.count)

    def post(
        self, node: str, worker: int, port: str | None, data: Pickles, origin: Hashable, count: int
    ) -> None:
        """Send pickled records to a worker."""
        receiver = self.supply.nodes[node].workers[worker]
        self.promises.append(self.worker.call(node, receiver, "process", port, data, origin))
        if node == self.worker.node:
            self._within_node.add(id(self.promises[-1]))
        self.worker.counters.add(node, "sent", count)

    def append(self, sink: str, data: bytes, count: int) -> None:
        """Queue encoded records for a sink."""
        self.promises += self.worker.outbox(sink).add(data, count)
        self._bytes_written += len(data)

    def _refuse(self, ctx: Context, node: DeployedNode, port: str | None, record: Any) -> None:
        """Divert a record that cannot be sent, if the node has somewhere to. Otherwise raise."""
        spec, error = node.spec, why_unsendable(record)
        if spec.appender and "diverted" in spec.links:
            self.divert(node, [refused_entry(spec, error, record)])
        elif spec.on_unsendable and port in spec.inputs:
            spec.on_unsendable(record, error, ctx)
        else:
            raise error


def _batches(records: list[Any]) -> list[list[Any]]:
    if len(records) <= _LARGEST_BATCH:
        return [records] if records else []
    return [records[n : n + _LARGEST_BATCH] for n in range(0, len(records), _LARGEST_BATCH)]
