"""The vat behind each worker of a strategy. It holds names and state; the code is supplied."""

import functools
import logging
import math
from bisect import bisect_left
from collections.abc import Callable, Hashable
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.connectors.source import Place
from anabranch.flows.callbacks import is_paced
from anabranch.flows.context import Worker
from anabranch.flows.groups import moves_groups
from anabranch.flows.runtime import skipping
from anabranch.flows.runtime.backlog import Backlog
from anabranch.flows.runtime.blame import show
from anabranch.flows.runtime.key_passes import KeyPass
from anabranch.flows.runtime.moving import MovingWorker
from anabranch.flows.runtime.supply import DeployedNode, JobCode, Routes, supply_name
from anabranch.flows.runtime.timers import KeyTimers
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.waiting import Pickles, WaitingBatches, unpickled
from anabranch.flows.runtime.watermarks import times_in
from anabranch.flows.shortcuts import IN_TIME_ORDER, TimeOrdered, allows_shortcuts
from anabranch.flows.status.counters import NodeCounts
from anabranch.flows.timing import NEVER
from anabranch.vats import verbs
from anabranch.vats.containers import LargeDict
from anabranch.vats.containers.large.mapping import as_large, entries_of
from anabranch.vats.containers.large.positions import END
from anabranch.vats.core.names import NotSupplied
from anabranch.vats.core.outcomes import PASS_THROUGH, Undo, UndoAndRepeat, expected
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

_TIMERS_AT_ONCE = 5000


class WorkerVat(MovingWorker):
    """Each method that runs a hook answers once all that it caused is done."""

    _pauses_on_failure = True
    _waiting: WaitingBatches | None = None
    _waking: Promise[Any] | None = None
    """Resolves when all that the watermark has made due is done."""
    _announced: float | None = None
    """If its watermark can go by the clock: where the controller expects it to have work."""
    _last_timers: KeyTimers | None = None
    """At the end of input: those that have yet to fire."""
    _prepared_in = _turns_to_skip_in = 0
    _last_skip_asked_at = 0.0
    _born_in: int | None = None
    """For a worker that a rescale has added: the number of the deployment at the time."""

    def __init__(
        self,
        job: str,
        node: str,
        identity: Worker,
        state: Any,
        routes: Routes | None = None,
        born_in: int | None = None,
    ) -> None:
        super().__init__(job, node, identity)
        if routes is not None:
            self.routes, self._born_in = routes, born_in
        self.state = state
        self._timers_enabled = False
        self._timer_due = math.inf
        self._timer_work: Promise[Any] | None = None
        """Resolves when what its timers have caused is done."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._supply()  # without the code, sleep now rather than fail in a turn
        request = skipping.requested()
        if request is not None and request.asked_at > self._last_skip_asked_at:
            self._last_skip_asked_at, self._turns_to_skip_in = request.asked_at, skipping.MOST_TURNS
            self.skip_request = request

    def process(
        self, port: str, data: Pickles | list[Any], origin: Hashable
    ) -> Promise[Any] | None:
        """Take pickled records. Store format 1 sent a list."""
        records = unpickled(data) if isinstance(data, tuple) else data
        self.counters.add(self.node, "processed", len(records))
        self.counters.add(self.node, "load", len(records))
        if (node := self._supply().nodes.get(self.node)) is None:
            self.counters.add(self.node, "dropped", len(records))
        elif isinstance(data, tuple) and port == "in" and self._keeps_batches(node):
            return self._keep(node.spec.operation, records, data, origin)
        return self._take("process", port, records, origin)

    def go_on(self, address: str) -> None:
        """Run the first batch of a backlog."""
        backlog, supply = self.backlogs[address], self._supply()
        backlog.is_called = False
        if self.node not in supply.nodes:
            self.counters.add(self.node, "dropped", self._drop(backlog))
        elif len(backlog.batches):  # a turn may have had to run them all
            if (found := supply.at(address)) is None:
                raise Undo(f"the job {self.job!r} was changed") from UsageError(
                    f"Records are waiting between the steps after {self.node!r}, and those steps "
                    "have been rearranged.\nDeploy them as they were, with their functions mended "
                    "if need be. Stop the job cleanly, and then rearrange them."
                )
            if self.skip_request is None:
                self._run_turn(lambda turn: turn.go_on(address, *found))
            else:
                self._go_on_or_skip(address, *found)
        self.call_backlog(address)
        self._schedule_timer()

    def _go_on_or_skip(self, address: str, node: DeployedNode, input: str | None) -> None:
        batches, failed = self.backlogs[address].batches, thread.scope.host.failed_batches
        first, place = batches[0], (thread.scope.id, address)
        records, (data, error) = first.batch().records, failed.get(place, (None, None))
        if data == first.records and self.skips(
            node.spec.name, records[0], error, first.batch().locate(0)
        ):
            batches.pop(0).resolver.resolve()
            return
        try:
            self._run_turn(lambda turn: turn.go_on(address, node, input))
        except Undo as undo:
            is_one_record = len(records) == 1 and first.hook in ("deliver", "process")  # not a key
            if not is_one_record or data == first.records or undo.__cause__ is None:
                raise
            failed[place] = first.records, undo.__cause__
            raise UndoAndRepeat from None
        self._turns_to_skip_in -= 1
        if self._turns_to_skip_in <= 0:
            self.skip_request = None

    def skips(self, step: str, record: Any, error: BaseException, place: Place | None) -> bool:
        if self.skip_request is None or type(error).__name__ != self.skip_request.error:
            return False
        self.skip_request = None
        skipping.divert(self.job, self._supply().controller, step, record, error, place)
        return True

    def call_backlog(self, address: str) -> None:
        backlog = self.backlogs[address]
        if backlog.is_called or backlog.bytes_in_flight > thread.scope.host.limits.step_bytes:
            return
        if len(backlog.batches):
            backlog.is_called = True
            verbs.export(self).go_on(address)
        else:
            self._unblocked()

    def raise_ceiling(self, name: str, deployment: int, watermark: float) -> Promise[list[Any]]:
        """Combine no more records that this watermark makes late for a node. Answer when that
        node's workers have had what was sent before."""
        self.ceilings[name], node = (deployment, watermark), self._supply().nodes.get(name)
        return self.ask_for_all_sent(node) if node else verbs.gather([])

    def catch_up(self) -> Promise[Any] | None:
        """Answer when all that it has set going so far is done."""
        return verbs.gather([self._timer_work, self._waking])

    def start(self, watermark: float, goes_by_clock: bool = False) -> None:
        self._timers_enabled, self.watermark = True, max(watermark, self.watermark)
        self._take_turn(lambda turn, node: None)  # so that its state is prepared before any record
        self._announced = math.inf if goes_by_clock else None
        self._announce_all()
        self._schedule_timer()

    def advance(self, watermark: float) -> Promise[list[Any]]:
        """Wake the keys that are due. Answer first with the next watermark that would matter."""
        self.watermark, node = max(watermark, self.watermark), self._supply().nodes.get(self.node)
        following = node.spec.operation.next_watermark(self.watermark) if node else watermark
        return verbs.gather([following, self._timer_work, self._start_waking()])

    def freeze(self) -> Promise[list[Any]]:
        """Let no more timers fire. Answer first with the watermark that would flush it."""
        self._timers_enabled = False
        return verbs.gather([self.last_deadline, self._timer_work])

    def finish(self) -> Promise[Any]:
        """At the end of input, each timer that is set fires once, without waiting."""
        if self.timers.far is not None:
            self._last_timers, self.timers = self.timers, KeyTimers()
            return self._fire_last_timers(None)
        keys = self.timers.take(math.inf, len(self.timers.due))
        fired = self._take("on_timer", None, keys) if keys else None
        return verbs.when(verbs.gather([self._stop_keeping(), fired]), self._finish)

    def _fire_last_timers(self, earlier: Any) -> Promise[Any]:
        timers, times = self._last_timers, times_in(earlier)
        if timers is None or timers.earliest() is None:
            self._last_timers = None
            return verbs.when(verbs.gather([self._stop_keeping(), times]), self._finish)
        keys = timers.take(math.inf, _TIMERS_AT_ONCE)
        timers.limit_memory(thread.scope.host.limits.memory, 1)
        fired = self._take("on_timer", None, keys) if keys else None
        return verbs.when(verbs.gather([times, fired]), self._fire_last_timers)

    def retire(self, rescale: bool) -> Promise[Any]:
        """Hand the state to the node's new workers. Give the counts, which outlive this one."""
        if dropped := self.counters.counts.pop((self.node, "dropped"), 0):
            text = (
                f"The job {self.job!r} has lost {dropped:,} records that were on their way to a "
                f"worker of {self.node!r} when drop= deleted that node. To lose none, start the "
                "job as it was and stop it, before you drop a node."
            )
            thread.scope.notify(logging.WARNING, text)
        kept = verbs.gather([self._stop_keeping()])
        moved = verbs.when(kept, self._rescale) if rescale else kept
        return verbs.when(verbs.when(moved, self.publish), self._final_counts)

    def _final_counts(self, earlier: object) -> list[NodeCounts]:
        return [self.counters.counts]

    def resume(self, name: str, origin: Hashable, payload: Any, ready: Any) -> Promise[Any] | None:
        def work(turn: Turn, own: DeployedNode) -> None:
            if (node := turn.supply.nodes.get(name)) is not None:
                if isinstance(ready, Exception):
                    raise ready
                turn.origin, resume = origin, node.spec.operation.resume
                turn.run(node, None, lambda ctx: resume(payload, ready[0], ctx))

        return self._take_turn(work)

    def divert(self, sink: str, entry: dict[str, Any]) -> Promise[Any] | None:
        return self._take_turn(lambda turn, own: turn.divert(turn.supply.nodes[sink], [entry]))

    def _finish(self, earlier: list[Any]) -> Promise[Any]:
        return self._pass_over_keys("finish", 0, earlier)

    def _rescale(self, earlier: object) -> Promise[Any]:
        return self._pass_over_keys("rescale", 0, None)

    def _pass_over_keys(self, name: str, cursor: int, earlier: Any) -> Promise[Any]:
        """Call a hook until `ctx.next_keys` has given all, each time when its output is done."""
        following = END

        def work(turn: Turn, node: DeployedNode) -> None:
            nonlocal following
            if (hook := getattr(node.spec.strategy, name)) is not None:
                paced = getattr(hook, "paces", False)
                turn.key_pass = keys = KeyPass(self, cursor, paced=paced, timers=name == "rescale")
                state = turn.run(node, None, hook, self.state, self.identity.role)
                self.state = self.state if state is None or name == "rescale" else state
                following = keys.following

        done = verbs.gather([times_in(earlier), self._take_turn(work)])
        if following != END:
            return verbs.when(done, functools.partial(self._pass_over_keys, name, following))
        self.timers = KeyTimers()
        return done

    def _drop(self, backlog: Backlog) -> int:
        """Its node is gone. Give the count of its records."""
        count = sum(len(put_off.batch().records) for put_off in backlog.batches)
        for put_off in backlog.batches:
            put_off.resolver.resolve()
        backlog.batches.clear()
        return count

    def _unblocked(self) -> None:
        """Hear that a node may take batches again."""

    # Event time

    def _keeps_batches(self, node: DeployedNode) -> bool:
        """Not during a move, once all that waited has gone to its keys."""
        return _is_time_ordered(node) and (self._move is None or bool(self._waiting))

    def _keep(
        self, operation: TimeOrdered, records: list[Any], data: Pickles, origin: Hashable
    ) -> Promise[Any] | None:
        """Keep a batch until the watermark reaches it. Late records go to the operation now."""
        time_of, done = operation.time_of, []
        records.sort(key=time_of)
        if late := bisect_left(records, self.watermark, key=time_of):
            done.append(self._take("process", "in", records[:late], origin))
            data = (thread.scope.dumps(records := records[late:]),)
        if records:
            self._waiting = WaitingBatches() if self._waiting is None else self._waiting
            self._waiting.add(records, data, time_of)
            self._announce(time_of(records[0]))
            if operation.flushes:
                self.last_deadline = max(self.last_deadline, time_of(records[-1]))
            if time_of(records[0]) == self.watermark:  # no other watermark need come
                done.append(self._start_waking())
        return verbs.gather(done) if done else None

    def _stop_keeping(self, earlier: Any = None) -> Promise[Any] | None:
        """Give the records that wait to the operation, which then keeps them with their keys."""
        node = self._supply().nodes.get(self.node)
        if node is None or not self._waiting:
            return None if earlier is None else verbs.gather([times_in(earlier)])
        records = self._waiting.take(math.inf, node.spec.operation.time_of)
        done = verbs.gather([times_in(earlier), self._take("process", "in", records)])
        return verbs.when(done, self._stop_keeping)

    def _start_waking(self) -> Promise[Any]:
        """One waking follows another, so that each answers for all that came before it."""
        done = verbs.when(verbs.gather([self._waking]), functools.partial(self._wake, None))
        self._waking = verbs.when(done, bool)
        return done

    def _wake(self, earlier: Any, answer: Any) -> Any:
        """In each turn, run a few of the records that are due, or else wake a few of the keys."""
        node, done = self._supply().nodes.get(self.node), None
        is_due = node is not None and bool(self._waiting)
        if is_due and (records := self._waiting.take(self.watermark, node.spec.operation.time_of)):  # type: ignore[union-attr]
            done = self._take("process", IN_TIME_ORDER, records)
        elif earlier is None or _is_due(self.deadlines, self.watermark):
            done = self._take(
                "on_watermark", None, self.deadlines.take(self.watermark, _TIMERS_AT_ONCE)
            )
        else:
            self._announce_all()
            return verbs.gather([earlier, answer])
        times = verbs.when(verbs.gather([earlier, done]), times_in)
        next_turn = verbs.gather([times] if self.is_blocked(self.node) else [])
        return verbs.when(next_turn, functools.partial(self._wake, times))

    def _announce(self, due: float | None) -> None:
        """Tell the controller if there is work at an earlier watermark than it expects."""
        if self._announced is not None and due is not None and due < self._announced:
            self._announced = due
            self._supply().controller.expect(self.node, self.identity.number, due)

    def _announce_all(self) -> None:
        if self._announced is None or (node := self._supply().nodes.get(self.node)) is None:
            return
        deadline = self.deadlines.earliest()
        due = math.inf if deadline is None else deadline
        if self._waiting:
            due = min(due, self._waiting.earliest(node.spec.operation.time_of))
        if not is_paced(node.spec.strategy.on_watermark, node.spec.operation):
            due = NEVER  # a hook of the user's own may want every watermark
        if due != self._announced:
            self._announced = due
            self._supply().controller.expect(self.node, self.identity.number, due)

    # Turns

    def _supply(self) -> JobCode:
        supply: JobCode = supplied(supply_name(self.job))
        is_unknown = self._born_in is None and self.identity.number >= supply.next_worker
        if is_unknown or supply.number < (self._born_in or 0):  # this host has yet to hear of it
            raise NotSupplied(f"The workflow {self.job!r} is being deployed.")
        return supply.routed(self.routes)

    def _prepare_state(self, node: DeployedNode) -> None:
        if self.state is None or self._prepared_in == (number := self._supply().number):
            return
        strategy, self._prepared_in = node.spec.strategy, number
        self.state = strategy.paged_state(self.state, self.identity.role)
        groups = strategy.key_groups(node.deployment) if moves_groups(strategy) else None
        if groups is not None and self.identity.role == groups[0].role:
            self.state = as_large(self.state)
            if not isinstance(self.state, LargeDict):
                raise UsageError(
                    f"{strategy} has moves_groups, so its states need an ab.LargeDict."
                )
            if not (entries_of(self.state).table.number or self.timers.far or self.deadlines.far):
                entries_of(self.state).set_groups(groups.groups)

    def _take(
        self, hook: str, port: str | None, records: list[Any], origin: Hashable = None
    ) -> Promise[Any] | None:
        def work(turn: Turn, node: DeployedNode) -> None:
            turn.origin = origin
            turn.take(node, hook, port, records)

        done = self._take_turn(work)
        self._schedule_timer()
        return done

    def _take_turn(self, work: Callable[[Turn, DeployedNode], None]) -> Promise[Any] | None:
        node = self._supply().nodes.get(self.node)
        if node is None:  # it was dropped, and so are its records
            return None
        return self._run_turn(lambda turn: work(turn, node)).done()

    def _run_turn(self, work: Callable[[Turn], None]) -> Turn:
        turn = Turn(self, self._supply())
        try:
            if self._prepared_in != turn.supply.number and self.node in turn.supply.nodes:
                self._prepare_state(turn.supply.nodes[self.node])
            work(turn)
            turn.send_rest()
        except PASS_THROUGH:
            raise
        except BaseException as error:
            undo = Undo(f"the job {self.job!r} met an error")
            is_query = any(node.spec.kind == "caller" for node in turn.supply.nodes.values())
            raise (expected(undo) if is_query else undo) from error
        self.limit_timers()
        self._note_output(turn)
        if self._announced is not None:
            self._announce(self.deadlines.earliest())
        return turn

    def _describe_call(self, method: str, arguments: bytes) -> str:
        """For the error of a call that its host keeps dying in."""
        name = thread.scope.loads(arguments)[0][0] if method == "go_on" else self.node
        spec = found[0].spec if (found := self._supply().at(name)) else None
        lines = [
            f"The {spec or name} was given up: its host died, or did not answer within "
            "turn_timeout, each time. Look for an endless loop, a call that hangs, an exit, a "
            "crash in C code or a want of memory."
        ]
        if spec is not None:
            lines.append(f"  step: {spec.label}")
        if method == "go_on" and len(batches := self.backlogs[name].batches):
            batch, is_key = batches[0].batch(), batches[0].port is None
            if len(batch.records) == 1:
                lines.append(f"  {'key' if is_key else 'record'}: {show(batch.records[0])}")
                lines += [f"  from: {place}" for place in [batch.locate(0)] if place]
        return "\n".join(lines)

    # Timers

    def _schedule_timer(self) -> None:
        if self._timers_enabled and (self.timers.due or self.timers.far):
            due = self.timers.earliest()
            if due is not None and due < self._timer_due:
                self._timer_due = due
                verbs.after(max(0.0, due - verbs.now()), self._fire_timers, due)

    def _fire_timers(self, due: float) -> None:
        if due == self._timer_due:
            self._timer_due = math.inf
            keys = (
                self.timers.take(max(due, verbs.now()), _TIMERS_AT_ONCE)
                if self._timers_enabled
                else []
            )
            if keys and (done := self._take("on_timer", None, keys)) is not None:
                done = verbs.when(done, self._report_times)
                self._timer_work = verbs.when(verbs.gather([self._timer_work, done]), len)
            if self.timers.far is not None:
                self.limit_timers()
            self._schedule_timer()

    def _report_times(self, answer: Any) -> None:
        """No reader hears of the times that were stamped on what a timer emitted."""
        if times := times_in(answer):
            self._supply().controller.timers_emitted(self.node, times)

    def _log_source(self) -> str:
        return f"step {thread.step or self.node!r} of job {self.job!r}"

    def _summarise(self) -> Any:
        return (
            self.counters.counts,
            self.counters.hot_keys(),
            self.counters.troubles,
            self.counters.asked_at,
            *self.counters.decisions,
        )


def _is_due(timers: KeyTimers, until: float) -> bool:
    return (time := timers.earliest()) is not None and time <= until


def _is_time_ordered(node: DeployedNode) -> bool:
    return isinstance(node.spec.operation, TimeOrdered) and allows_shortcuts(node.spec.strategy)
