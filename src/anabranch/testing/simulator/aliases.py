"""Find a mutable value that a container's entry shares with another part of the state.

The parts are saved separately, so after a restart there would be two values.
"""

import contextlib
import enum
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from anabranch.base.errors import AliasError
from anabranch.base.usercode import is_users
from anabranch.shipping.culprit import parts_of
from anabranch.vats.containers import Dict, LargeDict, List, tracking
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.containers.tracking import Container, is_mutable
from anabranch.vats.core.heap import ROOT
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import Method

_OPAQUE = (type, types.FunctionType, types.ModuleType, enum.Enum, Method)
_ATOMS = frozenset([str, int, float, bool, bytes, type, type(None)])


def check_aliases(vat: Vat) -> None:
    """Naming each part is slow, so that is done only once an alias has been found."""
    with contextlib.suppress(AliasError):
        _search(vat, _unnamed_parts)
        return
    _search(vat, parts_of)


def _unnamed_parts(path: str, thing: Any) -> Iterable[tuple[str, object]]:
    if isinstance(thing, dict):
        parts: Iterable[object] = thing.values()
    elif isinstance(thing, list | tuple | set | frozenset):
        parts = thing
    else:
        return [pair for pair in parts_of("", thing) if type(pair[1]) not in _ATOMS]
    return [("", part) for part in parts if type(part) not in _ATOMS]


def _search(vat: Vat, parts_in: Callable[[str, Any], Iterable[tuple[str, object]]]) -> None:
    objects = vat.heap.objects.items()
    # Each has an owner: 0 for the vat's objects, and a number of its own for each container entry.
    pending = [
        (0, "self" if number == ROOT else type(thing).__name__, thing)
        for number, thing in reversed(objects)
    ]
    seen: dict[int, tuple[int, str]] = {}
    owners, states = 0, []
    while pending:
        owner, path, thing = pending.pop()
        if id(thing) in seen:
            other, other_path = seen[id(thing)]
            if other != owner and _can_change(thing):
                raise AliasError(
                    f"In {vat}, {other_path} and {path} are one {type(thing).__qualname__}, but an "
                    "entry owns its value: after a restart they would be two.\nKeep the key "
                    "instead, and look the value up in each turn, or store a copy."
                )
            if other == owner or not isinstance(thing, tuple):
                continue
        seen[id(thing)] = owner, path
        if isinstance(thing, Container):
            for label, value in _entries(thing):
                owners += 1
                if type(value) not in _ATOMS and _may_be_aliased(value, vat):
                    pending.append((owners, f"{path}[{label!r:.40}]", value))
        elif isinstance(getattr(type(thing), "__getstate__", None), types.FunctionType):
            states.append(state := thing.__getstate__())  # kept, so that its id is not used again
            pending.append((owner, path, state))
        else:
            for part_path, part in parts_in(path, thing):
                if _may_be_aliased(part, vat):
                    pending.append((owner, part_path, part))


def _entries(container: Container) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, Dict):
        yield from dict.items(container)
    elif isinstance(container, LargeDict):
        yield from dict.items(entries_of(container).recent)
    elif isinstance(container, List):
        yield from enumerate(tracking.snapshot_of(container)[0])


def _may_be_aliased(thing: object, vat: Vat) -> bool:
    """A numbered object is saved once, wherever it occurs."""
    if type(thing) is tuple and _ATOMS.issuperset(map(type, thing)):
        return False
    if not isinstance(thing, Container | tuple) and not is_mutable(thing):
        return False
    return not isinstance(thing, _OPAQUE) and vat.heap.number_of(thing) is None


def _can_change(thing: object) -> bool:
    """What hashes by value is taken to be immutable, and so is a library's hashable object."""
    cls = type(thing)
    if cls.__hash__ is None:
        return not isinstance(thing, Container)
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    is_users_class = cls.__module__ == "__main__" or (file is not None and is_users(file))
    return cls.__hash__ is object.__hash__ and is_users_class
