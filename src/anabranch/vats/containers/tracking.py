"""What every container does: note its changes, hand them over, and apply them again."""

import datetime
import decimal
import enum
import types
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Self

from anabranch.base.errors import UnroutableKeyError
from anabranch.base.keys import NAN, PLAIN
from anabranch.vats.references import Promise, Ref

SLOTS = ("_changed", "_log", "_number")
_FIXED = {*PLAIN, float, complex, range, decimal.Decimal, Ref}
_FIXED |= {datetime.date, datetime.time, datetime.datetime, datetime.timedelta}
_NAMED = (enum.Enum, type, types.FunctionType)


class Container:
    """Outside a vat's state it notes nothing. A vat adopts it when it first saves it.

    A change is plain data that refers to live values, so it is pickled as they are at the commit.
    """

    if not TYPE_CHECKING:
        __slots__ = ()  # each subclass has `SLOTS`, since only one base of a class may
    _changed: set[int] | None
    """The numbers of the adopting vat's containers that have something to save."""
    _number: int
    _log: Any
    """What has changed since the last commit, or None."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        self: Any = super().__new__(cls)
        self._changed = self._log = None
        self._start()
        return self  # type: ignore[no-any-return]

    def __len__(self) -> int:
        raise NotImplementedError

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in a message is a container of its own."""
        state = self._as_change(self._snapshot()), getattr(self, "__dict__", None)
        return empty_container, (type(self),), state

    def __setstate__(self, state: tuple[Any, dict[str, Any] | None]) -> None:
        self._apply(state[0])
        if state[1]:
            vars(self).update(state[1])

    def __copy__(self) -> Self:
        return self.copy()  # type: ignore[attr-defined,no-any-return]

    def _open_log(self: Any) -> Any:
        log = self._new_log()
        if self._changed is not None:
            self._changed.add(self._number)
            self._log = log
        return log

    def _start(self) -> None:
        """Make it empty and usable, without `__init__`."""

    def _new_log(self) -> Any:
        raise NotImplementedError

    def _change(self, log: Any) -> Any:
        """Turn a log into a change."""
        raise NotImplementedError

    def _apply(self, change: Any) -> None:
        """Repeat a change, without noting it."""
        raise NotImplementedError

    def _saved_size(self) -> int:
        """Count the rows of its snapshot."""
        return len(self)

    def _snapshot(self) -> tuple[Sequence[Any], ...]:
        """Give the entries in order, as columns that later changes leave alone."""
        raise NotImplementedError

    def _as_change(self, columns: tuple[Sequence[Any], ...]) -> Any:
        """Give the change that appends these rows of a snapshot."""
        raise NotImplementedError


def empty_container(cls: type[Container]) -> Container:
    return cls.__new__(cls)


# The containers have only the public methods of their namesakes. A vat saves them with these.


def adopt(container: Container, number: int, changed: set[int] | None) -> None:
    """Have it add its number to `changed` when it changes. With None, it notes nothing."""
    container._number, container._changed, container._log = number, changed, None


def adoption_of(container: Container) -> tuple[int, set[int]] | None:
    return None if container._changed is None else (container._number, container._changed)


def take_change(container: Container, whole: bool) -> Any:
    """Give what has changed since this was last called, or with `whole`, all of its entries."""
    log, container._log = container._log, None
    return container._as_change(container._snapshot()) if whole else container._change(log)


def apply_change(container: Container, change: Any) -> None:
    container._apply(change)


def saved_size(container: Container) -> int:
    return container._saved_size()


def snapshot_of(container: Container) -> tuple[Sequence[Any], ...]:
    return container._snapshot()


def change_from(container: Container, columns: tuple[Sequence[Any], ...]) -> Any:
    """Give the change that appends these rows of a snapshot."""
    return container._as_change(columns)


class KeyLog:
    """Applying it means: clear if asked, remove `removed`, then set `touched` in order."""

    __slots__ = ("cleared", "edited", "removed", "touched")

    def __init__(self) -> None:
        self.cleared = False
        self.removed: set[Any] = set()
        self.touched: dict[Any, None] = {}
        self.edited: list[list[Any]] = []
        """More touched keys, with repeats."""

    def remove(self, key: object) -> None:
        self.touched.pop(key, None)
        self.removed.add(key)

    def clear(self) -> None:
        self.cleared, self.removed, self.touched = True, set(), {}


def is_mutable(value: Any) -> bool:
    """Could the value change with no call to its container? Then reading it marks its entry."""
    kind = type(value)
    if kind in _FIXED:
        return False
    if kind is tuple or kind is frozenset:
        return not _FIXED.issuperset(map(type, value)) and any(map(is_mutable, value))
    return not isinstance(value, (Container, Promise, *_NAMED))


def as_key(key: Any) -> Any:
    """Give the key in the form that is found again after a restart: every NaN is `math.nan`."""
    kind: Any = type(key)
    if kind in PLAIN:
        return key
    if isinstance(key, tuple | frozenset):
        if PLAIN.issuperset(map(type, key)):
            return key
        parts = list(map(as_key, key))
        return tuple.__new__(kind, parts) if isinstance(key, tuple) else frozenset(parts)
    hash(key)
    if kind.__eq__ is object.__eq__ and not isinstance(key, _NAMED):
        raise UnroutableKeyError(
            f"A {kind.__qualname__} cannot be a key: it equals only itself, so it would not be "
            "found after a restart.\nUse an id, a frozen dataclass, or ab.export(obj)."
        )
    return key if key == key else NAN


def restored(keys: Any) -> Any:
    """`as_key` of each key. Where none needs it, the collection itself."""
    kinds = set(map(type, keys))
    if kinds == {tuple}:
        kinds = set(map(type, chain.from_iterable(keys)))
    return keys if kinds <= PLAIN else list(map(as_key, keys))
