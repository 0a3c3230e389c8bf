"""One host's side of the protocol: run turns in groups, and let nothing out before they commit.

    while True:
        host.receive(packet)            # any number of them
        if commit := host.work():
            store.commit(commit)        # until it succeeds, or the host finds that it was replaced
            host.committed()
        carry out host.take_output()
        wait for a packet, or for host.delay()

A group that cannot be committed is dropped, with the vats that ran in it. For a while after that,
or after a crash, the host is *careful*: it commits which step it is about to take, then takes that
step alone. A step that fails alone, or that the host keeps dying in, is given up.
"""

import functools
import json
import math
import pickle
from collections.abc import Callable

from anabranch.base.errors import DamagedStoreError, PoisonError, StateError, StoreError
from anabranch.base.stored import MissingCode
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.effects import Effects
from anabranch.vats.core.lanes import Backlog, LaneReceiver, LaneSender
from anabranch.vats.core.loaded import LoadedVats
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.outcomes import StoreAway, Undo, UndoAndRepeat
from anabranch.vats.core.performing import Finished
from anabranch.vats.core.records import (
    BLAME_LIMIT,
    OWN_DEATH,
    Clock,
    Commit,
    Effect,
    Incarnation,
    Limits,
    MessageBatch,
    Notice,
    Reader,
)
from anabranch.vats.scope import thread

HostOutput = Packet | Effect | Notice
_CAREFUL_WITH_EFFECTS = 5
_FAILURES = (Undo, MissingCode, StateError, DamagedStoreError)
_TIDY_SECONDS = 1.0
_BUSY_SHARE = 0.3
_LONG_GROUP, _LONGEST_GROUP = 0.04, 0.1


class Host:
    def __init__(
        self, incarnation: Incarnation, store: Reader, clock: Clock, limits: Limits
    ) -> None:
        """Recover from the store. Vats are loaded as their messages come."""
        self.incarnation, self._store, self._clock, self._limits = incarnation, store, clock, limits
        self._context = HostContext(incarnation, store, clock, limits)
        self.loaded, self.effects = LoadedVats(self._context), Effects(self._context)
        self._output: list[HostOutput] = []
        self._commits = 0
        ticks = clock.ticks()

        self._receivers: dict[int, LaneReceiver] = {}
        self._senders: dict[int, LaneSender] = {}
        self._rotation: list[LaneReceiver] = []
        known = {peer: (sent, received) for peer, sent, received in store.lanes(incarnation.host)}
        for peer in (*sorted(self._context.clients), *range(incarnation.placement.hosts)):
            self._open_lane(peer, *known.pop(peer, (0, 0)))
        self._own = self._receivers[incarnation.host]
        self._former_clients = list(known)
        """Those whose lanes the next commit deletes."""
        self._deletable: dict[int, int] = {}
        self._backlog = Backlog(lambda after: store.held(incarnation.host, after, limits.page))
        self._backlog.rewind()
        self._next_timer = store.next_timer(incarnation.host)
        self._next_tidy = self._active_at = ticks
        self._budget = limits.group_seconds
        self._saving_since = ticks
        self._group_since, self._busy_seconds = ticks, 0.0
        """What groups and their commits have taken since the last tidying."""

        self._crashes = _CrashBlame(incarnation, self._context.clients)
        self._careful_until = ticks + (limits.careful_seconds if incarnation.blame else 0)
        self._effects_from = self._careful_until  # so that neither is blamed for the other
        if incarnation.blame == OWN_DEATH:  # the turn at fault may be the one after some effects
            self._careful_until += _CAREFUL_WITH_EFFECTS * limits.careful_seconds
        self._recorded: tuple[LaneReceiver | Backlog, bool] | None = None
        for peer in self._senders:
            self.reconnected(peer)

    def report_progress_to(self, listener: Callable[[], object]) -> None:
        """It is called now and then while a large vat is being loaded."""
        self._context.on_progress = listener

    # Input

    def receive(self, packet: Packet) -> None:
        peer, _, acknowledged, first, data = packet
        if peer not in self._receivers:
            if peer not in self._store.clients():
                return
            self._context.clients.add(peer)
            self._open_lane(peer, 0, 0)
        receiver, sender = self._receivers[peer], self._senders[peer]
        if acknowledged > sender.acknowledged:
            self._deletable[peer] = acknowledged
            self._post(peer, sender.acknowledge(acknowledged, self._clock.ticks()))
        if first:
            receiver.accept(first, data)
            if first <= receiver.received:  # the sender has missed an acknowledgement
                self._acknowledge(peer)

    def reconnected(self, peer: int) -> None:
        """Hear that what was sent to a peer may have been lost."""
        if sender := self._senders.get(peer):
            self._post(peer, sender.resend(self._clock.ticks()))

    def finish(self, finished: Finished) -> None:
        if notice := self.effects.finish(finished):
            self._output.append(notice)

    # Output

    def take_output(self) -> list[HostOutput]:
        output, self._output = self._output, []
        return output

    def delay(self) -> float:
        """Give the seconds until there is work, if nothing arrives."""
        if self.has_work():
            return 0.0
        ticks, now = self._clock.ticks(), self._clock.now()
        effect = max(self.effects.due - now, self._effects_from - ticks)
        resend = min([sender.deadline for sender in self._senders.values()])
        return max(0.0, min(self._next_timer - now, effect, min(resend, self._next_tidy) - ticks))

    def has_work(self) -> bool:
        if self._backlog.queue or self.effects.finished or self.loaded.compacting:
            return True
        return any([receiver.queue for receiver in self._rotation])  # noqa: C419

    # Groups

    def work(self) -> Commit | None:
        """Run a group of turns. `committed` must follow before any other call."""
        outer = thread.scope
        try:
            return self._work()
        except StoreAway as away:
            raise StoreError(str(away.__cause__)) from away.__cause__
        finally:
            thread.scope = outer

    def stop(self) -> Commit:
        """Give the last commit of a clean stop. Effects that are running will run again."""
        self._crashes.current = None
        self.effects.collect(self._clock.now())
        self._context.group.last = True
        return self._build_commit()

    def committed(self) -> None:
        context, ticks = self._context, self._clock.ticks()
        group = context.group
        # Where saving is slow, longer groups spread its cost.
        saving = ticks - self._saving_since
        spread = max(min(10 * saving, _LONG_GROUP), min(2 * saving, _LONGEST_GROUP))
        self._budget = max(self._limits.group_seconds, spread)
        self._busy_seconds += ticks - self._group_since
        self._deletable.clear()
        self._former_clients = []
        self._active_at, self._next_tidy = ticks, min(self._next_tidy, ticks + _TIDY_SECONDS)
        answered = [receiver for receiver in self._rotation if receiver.taken]
        for receiver in answered:
            receiver.settle()
        told = [peer for peer, batch in group.batches if self._add(peer, batch, ticks)]
        for receiver in answered:
            if receiver.peer not in told:
                self._acknowledge(receiver.peer)
        if self.loaded.resuming:
            self._backlog.rewind()
        elif self._backlog.taken:
            self._backlog.settle()
        self.loaded.committed(ticks)
        if group.timers or group.resumed:
            self._next_timer = self._store.next_timer(self.incarnation.host)
        if group.effects:
            self._output += self.effects.committed()
        self._output += context.notices
        self._commits += 1
        context.begin(self._commits + 1)

    def _work(self) -> Commit | None:
        context, ticks = self._context, self._clock.ticks()
        self._group_since = ticks
        if self._recorded:
            self._take_step(*self._recorded)
            return self._build_commit()
        self._attend(ticks)
        if ticks < self._careful_until or self._crashes.blame:
            self._record_step()
        try:
            is_careful = self._recorded or ticks < self._careful_until or self._crashes.blame
            if not (is_careful or self.loaded.budget.stops_turns):
                self._run_turns(ticks + self._budget)
            self._saving_since = self._clock.ticks()
            self.loaded.save(compact=True)
        except _FAILURES:
            self._roll_back()
            self.loaded.hold_unflushable()
            until = self._clock.ticks() + self._limits.careful_seconds
            self._careful_until = max(self._careful_until, until)
            self._attend(ticks)
            self._record_step()
        group = context.group
        if self._recorded or self.loaded.touched or self._backlog.taken or context.local:
            return self._build_commit()
        if group.timers or group.effects or group.holds:
            return self._build_commit()
        if group.acknowledged or group.forget_once_before or self._former_clients:
            return self._build_commit()
        return self._build_commit() if any(receiver.taken for receiver in self._rotation) else None

    def _attend(self, ticks: float) -> None:
        """Do what time has made due."""
        context, now = self._context, self._clock.now()
        for peer, sender in self._senders.items():
            if sender.deadline <= ticks:
                self.reconnected(peer)
        if self._next_timer <= now:
            self._next_timer = self._store.next_timer(self.incarnation.host)
            for number, message in self._store.timers(
                self.incarnation.host, now, self._limits.page
            ):
                context.group.timers[message[1], number] = None
                context.local.append(message)
        if is_due := self.effects.due <= now:
            self.effects.expire(now)
        if self.effects.finished:
            self.effects.collect(now)
        if is_due and self._effects_from <= ticks:
            self.effects.start(now)
        if self._next_tidy <= ticks:
            lull = min(ticks - self._active_at, self._limits.once_seconds / 8)
            self._next_tidy = ticks + max(_TIDY_SECONDS, lull)
            self.loaded.evict(ticks)
            if self._busy_seconds < _BUSY_SHARE * _TIDY_SECONDS:
                self.loaded.shorten_logs(thoroughly=False)
            self._busy_seconds = 0.0
            if len(context.clients) > 1:
                self._close_lanes_of_former_clients()
            context.group.acknowledged = list(self._deletable.items())
            expired = now - self._limits.once_seconds
            if self.incarnation.host == 0 and self._store.has_once_before(expired):
                context.group.forget_once_before = expired

    def _run_turns(self, deadline: float) -> None:
        """Serve the lanes in rotation, a few messages each, until none is left or time is up."""
        loaded, group, local = self.loaded, self._context.group, self._context.local
        deliver, ticks = loaded.deliver, self._clock.ticks
        turns, before = self._limits.group_turns, math.inf
        lanes: list[LaneReceiver | Backlog] = (
            [self._backlog] if self._backlog.queue else [*self._rotation]
        )
        while turns < before:
            before = turns
            for lane in lanes:
                for message in lane.queue[lane.taken : lane.taken + 32]:
                    (lane.consume if deliver(message) else lane.set_aside)(group)
                    turns -= 1
                    if not turns or loaded.full or ticks() > deadline:
                        self._rotation.append(self._rotation.pop(0))
                        return
            # What the group sent to this host follows what earlier groups did.
            if local and not self._backlog.queue and self._has_caught_up():
                for _ in range(min(len(local), 32)):
                    if not deliver(message := local.popleft()):
                        group.held.append(message)
                    turns -= 1
                    if not turns or loaded.full or ticks() > deadline:
                        return

    def _lanes(self) -> list[LaneReceiver | Backlog]:
        return [self._backlog, *self._rotation]

    def _has_caught_up(self) -> bool:
        return self._own.received + self._own.taken == self._senders[self.incarnation.host].sent

    def _record_step(self) -> None:
        """Choose the next step, which is to load a message's vat or to run its turn."""
        waiting = (lane for lane in self._lanes() if lane.queue)
        if lane := next(waiting, None):
            loading = self.loaded.needs_loading(lane.queue[0])
            self._recorded = lane, loading
            self._crashes.current = lane.label() + ":load" * loading

    def _take_step(self, lane: LaneReceiver | Backlog, loading: bool) -> None:
        loaded, message, label = self.loaded, lane.queue[0], lane.label()
        self._recorded, self._saving_since = None, self._clock.ticks()
        consumed = False
        try:
            if (blame := self._crashes.clear_current()) >= BLAME_LIMIT:
                raise loaded.poison_error(message, loading=loading)
            self._context.is_suspect = blame >= OWN_DEATH
            if loading:
                loaded.wake(message[1])
            else:
                consumed = loaded.deliver(message)
            loaded.save(compact=False)
        except (StateError, PoisonError) as error:
            self._roll_back()
            consumed = loaded.give_up(message, error, loading=loading)
        except UndoAndRepeat:
            self._roll_back()
        except (Undo, MissingCode, DamagedStoreError) as error:
            self._roll_back()
            paused = isinstance(error, Undo) and not loading
            consumed = False
            loaded.hold(message[1], "paused" if paused else "asleep", error)
        self._context.is_suspect = False
        if consumed or loaded.is_held(message[1]):
            (lane.consume if consumed else lane.set_aside)(self._context.group)
            self._crashes.forget(label)
            self._rotation.append(self._rotation.pop(0))

    def _roll_back(self) -> None:
        self.loaded.roll_back()
        for lane in self._lanes():
            lane.taken = 0
        self._context.begin(self._commits + 1)

    def _build_commit(self) -> Commit:
        context = self._context
        group, outboxes = context.group, context.outboxes
        if group.effects and not group.last and self._effects_from <= self._clock.ticks():
            self.effects.start_new(self._clock.now())
        if context.local:
            outboxes[self.incarnation.host] = list(context.local)
        for peer in outboxes:
            if peer not in self._receivers:  # a new client, whose call another host has taken
                self._open_lane(peer, 0, 0)
        for peer, receiver in self._receivers.items():
            if peer in outboxes or receiver.taken:
                sent = self._senders[peer].sent
                if messages := outboxes.get(peer):
                    batch = MessageBatch(sent + 1, sent + len(messages), pickle.dumps(messages, 5))
                    group.batches.append((peer, batch))
                    sent = batch.last
                group.lanes.append((peer, sent, receiver.received + receiver.taken))
        group.acknowledged = list(self._deletable.items())
        group.former_clients = self._former_clients
        group.attempts = self._crashes.dump()
        return group

    # Lanes

    def _open_lane(self, peer: int, sent: int, received: int) -> None:
        self._receivers[peer] = receiver = LaneReceiver(peer, received)
        self._rotation.append(receiver)
        stored = functools.partial(self._store.batches, self.incarnation.host, peer)
        self._senders[peer] = LaneSender(sent, stored, self._limits)

    def _close_lanes_of_former_clients(self) -> None:
        clients = self._context.clients
        for peer in sorted(clients - self._store.clients() - {self.incarnation.client}):
            clients.remove(peer)
            self._context.outboxes.pop(peer, None)
            if peer in self._receivers:
                self._rotation.remove(self._receivers.pop(peer))
                del self._senders[peer]
                self._former_clients.append(peer)

    def _add(self, peer: int, batch: MessageBatch, ticks: float) -> bool:
        batches = self._senders[peer].add(batch, ticks)
        self._post(peer, batches)
        return bool(batches)

    def _post(self, peer: int, batches: list[MessageBatch]) -> None:
        for first, _, data in batches:
            self._emit(
                Packet(self.incarnation.host, peer, self._receivers[peer].received, first, data)
            )

    def _acknowledge(self, peer: int) -> None:
        self._emit(Packet(self.incarnation.host, peer, self._receivers[peer].received))

    def _emit(self, packet: Packet) -> None:
        if packet.receiver == self.incarnation.host:
            self.receive(packet)
        else:
            self._output.append(packet)


class _CrashBlame:
    """The step that is about to be taken, and the blame of those that the host has died in."""

    def __init__(self, incarnation: Incarnation, clients: set[int]) -> None:
        self.current: str | None = None
        last, blame = json.loads(incarnation.attempts or "[null, {}]")
        if last is not None and incarnation.blame:
            blame[last] = blame.get(last, 0) + incarnation.blame
        departed = [
            s for s in blame if s.startswith("-") and int(s.partition(":")[0]) not in clients
        ]
        self.blame: dict[str, int] = {step: n for step, n in blame.items() if step not in departed}

    def clear_current(self) -> int:
        """Clear the current step, as of the next commit. Give the blame that it had."""
        step, self.current = self.current, None
        return self.blame.pop(step or "", 0)

    def forget(self, message: str) -> None:
        for step in (message, f"{message}:load"):
            self.blame.pop(step, None)

    def dump(self) -> str:
        return json.dumps([self.current, self.blame]) if self.current or self.blame else ""
