"""What the compiler gives and the runtime runs: state elements, task elements and dataflows."""

import functools
import types
from dataclasses import dataclass
from typing import Any, NamedTuple

from anabranch.base.keys import stable_hash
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
    """partitioned, local, global, or atomic for the one task of an atomic method."""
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


class TransactionSpec(NamedTuple):
    """What is known of an atomic method before it runs."""

    fields: dict[str, list[str]]
    """The fields that it may use, each with the ways in which it does, in words."""
    whole_fields: frozenset[str]
    """Those of them that it may use other than by key or by counting."""
    key_fields: tuple[str, ...]
    """The field of each key that follows from its arguments. Its `route` gives those keys."""
    is_predictable: bool
    """Whether it reads no other keys."""
    originals: tuple[int, ...]
    """For each function of its code: which of the method's `functions` it was made from."""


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
    transaction: TransactionSpec | None = None
    """None unless the method is atomic."""

    @property
    def fields(self) -> set[str]:
        if self.transaction:
            return set(self.transaction.fields)
        return {task.element for task in self.tasks if task.element}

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

    @functools.cached_property
    def version(self) -> int:
        return stable_hash(tuple((name, m.version) for name, m in sorted(self.methods.items())))

    @functools.cached_property
    def guarded(self) -> frozenset[str]:
        """The atomic methods, and those that share a field with them, directly or through other
        methods. Only these have to be kept apart from a transaction."""
        found = {name for name, method in self.methods.items() if method.transaction}
        while True:
            fields = set[str]().union(*(self.methods[name].fields for name in found))
            sharing = {name for name, method in self.methods.items() if method.fields & fields}
            if sharing <= found:
                return frozenset(found)
            found |= sharing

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
