"""Follow the instructions of one function, with terms on the stack in place of values.

Bytecode is read rather than source, because a function that was typed at the prompt has no source.
The instructions are those of Python 3.11 to 3.14. Any other makes the function untranslatable, so a
newer Python loses speed and not correctness.

There are no loops, so every jump goes forward. One pass in order therefore meets each instruction
after all the paths that lead to it, and merges those paths there.
"""

import dis
import linecache
import operator
import types
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from anabranch.base.usercode import is_ours, is_users, name_of
from anabranch.columns.functions import expressions as e
from anabranch.columns.functions.expressions import NEVER, Constant, Function, Term, Untranslatable

_SYMBOLS = {
    **{"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod"},
    **{"**": "pow", "&": "and_", "|": "or_", "^": "xor", "<<": "lshift", ">>": "rshift"},
    **{"<": "lt", "<=": "le", "==": "eq", "!=": "ne", ">": "gt", ">=": "ge", "[]": "getitem"},
}
_UNARY: dict[str, Function] = {
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_POSITIVE": operator.pos,
    "UNARY_INVERT": operator.invert,
    "LIST_TO_TUPLE": tuple,
}
_BUILDERS: dict[str, Function] = {
    "BUILD_TUPLE": e.make_tuple,
    "BUILD_LIST": e.make_list,
    "BUILD_SET": e.make_set,
    "BUILD_STRING": e.joined_text,
    "BUILD_SLICE": slice,
}
_CONVERSIONS: list[Any] = [None, str, repr, ascii]
_IGNORED = {"RESUME", "NOP", "EXTENDED_ARG", "PRECALL", "COPY_FREE_VARS", "NOT_TAKEN"}
_OBSTACLES = {
    "it has a loop": "GET_ITER FOR_ITER JUMP_BACKWARD LOAD_FAST_AND_CLEAR",
    "it has a comprehension or an inner function": "MAKE_FUNCTION MAKE_CELL LOAD_CLOSURE",
    "it changes something": "STORE_SUBSCR STORE_ATTR STORE_GLOBAL STORE_DEREF DELETE_SUBSCR",
    "it is a generator": "RETURN_GENERATOR",
    "it imports a module": "IMPORT_NAME",
    "it passes *args or **kwargs": "CALL_FUNCTION_EX DICT_MERGE",
}
_NULL: Any = object()
"""What Python puts on the stack beside a function that has no `self`."""


class BoundMethod(NamedTuple):
    owner: Term
    name: str


class Writer(Protocol):
    """Makes the terms. `translating.py` implements it."""

    def constant(self, value: Any, name: str) -> Constant: ...
    def variable(self, function: types.FunctionType, name: str, value: Any) -> Constant: ...
    def apply(self, function: Function, arguments: Sequence[Term], guard: Term) -> Term: ...
    def truth(self, term: Term, guard: Term) -> Term: ...
    def narrowed(self, guard: Term, test: Term, outcome: bool) -> Term: ...
    def widened(self, one: Term, other: Term) -> Term: ...
    def choice(self, guard: Term, value: Term, other_guard: Term, other: Term) -> Term: ...
    def attribute(self, term: Term, name: str, guard: Term) -> Term: ...
    def call(
        self, callee: Any, arguments: list[Term], keywords: dict[str, Term], guard: Term
    ) -> Term: ...


@dataclass
class _Path:
    """Where the records are for which `guard` is true."""

    guard: Term
    stack: list[Any]
    variables: dict[str, Term]

    def pop(self, count: int) -> list[Any]:
        taken = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return taken


class _Explained(Untranslatable):
    """It shows the source at fault."""


class Body:
    def __init__(self, function: types.FunctionType, writer: Writer) -> None:
        self._function, self._code, self._writer = function, function.__code__, writer
        self._arriving: dict[int, list[_Path]] = {}
        """By the offset that they go on at."""
        self._returned: list[_Path] = []
        self._keyword_names: tuple[str, ...] = ()

    def read(self, variables: dict[str, Term], guard: Term) -> Term:
        """Give the function's result."""
        instructions = list(dis.get_instructions(self._code))
        self._arriving[0] = [_Path(guard, [], variables)]
        for index, instruction in enumerate(instructions):
            paths = self._arriving.pop(instruction.offset, None)
            try:
                path = self._merged(paths) if paths else None
                if not path or self._ends_in_raise(path, instructions, index):
                    continue
                if self._step(instruction, path):
                    self._go_to(instructions[index + 1].offset, path)
            except Untranslatable as obstacle:
                raise self._explained(obstacle, instruction) from None
        if self._code.co_exceptiontable:
            raise Untranslatable("it has a try or a with statement")
        return self._merged(self._returned).stack[0] if self._returned else Constant(None)

    def _explained(self, obstacle: Untranslatable, instruction: dis.Instruction) -> Untranslatable:
        file, place = self._code.co_filename, instruction.positions
        if not (is_users(file) or is_ours(file)):
            return Untranslatable(f"it calls {name_of(self._function)}")
        if isinstance(obstacle, _Explained) or not place or not place.lineno or is_ours(file):
            return obstacle
        line = linecache.getline(file, place.lineno).encode()
        end = place.end_col_offset if place.end_lineno == place.lineno else None
        source = line[place.col_offset : end].decode(errors="replace").strip()
        return _Explained(f"{obstacle}: {source:.80}") if source else obstacle

    # Paths

    def _go_to(self, offset: int, path: _Path) -> None:
        if path.guard is not NEVER:
            self._arriving.setdefault(offset, []).append(path)

    def _merged(self, paths: list[_Path]) -> _Path:
        merged = paths[0]
        for other in paths[1:]:

            def choice(one: Any, two: Any, merged: _Path = merged, other: _Path = other) -> Any:
                if one is not two and not (isinstance(one, Term) and isinstance(two, Term)):
                    raise Untranslatable("it calls something that depends on the record")
                return self._writer.choice(merged.guard, one, other.guard, two)

            names = [name for name in merged.variables if name in other.variables]
            variables = {n: choice(merged.variables[n], other.variables[n]) for n in names}
            stack = list(map(choice, merged.stack, other.stack))
            merged = _Path(self._writer.widened(merged.guard, other.guard), stack, variables)
        return merged

    def _ends_in_raise(self, path: _Path, instructions: list[dis.Instruction], start: int) -> bool:
        """If all that is left is to raise, then how the exception is made does not matter."""
        if path.stack:
            return False
        used: list[Term] = []
        for index in range(start, len(instructions)):
            name, value = instructions[index].opname, instructions[index].argval
            if name == "RAISE_VARARGS":
                self._writer.apply(e.fail, used, path.guard)
                return True
            if any(word in name for word in ("JUMP", "RETURN", "STORE", "POP_TOP", "FOR_", "CELL")):
                break
            if name.startswith("LOAD_FAST"):
                names = value if isinstance(value, tuple) else [value]
                used += [path.variables[name] for name in names if name in path.variables]
        return False

    def _jump(self, instruction: dis.Instruction, path: _Path) -> None:
        name, writer = instruction.opname, self._writer
        if "NONE" in name:
            test, outcome = self._apply(path, e.is_none, path.stack[-1]), "NOT_NONE" not in name
        else:
            test, outcome = writer.truth(path.stack[-1], path.guard), "TRUE" in name
        stack = path.stack[:] if name.endswith("_OR_POP") else path.stack[:-1]
        jumping = _Path(writer.narrowed(path.guard, test, outcome), stack, dict(path.variables))
        self._go_to(instruction.argval, jumping)
        path.guard = writer.narrowed(path.guard, test, not outcome)
        path.stack.pop()

    # Instructions

    def _step(self, instruction: dis.Instruction, path: _Path) -> bool:
        """Say whether the path goes on with the next instruction."""
        name = instruction.opname
        if name in ("RETURN_VALUE", "RETURN_CONST"):
            result = path.stack[-1] if name == "RETURN_VALUE" else Constant(instruction.argval)
            self._returned.append(_Path(path.guard, [result], {}))
            return False
        if "JUMP" in name and instruction.argval <= instruction.offset:
            raise Untranslatable("it has a loop")
        if name == "JUMP_FORWARD":
            self._go_to(instruction.argval, path)
            return False
        if "JUMP" in name and name.removesuffix("_OR_POP").endswith(("TRUE", "FALSE", "NONE")):
            self._jump(instruction, path)
        elif name not in _IGNORED and not self._move(instruction, path):
            path.stack.append(self._compute(instruction, path))
        return True

    def _move(self, instruction: dis.Instruction, path: _Path) -> bool:
        """Run it if it is one of those that do not leave exactly one new value on the stack."""
        name, value, number = instruction.opname, instruction.argval, instruction.arg or 0
        stack = path.stack
        match name.replace("_BORROW", "").removesuffix("_CHECK"):
            case "LOAD_FAST":
                self._load(value, path)
            case "STORE_FAST":
                path.variables[value] = stack.pop()
            case "LOAD_FAST_LOAD_FAST":
                self._load(value[0], path)
                self._load(value[1], path)
            case "STORE_FAST_LOAD_FAST":
                path.variables[value[0]] = stack.pop()
                self._load(value[1], path)
            case "STORE_FAST_STORE_FAST":
                path.variables[value[0]] = stack.pop()
                path.variables[value[1]] = stack.pop()
            case "LOAD_GLOBAL":
                stack += [_NULL] * (number & 1) + [self._global(value)]
            case "LOAD_METHOD" | "LOAD_ATTR" if (
                name == "LOAD_METHOD" or "NULL" in instruction.argrepr.replace(value, "")
            ):
                stack += [BoundMethod(stack.pop(), value), _NULL]
            case "PUSH_NULL":
                stack.append(_NULL)
            case "KW_NAMES":
                self._keyword_names = self._code.co_consts[number]
            case "POP_TOP":
                stack.pop()
            case "COPY":
                stack.append(stack[-number])
            case "SWAP":
                stack[-1], stack[-number] = stack[-number], stack[-1]
            case "UNPACK_SEQUENCE":
                items = self._apply(path, e.unpacked, stack.pop(), Constant(number))
                for index in reversed(range(number)):
                    stack.append(self._apply(path, operator.getitem, items, Constant(index)))
            case _:
                return False
        return True

    def _compute(self, instruction: dis.Instruction, path: _Path) -> Term:
        name, value, number = instruction.opname, instruction.argval, instruction.arg or 0
        if name == "CALL_INTRINSIC_1":
            name = instruction.argrepr.removeprefix("INTRINSIC_")
        match name:
            case "LOAD_CONST" | "LOAD_SMALL_INT":
                return self._writer.constant(value, "a constant")
            case "LOAD_DEREF":
                return self._captured(value)
            case "LOAD_ATTR":
                return self._writer.attribute(path.stack.pop(), value, path.guard)
            case "CALL" | "CALL_KW":
                return self._call(path, number, path.stack.pop().value if name != "CALL" else None)
            case "BINARY_OP":
                return self._binary(path, instruction.argrepr)
            case "COMPARE_OP":
                return self._binary(path, value)
            case "BINARY_SUBSCR":
                return self._binary(path, "[]")
            case "BINARY_SLICE":
                path.stack.append(self._apply(path, slice, *path.pop(2)))
                return self._binary(path, "[]")
            case "IS_OP" | "CONTAINS_OP":
                test = self._identity(path) if name == "IS_OP" else self._membership(path)
                return self._apply(path, operator.not_, test) if number else test
            case "TO_BOOL" | "UNARY_NOT":
                test = self._writer.truth(path.stack.pop(), path.guard)
                return test if name == "TO_BOOL" else self._apply(path, operator.not_, test)
            case _ if name in _UNARY:
                return self._apply(path, _UNARY[name], path.stack.pop())
            case _ if name in _BUILDERS:
                return self._apply(path, _BUILDERS[name], *path.pop(number))
        return self._build(name, number, path)

    def _build(self, name: str, number: int, path: _Path) -> Term:
        match name:
            case "BUILD_MAP":
                return self._apply(path, e.make_dict, *path.pop(2 * number))
            case "BUILD_CONST_KEY_MAP":
                keys = map(Constant, path.stack.pop().value)
                items = [x for item in zip(keys, path.pop(number), strict=True) for x in item]
                return self._apply(path, e.make_dict, *items)
            case "MAP_ADD" | "DICT_UPDATE" if number == 1:
                if name == "MAP_ADD":
                    path.stack.append(self._apply(path, e.make_dict, *path.pop(2)))
                return self._apply(path, e.merged, *path.pop(2))
            case "LIST_APPEND" | "LIST_EXTEND" if number == 1:
                maker: Function = e.make_list if name == "LIST_APPEND" else list
                more = self._apply(path, maker, path.stack.pop())
                return self._apply(path, operator.add, path.stack.pop(), more)
            case "CONVERT_VALUE":
                return self._apply(path, _CONVERSIONS[number], path.stack.pop())
            case "FORMAT_SIMPLE" | "FORMAT_WITH_SPEC":
                return self._apply(path, format, *path.pop(1 if name == "FORMAT_SIMPLE" else 2))
            case "FORMAT_VALUE":
                shown, *spec = path.pop(2 if number & 4 else 1)
                shown = self._apply(path, _CONVERSIONS[number & 3], shown) if number & 3 else shown
                return self._apply(path, format, shown, *spec)
        reasons = (reason for reason, names in _OBSTACLES.items() if name in names.split())
        raise Untranslatable(next(reasons, f"it has the instruction {name}"))

    def _apply(self, path: _Path, function: Function, *arguments: Term) -> Term:
        return self._writer.apply(function, arguments, path.guard)

    def _binary(self, path: _Path, symbol: str) -> Term:
        left, right = path.pop(2)
        if symbol not in _SYMBOLS:  # such as +=
            left, symbol = self._apply(path, e.unchangeable, left), symbol.removesuffix("=")
        if symbol not in _SYMBOLS:
            raise Untranslatable(f"it has the operator {symbol}")
        return self._apply(path, getattr(operator, _SYMBOLS[symbol]), left, right)

    def _membership(self, path: _Path) -> Term:
        item, container = path.pop(2)
        return self._apply(path, operator.contains, container, item)

    def _identity(self, path: _Path) -> Term:
        terms = path.pop(2)
        for one, other in (terms, terms[::-1]):
            if isinstance(other, Constant) and other.value is None:
                return self._apply(path, e.is_none, one)
            if isinstance(other, Constant) and type(other.value) is bool:
                return self._apply(path, operator.is_, one, other)
        raise Untranslatable("it uses `is` with something other than None, True or False")

    def _call(self, path: _Path, count: int, names: tuple[str, ...] | None) -> Term:
        names, self._keyword_names = names or self._keyword_names, ()
        arguments, callees = path.pop(count), [x for x in path.pop(2) if x is not _NULL]
        if len(callees) != 1:
            raise Untranslatable("it has a comprehension or an inner function")
        positional = count - len(names)
        keywords = dict(zip(names, arguments[positional:], strict=True))
        return self._writer.call(callees[0], arguments[:positional], keywords, path.guard)

    # Variables

    def _load(self, name: str, path: _Path) -> None:
        if name not in path.variables:
            raise Untranslatable(f"it may read {name} before that is set")
        path.stack.append(path.variables[name])

    def _global(self, name: str) -> Constant:
        function: Any = self._function
        for scope in (function.__globals__, function.__builtins__):
            if name in scope:
                return self._writer.variable(self._function, name, scope[name])
        raise Untranslatable(f"{name} is not defined")

    def _captured(self, name: str) -> Constant:
        try:
            cell = (self._function.__closure__ or ())[self._code.co_freevars.index(name)]
            return self._writer.variable(self._function, name, cell.cell_contents)
        except ValueError:
            raise Untranslatable(f"{name} is not set") from None
