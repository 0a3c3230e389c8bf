"""References and promises. A call on either is a message, so neither has methods of its own."""

import os
from collections.abc import Callable, Generator
from typing import Any, Generic, NoReturn, Protocol, TypeVar

from anabranch.base.errors import ShippingError, UnknownMethodError, UsageError
from anabranch.vats.scope import thread

T = TypeVar("T")
Once = tuple[str, int]
"""The key of `ab.once`, and a fingerprint of the call."""
PING = ""
"""A method that every object has, and that does nothing."""

FAR = "a web-key"
"""The home of a reference that any cluster, or none, may use."""


class Caller(Protocol):
    """What sends calls and keeps their promises: a vat during its turn, or a client."""

    home: str
    in_turn: bool

    def now(self) -> float: ...
    def promise(self) -> "tuple[Promise[Any], Ref[Any]]": ...
    def when(self, promise: "Promise[Any]", on_value: Any, on_error: Any) -> "Promise[Any]": ...
    def gather(self, promises: "list[Promise[Any]]") -> "Promise[list[Any]]": ...
    def first(self, promises: "list[Promise[Any]]") -> "Promise[Any]": ...
    def shield(self, promise: "Promise[T]") -> "Promise[T]": ...
    def cancel(self, promise: "Promise[Any]") -> "Promise[None]": ...
    def timeout(self, promise: "Promise[T]", seconds: float) -> "Promise[T]": ...
    def resolved(self, value: T) -> "Promise[T]": ...
    def destroy(self, ref: "Ref[Any]") -> "Promise[None]": ...
    def pack_call(self, what: str, *call: Any) -> bytes: ...
    def call(
        self, target: "Ref[Any] | Promise[Any]", method: str, arguments: bytes, once: Once | None
    ) -> "Promise[Any]": ...


clients: dict[str, Caller] = {}
"""The open clusters of this process, by home, the newest last."""
os.register_at_fork(after_in_child=clients.clear)
reattach_after_fork: dict[str, Callable[[], Caller]] = {}
"""By home: gives a forked child a client of its own, where the cluster allows that."""


def caller_for(target: "Ref[Any] | Promise[Any]") -> Caller:
    """Give the caller through which this thread may use a reference or a promise."""
    scope = thread.scope
    if scope is not None and not scope.in_turn:
        raise UsageError("An effect cannot call vats. Return a value from it, and await that.")
    vat: Caller | None = scope
    if isinstance(target, Promise):
        caller: Caller = target._caller
        if caller is vat or (vat is None and not caller.in_turn):
            return caller
        raise UsageError("A promise can be used only where it was made: in its vat, or outside.")
    if vat is not None:
        if vat.home != target._home and target._home != FAR:
            raise UsageError(_foreign(target))
        return vat
    return clients.get(target._home) or target._other_caller()


def require_public(name: str) -> None:
    if name.startswith("_"):
        raise UnknownMethodError(
            f"{name} is private: a name that starts with _ cannot be called from outside."
        )


class _Target:
    __slots__ = ()

    def __getattr__(self: Any, name: str) -> "Method":
        if name.startswith("_"):
            require_public(name)
        return Method(self, name)

    def _method_once(self: Any, name: str, once: Any) -> "Method":
        return Method(self, name, once)

    def __copy__(self: T) -> T:
        return self

    def __deepcopy__(self: T, memo: object) -> T:
        return self


class Ref(_Target, Generic[T]):
    """A reference to an object in a vat. `ref.method(...)` sends a call, and gives a promise."""

    __slots__ = ("_home", "_number", "_vat")

    def __init__(self, home: str, vat: int, number: int = 0) -> None:
        self._home = home
        self._vat = vat
        self._number = number
        """0 is the vat's first object, and a negative number the resolver of a promise."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ref):
            return NotImplemented
        return (self._vat, self._number, self._home) == (other._vat, other._number, other._home)

    def __hash__(self) -> int:
        return hash((self._vat, self._number))

    def _fingerprint(self) -> Any:
        return self._vat, self._number

    def _destroy(self) -> "Promise[None]":
        return caller_for(self).destroy(self)

    def _other_caller(self) -> Caller:
        if reattach := reattach_after_fork.get(self._home):
            return reattach()
        raise UsageError(
            f"{self!r} cannot be called: no cluster is open on {self._home} in this process.\n"
            "Call it inside the `with ab.Cluster(...)` block, or in a vat's turn."
        )

    def __repr__(self) -> str:
        part = "resolver in " if self._number < 0 else f"object {self._number} in "
        return f"<Ref to {part if self._number else ''}vat {self._vat:x}>"

    def __reduce__(self) -> tuple[Any, ...]:
        scope = thread.scope
        if scope is None:
            return Ref, (self._home, self._vat, self._number)
        if scope.home != self._home:
            raise ShippingError(_foreign(self))
        scope.releasing(self._vat)
        return _ref, (self._vat, self._number)


def _ref(vat: int, number: int) -> Ref[Any]:
    return Ref(thread.scope.home, vat, number)


def _foreign(ref: Ref[Any]) -> str:
    return f"{ref!r} belongs to another cluster, the one on {ref._home}. Give it a web-key."


class Promise(_Target, Generic[T]):
    """A result that may not have arrived. A call on it waits, in order, for the reference."""

    __slots__ = ("__weakref__", "_caller", "_id")

    def __init__(self, keeper: Any, id: int) -> None:
        self._caller = keeper
        self._id = id

    def __await__(self) -> Generator[Any, None, T]:
        raise UsageError("A promise of a vat can be awaited only by that vat's async methods.")

    def __bool__(self) -> NoReturn:
        raise UsageError(
            "A promise is neither true nor false: its value may not have arrived.\n"
            "Use ab.wait(promise) outside vats, or await it inside one."
        )

    def __repr__(self) -> str:
        return f"<Promise {self._id}>"

    def __reduce__(self) -> NoReturn:
        raise ShippingError(
            "A promise cannot be sent inside a message.\nPass its value on with ab.when or "
            "ab.wait, return the promise itself, or join several into one with ab.gather."
        )


class Method:
    """A method of a far object. It can be kept, sent, and used as a callback."""

    __slots__ = ("_name", "_once", "_target")

    def __init__(self, target: Ref[Any] | Promise[Any], name: str, once: Any = None) -> None:
        self._target = target
        self._name = name
        self._once = once

    def __call__(self, /, *args: Any, **kwargs: Any) -> Promise[Any]:
        caller = caller_for(self._target)
        arguments = caller.pack_call(self._name, args, kwargs)
        once = self._once and self._once(self._name, args, kwargs)
        return caller.call(self._target, self._name, arguments, once)

    def __repr__(self) -> str:
        return f"<method {self._name} of {self._target!r}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Method, (self._target, self._name, self._once)


# Any public attribute of a reference, a promise or a method would be taken for a remote method.
# So the rest of anabranch reads their parts with these.


def home_of(ref: Ref[Any]) -> str:
    return ref._home


def vat_of(ref: Ref[Any]) -> int:
    return ref._vat


def address_of(ref: Ref[Any]) -> tuple[int, Any]:
    """Give its vat, and its object's number there."""
    return ref._vat, ref._number


def promise_id(promise: Promise[Any]) -> int:
    return promise._id


def caller_of(promise: Promise[Any]) -> Any:
    """Give the `Caller` that made the promise, and keeps it."""
    return promise._caller


def target_of(method: Method) -> Ref[Any] | Promise[Any]:
    return method._target


def method_name(method: Method) -> str:
    return method._name


def ping(ref: Ref[Any]) -> Promise[None]:
    """Give a promise that breaks if the reference leads nowhere."""
    return Method(ref, PING)()
