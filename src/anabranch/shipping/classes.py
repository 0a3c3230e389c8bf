"""Pickle a class by value, so that the copy behaves as the original does.

As in cloudpickle, the class is made empty and then filled, since its attributes may refer to it.
But cloudpickle's empty class is too empty: slots, an enum's members and a msgspec struct's fields
cannot be added later. Ours has those, and is tracked in cloudpickle's table of classes, so that a
process has one copy of a class however it arrives.
"""

import contextlib
import enum
import types
from collections.abc import Callable, Iterator
from typing import Any

from cloudpickle import cloudpickle

from anabranch.base.usercode import is_importable
from anabranch.shipping import enums, generic_models, structs
from anabranch.shipping.hints import annotations_of

_NEEDED_AT_CREATION = ("__module__", "__orig_bases__", "__slots__")
_NEEDED_BY_INSTANCES = (
    *("__new__", "__dataclass_fields__", "__setstate__", "__post_init__", "__hash__", "__eq__"),
)
"""These are set first: another attribute may be an instance, or a dict with instances as keys."""


def reduce_class(cls: type) -> tuple[Any, ...]:
    own = vars(cls)
    namespace = {name: own[name] for name in _NEEDED_AT_CREATION if name in own}
    namespace["__qualname__"] = cls.__qualname__
    if isinstance(own.get("__dict__"), property):
        namespace["__dict__"] = own["__dict__"]
    attributes, _ = cloudpickle._class_getstate(cls)
    # cloudpickle leaves out those that a base has too, but `vars` of the copy should show them.
    attributes |= {name: own[name] for name in own if _repeats_a_base(cls, name)}
    attributes.pop("__msgspec_cache__", None)  # msgspec leaves it on any class that it has decoded
    if annotations := annotations_of(cls):  # since Python 3.14 they are not among the attributes
        attributes["__annotations__"] = annotations
    create: Callable[..., type] = create_plain
    details: tuple[Any, ...] = ()
    if isinstance(cls, enum.EnumType):
        create, details = enums.create, enums.describe(cls)
    elif structs.is_struct(cls):
        create, details = structs.create, structs.describe(cls, attributes)
    elif specialisations := generic_models.specialisations(cls):
        attributes["__specialisations__"] = specialisations
    identity = cloudpickle._get_or_create_tracker_id(cls)
    header = type(cls), cls.__name__, cls.__bases__, namespace
    first = [
        _Assignment(cls, name, attributes.pop(name))
        for name in _NEEDED_BY_INSTANCES
        if name in attributes
    ]
    state = first, attributes, enums.member_states(cls) if isinstance(cls, enum.EnumType) else []
    return empty_class, (identity, create, *header, *details), state, None, None, fill_class


def _repeats_a_base(cls: type, name: str) -> bool:
    inherited = (vars(base)[name] for base in cls.__bases__ if name in vars(base))
    return not name.startswith("_") and any(value is vars(cls)[name] for value in inherited)


class _Assignment:
    """Unpickling it sets the attribute, before what follows it is loaded."""

    def __init__(self, cls: type, name: str, value: object) -> None:
        self._arguments = cls, name, value

    def __reduce__(self) -> tuple[Any, ...]:
        return setattr, self._arguments


def empty_class(
    identity: str,
    create: Callable[..., type],
    metaclass: type,
    name: str,
    bases: tuple[Any, ...],
    *more: Any,
) -> type:
    cls: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(identity)
    if cls is None:
        with _without_subclass_hooks(bases):
            made = create(metaclass, name, bases, *more)
        cls = cloudpickle._lookup_class_or_track(identity, made)
    assert cls is not None
    return cls


def create_plain(
    metaclass: type, name: str, bases: tuple[Any, ...], namespace: dict[str, Any]
) -> type:
    if metaclass.__name__ == "_TypedDictMeta":  # it would refuse the bases that it gave the class
        return type.__new__(metaclass, name, bases, namespace)
    return types.new_class(name, bases, {"metaclass": metaclass}, lambda new: new.update(namespace))


def fill_class(cls: type, state: tuple[object, dict[str, Any], list[Any]]) -> None:
    _, attributes, member_states = state
    if isinstance(cls, enum.EnumType):
        enums.fill(cls, attributes, member_states)
    else:
        cloudpickle._class_setstate(cls, (attributes, {}))
        generic_models.remember(cls)


@contextlib.contextmanager
def _without_subclass_hooks(bases: tuple[type, ...]) -> Iterator[None]:
    """A base that came by value holds what its `__init_subclass__` did, so that must not run again.

    Nor could it: the keywords of the class statement are not kept.
    """
    hooks = {
        ancestor: vars(ancestor)["__init_subclass__"]
        for base in bases
        for ancestor in base.__mro__
        if "__init_subclass__" in vars(ancestor) and not is_importable(ancestor)
    }
    for ancestor in hooks:
        delattr(ancestor, "__init_subclass__")
    try:
        yield
    finally:
        for ancestor, hook in hooks.items():
            setattr(ancestor, "__init_subclass__", hook)  # noqa: B010
