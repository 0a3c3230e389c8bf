"""How a class declares its state. Until it is compiled, the fields are ordinary attributes."""

import copy
import dis
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, Self, TypeVar, overload

from anabranch.base.errors import UsageError

T = TypeVar("T")


class Field(Generic[T]):
    """A descriptor that makes the instance's attribute at its first use."""

    name = ""

    def __init__(
        self, factory: Callable[[], T], partitioned: bool, merge: Callable[[T, T], T] | None
    ) -> None:
        if not callable(factory):
            raise UsageError(
                f"A field takes a function that makes its first value, such as dict or "
                f"lambda: {factory!r:.40}, not the value itself."
            )
        self.factory, self.partitioned, self.merge = factory, partitioned, merge

    def __set_name__(self, owner: type, name: str) -> None:
        if self.name:
            raise UsageError(f"{self.name} and {name} share one declaration. Give each its own.")
        self.name = name

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type) -> T: ...
    def __get__(self, instance: object, owner: type) -> Any:
        return self if instance is None else vars(instance).setdefault(self.name, self.factory())


def partitioned(factory: Callable[[], T]) -> T:
    """Declare state that is split over workers by key."""
    return Field(factory, True, None)  # type: ignore[return-value]


def partial(factory: Callable[[], T], *, merge: Callable[[T, T], T] | None = None) -> T:
    """Declare state of which each worker has a replica of its own. `merge(a, b)` gives one replica
    for two, and is needed only to deploy on fewer workers."""
    return Field(factory, False, merge)  # type: ignore[return-value]


def replicas(field: T) -> list[T]:
    """Give every replica of a partial field. A plain object has one."""
    return [field]


def assign_replicas(field: T, value: T) -> None:
    """Set every replica of a partial field to a copy of the value."""
    frame = sys._getframe(1)  # noqa: SLF001
    owner = frame.f_locals.get(next(iter(frame.f_code.co_varnames), ""))
    names = [
        name
        for name, held in getattr(owner, "__dict__", {}).items()
        if held is field and isinstance(getattr(type(owner), name, None), Field)
    ]
    if len(names) > 1:  # equal numbers may be one object
        names = [name for name in names if name == _first_attribute_of_call(frame)]
    if not names:
        raise UsageError("In a method, write ab.assign_replicas(self.field, value).")
    setattr(owner, names[0], copy.deepcopy(value))


def _first_attribute_of_call(frame: types.FrameType) -> str | None:
    steps = [step for step in dis.get_instructions(frame.f_code) if step.offset <= frame.f_lasti]
    called = [n for n, step in enumerate(steps) if step.argval == assign_replicas.__name__]
    later = steps[called[-1] + 1 :] if called else []
    return next((step.argval for step in later if step.opname == "LOAD_ATTR"), None)


def atomic_function(member: object) -> types.FunctionType | None:
    """Give the user's function, if the outermost decorator of this member is `ab.atomic`."""
    function = vars(member).get("_atomic") if isinstance(member, types.FunctionType) else None
    return function if function and function is vars(member).get("__wrapped__") else None


def is_marked_not_atomic(function: types.FunctionType) -> bool:
    return vars(function).get("_atomic") is False
