"""Run a test's own function in place of an effect's."""

import functools
from collections.abc import Callable
from typing import Any

StandIns = dict[tuple[str, str], tuple[Callable[..., Any], float]]
"""By the name of the function: its stand-in, and the seconds that a call takes."""


def key_of(function: Any) -> tuple[str, str]:
    """A name still fits when the test has loaded the code anew."""
    return getattr(function, "__module__", ""), getattr(function, "__qualname__", "")


class StandInCall:
    """One attempt at an effect."""

    def __init__(self, stand_ins: StandIns) -> None:
        self._stand_ins, self.seconds = stand_ins, 0.0

    def replace(self, function: Any) -> Any:
        if isinstance(function, functools.partial):
            return functools.partial(
                self.replace(function.func), *function.args, **function.keywords
            )
        replacement, self.seconds = self._stand_ins.get(key_of(function), (function, 0.0))
        return replacement
