"""Find the objects in a method's variables that other state has too, from what pickle has met."""

import datetime
import functools
import sys
import types
import uuid
from collections.abc import Iterable
from typing import Any

from anabranch.base.extras import if_imported
from anabranch.base.usercode import is_users
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.core.heap import Heap, Seen
from anabranch.vats.core.methods.frames import RANGE_ITERATOR, FramePickler

Parts = dict[int, Any]
"""Objects that may change, by their `id`."""
_COMMON = {str, bytes, tuple, type, types.FunctionType}
_NO_STATE_OF_THEIR_OWN = (
    *(tuple, frozenset, RANGE_ITERATOR, uuid.UUID, datetime.tzinfo, BaseException),
    *(types.BuiltinFunctionType, types.MethodType, types.ModuleType, types.TracebackType),
)


def parts_of(values: list[Any], heap: Heap) -> Parts:
    """Give the objects in them that may change, up to those that the vat knows by number."""
    (pickler := FramePickler(heap, lambda _: 0)).dump(values)
    parts = parts_met_by(pickler)
    del parts[id(values)]
    return parts


def parts_met_by(pickler: FramePickler) -> Parts:
    return {
        key: part
        for key, (_, part) in pickler.memo.copy().items()
        if type(part) not in _COMMON and key not in pickler.no_parts
        if not isinstance(part, _NO_STATE_OF_THEIR_OWN) and is_mutable(part)
    }


def can_change_both(parts: Parts, seen: Seen) -> bool:
    """Do they have an object in common that can change?"""
    common = [part for key, part in parts.items() if key in seen]
    attributes = {id(getattr(part, "__dict__", None)) for part in common}
    return any(_can_change(part) for part in common if id(part) not in attributes)


def _can_change(thing: object) -> bool:
    """A library's hashable object counts as immutable, and so does a frozen one of the user's."""
    cls = type(thing)
    if cls.__hash__ is None:
        return True
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_users_class = cls.__module__ == "__main__" or (file is not None and is_users(file))
    is_frozen = cls.__hash__ is not object.__hash__ and cls.__setattr__ is not object.__setattr__
    return is_users_class and not is_frozen


class Views:
    """Finds what pickle would cut off from the state: a `__dict__`, or part of a NumPy array."""

    def __init__(self, state: Seen) -> None:
        self._state = state

    @functools.cached_property
    def _attributes(self) -> set[int]:
        return {id(getattr(thing, "__dict__", None)) for _, thing in self._state.values()}

    @functools.cached_property
    def _arrays(self) -> list[Any]:
        array = sys.modules["numpy"].ndarray
        return [thing for _, thing in self._state.values() if isinstance(thing, array)]

    def among(self, parts: Parts, pinned: Iterable[Any]) -> Seen:
        views = [thing for thing in pinned if type(thing) is dict and id(thing) in self._attributes]
        if array := if_imported("numpy", "ndarray"):
            numpy = sys.modules["numpy"]
            for key, part in parts.items():
                is_own_array = isinstance(part, array) and key not in self._state
                if is_own_array and any(numpy.may_share_memory(part, x) for x in self._arrays):
                    views.append(part)
        return {id(view): (0, view) for view in views}
