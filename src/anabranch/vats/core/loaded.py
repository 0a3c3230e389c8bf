"""Bring a host's vats into memory for their messages, save them, and let them go.

A vat that cannot run is put on hold, with its messages kept, and the others go on.
"""

import logging
import pickle
from collections import OrderedDict

from anabranch.base.errors import DamagedStoreError, Error, NoSuchVatError, PoisonError, StoreError
from anabranch.base.sizes import KB
from anabranch.base.stored import PREFIX, MissingCode
from anabranch.vats.core import messages as m
from anabranch.vats.core.budget import Budget
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.flushing import Flush
from anabranch.vats.core.messages import DONE, Message
from anabranch.vats.core.migration import migrate, outdated
from anabranch.vats.core.names import NotSupplied, find
from anabranch.vats.core.outcomes import PASS_THROUGH, Undo, broken, expected, refusal, summary
from anabranch.vats.core.promises import Promises
from anabranch.vats.core.records import Effect, Hold, Notice, VatRow
from anabranch.vats.core.saving import save
from anabranch.vats.core.vat import Vat
from anabranch.vats.scope import thread

_HEAVY = 256 * KB
"""A larger vat leaves memory only for being idle, since loading it again is slow."""
_REMEMBERED_GONE = 1000
_CALLBACKS_CHECKED = 1000
"""How many callbacks are checked for missing code when a vat is loaded. The others are checked
when they are due."""
_FOR_HOST = (m.CREATE, m.RESUME, m.SHORTEN_LOGS, m.ADD_EFFECT, m.DROP_EFFECT, m.RETRY_EFFECT)


class LoadedVats:
    """Its methods change the thread's scope, and leave the host to put it back."""

    def __init__(self, context: HostContext) -> None:
        self._context = context
        self.vats: OrderedDict[int, Vat] = OrderedDict()
        """In memory, the least recently used first."""
        self.touched: dict[int, Vat] = {}
        self.compacting: dict[int, Vat] = {}
        """Those that have a part of a snapshot or a flush to write with each commit."""
        self.budget = Budget(context)
        self.resuming = False
        """Whether the group lifts a hold. Kept messages must then go before any others."""
        self.full = False
        """Whether the group must end: it lifts a hold, or has used as much as memory takes."""
        self._used: dict[int, float] = {}
        self._holds: set[int] = set()
        self._unflushable: dict[int, Undo] = {}
        self._gone: dict[int, m.Outcome] = {}
        """The answer for calls to some vats that no longer exist, or never did."""

    def deliver(self, message: Message) -> bool:
        """Run a message's turn. Gives False if its vat is on hold."""
        vat = self.touched.get(message[1])
        if vat is None or message[0] >= m.CREATE:
            self.full = len(self.touched) >= self._context.limits.resident_vats
            if self._is_for_host(message):
                self._serve(message)
                return True
            vat = self.wake(message[1])
            if vat is None:
                if self.is_held(message[1]):
                    return False
                self._refuse(message)
                return True
        thread.scope = vat
        vat.run(message)
        context = self._context
        if context.outbox_bytes > context.limits.group_bytes:
            self.full = True
        elif context.expected_bytes:
            self.full |= context.has_used_its_memory
        return True

    def is_held(self, vat: int) -> bool:
        return vat in self._holds or vat in self._context.group.holds

    def needs_loading(self, message: Message) -> bool:
        vat = message[1]
        if vat in self.vats or self._is_for_host(message) or self.is_held(vat):
            return False
        return self._row(vat) is not None

    def wake(self, id: int) -> Vat | None:
        """Give the vat, unless it does not exist or is on hold. This may run its constructor."""
        if self.is_held(id):
            return None
        vat = self.vats.get(id)
        if vat is not None:
            self.touched[id] = vat
        elif row := self._row(id):
            vat = self._load(id, row) if row.born else self._construct(id, row)
        return vat

    def hold(self, id: int, state: str, error: BaseException) -> None:
        context = self._context
        cause = error.__cause__ if isinstance(error, Undo) else None
        known = isinstance(error, Undo | MissingCode | Error)
        reason = str(error) if known else f"its state cannot be unpickled: {summary(error)}"
        if cause is not None:
            reason = f"{reason}: {summary(cause)}".removeprefix(": ")
        reason = reason or "its turn raised ab.Undo"
        context.group.holds[id] = Hold(state, reason, broken(cause, context)[1] if cause else None)
        text = f"{self.describe(id)} is {state}, and its messages are kept: {reason}"
        is_expected = isinstance(error, NotSupplied) or vars(error).get("_is_expected")
        level = logging.INFO if is_expected else logging.WARNING
        context.notices.append(Notice(level, text))

    def poison_error(self, message: Message, *, loading: bool) -> PoisonError:
        """A class with a method `_describe_call(name, arguments)` can say what it was to do."""
        what = "Loading" if loading else f"The call of {m.describe(message)} on"
        error = PoisonError(
            f"{what} {self.describe(message[1])} was given up: its host died, or stopped "
            "answering, each time. Look for an exit, a crash in C code, an endless loop or a want "
            "of memory, and move slow work to ab.effect."
        )
        vat = None if loading or message[0] != m.CALL else self.vats.get(message[1])
        if vat is not None and (describe := getattr(type(vat.root), "_describe_call", None)):
            thread.scope = vat
            error = PoisonError(describe(vat.root, *message[5:7]) or str(error))
        return error

    def give_up(self, message: Message, error: Exception, *, loading: bool) -> bool:
        """Deal with a step that cannot be committed. Gives True if that used up the message."""
        row = self._row(message[1])
        if loading and row is not None and not row.born:
            self._fail_spawn(message[1], error)
        elif row is not None and _pauses_on_failure(row, message):
            undo = Undo()
            undo.__cause__ = error
            self.hold(message[1], "paused", undo)
        elif not loading and message[0] in (m.CALL, m.CALLBACK, m.CALL_AGAIN):
            self._context.answer(message[2], message[3], broken(error, self._context))
            return True
        elif not loading and message[0] == m.CONTINUE and message[6] is None:
            self._context.send((*message[:6], str(error)))  # only that method is held
            return True
        else:
            self.hold(message[1], "asleep", error)
        return False

    def describe(self, id: int) -> str:
        if row := self._context.group.created.get(id):
            return m.describe_vat(id, row.name, row.class_name)
        try:
            return self._context.store.describe(id)
        except StoreError:
            return m.describe_vat(id)

    def save(self, *, compact: bool) -> None:
        if compact:
            self.touched.update(self.compacting)
        for vat in self.touched.values():
            thread.scope = vat
            if compact and vat.flush is not None and not vat.journal.holds_a_copy:
                if vat.has_unsaved_methods:  # an entry that they hold must not go to a page unseen
                    save(vat, self._context)
                self._go_on_flushing(vat, vat.flush)
            save(vat, self._context)

    def _go_on_flushing(self, vat: Vat, flush: Flush) -> None:
        # The log keeps all that comes until the flush ends, and a restart would have to read it.
        is_log_long = vat.journal.replay_seconds > self._context.limits.replay_seconds / 3
        try:
            flush.go_on(urgent=is_log_long or self.budget.stops_turns)
        except Undo as error:  # no message is at fault, so none could be given up
            self._unflushable[vat.id] = error
            raise
        vat.journal.is_outdated |= flush.is_done and flush.written > 0

    def committed(self, ticks: float) -> None:
        for id, hold in self._context.group.holds.items():
            (self._holds.add if hold else self._holds.discard)(id)
        for id, vat in self.touched.items():
            self.vats.move_to_end(id)
            self._used[id] = ticks
            self.budget.note_commit(vat)
            if vat.journal.compacting or vat.flush is not None:
                self.compacting[id] = vat
            else:
                self.compacting.pop(id, None)
        self.touched.clear()
        self.resuming = self.full = False
        if len(self.vats) > self._context.limits.resident_vats:
            self.evict(ticks)
        elif self._context.limits.memory is not None:
            self._make_room()

    def shorten_logs(self, *, thoroughly: bool) -> bool:
        are_short = self.budget.shorten_logs(self.vats.values(), thoroughly=thoroughly)
        self.compacting.update((id, self.vats[id]) for id in self.budget.flushing)
        return are_short

    def _make_room(self) -> None:
        for id in self.budget.make_room(self.vats, self._used):
            self._forget(id)
        self.compacting.update((id, self.vats[id]) for id in self.budget.flushing)

    def roll_back(self) -> None:
        """Forget the vats that ran. They come back from the store, as after a crash."""
        for id in list(self.touched):
            self._forget(id)
        self.resuming = self.full = False

    def hold_unflushable(self) -> None:
        """After a roll-back: put to sleep the vat whose flush has failed, if that was the cause."""
        while self._unflushable:
            id, error = self._unflushable.popitem()
            self.hold(id, "asleep", error)

    def evict(self, ticks: float) -> None:
        limits, leaving = self._context.limits, list[int]()
        excess = len(self.vats) - limits.resident_vats
        for id, vat in self.vats.items():
            idle = self._used[id] < ticks - limits.idle_seconds
            if not idle and (len(leaving) >= excess or id == next(reversed(self.vats))):
                break
            if idle or (len(vat.state) + vat.journal.size < _HEAVY and id not in self.compacting):
                leaving.append(id)
        for id in leaving:
            self._forget(id)
        self._make_room()

    def _is_for_host(self, message: Message) -> bool:
        if message[1] < 0:  # for a client, from another or from before vats moved
            return True
        if message[0] == m.DESTROY:
            return not message[4]
        return message[0] in _FOR_HOST

    def _serve(self, message: Message) -> None:
        kind, id, asker, promise = message[:4]
        group, outcome = self._context.group, DONE
        if id < 0:
            self._context.send(message)
            return
        if kind == m.CREATE:
            group.created[id] = VatRow(message[4], message[5], False, message[6])
        elif kind == m.ADD_EFFECT:
            effect = Effect._make(message[4])._replace(due=self._context.arrival_time())
            group.effects[effect[:2]] = effect
        elif kind == m.DROP_EFFECT:
            group.effects[message[4:]] = None
        elif kind == m.RETRY_EFFECT:
            self._retry_effect(*message[4:])
        elif kind == m.SHORTEN_LOGS:
            outcome = True, pickle.dumps(self.shorten_logs(thoroughly=True))
        else:
            if kind == m.DESTROY:
                self._destroy(id)
            else:
                group.resumed.append(id)
            # The kept messages of a destroyed vat run too, so that their promises are broken.
            held = sorted({*self._holds, *group.holds}) if id == 0 else [id] * self.is_held(id)
            group.holds.update(dict.fromkeys(held))
            self._context.resumes.update(held)
            self.resuming = bool(held)
            self.full |= self.resuming
        self._context.answer(asker, promise, outcome)

    def _retry_effect(self, vat: int, number: int) -> None:
        """Make an effect due now, with one attempt more. A running attempt is abandoned: its thread
        goes on, but its result is not used."""
        effects = self._context.group.effects
        if (vat, number) not in effects and (effect := self._context.store.effect(vat, number)):
            due, retries = self._context.arrival_time(), effect.retries + 1
            effects[vat, number] = effect._replace(running=False, due=due, retries=retries)

    def _row(self, id: int) -> VatRow | None:
        group = self._context.group
        if id in group.destroyed:
            return None
        try:
            row = group.created.get(id) or self._context.store.vat(id)
        except DamagedStoreError as error:
            self.hold(id, "asleep", error)
            return None
        if row is None and id == m.GATEWAY:
            row = group.created[id] = VatRow(None, m.GATEWAY_CLASS, False, b"")
        return row

    def _construct(self, id: int, row: VatRow) -> Vat | None:
        thread.scope = vat = self.vats[id] = self.touched[id] = Vat(id, row, self._context)
        try:
            vat.construct(row.state)
        except PASS_THROUGH:
            raise
        except BaseException as error:
            self._fail_spawn(id, error)
            return None
        return vat

    def _load(self, id: int, row: VatRow) -> Vat | None:
        context = self._context
        try:
            thread.scope = vat = Vat(id, row, context)
            count, state = pickle.loads(row.state)
            changes = context.store.changes(id, row.generation)
            classes = vat.heap.load(state, vat.journal.replay(row.generation, changes, count))
            stale = outdated(vat.heap.versions, classes)
            if not (row.class_name.startswith(PREFIX) or context.is_only_reading):
                vat.require_callbacks(_CALLBACKS_CHECKED)
        except Exception as error:
            if type(error) is StoreError:  # the database is out of reach: not this vat's fault
                raise
            self.hold(id, "asleep", error)
            return None
        vat.state = row.state
        self.vats[id] = self.touched[id] = vat
        if stale:
            migrate(vat.heap.objects, stale)
            vat.journal.restart(context.group)
            vat.end_turn()
        return vat

    def _fail_spawn(self, id: int, cause: BaseException) -> None:
        error = NoSuchVatError(f"{self.describe(id)} was not created: {summary(cause)}")
        error.__cause__ = cause
        self._remember_gone(id, error)
        self._context.notices.append(Notice(logging.ERROR, str(error)))
        self._destroy(id)

    def _remember_gone(self, id: int, error: NoSuchVatError) -> None:
        self._gone[id] = broken(refusal(error, id, 0), self._context)
        if len(self._gone) > _REMEMBERED_GONE:
            del self._gone[next(iter(self._gone))]

    def _destroy(self, id: int) -> None:
        context, vat = self._context, self.vats.get(id)
        try:
            owed = list(
                (vat.promises if vat else Promises(None, context.store.promises(id))).owed()
            )
        except DamagedStoreError:
            owed = []
        if id not in context.group.destroyed and (owed or self._is_of_a_job(id)):
            error = NoSuchVatError(f"{self.describe(id)} was destroyed before it answered.")
            if self._is_of_a_job(id):  # deleting a job leaves its own messages unanswered
                self._remember_gone(id, expected(error))
            for asker, promise in filter(any, owed):
                context.answer(asker, promise, broken(error, context))
        context.group.destroyed[id] = None
        self._forget(id)

    def _is_of_a_job(self, id: int) -> bool:
        row = self._row(id)
        return row is not None and row.class_name.startswith(PREFIX) and _pauses_on_failure(row)

    def _refuse(self, message: Message) -> None:
        if message[0] in (m.DESTROY, m.CANCEL, m.CANCEL_ALL):
            self._context.answer(message[2], message[3], DONE)
        elif message[0] in (m.CALL, m.CALL_AGAIN) or (message[0] == m.CALLBACK and message[2]):
            why = "does not exist: it was destroyed, or its constructor failed."
            error = NoSuchVatError(f"{m.describe_vat(message[1])} {why}")
            refusal(error, message[1], message[4] if message[0] == m.CALL else None)
            outcome = self._gone.get(message[1]) or broken(error, self._context)
            self._context.answer(message[2], message[3], outcome)

    def _forget(self, id: int) -> None:
        if vat := self.vats.get(id):
            vat.release()
        for table in (self.vats, self.touched, self.compacting, self._used):
            table.pop(id, None)
        self.budget.forget(id)


def _pauses_on_failure(row: VatRow, message: Message = (None,)) -> bool:
    """A class that sets `_pauses_on_failure` is paused instead, with the message kept. One that
    sets `_calls_never_given_up` is paused for calls of those methods."""
    try:
        cls = find(row.class_name)
    except MissingCode:
        return True
    if message[0] == m.CALL and message[5] in getattr(cls, "_calls_never_given_up", ()):
        return True
    return bool(getattr(cls, "_pauses_on_failure", False))
