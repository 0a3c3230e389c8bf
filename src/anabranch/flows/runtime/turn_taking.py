"""A worker's turns: it runs batches, goes on with its backlogs, and fires its timers."""

import math
from collections.abc import Callable, Hashable
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.system.log_sources import running_step
from anabranch.base.text import shown_record
from anabranch.flows.context import Worker
from anabranch.flows.groups import moves_groups
from anabranch.flows.runtime.backlog import Backlog
from anabranch.flows.runtime.state import WorkerState
from anabranch.flows.runtime.supply import DeployedNode, JobCode, supply_name
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.watermarks import times_in
from anabranch.vats import verbs
from anabranch.vats.containers import LargeDict
from anabranch.vats.containers.large.mapping import as_large, entries_of
from anabranch.vats.core.names import NotSupplied
from anabranch.vats.core.outcomes import PASS_THROUGH, Undo, expected
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied

TIMERS_AT_ONCE = 5000


class TurnTaker(WorkerState):
    _prepared_in = 0
    _born_in: int | None = None
    """For a worker that a rescale has added: the number of the deployment at the time."""

    def __init__(self, job: str, node: str, identity: Worker) -> None:
        super().__init__(job, node, identity)
        self._timers_enabled = False
        self._timer_due = math.inf
        self._timer_work: Promise[Any] | None = None
        """Resolves when what its timers have caused is done."""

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
        self._after_turn(turn)
        return turn

    def _after_turn(self, turn: Turn) -> None:
        self.limit_timers()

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
                lines.append(f"  {'key' if is_key else 'record'}: {shown_record(batch.records[0])}")
                lines += [f"  from: {place}" for place in [batch.locate(0)] if place]
        return "\n".join(lines)

    def _log_source(self) -> str:
        step = running_step() or f"step {thread.step or self.node!r}"
        return f"{step} of job {self.job!r}"

    # Backlogs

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
            self._run_first_batch(address, *found)
        self.call_backlog(address)
        self._schedule_timer()

    def _run_first_batch(self, address: str, node: DeployedNode, input: str | None) -> None:
        self._run_turn(lambda turn: turn.go_on(address, node, input))

    def call_backlog(self, address: str) -> None:
        backlog = self.backlogs[address]
        if backlog.is_called or backlog.bytes_in_flight > thread.scope.host.limits.step_bytes:
            return
        if len(backlog.batches):
            backlog.is_called = True
            verbs.export(self).go_on(address)
        else:
            self._unblocked()

    def _drop(self, backlog: Backlog) -> int:
        """Its node is gone. Give the count of its records."""
        count = sum(len(put_off.batch().records) for put_off in backlog.batches)
        for put_off in backlog.batches:
            put_off.resolver.resolve()
        backlog.batches.clear()
        return count

    def _unblocked(self) -> None:
        """Hear that a node may take batches again."""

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
                self.timers.take(max(due, verbs.now()), TIMERS_AT_ONCE)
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
