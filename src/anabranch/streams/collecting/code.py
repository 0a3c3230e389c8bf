"""Write the Python source of a stage's loop, one step at a time.

The loop holds no user text: functions and values enter it by `bind`, as local variables.

A plain function may return a coroutine, which nothing would await. To check that at no cost for
each record, the loop calls a user's function through a global that holds a checker. After the first
result, the checker puts the function itself there.
"""

import contextlib
import dis
import inspect
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from anabranch.base.awaiting import UNAWAITED, unawaited_error
from anabranch.base.system.log_sources import STEPS_BY_LINE, name_records_by, running_step
from anabranch.streams.labels import Function, Label

Blame = tuple[Label, str]
"""The step that a line belongs to, and the variable that holds that step's input."""

_WRITTEN_IN_C = (types.BuiltinFunctionType, types.MethodDescriptorType)
_OPERATORS: dict[object, str] = {operator.add: "({} + {})", operator.mul: "({} * {})"}


class Code:
    def __init__(self) -> None:
        self.blame: Blame | None = None
        self.on_partition: list[Callable[[object], None]] = []
        """Called with each partition's identity, before its first record."""
        self.refusal: Exception | None = None
        """Raised for a coroutine. It is the program's fault, so it must not be diverted."""
        self._globals: dict[str, Any] = {}
        self._passed_on: list[Any] = []
        self._lines: list[tuple[str, Blame | None]] = []
        self._bound: dict[str, object] = {}
        self._carried: list[tuple[str, str]] = []
        self._numbers = itertools.count()
        self._depth = 2

    def variable(self) -> str:
        return f"v{next(self._numbers)}"

    def bind(self, value: object) -> str:
        self._bound[name := self.variable()] = value
        return name

    def carry(self, box: list[Any]) -> str:
        """Give a variable that is loaded from `box[0]` before the loop, and stored after it."""
        self._carried.append((name := self.variable(), self.bind(box)))
        return name

    def add(self, source: str) -> None:
        self._lines += [("    " * self._depth + line, self.blame) for line in source.splitlines()]

    def let(self, expression: str) -> str:
        """Give a variable that holds the expression's value."""
        if expression.isidentifier():
            return expression
        self.add(f"{(name := self.variable())} = {expression}")
        return name

    def enter(self, header: str) -> None:
        """Open a block that holds all that follows."""
        self.add(header)
        self._depth += 1

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.enter(header)
        yield
        self._depth -= 1

    def call(self, function: Function | None, *arguments: str, passed_on: bool = False) -> str:
        """Give an expression for the call. None stands for the identity.

        A result that is `passed_on` to another of the user's functions may be a coroutine, if that
        has been started by the time of `check_awaited`.
        """
        if function is None:
            return arguments[0]
        if isinstance(function, types.BuiltinFunctionType) and function in _OPERATORS:
            if len(arguments) == 2:
                return _OPERATORS[function].format(*arguments)
        elif len(arguments) == 1 and type(function) is operator.itemgetter:
            if len(items := function.__reduce__()[1]) == 1:
                return f"({arguments[0]})[{self.bind(items[0])}]"
        elif len(arguments) == 1 and (only := _only_instruction(function)):
            return arguments[0] if "FAST" in only.opname else self.bind(only.argval)
        return f"{self._bind_checked(function, passed_on)}({', '.join(arguments)})"

    def _bind_checked(self, function: Function, passed_on: bool) -> str:
        if isinstance(function, _WRITTEN_IN_C):
            return self.bind(function)
        name = self.variable()

        def first_call(*arguments: object) -> object:
            result = function(*arguments)
            if passed_on and isinstance(result, types.CoroutineType):
                self._passed_on.append(result)
            elif isinstance(result, UNAWAITED):
                self.refusal = unawaited_error(result)
                raise self.refusal
            self._globals[name] = function
            return result

        self._globals[name] = first_call
        return name

    def check_awaited(self) -> None:
        while self._passed_on:
            if inspect.getcoroutinestate(result := self._passed_on.pop()) == inspect.CORO_CREATED:
                raise unawaited_error(result)

    def compile(self, parameters: str) -> tuple[types.FunctionType, list[Blame | None]]:
        """Give the function, and the blame of each of its lines by line number."""
        bound = "".join(f", {name}={name}" for name in self._bound)
        lines: list[tuple[str, Blame | None]] = [
            (f"def stage({parameters}{bound}):", None),
            *((f"    {name} = {box}[0]", None) for name, box in self._carried),
            ("    try:", None),
            *self._lines,
            ("    finally:", None),
            *((f"        {box}[0] = {name}", None) for name, box in self._carried),
            ("        pass", None),
        ]
        namespace = self._globals
        namespace.update(self._bound)
        exec(compile("\n".join(text for text, _ in lines), FILE, "exec"), namespace)
        blames = [None, *(blame for _, blame in lines)]
        namespace[STEPS_BY_LINE] = [blame and blame[0].text for blame in blames]
        name_records_by(running_step)
        return namespace.pop("stage"), blames


FILE = f"{__file__}/<fused loop>"


def _only_instruction(function: Function) -> dis.Instruction | None:
    """Recognise `lambda x: x` and `lambda x: 1`. They cannot fail, so the call can be left out."""
    if not isinstance(function, types.FunctionType) or sys.gettrace():
        return None
    code = function.__code__
    if code.co_argcount != 1 or len(code.co_varnames) != 1 or len(code.co_code) > 8:
        return None
    body = [i for i in dis.get_instructions(code) if i.opname not in ("RESUME", "RETURN_VALUE")]
    loads = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_CONST", "LOAD_SMALL_INT", "RETURN_CONST")
    return body[0] if len(body) == 1 and body[0].opname in loads else None
