"""Stand-ins for the user's classes, so that state can be looked at without the user's code."""

import contextvars
import functools
import importlib.util
import sys
from typing import Any

from anabranch.base.usercode import is_users

are_wanted = contextvars.ContextVar("stand_ins_are_wanted", default=False)


class StandIn:
    """It keeps whatever pickle gives it."""

    state_version = sys.maxsize
    parts: list[Any]

    def __new__(cls, /, *args: Any, **kwargs: Any) -> "StandIn":
        self = super().__new__(cls)
        self.parts = [*args, *[kwargs] * bool(kwargs)]
        return self

    def __setstate__(self, state: Any) -> None:
        if type(state) is tuple and len(state) == 2 and isinstance(state[1], dict):  # with slots
            state = {**(state[0] or {}), **state[1]}
        self.parts.append(state)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts.append((key, value))

    def append(self, item: Any) -> None:
        self.parts.append(item)

    def migrate(self, from_version: int) -> None:
        """It is shown as it was stored."""

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self.parts))})"


@functools.cache
def stand_in_for(module: str, name: str) -> type:
    return type(name, (StandIn,), {"__module__": module})


def is_users_module(module: str) -> bool:
    """Is it one that has not been imported, and whose import might start the user's program?"""
    if module in sys.modules:
        return False
    spec = importlib.util.find_spec(module.partition(".")[0])
    return spec is None or spec.origin is None or is_users(spec.origin)
