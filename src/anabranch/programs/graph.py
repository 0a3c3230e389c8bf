"""`ab.compile`, and the graph that it gives: state elements, task elements and dataflows."""

import ast
import builtins
import inspect
import types
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.base.keys import stable_hash
from anabranch.programs.compiler import cutting, trees
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.aliases import AliasCheck
from anabranch.programs.compiler.control import Op, control_graph
from anabranch.programs.compiler.flatten import Flattener
from anabranch.programs.compiler.generate import Generator, part_variables
from anabranch.programs.compiler.source import Subject, Unit, definition_of
from anabranch.programs.elements import Element
from anabranch.shipping.hints import signature_of
from anabranch.vats.containers.tracking import is_mutable

if TYPE_CHECKING:
    from anabranch.programs.runtime.service import Service
    from anabranch.vats.owner import Owner


class GatherSpec(NamedTuple):
    """What a task that runs on all workers needs besides its code."""

    how: str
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
    """Changes with what its tasks do, but not with their lines."""
    checks_keys: bool
    key_parameter: str | None
    """The parameter that is its first key, just as it was passed."""


class Graph:
    """A compiled class. In a notebook it shows as a picture."""

    def __init__(
        self, subject: Subject, methods: dict[str, CompiledMethod], deep: set[str]
    ) -> None:
        self.cls, self.constants, self.deep = subject.cls, subject.constants, deep
        self.methods = methods
        self.elements: dict[str, Element] = subject.elements

    def __repr__(self) -> str:
        return (
            f"<Graph of {self.cls.__name__}: {len(self.tasks)} tasks, {len(self.elements)} fields>"
        )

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

    def deploy(
        self,
        cluster: "Owner",
        name: str | None = None,
        *,
        workers: int | None = None,
        drop: Iterable[str] = (),
    ) -> "Service":
        """Start the service, or go on with the one of this name, by default the class's.

        `workers` is at first the number of hosts. `drop` names stored fields that are gone.
        """
        from anabranch.programs.runtime.deployment import deploy

        return deploy(self, cluster, name or self.cls.__name__, workers, drop)

    def to_dot(self) -> str:
        """Give the graph in Graphviz's language."""
        from anabranch.programs.drawing import to_dot

        return to_dot(self)

    def to_svg(self) -> str:
        from anabranch.programs.drawing import to_svg

        return to_svg(self)

    _repr_svg_ = to_svg


def compile(cls: type, /, *args: Any, **kwargs: Any) -> Graph:
    """Compile each public method. What `__init__` sets from the arguments becomes a constant."""
    if not isinstance(cls, type):
        raise UsageError(f"ab.compile takes a class, not {cls!r:.60}.")
    subject, deep, methods = Subject(cls, args, kwargs), set[str](), {}
    for name, member in subject.members.items():
        if name.startswith("_") or not callable(member) or isinstance(member, type | staticmethod):
            continue
        if not isinstance(member, types.FunctionType) or inspect.unwrap(member) is not member:
            if isinstance(inspect.unwrap(member), types.FunctionType):
                why = "is decorated, and the compiler cannot see what that does to it"
                subject.refuse(name, f"{name} {why}.\nDecorate a helper that touches no state.")
            continue
        try:
            methods[name] = _compile(Unit(subject, name, member), deep)
        except RecursionError:
            subject.refuse(name, f"{name} is nested too deeply.\nSplit its longest expression.")
    if not methods:
        subject.refuse("", f"{cls.__name__} has no public method.\nAdd one.")
    for task in (task for method in methods.values() for task in method.tasks):
        if task.gather and task.gather.how == "whole":
            subject.elements[str(task.element)].ordered = True
    return Graph(subject, methods, deep)


def _compile(unit: Unit, deep: set[str]) -> CompiledMethod:
    function, accesses = unit.functions[0], Accesses(unit)
    body, names = unit.read(function, inlined=False)
    accesses.check(body)
    ops = control_graph(Flattener(accesses).block(body), accesses, definition_of(function))
    cut = cutting.cut(ops, list(names.values()), accesses)
    parameters = signature_of(function).parameters.values()
    mutable = {
        names[p.name] for p in parameters if p.default is not p.empty and is_mutable(p.default)
    }
    (aliases := AliasCheck(accesses)).check(ops, cut, mutable)
    deep |= aliases.deep
    module = (generator := Generator(cut, accesses, names)).module()
    code = builtins.compile(module, function.__code__.co_filename, "exec", dont_inherit=True)
    (build,) = (inner for inner in code.co_consts if isinstance(inner, types.CodeType))
    tasks = [_describe(unit.name, task, cut) for task in cut.tasks]
    version = stable_hash((ast.unparse(module), *((t.element, t.access, t.gather) for t in tasks)))
    key = None if cut.routing else getattr(cut.tasks[0].place, "key", None)
    parameter = next((old for old, new in names.items() if new == getattr(key, "id", None)), None)
    return CompiledMethod(
        unit.name, tasks, build, unit.functions, version, generator.checks_keys, parameter
    )


def _describe(method: str, task: cutting.CutTask, cut: cutting.Cut) -> TaskElement:
    number, place, gather = cut.tasks.index(task), task.place, None
    following = [n for op in task.ops for n in op.next] if task.ops else [task.first]
    element, access, key = (place.element, place.access, place.text) if place else (None, None, "")
    if task.ops and task.first.gathers:
        how, held, *more = task.first.node.value.args
        element, access = held.attr, "global"
        lends = how.value in ("whole", "copies") or (how.value == "map" and _gives_parts(more[0]))
        gather = GatherSpec(
            how.value, tuple(part_variables(task)), task.first.node.targets[0].id, lends
        )
    return TaskElement(
        f"{method} {number + 1}" if len(cut.tasks) > 1 else method,
        element,
        access,
        key,
        tuple(filter(None, map(_shown, task.ops))),
        tuple(name for name in task.live if name != "self"),
        tuple(
            dict.fromkeys(cut.tasks.index(cut.starts[op]) for op in following if op in cut.starts)
        ),
        gather,
    )


def _gives_parts(function: Any) -> bool:
    each = function.body.elt
    while isinstance(each, ast.Call) and getattr(each.func, "attr", None) == "get":
        each = each.func
    return isinstance(trees.root_of(each), ast.Name)


def _shown(op: Op) -> str:
    """Give an operation as the user would have written it."""
    node = op.node
    if isinstance(node, ast.Pass) or (isinstance(node, ast.Return) and node.value is None):
        return ""
    if isinstance(step := getattr(node, "left", None), ast.NamedExpr):
        return f"next {step.target.id} of {ast.unparse(step.value.args[0])}?"  # type: ignore[attr-defined]
    if isinstance(node, ast.expr):
        return f"{ast.unparse(node)}?"
    value = getattr(node, "value", None)
    if isinstance(node, ast.Assign) and isinstance(value, ast.Call):
        target, parts = ast.unparse(node.targets[0]), list(map(ast.unparse, value.args))
        if trees.called(value) == "_take":
            return f"{target} = {parts[0]}"
        if op.gathers:
            how, held = value.args[0].value, parts[1]  # type: ignore[attr-defined]
            if how == "map":
                own = f"[{value.args[2].args.args[0].arg}]"  # type: ignore[attr-defined]
                return f"{target} = " + parts[2].partition(": ")[2].replace(
                    own, f"ab.replicas({held})"
                )
            return {
                "count": f"{target} = len({held})",
                "clear": f"{held}.clear()",
                "whole": f"{target} = {held}",
                "copies": f"{target} = ab.replicas({held})",
                "assign": f"ab.assign_replicas({held}, {parts[-1]})",
            }[str(how)]
    return ast.unparse(node)
