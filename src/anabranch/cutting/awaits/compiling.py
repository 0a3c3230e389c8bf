"""Run the passes over an `async def`, and say where a saved call of it goes on."""

import ast
import types
import warnings
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from anabranch.cutting import trees
from anabranch.cutting.awaits import labels as naming
from anabranch.cutting.awaits.order import SUBJECT, CannotFollow
from anabranch.cutting.awaits.reading import TOOLS, AsyncSource, assigned
from anabranch.cutting.awaits.resuming import (
    AT,
    ERRORS,
    LEAVING,
    SAVED,
    VALUE,
    Resumer,
    restoring,
)
from anabranch.cutting.awaits.splitting import BLOCK, Splitter
from anabranch.cutting.awaits.variables import saved_at_awaits
from anabranch.cutting.source import inner_codes


class AwaitPoint(NamedTuple):
    name: str
    step: str | None
    subject: bytes
    calls: tuple[ast.expr, ...]
    line: int
    live: tuple[str, ...]
    """The variables to save."""
    set_before: Callable[[], set[str]]
    reasons: tuple[str, ...]
    """The variables that say why each `except` and `finally` around it runs."""
    spare: tuple[str, ...]
    """The user's other variables, which only edited code could read."""


class Resumable:
    """`enter(first, number, variables, value, errors)` runs the function from the await of that
    number, or with 0 from its start. `first` is its first argument, for `super()`. The await gives
    `value`, or raises the error in the list `errors`. At the next await, it raises `Suspension`."""

    enter: Callable[[Any, int, dict[str, Any], Any, list[BaseException]], Any]

    def __init__(self, function: types.FunctionType, tools: object) -> None:
        """Raises `CompileError`."""
        source = AsyncSource(function)
        self._name = function.__qualname__
        self.first_parameter = next(iter(source.parameters), "")
        self.resolve = source.resolve
        splitter = Splitter(source)
        try:
            body = splitter.block(source.tree.body)
        except RecursionError:
            source.refuse(source.tree, "is nested too deeply.\nSplit its longest expression.")
        variables = source.variables | splitter.temporaries
        saved = saved_at_awaits(body, source.parameters, variables)
        unsaveable = _inner_functions(body) - set(source.parameters)

        resumer = Resumer(body)
        body = resumer.block(body)
        self._labels = [splitter.labels[node] for node in resumer.numbers]
        self.outline = naming.outline_of(self._labels)
        self.points: list[AwaitPoint] = []
        for node, name in zip(resumer.numbers, naming.names_of(self._labels), strict=True):
            (live, set_before), label = saved[node], splitter.labels[node]
            functions = live & unsaveable and live & unsaveable & set_before()
            _check(source, node, functions, label.step, self.points)
            reasons, spare = resumer.reasons[node], tuple(sorted(source.variables - live))
            variables.update(reasons)
            kept, subject = tuple(sorted(live.union(reasons))), SUBJECT.pack(label.mark().subject)
            point = AwaitPoint(
                name=name,
                step=label.step,
                subject=subject,
                calls=label.calls,
                line=node.lineno,
                live=kept,
                set_before=set_before,
                reasons=reasons,
                spare=spare,
            )
            self.points.append(point)
        self.enter = _build(source, body, variables, tools)

    def find(self, outline: bytes, number: int, name: str, variables: Collection[str]) -> int:
        """Give today's number of an await that was saved with these variables."""
        try:
            return self._find(outline, number, name, variables)
        except CannotFollow as error:
            raise CannotFollow(f"{self._name} {error}") from None

    def _find(self, outline: bytes, number: int, name: str, variables: Collection[str]) -> int:
        if outline != self.outline:
            number = naming.find_again(self._labels, outline, number - 1, name) + 1
        point = self.points[number - 1]
        for variable in variables:
            if variable.startswith(BLOCK) and variable not in point.live:
                raise CannotFollow(
                    f"no longer has that await inside {_block(variable)}. Put it back there."
                )
        for variable in point.live:
            if variable in variables or variable not in {*point.reasons, *point.set_before()}:
                continue
            if variable.startswith(BLOCK):
                raise CannotFollow(
                    f"now has that await inside {_block(variable)}, which this call has not "
                    "entered. Put the new code in a method of another name."
                )
            raise CannotFollow(
                f"now needs {self.describe(variable)} after that await, which this call did not "
                "save. Set it after the await, or keep it in self."
            )
        return number

    @staticmethod
    def describe(variable: str) -> str:
        """Say what a variable is, for a message."""
        if variable.startswith(BLOCK):
            return f"the state of {_block(variable)}"
        if variable.startswith("("):
            return f"the value of {variable[1:-1].partition('|')[0]}"
        return f"the variable {variable}"


def _block(variable: str) -> str:
    return f"`{variable[len(BLOCK) : -1].partition('|')[0]}`"


def _inner_functions(body: list[ast.stmt]) -> set[str]:
    """Give the variables that hold nothing but functions made in the body."""
    functions: Counter[str] = Counter()
    for node in (part for statement in body for part in trees.own_nodes(statement)):
        match node:
            case ast.FunctionDef(name=name, decorator_list=[]):
                functions[name] += 1
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Lambda()):
                functions[name] += 1
    settings = Counter(name for statement in body for name in assigned(statement))
    return {name for name, count in functions.items() if count == settings[name]}


def _check(
    source: AsyncSource,
    node: ast.AST,
    functions: set[str],
    step: str | None,
    earlier: list[AwaitPoint],
) -> None:
    if functions:
        source.refuse(
            node,
            f"uses its inner function {min(functions)} after this await, but code is never saved."
            "\nDefine it after the await, or make it a method.",
        )
    if step is not None and any(point.step == step for point in earlier):
        source.refuse(node, f"has two steps with the label {step!r}.\nGive each its own.")


def _build(source: AsyncSource, body: list[ast.stmt], variables: set[str], tools: object) -> Any:
    """Make a function that shares the original's globals, closure, file and lines."""
    original, code = source.function, source.function.__code__
    first = next(iter(source.parameters), "(first)")
    start = [*map(restoring, sorted(variables)), trees.assign(LEAVING, False, source.tree)]
    inner = _function("(inner)", [first, AT, SAVED, VALUE, ERRORS], [*start, *body])
    outer = _function("(outer)", [TOOLS, *code.co_freevars], [inner])
    module = ast.fix_missing_locations(ast.Module([ast.copy_location(outer, source.tree)], []))
    with warnings.catch_warnings(action="ignore", category=SyntaxWarning):  # return in finally
        compiled = compile(module, code.co_filename, "exec", dont_inherit=True)
    [made] = inner_codes(*inner_codes(compiled))
    cells = dict(zip(code.co_freevars, original.__closure__ or (), strict=True))
    cells[TOOLS] = types.CellType(tools)
    return types.FunctionType(
        made.replace(co_name=code.co_name, co_qualname=code.co_qualname),
        original.__globals__,
        closure=tuple(cells[name] for name in made.co_freevars),
    )


def _function(name: str, parameters: list[str], body: list[ast.stmt]) -> ast.FunctionDef:
    arguments = ast.arguments([], list(map(ast.arg, parameters)), None, [], [], None, [])
    fields: Any = {"type_params": []} if "type_params" in ast.FunctionDef._fields else {}
    return ast.FunctionDef(name, arguments, body, [], None, **fields)
