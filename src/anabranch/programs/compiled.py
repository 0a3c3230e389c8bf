"""What the compiler gives and the runtime runs: state elements, task elements and dataflows."""

import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from anabranch.programs.elements import Element


class GatherSpec(NamedTuple):
    """What a task that runs on all workers needs besides its code."""

    how: str
    """count, clear, whole, copies, assign or map."""
    arguments: tuple[str, ...]
    result: str
    lends: bool
    """Whether the result stands for state itself, and so must not be changed."""


@dataclass(frozen=True)
class TaskElement:
    name: str
    element: str | None
    """The state element that it touches, if any."""
    access: str | None
    """partitioned, local or global."""
    key: str
    statements: tuple[str, ...]
    live: tuple[str, ...]
    """The variables that flow into it."""
    next: tuple[int, ...]
    """The numbers of the method's tasks that may follow it."""
    gather: GatherSpec | None = None


class Dataflow(NamedTuple):
    source: TaskElement
    target: TaskElement
    variables: tuple[str, ...]


@dataclass(frozen=True)
class CompiledMethod:
    name: str
    tasks: list[TaskElement]
    code: types.CodeType
    functions: list[types.FunctionType]
    version: int
    """Changes with what its tasks do, but not with their lines or the version of Python."""
    format_1_version: int
    """The version as calls stored in format 1 have it. It differs between versions of Python."""
    checks_keys: bool
    """Whether its tasks check at run time that a key has not changed since they began."""
    key_parameter: str | None
    """The parameter that is its first key, just as it was passed."""

    def has_version(self, stored: int) -> bool:
        """Was a call that is stored with this version begun by the same code?"""
        return stored in (self.version, self.format_1_version)


class CompiledProgram:
    def __init__(
        self,
        cls: type,
        constants: dict[str, Any],
        elements: dict[str, Element],
        methods: dict[str, CompiledMethod],
        deep: set[str],
    ) -> None:
        self.cls = cls
        self.constants = constants
        """The attributes that `__init__` set."""
        self.elements = elements
        self.methods = methods
        self.deep = deep
        """The fields whose entries may be changed in place."""

    @property
    def tasks(self) -> list[TaskElement]:
        return [task for method in self.methods.values() for task in method.tasks]

    @property
    def dataflows(self) -> list[Dataflow]:
        return [
            Dataflow(task, method.tasks[number], method.tasks[number].live)
            for method in self.methods.values()
            for task in method.tasks
            for number in task.next
        ]
