"""Copy an enum that cannot be imported, with its members as they are.

The copy is not made from the members' values: the arguments that a member's `__new__` and
`__init__` took are gone. So neither runs again, and nor does the metaclass.
"""

import enum
from typing import Any

from anabranch.base.usercode import is_importable

_BareMember = tuple[str, type, tuple[Any, ...]]
"""A member's name, the type that holds its data, and the arguments that make one of that."""


def describe(cls: Any) -> tuple[list[_BareMember]]:
    """Give the last argument of `create`."""
    base = next(filter(is_importable, cls._member_type_.__mro__))
    return ([(name, base, _arguments(base, member)) for name, member in _members(cls).items()],)


def member_states(cls: Any) -> list[tuple[enum.Enum, Any]]:
    return [(member, object.__getstate__(member)) for member in _members(cls).values()]


def reduce_member(member: enum.Enum) -> Any:
    """The usual way, which calls the class, would fail while the class is still being filled."""
    cls = type(member)
    if cls._member_map_.get(member._name_) is member:
        return find_member, (cls, member._name_)
    if isinstance(member, enum.Flag):
        return combined_flags, (cls, member._name_, member._value_)
    return NotImplemented


def find_member(cls: Any, name: str) -> Any:
    return cls._member_map_[name]


def combined_flags(cls: Any, name: str | None, value: int) -> Any:
    """Flags are compared by identity, so the class keeps one object for each combination."""
    flags = int.__new__(cls, value) if issubclass(cls, int) else object.__new__(cls)
    vars(flags).update(_name_=name, _value_=value)
    return cls._value2member_map_.setdefault(value, flags)


def create(
    metaclass: type,
    name: str,
    bases: tuple[Any, ...],
    namespace: dict[str, Any],
    members: list[_BareMember],
) -> type:
    by_name: dict[str, Any] = {}
    tables = {"_member_map_": by_name, "_value2member_map_": {}}
    cls: type = type.__new__(metaclass, name, bases, namespace | tables)
    for member_name, base, arguments in members:
        data_type: Any = base
        member = by_name[member_name] = data_type.__new__(cls, *arguments)
        if arguments and data_type.__init__ is not object.__init__:
            data_type.__init__(member, *arguments)
        vars(member)["_name_"] = member_name  # its hash
    return cls


def fill(cls: Any, attributes: dict[str, Any], states: list[tuple[enum.Enum, Any]]) -> None:
    attributes.pop("_abc_impl", None)
    by_value = attributes.pop("_value2member_map_", {})
    for name, value in attributes.items():
        type.__setattr__(cls, name, value)
    for member, state in states:
        in_dict, in_slots = state if isinstance(state, tuple) else (state, {})
        vars(member).update(in_dict)
        for name, value in in_slots.items():
            object.__setattr__(member, name, value)
    cls._value2member_map_.update(by_value)


def _members(cls: Any) -> dict[str, enum.Enum]:
    """All but the aliases. Iterating over the class would leave out flags of several bits."""
    return {member._name_: member for member in cls._member_map_.values()}


def _arguments(base: Any, member: Any) -> tuple[Any, ...]:
    if hasattr(base, "__getnewargs__"):
        return tuple(base.__getnewargs__(member))
    if base in (list, dict):
        return (base(member),)
    return () if base.__reduce__ is object.__reduce__ else tuple(base.__reduce__(member)[1])
