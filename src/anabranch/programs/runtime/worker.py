"""The vat of one worker: a share of each partitioned field, and a replica of each partial one.

A call's answer comes back along the hops that it took, so the worker on which it started knows
when it is done. Batches from streams wait in a queue, and are worked off a slice to each commit,
so that a query never stands behind them.
"""

from collections import Counter
from collections.abc import Container, Mapping
from functools import partial
from typing import Any

from anabranch.base.keys import stable_hashes
from anabranch.base.stored import HasOldFields, MissingCode
from anabranch.programs.elements import Element, Partitioned, tracked, untracked
from anabranch.programs.runtime.batches import (
    answer_batch,
    calls_failed,
    calls_in,
    flatten_outcomes,
    only_outcome,
)
from anabranch.programs.runtime.executor import CallProgress, Executor, WorkerShare
from anabranch.programs.runtime.frames import pack, unpack
from anabranch.programs.runtime.loading import LoadedMethod, ProgramCode, RouteStamp, supply_name
from anabranch.programs.runtime.transactions import shards
from anabranch.programs.runtime.transactions.gate import Gate
from anabranch.vats import verbs
from anabranch.vats.bulk import CallOutcome, call_all
from anabranch.vats.containers import LargeDict, List
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_SLICE_SECONDS, _SLICE_SECONDS_WITH_QUERIES = 0.05, 0.008
_MOVED_AT_ONCE, _MESSAGE_BYTES = 2000, 1 << 22
Outcomes = list[CallOutcome] | Promise[list[CallOutcome]]


class ProgramWorker(HasOldFields):
    _calls_never_given_up = ("close_gate", "write_entries", "open_gate", "released")
    """Without one of these, half of a transaction would stay, or calls would wait for ever."""
    _gate: Gate | None = None

    def __init__(self, service: str, index: int) -> None:
        self._service, self._own = service, WorkerShare(index)
        self._peers: list[Ref[Any]] = []
        self._open: Counter[tuple[str, int]] = Counter()
        """Batches that started here and are on their way, by (method, version)."""
        self._queue: List[tuple[str, RouteStamp, bytes, bool, Ref[Any]]] = List()
        self._done, self._answers = 0, list[Any]()
        """How many calls of the first batch in the queue have run, and their outcomes."""
        self._chunk = 1
        """How many calls to run between two looks at the clock."""
        self._asked_at = 0.0
        """When a query last came while batches were queued."""
        self._idle_waiters: list[Ref[Any]] = []
        self._running: tuple[ProgramCode, Executor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_running": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        supplied(supply_name(self._service))  # if the code is missing, the vat sleeps now

    def _code(self) -> ProgramCode:
        code: ProgramCode = supplied(supply_name(self._service))
        return code

    def _executor(self) -> Executor:
        supply: ProgramCode = supplied(supply_name(self._service))
        if self._running is None or self._running[0] is not supply:
            self._running = supply, Executor(supply.graph, self._own)
            if self._peers:  # calls that were waiting may run in new code before `set_up` comes
                self._add_fields(supply.graph.elements, known=())
        return self._running[1]

    # Calls

    def call(self, name: str, stamp: RouteStamp, args: Any, kwargs: Any) -> Any:
        if self._gate and self._gate.guards(name, self._executor().code.graph):
            return self._gate.hold(name, stamp, args, kwargs)
        return self.start_call(name, stamp, args, kwargs)

    def start_call(self, name: str, stamp: RouteStamp, args: Any, kwargs: Any) -> Any:
        if len(self._queue):
            self._asked_at = verbs.now()
        outcomes = self._start(name, stamp, [args], kwargs, True)
        return (
            verbs.when(outcomes, only_outcome)
            if isinstance(outcomes, Promise)
            else only_outcome(outcomes)
        )

    def feed(
        self, name: str, stamp: RouteStamp, calls: bytes, wanted: bool
    ) -> Promise[list[CallOutcome]]:
        """Answer with the failures, and if they are `wanted`, with the results."""
        done, resolver = verbs.promise()
        self._queue.append((name, stamp, calls, wanted, resolver))
        if len(self._queue) == 1:
            self._work_later()
        return done

    def hop(self, name: str, clock: int, frames: list[bytes], wanted: bool) -> Outcomes:
        executor, progress = self._arrive(clock), CallProgress()
        method = executor.code[name]
        for frame in frames:
            executor.advance(method, unpack(method, frame), wanted, progress)
        return self._send(method, progress, wanted)

    def part(self, name: str, clock: int, task: int, arguments: tuple[Any, ...]) -> Any:
        executor = self._arrive(clock)
        if len(self._queue):
            self._asked_at = verbs.now()
        try:
            return executor.part(executor.code[name], task, arguments)
        except Exception as error:
            raise executor.code[name].failure(error).exception(thread.scope) from None

    def _arrive(self, clock: int) -> Executor:
        self._own.clock = max(self._own.clock, clock)
        return self._executor()

    def _start(
        self, name: str, stamp: RouteStamp, calls: Any, kwargs: Any, wanted: bool
    ) -> Outcomes:
        executor = self._executor()
        method = executor.code[name]
        if method.is_atomic:  # it was not when these calls were sent
            controller: Ref[Any] = Ref(thread.scope.home, self._code().controller)
            return call_all(controller.call, [(name, x, kwargs) for x in calls], True, wanted)
        routed = method.routed(stamp, self._own.count)
        progress = executor.start(method, calls, kwargs, routed, wanted)
        outcomes = self._send(method, progress, wanted)
        if not isinstance(outcomes, Promise):
            return outcomes
        which = name, method.method.version
        self._open[which] += 1
        return verbs.when(outcomes, partial(self._ended, which))

    def _ended(self, which: tuple[str, int], outcomes: list[CallOutcome]) -> list[CallOutcome]:
        self._open -= Counter([which])
        self._answer_if_quiet()
        self._answer_if_idle()
        return outcomes

    def _send(self, method: LoadedMethod, progress: CallProgress, wanted: bool) -> Outcomes:
        """The promise is never broken: a turn that cannot be committed fails its calls."""
        name, clock, later = method.method.name, self._own.clock, list[Promise[Any]]()
        for worker, leaving in progress.leaving.items():
            size = max(1, len(leaving) * _MESSAGE_BYTES // sum(len(data) for _, data in leaving))
            for start in range(0, len(leaving), size):
                calls, frames = zip(*leaving[start : start + size], strict=True)
                sent = self._peers[worker].hop(name, clock, frames, wanted)
                later.append(verbs.when(sent, None, partial(calls_failed, calls)))
        for frame in progress.gathering:
            task = method.tasks[frame.task]
            assert task.gather is not None
            try:
                then = partial(self._gathered, name, pack(method, frame), wanted)
            except Exception as error:
                progress.outcomes += calls_failed([frame.call], error)
                continue
            given = dict(zip(task.live, frame.variables, strict=True))
            arguments = tuple(map(given.__getitem__, task.gather.arguments))
            parts = verbs.gather(
                peer.part(name, clock, frame.task, arguments) for peer in self._peers
            )
            later.append(
                verbs.when(verbs.when(parts, then), None, partial(calls_failed, [frame.call]))
            )
        if not later:
            return progress.outcomes
        if len(later) == 1 and not progress.outcomes:
            return later[0]
        return verbs.when(verbs.gather([progress.outcomes, *later]), flatten_outcomes)

    def _gathered(self, name: str, frame: bytes, wanted: bool, parts: list[Any]) -> Outcomes:
        executor, progress = self._executor(), CallProgress()
        method = executor.code[name]
        resumed = executor.resume(method, unpack(method, frame), parts)
        executor.advance(method, resumed, wanted, progress)
        return self._send(method, progress, wanted)

    # The queue

    def _work_later(self, careful: bool = False) -> None:
        verbs.when(verbs.after(0, self._work, careful), None, partial(self._slice_failed, careful))

    def _work(self, careful: bool, past_gate: bool = False) -> None:
        """Run a slice of the queue. If `careful`, the slice is one call."""
        gate = None if past_gate else self._gate
        queried = verbs.now() < self._asked_at + 1
        budget = _SLICE_SECONDS_WITH_QUERIES if queried else _SLICE_SECONDS
        until, calls = verbs.now() + budget, None
        while len(self._queue):
            name, stamp, data, wanted, _ = self._queue[0]
            if gate and gate.is_closed and gate.guards(name, self._executor().code.graph):
                gate.hold_queue(careful)
                return
            calls = calls_in(data) if calls is None or not self._done else calls
            size = 1 if careful else self._chunk
            chunk = calls[self._done : self._done + size]
            start = verbs.now()
            try:
                outcomes = self._start(name, stamp, chunk, {}, wanted)
            except Exception as error:  # the method is gone
                outcomes = calls_failed(range(len(chunk)), error)
            self._record_chunk(outcomes, len(chunk), len(calls))
            seconds_each = (verbs.now() - start) / len(chunk) or 1e-9
            fitting = int(budget / 2 / seconds_each)
            self._chunk = max(1, min(4 * self._chunk, 5000, fitting))
            if careful or verbs.now() >= until:
                break
        self._go_on(careful and self._done > 0)

    def _slice_failed(self, careful: bool, error: Exception) -> None:
        """A slice could not be committed. Go on one call at a time, to find the one at fault."""
        if careful:
            self._record_chunk(calls_failed([0], error), 1, len(calls_in(self._queue[0][2])))
        self._go_on(not careful)

    def _record_chunk(self, outcomes: Outcomes, count: int, total: int) -> None:
        if isinstance(outcomes, Promise) or outcomes:
            self._answers += [self._done, outcomes]
        self._done += count
        if self._done >= total:
            resolver, answers = self._queue.pop(0)[-1], self._answers
            self._done, self._answers = 0, []
            answer_batch(resolver, answers)

    def _go_on(self, careful: bool) -> None:
        if len(self._queue):
            self._work_later(careful)
        self._answer_if_idle()

    # Transactions

    def close_gate(self, version: int, controller: Ref[Any]) -> Promise[int]:
        """Answer with this worker's clock, once no guarded call that began here is under way."""
        self._gate = self._gate or Gate(verbs.export(self), controller)
        quiet = self._gate.close(version)
        self._answer_if_quiet()
        return quiet

    def open_gate(self, clock: int) -> None:
        self._own.clock = max(self._own.clock, clock)
        if self._gate:
            self._gate.open()
            self._after_release(self._gate)

    def resume_queue(self, careful: bool) -> None:
        self._asked_at = verbs.now()  # transactions are waiting, so the slice is short
        self._work(careful, past_gate=True)

    def queue_failed(self, careful: bool, error: Exception) -> None:
        self._slice_failed(careful, error)

    def released(self) -> None:
        assert self._gate
        self._gate.note_released()
        self._after_release(self._gate)

    def _after_release(self, gate: Gate) -> None:
        if gate.is_unused:
            self._gate = None
        self._answer_if_quiet()
        self._answer_if_idle()

    def _answer_if_quiet(self) -> None:
        if (gate := self._gate) and gate.awaits_quiet:
            program = self._executor().code.graph
            if not any(gate.guards(name, program) for name, _ in self._open):
                gate.tell_quiet(self._own.clock)

    def read_entries(self, parts: list[Any], extra_bytes: int) -> list[Any]:
        return shards.read(self._executor(), self._own, parts, extra_bytes)

    def write_entries(self, clock: int, writes: bytes) -> None:
        executor = self._arrive(clock)
        try:
            shards.write(executor, self._own, thread.scope.loads(writes))
        except MissingCode:
            raise
        except Exception as error:
            raise Undo("the writes of a transaction cannot be applied") from error

    # Deployments

    def idle(self) -> Promise[None]:
        """Answer when all the calls that have come here are done."""
        done, resolver = verbs.promise()
        self._idle_waiters.append(resolver)
        self._answer_if_idle()
        return done

    def _answer_if_idle(self) -> None:
        while self._idle_waiters and not (self._open or len(self._queue) or self._gate):
            self._idle_waiters.pop().resolve()

    def set_up(self, peers: list[Ref[Any]], known: list[str]) -> None:
        """Make the fields that are missing. Those in `known` exist elsewhere, so start empty."""
        own, elements = self._own, self._executor().elements
        self._peers, own.count = peers, len(peers)
        for name in [name for name in own.fields if name not in elements]:
            del own.fields[name]
        self._add_fields(elements, known)
        for name in [n for n in own.orders if not getattr(elements.get(n), "ordered", False)]:
            del own.orders[name]
        self._running = None

    def _add_fields(self, elements: Mapping[str, Element], known: Container[str]) -> None:
        own = self._own
        for name, element in elements.items():
            if not isinstance(element, Partitioned):
                if name not in own.fields:
                    own.fields[name] = tracked(element.factory())
                continue
            if element.ordered and element.has_order:
                own.orders.setdefault(name, LargeDict())
            if name not in own.fields:
                own.fields[name] = element.new_shard()
                first = [] if name in known else list(element.split(element.factory()))
                entries = [(n - len(first), *piece) for n, piece in enumerate(first)]
                self.take(name, _by_owner(entries, own.count).get(own.index, []))

    def move(self, peers: list[Ref[Any]]) -> Promise[Any]:
        """Send each key to its new owner. A worker that is being removed sends its replicas too."""
        own, sent = self._own, []
        for name, element in self._executor().elements.items():
            if isinstance(element, Partitioned):
                sent.append(self._move_keys(name, peers, None, None))
            elif own.index >= len(peers):
                sent.append(peers[own.index % len(peers)].merge(name, untracked(own.fields[name])))
        return verbs.gather(sent)

    def _move_keys(
        self, name: str, peers: list[Ref[Any]], cursor: int | None, earlier: object
    ) -> Promise[Any]:
        """Send a batch of a field's keys, and the next when those have arrived."""
        own, executor, sent = self._own, self._executor(), []
        element = executor.elements.get(name)
        if not isinstance(element, Partitioned):  # a deployment has removed it since
            return verbs.gather([])
        keys, cursor = element.next_keys(own.fields[name], cursor)
        for worker, moving in _by_owner(executor.entries(element, keys), len(peers)).items():
            if worker != own.index:
                for start in range(0, len(moving), _MOVED_AT_ONCE):
                    sent.append(peers[worker].take(name, moving[start : start + _MOVED_AT_ONCE]))
                element.remove(own.fields[name], [key for _, key, _ in moving])
                for _, key, _ in moving if name in own.orders else ():
                    own.orders[name].pop(key, None)
        if cursor is None:
            return verbs.gather(sent)
        return verbs.when(verbs.gather(sent), partial(self._move_keys, name, peers, cursor))

    def take(self, name: str, entries: list[tuple[int, Any, Any]]) -> None:
        self._executor().partitioned(name).put(
            self._own.fields[name], [entry[1:] for entry in entries]
        )
        if name in self._own.orders:
            self._own.orders[name].update((key, inserted) for inserted, key, _ in entries)

    def merge(self, name: str, replica: Any) -> None:
        merge, own = self._executor().elements[name].merge, untracked(self._own.fields[name])
        try:
            assert merge is not None
            merged = merge(own, replica)
        except Exception as error:
            raise Undo(f"the merge of {name} failed") from error
        self._own.fields[name] = tracked(own if merged is None else merged)

    def _log_source(self) -> str:
        return f"service {self._service!r}"

    def _span_name(self, method: str, arguments: bytes) -> str:
        return (
            f"{self._service}.{thread.scope.loads(arguments)[0][0] if method == 'call' else method}"
        )

    def _summarise(self) -> Any:
        return dict(self._open)


def _by_owner(entries: list[Any], count: int) -> dict[int, list[Any]]:
    owned: dict[int, list[Any]] = {}
    for entry, code in zip(entries, stable_hashes([entry[1] for entry in entries]), strict=True):
        owned.setdefault(code % count, []).append(entry)
    return owned
