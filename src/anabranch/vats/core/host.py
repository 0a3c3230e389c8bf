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

from anabranch.base.errors import DamagedStoreError, PoisonError, StateError
from anabranch.vats.core import messages as m
from anabranch.vats.core.effects import Effects, Finished
from anabranch.vats.core.lanes import Backlog, Inlet, Outlet
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.names import MissingCode
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.core.records import (
    GUILTY,
    Batch,
    Clock,
    Commit,
    Effect,
    Life,
    Limits,
    Notice,
    Reader,
)
from anabranch.vats.core.residents import Residents
from anabranch.vats.core.site import Site
from anabranch.vats.scope import thread

Output = Packet | Effect | Notice
_FAILURES = (Undo, MissingCode, StateError, DamagedStoreError)
_TIDY_SECONDS = 1.0
_LONG_GROUP, _LONGEST_GROUP = 0.04, 0.1


class Host:
    def __init__(self, life: Life, store: Reader, clock: Clock, limits: Limits) -> None:
        """Recover from the store. Vats are loaded as their messages come."""
        self.life, self._store, self._clock, self._limits = life, store, clock, limits
        self._site = Site(life, store, clock, limits)
        self.residents, self.effects = Residents(self._site), Effects(self._site)
        self._output: list[Output] = []
        self._commits = 0
        ticks = clock.ticks()

        self._inlets: dict[int, Inlet] = {}
        self._outlets: dict[int, Outlet] = {}
        known = {peer: (sent, received) for peer, sent, received in store.lanes(life.host)}
        for peer in (life.client, *range(life.placement.hosts)):
            sent, received = known.get(peer, (0, 0))
            self._inlets[peer] = Inlet(peer, received)
            stored = functools.partial(store.batches, life.host, peer)
            self._outlets[peer] = Outlet(sent, stored, limits)
        self._own = self._inlets[life.host]
        self._rota = list(self._inlets.values())
        self._deletable: dict[int, int] = {}
        self._backlog = Backlog(lambda after: store.held(life.host, after, limits.page))
        self._backlog.rewind()
        self._next_timer = store.next_timer(life.host)
        self._next_tidy = self._active_at = ticks
        self._budget = limits.group_seconds
        self._saving_since = ticks
        self.effects.look_ahead()

        self._suspects = _Suspects(life)
        self._careful_until = ticks + (limits.careful_seconds if life.blame else 0)
        self._effects_from = self._careful_until  # so that neither is blamed for the other
        self._recorded: tuple[Inlet | Backlog, bool] | None = None
        for peer in self._outlets:
            self.reconnected(peer)

    # Input

    def receive(self, packet: Packet) -> None:
        peer, _, acknowledged, first, data = packet
        inlet, outlet = self._inlets[peer], self._outlets[peer]
        if acknowledged > outlet.acknowledged:
            self._deletable[peer] = acknowledged
            self._post(peer, outlet.acknowledge(acknowledged, self._clock.ticks()))
        if first:
            inlet.accept(first, data)
            if first <= inlet.received:  # the sender has missed an acknowledgement
                self._acknowledge(peer)

    def reconnected(self, peer: int) -> None:
        """Hear that what was sent to a peer may have been lost."""
        self._post(peer, self._outlets[peer].resend(self._clock.ticks()))

    def finish(self, finished: Finished) -> None:
        self.effects.finished.append(finished)

    # Output

    def take_output(self) -> list[Output]:
        output, self._output = self._output, []
        return output

    def delay(self) -> float:
        """Give the seconds until there is work, if nothing arrives."""
        if self.has_work():
            return 0.0
        ticks, now = self._clock.ticks(), self._clock.now()
        effect = max(self.effects.due - now, self._effects_from - ticks)
        resend = min([outlet.deadline for outlet in self._outlets.values()])
        return max(0.0, min(self._next_timer - now, effect, min(resend, self._next_tidy) - ticks))

    def has_work(self) -> bool:
        if self._backlog.queue or self.effects.finished or self.residents.compacting:
            return True
        return any([inlet.queue for inlet in self._rota])  # noqa: C419

    # Groups

    def work(self) -> Commit | None:
        """Run a group of turns. `committed` must follow before any other call."""
        outer = thread.scope
        try:
            return self._work()
        finally:
            thread.scope = outer

    def stop(self) -> Commit:
        """Give the last commit of a clean stop. Effects that are running will run again."""
        self._suspects.current = None
        self.effects.collect(self._clock.now())
        self._site.group.last = True
        return self._seal()

    def committed(self) -> None:
        site, ticks = self._site, self._clock.ticks()
        group = site.group
        # Where saving is slow, longer groups spread its cost.
        saving = ticks - self._saving_since
        spread = max(min(10 * saving, _LONG_GROUP), min(2 * saving, _LONGEST_GROUP))
        self._budget = max(self._limits.group_seconds, spread)
        self._deletable.clear()
        self._active_at, self._next_tidy = ticks, min(self._next_tidy, ticks + _TIDY_SECONDS)
        answered = [inlet for inlet in self._rota if inlet.taken]
        for inlet in answered:
            inlet.settle()
        told = [peer for peer, batch in group.batches if self._add(peer, batch, ticks)]
        for inlet in answered:
            if inlet.peer not in told:
                self._acknowledge(inlet.peer)
        if self.residents.resuming:
            self._backlog.rewind()
        elif self._backlog.taken:
            self._backlog.settle()
        self.residents.committed(ticks)
        if group.timers:
            self._next_timer = self._store.next_timer(self.life.host)
        if group.effects:
            self._output += self.effects.committed()
        self._output += site.notices
        self._commits += 1
        site.begin(self._commits + 1)

    def _work(self) -> Commit | None:
        site, ticks = self._site, self._clock.ticks()
        if self._recorded:
            self._take_step(*self._recorded)
            return self._seal()
        self._attend(ticks)
        if ticks < self._careful_until or self._suspects.blame:
            self._record_step()
        try:
            if not (self._recorded or ticks < self._careful_until or self._suspects.blame):
                self._run_turns(ticks + self._budget)
            self._saving_since = self._clock.ticks()
            self.residents.save(compact=True)
        except _FAILURES:
            self._roll_back()
            self._careful_until = self._clock.ticks() + self._limits.careful_seconds
            self._attend(ticks)
            self._record_step()
        group = site.group
        if self._recorded or self.residents.touched or self._backlog.taken or site.local:
            return self._seal()
        if group.timers or group.effects or group.acknowledged or group.forget_once_before:
            return self._seal()
        return self._seal() if any(inlet.taken for inlet in self._rota) else None

    def _attend(self, ticks: float) -> None:
        """Do what time has made due."""
        site, now = self._site, self._clock.now()
        for peer, outlet in self._outlets.items():
            if outlet.deadline <= ticks:
                self.reconnected(peer)
        if self._next_timer <= now:
            self._next_timer = self._store.next_timer(self.life.host)
            for number, message in self._store.timers(self.life.host, now, self._limits.page):
                site.group.timers[message[1], number] = None
                site.local.append(message)
        if self.effects.finished:
            self.effects.collect(now)
        if self.effects.due <= now and self._effects_from <= ticks:
            self.effects.look_ahead()
            self.effects.start(now)
        if self._next_tidy <= ticks:
            lull = min(ticks - self._active_at, self._limits.once_seconds / 8)
            self._next_tidy = ticks + max(_TIDY_SECONDS, lull)
            self.residents.evict(ticks)
            site.group.acknowledged = list(self._deletable.items())
            expired = now - self._limits.once_seconds
            if self.life.host == 0 and self._store.has_once_before(expired):
                site.group.forget_once_before = expired

    def _run_turns(self, deadline: float) -> None:
        """Serve the lanes in rotation, a few messages each, until none is left or time is up."""
        residents, group, local = self.residents, self._site.group, self._site.local
        deliver, ticks = residents.deliver, self._clock.ticks
        turns, before = self._limits.group_turns, math.inf
        lanes: list[Inlet | Backlog] = [self._backlog] if self._backlog.queue else [*self._rota]
        while turns < before:
            before = turns
            for lane in lanes:
                for message in lane.queue[lane.taken : lane.taken + 32]:
                    (lane.consume if deliver(message) else lane.set_aside)(group)
                    turns -= 1
                    if not turns or residents.full or ticks() > deadline:
                        self._rota.append(self._rota.pop(0))
                        return
            # What the group sent to this host follows what earlier groups did.
            if local and not self._backlog.queue and self._has_caught_up():
                for _ in range(min(len(local), 32)):
                    if not deliver(message := local.popleft()):
                        group.held.append(message)
                    turns -= 1
                    if not turns or residents.full or ticks() > deadline:
                        return

    def _lanes(self) -> list[Inlet | Backlog]:
        return [self._backlog, *self._rota]

    def _has_caught_up(self) -> bool:
        return self._own.received + self._own.taken == self._outlets[self.life.host].sent

    def _record_step(self) -> None:
        """Choose the next step, which is to load a message's vat or to run its turn."""
        waiting = (lane for lane in self._lanes() if lane.queue)
        if lane := next(waiting, None):
            loading = self.residents.needs_loading(lane.queue[0])
            self._recorded = lane, loading
            self._suspects.current = lane.label() + ":load" * loading

    def _take_step(self, lane: Inlet | Backlog, loading: bool) -> None:
        residents, message, label = self.residents, lane.queue[0], lane.label()
        self._recorded, self._saving_since = None, self._clock.ticks()
        consumed = False
        try:
            if self._suspects.acquit() >= GUILTY:
                what = "Loading" if loading else f"The call of {m.describe(message)} on"
                raise PoisonError(
                    f"{what} {residents.describe(message[1])} was given up: its host died, or "
                    "stopped answering, each time. Look for an exit, a crash in C code, an endless "
                    "loop or a want of memory, and move slow work to ab.effect."
                )
            if loading:
                residents.wake(message[1])
            else:
                consumed = residents.deliver(message)
            residents.save(compact=False)
        except (StateError, PoisonError) as error:
            self._roll_back()
            consumed = residents.give_up(message, error, loading=loading)
        except (Undo, MissingCode, DamagedStoreError) as error:
            self._roll_back()
            paused = isinstance(error, Undo) and not loading
            consumed = False
            residents.hold(message[1], "paused" if paused else "asleep", error)
        if consumed or residents.is_held(message[1]):
            (lane.consume if consumed else lane.set_aside)(self._site.group)
            self._suspects.forget(label)
            self._rota.append(self._rota.pop(0))

    def _roll_back(self) -> None:
        self.residents.roll_back()
        for lane in self._lanes():
            lane.taken = 0
        self._site.begin(self._commits + 1)

    def _seal(self) -> Commit:
        site = self._site
        group, outboxes = site.group, site.outboxes
        if group.effects and not group.last and self._effects_from <= self._clock.ticks():
            self.effects.start_new(self._clock.now())
        if site.local:
            outboxes[self.life.host] = list(site.local)
        for peer, inlet in self._inlets.items():
            if peer in outboxes or inlet.taken:
                sent = self._outlets[peer].sent
                if messages := outboxes.get(peer):
                    batch = Batch(sent + 1, sent + len(messages), pickle.dumps(messages, 5))
                    group.batches.append((peer, batch))
                    sent = batch.last
                group.lanes.append((peer, sent, inlet.received + inlet.taken))
        group.acknowledged = list(self._deletable.items())
        group.attempts = self._suspects.dump()
        return group

    # Lanes

    def _add(self, peer: int, batch: Batch, ticks: float) -> bool:
        batches = self._outlets[peer].add(batch, ticks)
        self._post(peer, batches)
        return bool(batches)

    def _post(self, peer: int, batches: list[Batch]) -> None:
        for first, _, data in batches:
            self._emit(Packet(self.life.host, peer, self._inlets[peer].received, first, data))

    def _acknowledge(self, peer: int) -> None:
        self._emit(Packet(self.life.host, peer, self._inlets[peer].received))

    def _emit(self, packet: Packet) -> None:
        if packet.receiver == self.life.host:
            self.receive(packet)
        else:
            self._output.append(packet)


class _Suspects:
    """The step that is about to be taken, and the blame of those that the host has died in."""

    def __init__(self, life: Life) -> None:
        self.current: str | None = None
        last, blame = json.loads(life.attempts or "[null, {}]")
        if last is not None and life.blame:
            blame[last] = blame.get(last, 0) + life.blame
        departed = [s for s in blame if s.startswith("-") and not s.startswith(f"{life.client}:")]
        self.blame: dict[str, int] = {step: n for step, n in blame.items() if step not in departed}

    def acquit(self) -> int:
        """Clear the current step, as of the next commit. Give the blame that it had."""
        step, self.current = self.current, None
        return self.blame.pop(step or "", 0)

    def forget(self, message: str) -> None:
        for step in (message, f"{message}:load"):
            self.blame.pop(step, None)

    def dump(self) -> str:
        return json.dumps([self.current, self.blame]) if self.current or self.blame else ""
