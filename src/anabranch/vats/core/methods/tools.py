"""What the compiled form of an `async def` calls. It reaches all of this module by one name."""

import builtins
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

from anabranch.base.errors import UsageError
from anabranch.vats.containers import List
from anabranch.vats.core.outcomes import PASS_THROUGH


class Suspension(builtins.BaseException):
    """The function has reached an await. Its `args` are that one's number, what it awaits, and the
    function's variables."""


FATAL, END = (Suspension, *PASS_THROUGH), object()
exception = sys.exception
# The user's module may have other things under these names.
locals, next, aiter, anext = builtins.locals, builtins.next, builtins.aiter, builtins.anext
BaseException, StopAsyncIteration = builtins.BaseException, builtins.StopAsyncIteration


class Ready(NamedTuple):
    """Awaiting it gives the value at once, in the same turn."""

    value: Any = None


class Labelled(NamedTuple):
    """What `ab.step` gives."""

    label: str
    awaited: Any

    def misplaced(self) -> UsageError:
        return UsageError(
            f"ab.step({self.label!r}, ...) labels an await, so it must stand right after `await`."
        )

    def __reduce__(self) -> NoReturn:
        raise self.misplaced()


def reentered(reason: tuple[str, Any]) -> None:
    """Raising an error again, to get back into its handler, has added a line to its traceback."""
    if reason[0] == "raise":
        reason[1].__traceback__ = reason[1].__traceback__.tb_next


# Context managers


def enter(manager: Any) -> Any:
    return _special(manager, "__enter__", "__exit__")(manager)


def enter_async(manager: Any) -> Any:
    return _special(manager, "__aenter__", "__aexit__")(manager)


def leave(manager: Any, error: Any) -> Any:
    return type(manager).__exit__(manager, *_described(error))


def leave_async(manager: Any, error: Any) -> Any:
    return type(manager).__aexit__(manager, *_described(error))


def _special(manager: Any, entering: str, leaving: str) -> Any:
    if not (hasattr(cls := type(manager), entering) and hasattr(cls, leaving)):
        kind = "asynchronous " * (entering == "__aenter__")
        raise TypeError(
            f"{cls.__name__!r} object does not support the {kind}context manager protocol"
        )
    return getattr(cls, entering)


def _described(error: Any) -> tuple[Any, Any, Any]:
    return (None, None, None) if error is None else (type(error), error, error.__traceback__)


# Loops. Python pickles the iterator of a dict or a set as a copy of what is left.


def iterate(items: Any) -> Any:
    if isinstance(items, List):
        return ListIterator(items)
    if isinstance(items, Mapping | set):
        return KeyIterator(items, "keys")
    return iter(items)


def iterate_view(holder: Any, view: str) -> Any:
    return KeyIterator(holder, view) if isinstance(holder, Mapping) else getattr(holder, view)()


class ListIterator:
    def __init__(self, items: List[Any]) -> None:
        self._items, self._index = items, 0

    def __iter__(self) -> "ListIterator":
        return self

    def __next__(self) -> Any:
        if self._index >= len(self._items):
            raise StopIteration
        self._index += 1
        return self._items[self._index - 1]


class KeyIterator:
    """It reads each value when its turn comes, and fails as Python does if the size changes."""

    def __init__(self, holder: Any, view: str) -> None:
        self._holder, self._view, self._size = holder, view, len(holder)
        self._keys = list(holder)[::-1]

    def __iter__(self) -> "KeyIterator":
        return self

    def __next__(self) -> Any:
        holder = self._holder
        if len(holder) != self._size or (self._keys and self._keys[-1] not in holder):
            kind = "Set" if isinstance(holder, set) else "dictionary"
            raise RuntimeError(f"{kind} changed size during iteration")
        if not self._keys:
            raise StopIteration
        key = self._keys.pop()
        if self._view == "keys":
            return key
        return (key, holder[key]) if self._view == "items" else holder[key]
