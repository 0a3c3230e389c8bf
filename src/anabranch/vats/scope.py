"""Know on whose behalf this thread runs, and copy values for sending.

Values are pickled by the standard pickler, which holds classes and functions by name. That is what
keeps code out of the store.
"""

import enum
import io
import itertools
import pickle
import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import Error, MessageTooLargeError, ShippingError
from anabranch.base.sizes import MB, format_size
from anabranch.shipping.culprit import find_culprit

MAX_MESSAGE = 64 * MB
local_class_reductions: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""How to pickle each class that has no name but a supplied one."""


class Pickler(pickle.Pickler):
    """It writes stored names, and lets an exception's constructor differ from its `args`."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file, 5)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, BaseException) and isinstance(thing.__init__, types.MethodType):  # type: ignore[misc]
            reduced: Any = thing.__reduce_ex__(5)
            own = any(
                isinstance(f, types.MethodType) for f in (thing.__reduce__, thing.__reduce_ex__)
            )
            return reduced if own else (_exception, reduced[:2], *reduced[2:])
        if isinstance(thing, stored.PICKLED_BY_NAME):
            return (local_class_reductions and local_class_reductions.get(thing)) or stored.reduce(
                thing
            )
        return stored.reduce_member(thing) if isinstance(thing, enum.Enum) else NotImplemented


def _exception(cls: Any, args: tuple[Any, ...]) -> Any:
    error = cls.__new__(cls, *args)
    built_in: Any = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    built_in.__init__(error, *args)
    return error


class Scope:
    """A place from which references are used. They are pickled without their `home`."""

    in_turn = False

    def __init__(self, home: str) -> None:
        self.home = home
        """Where the store is."""

    def __enter__(self) -> None:
        thread.outer.append(thread.scope)
        thread.scope = self

    def __exit__(self, *exception: object) -> None:
        thread.scope = thread.outer.pop()

    def releasing(self, vat: int) -> None:
        """Hear that a reference to this vat is being copied."""

    def dumps(self, value: object, /) -> bytes:
        outer, thread.scope = thread.scope, self
        try:
            (pickler := Pickler()).dump(value)
            return pickler.file.getvalue()
        finally:
            thread.scope = outer

    def dumps_each(self, values: Iterable[object], /) -> list[bytes]:
        """`dumps` of each. Making a pickler takes longer than pickling a small value."""
        pickler, ends = Pickler(), [0]
        with self:
            for value in values:
                pickler.dump(value)
                pickler.clear_memo()
                ends.append(pickler.file.tell())
        data = pickler.file.getvalue()
        return [data[start:end] for start, end in itertools.pairwise(ends)]

    def loads(self, data: bytes, /) -> Any:
        outer, thread.scope = thread.scope, self
        try:
            return pickle.loads(data)
        finally:
            thread.scope = outer

    def copy(self, value: object, /) -> Any:
        return self.loads(self.dumps(value))

    def pack(self, value: object, what: str, name: str) -> bytes:
        """Pickle a message's value, or raise an error that names the part at fault."""
        try:
            data = self.dumps(value)
        except Error:
            raise
        except Exception as error:
            raise ShippingError(
                f"{what} cannot be sent: {why_unpicklable(value, error, name)}.\n"
                "Send plain data, references, and classes and functions that have a name."
            ) from None
        return within_limit(data, what)

    def pack_call(self, what: str, *call: Any) -> bytes:
        """Pickle a tuple that ends with positional and keyword arguments."""
        try:
            if len(data := self.dumps(call)) <= MAX_MESSAGE:
                return data
        except Error:
            raise
        except Exception:
            pass
        *functions, args, kwargs = call
        names = ["the function"] * len(functions) + [f"args[{n}]" for n in range(len(args))]
        for name, value in (*zip(names, (*functions, *args), strict=True), *kwargs.items()):
            self.pack(value, f"The call of {what}()", name)
        return self.pack(call, f"The call of {what}()", "")


def within_limit(data: bytes, what: str) -> bytes:
    if len(data) > MAX_MESSAGE:
        raise MessageTooLargeError(
            f"{what} would take {format_size(len(data))}, and the limit for one message is "
            f"{format_size(MAX_MESSAGE)}.\nSend it in pieces, or send the path of a file."
        )
    return data


def why_unpicklable(value: object, error: Exception, name: str, fine: tuple[type, ...] = ()) -> str:
    """Say which part of a value does not pickle. Instances of `fine` are not at fault."""
    if isinstance(error, RecursionError):
        return f"{name or 'it'} is nested too deeply to pickle"
    culprit = find_culprit(value, pickle.Pickler, leaves=(type, types.FunctionType), fine=fine)
    return culprit.describe(error, name)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scope: Any = None
        self.step: str | None = None
        """The node of a job whose code is running."""
        self.outer: list[Scope | None] = []


thread = _Thread()
