"""A user's function, and the label by which errors and reports name its step."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.usercode import calling_line, name_of

Function = Callable[..., Any]


class Label(NamedTuple):
    """How a step is named to the user, and the user's line that added it."""

    text: str
    line: str
    is_shown: bool = True

    @classmethod
    def here(cls, name: str, argument: object = None) -> "Label":
        shown = name_of(argument) if callable(argument) else "" if argument is None else argument
        return cls(f"{name}({shown})", calling_line())

    def silent(self) -> "Label":
        """Give the label of a step that we add beside this one, which reports do not show."""
        return self._replace(is_shown=False)

    def __str__(self) -> str:
        return f"{self.text} at {self.line}"
