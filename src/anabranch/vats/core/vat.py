"""Run one vat's turns, and serve what its code asks for during them.

Nothing here takes effect until the context's group commits. A turn that raises `Undo` or
`MissingCode` may have changed anything, so the group is then dropped, with its vats.
"""

import difflib
import functools
import inspect
import pickle
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import (
    Error,
    NoSuchVatError,
    ShippingError,
    UnknownMethodError,
    UsageError,
)
from anabranch.base.keys import stable_hash
from anabranch.base.stored import PREFIX, MissingCode
from anabranch.vats.core import messages as m
from anabranch.vats.core import promises as p
from anabranch.vats.core.cancelling import Cancelling
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.flushing import Flush
from anabranch.vats.core.heap import ROOT
from anabranch.vats.core.journal import Journal
from anabranch.vats.core.messages import DONE, Message, Outcome
from anabranch.vats.core.methods.running import Methods
from anabranch.vats.core.names import NotSupplied, class_name, find, unpack
from anabranch.vats.core.outcomes import (
    PASS_THROUGH,
    AnswerLater,
    Resolver,
    Undo,
    broken,
    error_of,
    refusal,
)
from anabranch.vats.core.records import Effect, OnceRow, VatRow
from anabranch.vats.references import PING, Once, Promise, Ref, address_of
from anabranch.vats.scope import why_unpicklable, within_limit

_UNTRACED = 8
"""The length of the message of a call that has no trace."""


class Interceptor:
    """A vat's root that takes some calls unopened, before any `once` key is looked up.

    The hooks have private names so that they cannot be called from outside.
    """

    def _intercepts(self, number: Any) -> bool:
        raise NotImplementedError

    def _intercept(self, number: Any, name: str, arguments: bytes, once: Once | None) -> Any:
        raise NotImplementedError


class Vat(Cancelling):
    """Implements `Caller`. Its methods run with itself as the thread's scope."""

    flush: Flush | None = None

    def __init__(self, id: int, row: VatRow, context: HostContext) -> None:
        super().__init__(id, row, context)
        self.journal = Journal(id, self.heap, context)
        self.state = b""
        """As it was last saved."""
        self.bytes_sent = 0
        """The size of its calls' arguments, since it was loaded."""

    @functools.cached_property
    def methods(self) -> Methods:
        return Methods(self)

    @property
    def has_unsaved_methods(self) -> bool:
        return "methods" in vars(self) and self.methods.are_unsaved

    def release(self) -> None:
        """Break its reference cycles, so that it leaves memory without the garbage collector."""
        for part in ("heap", "journal", "promises", "methods"):
            vars(self).pop(part, None)

    def waiting_callbacks(self, most: int) -> list[tuple[bytes, int]]:
        """Give each pair of callbacks, pickled, and how many arguments they will be given."""
        waiting = [(callbacks, 1) for callbacks in self.promises.callbacks()]
        timers = self._context.store.timers_of(self.id, most)
        waiting += [(x[4], int(x[6] is not None)) for x in timers if x[0] == m.CALLBACK]
        return waiting[:most]

    def require_callbacks(self, most: int) -> None:
        """Raise `MissingCode` if a callback or a timer waits for code that is gone."""
        for callbacks, _ in self.waiting_callbacks(most):
            try:
                unpack(callbacks, self)
            except NotSupplied:
                continue
            except MissingCode:
                raise
            except Exception:  # its promise will break with that
                continue

    # Turns

    def construct(self, call: bytes) -> None:
        """Make the root object. It exists before `__init__` runs, which may export it."""
        cls, args, kwargs = unpack(call, self) if call else (find(self.class_name), (), {})
        root = cls.__new__(cls, *args, **kwargs)
        self.heap.set_root(root)
        try:
            root.__init__(*args, **kwargs)
        finally:
            self.end_turn()

    def run(self, message: Message) -> None:
        kind = message[0]
        if kind == m.CALL:
            (self._on_call if len(message) == _UNTRACED else self._on_traced_call)(*message[2:])
        elif kind == m.SETTLE:
            self.settle(*message[4:])
        elif kind == m.CALLBACK:
            self._on_callback(*message[2:])
        elif kind == m.CONTINUE:
            self.methods.go_on(*message[4:])
        elif kind == m.CANCEL:
            self._on_cancel(*message[2:])
        elif kind == m.CANCEL_ALL:
            self._on_cancel_all(*message[2:])
        elif kind == m.CALL_AGAIN:
            self._on_call_again(*message[2:])
        elif kind == m.EXPIRE:
            self._on_expire(*message[4:])
        elif kind == m.DESTROY:
            self._on_withdraw(*message[2:])
        if self._calls:
            self.end_turn()

    def _on_traced_call(self, *call: Any) -> None:
        """One of our own classes can say what to call it, with `_span_name(method, arguments)`."""
        *call, parent = call  # type: ignore[assignment]
        name = f"{type(self.root).__qualname__}.{call[3]}"
        if self.class_name.startswith(PREFIX) and hasattr(type(self.root), "_span_name"):
            name = self.root._span_name(*call[3:5])  # noqa: SLF001
        with self.span(name, parent):
            self._on_call(*call)

    def _on_call(
        self, asker: int, promise: int, number: int, name: str, arguments: bytes, once: Once | None
    ) -> None:
        root = self.heap.objects[ROOT]
        if isinstance(root, Interceptor) and root._intercepts(number):  # noqa: SLF001
            call = (number, name, arguments, once)
            return self._invoke(root._intercept, call, {}, name, asker, promise)  # noqa: SLF001
        from_client = asker < 0
        if once is not None and (number <= ROOT or number in self.heap.exported):
            if self._repeats(once, asker, promise):
                return None
            asker, promise = self.id, self._remember(once, asker, promise)
        try:
            method = self.find_method(number, name)
            try:
                args, kwargs = pickle.loads(arguments)
            except Exception:
                args, kwargs = unpack(arguments, self)
        except Exception as error:
            if isinstance(error, MissingCode) and not from_client:
                raise  # the sender has committed, so the message must not be lost
            if not isinstance(error, Error):
                error = ShippingError(f"The arguments of {name}() cannot be unpickled: {error}")
            self._context.answer(asker, promise, broken(refusal(error, self.id, number), self))
        else:
            self._invoke(method, args, kwargs, name, asker, promise)
        return None

    def find_method(self, number: int, name: str) -> Any:
        if number == ROOT or number in self.heap.exported:
            target = self.heap.objects[number]
        elif number < 0:
            target = Resolver(self, -number)
        else:
            raise NoSuchVatError(f"Object {number} of {self} was destroyed.")
        if name == PING:
            return type(None)
        method = None if name.startswith("_") else getattr(target, name, None)
        if callable(method):
            return method
        cls = type(target)
        renamed = stored.method_named(cls, name)  # the call may be from an earlier release
        if renamed != name and name.isidentifier() and "_" not in (name[0], renamed[0]):
            return getattr(target, renamed)
        public = [n for n in dir(cls) if not n.startswith("_") and callable(getattr(cls, n, None))]
        if name in dir(target):
            hint = "Only methods can be called from outside: add one that returns it."
        elif similar := difflib.get_close_matches(name, public, 1):
            hint = f"Did you mean {similar[0]}()?"
        else:
            hint = f"It has: {', '.join(public) or 'none'}."
        raise UnknownMethodError(f"{type(target).__qualname__} has no public method {name}. {hint}")

    def _invoke(
        self, function: Any, args: Any, kwargs: Any, name: str, asker: int, promise: int
    ) -> None:
        if self.has_failed:
            self.note_recovery(name)
        try:
            result = function(*args, **kwargs)
            if type(result) is CoroutineType:
                result = self.methods.start(result)
                if not asker:  # nothing observes the promise, so its error will count as a failure
                    return
            if isinstance(result, Promise):
                self.listen(result, (p.FORWARD, asker, promise))
                return
            if type(result) is AnswerLater:
                result.keep(asker, promise)
                return
            outcome = DONE if result is None or not asker else self.fulfilled(result, name)
        except PASS_THROUGH:
            raise
        except BaseException as error:
            outcome = broken(error, self, f"In {name}() of {self}")
            self.note_error(name, outcome, failed=not asker)
        self._context.answer(asker, promise, outcome)

    def _repeats(self, once: Once, asker: int, promise: int) -> bool:
        context, (key, fingerprint) = self._context, once
        known = context.group.once.get((self.id, key)) or context.store.once(self.id, key)
        if known is None or (known.outcome and known.at < self.now() - context.limits.once_seconds):
            return False
        if known.fingerprint != fingerprint:
            error = UsageError(f"The once key {key} was used for another call of {self}.")
            context.answer(asker, promise, broken(error, self))
        elif known.outcome:
            context.answer(asker, promise, known.outcome)
        elif known.promise not in self.promises:
            # Only a host that has been replaced can see a row that is newer than its vat.
            raise Undo("another host has run the same call")
        else:
            self.listen(self.promises.handle(known.promise), (p.FORWARD, asker, promise))
        return True

    def _remember(self, once: Once, asker: int, promise: int) -> int:
        number = self.new_promise()
        self.promises.listen(number, (p.REMEMBER, *once))
        self.promises.listen(number, (p.FORWARD, asker, promise))
        self._context.group.once[self.id, once[0]] = OnceRow(self.now(), once[1], number, None)
        return number

    def _on_callback(
        self, asker: int, promise: int, callbacks: bytes, pins: list[int], outcome: Outcome | None
    ) -> None:
        if outcome is None and asker == self.id and not self.promises.pending(promise):
            return  # a timer that was cancelled as it fired
        if not self.heap.has_pinned(pins):
            # Only a host that has been replaced can load a vat that is newer than its message.
            raise Undo("another host has run the same callback")
        if outcome is None and asker == self.id:
            self.set_source(promise, None)
        args: tuple[Any, ...] = ()
        try:
            on_value, on_error, *trace = unpack(callbacks, self)
            if outcome is None:
                callback = on_value
            elif outcome[0]:
                callback, args = on_value, (unpack(outcome[1], self),) if on_value else ()
            else:
                callback, args = on_error, (error_of(outcome, self),)
        except MissingCode:
            raise
        except Exception as error:
            callback, outcome = None, broken(error, self)
        if callback is not None:
            name = getattr(getattr(callback, "func", callback), "__name__", "a callback")
            if trace:
                with self.span(f"{type(self.root).__qualname__}.{name}", *trace):
                    self._invoke(callback, args, {}, name, asker, promise)
            else:
                self._invoke(callback, args, {}, name, asker, promise)
        elif outcome is not None:
            if not (outcome[0] or asker):
                self.note_unobserved(outcome)
            self._context.answer(asker, promise, outcome)
        self.heap.unpin(pins)

    def _on_withdraw(self, asker: int, promise: int, number: int) -> None:
        if number in self.heap.exported:
            self.heap.exported.remove(number)
            self.heap.unpin([number])
        self._context.answer(asker, promise, DONE)

    # What the vat's code can ask for

    @property
    def placement(self) -> m.Placement:
        return self._context.incarnation.placement

    def call(
        self, target: Ref[Any] | Promise[Any], method: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        self.bytes_sent += len(arguments)
        if isinstance(target, Ref):
            if self.trace:
                return self._ask(m.CALL, *address_of(target), method, arguments, once, self.trace)
            return self._ask(m.CALL, *address_of(target), method, arguments, once)
        self.listen(target, (p.PIPE, promise := self.new_promise(), method, arguments, once))
        return self.promises.handle(promise)

    def destroy(self, ref: Ref[Any]) -> Promise[None]:
        return self._ask(m.DESTROY, *address_of(ref))

    def when(self, promise: Promise[Any], on_value: Any, on_error: Any) -> Promise[Any]:
        callbacks, pins = self.pack_callbacks(on_value, on_error)
        self.listen(promise, (p.OBSERVE, number := self.new_promise(), callbacks, pins))
        return self.promises.handle(number)

    def after(self, seconds: float, callback: Callable[[], Any]) -> Promise[Any]:
        callbacks, pins = self.pack_callbacks(callback, None)
        number = self.new_promise((p.TIMER, pins))
        details = callbacks, pins, None
        self._calls.append((number, m.CALLBACK, self.id, details, self.now() + seconds))
        return self.promises.handle(number)

    def effect(
        self, name: str, call: bytes, retries: int, queue: str, *, is_limited: bool
    ) -> Promise[Any]:
        slot = (stable_hash(queue) if is_limited else self.id) % m.SLOTS
        number = self.new_promise((p.EFFECT, slot if is_limited else None))
        key = f"{self._context.incarnation.salt}-{self.id:x}-{number:x}"
        effect = Effect(
            self.id,
            number,
            key,
            name,
            call,
            self.now(),
            retries,
            queue=queue,
            slot=slot,
            origin=str(self),
            trace=self.trace,
        )
        if is_limited:
            self._calls.append((number, m.ADD_EFFECT, m.queue_address(slot), tuple(effect), None))
        else:
            self._context.group.effects[self.id, number] = effect
        return self.promises.handle(number)

    def start(self, coroutine: Any) -> Promise[Any]:
        return self.methods.start(coroutine)

    def _interrupt(self, method: int) -> None:
        self.methods.cancel(method)

    def _on_cancel_all(self, asker: int, promise: int) -> None:
        """Cancel its methods, and the effects and timers that no method waits for."""
        if not self.class_name.startswith(PREFIX):
            for number in self.promises.outermost_work():
                if not self.methods.drop_if_held(number):
                    self._cancel(number, asks_itself=True)
            self.clear_failure()
        self._context.answer(asker, promise, DONE)

    def _on_call_again(self, asker: int, promise: int, name: str) -> None:
        """Start failed work anew. An operator can write the store, so the method may be private."""
        try:
            own = getattr(self.root, name, None)
            method = own if inspect.ismethod(own) else self.find_method(ROOT, name)
            inspect.signature(method).bind()
        except (UnknownMethodError, TypeError) as error:
            refused = UsageError(f"{name}() of {self} cannot be called without arguments: {error}")
            known = error if isinstance(error, UnknownMethodError) else refused
            self._context.answer(asker, promise, broken(known, self))
            return
        self._context.answer(asker, promise, DONE)
        self.clear_failure()
        self._invoke(method, (), {}, name, 0, 0)

    @property
    def root(self) -> Any:
        """The object that the vat was spawned as."""
        return self.heap.objects[ROOT]

    def export(self, thing: object) -> Ref[Any]:
        number = self.heap.number_of(thing)
        if number is None or (number != ROOT and number not in self.heap.exported):
            self.heap.exported.add(number := self.heap.pin(thing))
        return Ref(self.home, self.id, number)

    def spawn(self, cls: type, call: bytes, host: str | int | None) -> Ref[Any]:
        """Its row is in this commit, so it exists for whoever is given the reference."""
        vat = self._context.ids.new(host)
        self._context.group.created[vat] = VatRow(None, class_name(cls), False, call)
        self._context.send((m.WAKE, vat, 0, 0))
        return Ref(self.home, vat)

    def pack_callbacks(self, *callbacks: object) -> tuple[bytes, list[int]]:
        try:
            data, pins = self.heap.pack_callback(
                (*callbacks, self.trace) if self.trace else callbacks
            )
        except UsageError:
            raise
        except Exception as error:
            raise ShippingError(
                f"A callback cannot be stored: {why_unpicklable(callbacks, error, 'callbacks')}.\n"
                "The store holds names, never code. Use a method or a named function, with "
                "functools.partial for its data."
            ) from None
        return within_limit(data, "A callback's data"), pins
