"""Find the source of a function, and what the names in it stand for.

A file may be edited while its code runs. So a text counts only if it compiles to the same code, and
the texts that hold `async def` are remembered as soon as they are imported.
"""

import ast
import builtins
import contextlib
import copy
import dis
import functools
import inspect
import linecache
import sys
import types
from collections.abc import Container, Iterator
from typing import Any, NoReturn

from anabranch.base.errors import CompileError
from anabranch.base.syntax import parse
from anabranch.base.system.modules import users_module_files

_remembered: dict[str, list[str]] = {}
# A notebook compiles a call on a module in another way than a file does.
_INCIDENTAL = ("EXTENDED_ARG", "NOP", "PRECALL", "PUSH_NULL")


def refuse_at(file: str, line: int, what: str) -> NoReturn:
    text = linecache.getline(file, line).strip()
    reason, _, way_out = what.partition("\n")
    error = CompileError(f"{file}:{line}: {reason}\n" + f"    {text}\n" * bool(text) + way_out)
    error.file, error.line, error.text = file, line, text
    raise error


def remember(file: str, text: str) -> None:
    if text not in (texts := _remembered.setdefault(file, [])):
        texts.append(text)


def remember_imported() -> None:
    script = getattr(sys.modules["__main__"], "__file__", None)
    for file in filter(None, [script, *users_module_files().values()]):
        if file not in _remembered:
            text = "".join(linecache.getlines(file))
            _remembered[file] = [text] if "async def" in text else []


def texts_of(code: types.CodeType) -> Iterator[str]:
    """Give each text from which the code may have been compiled."""
    yield from _remembered.get(code.co_filename, ())
    with contextlib.suppress(OSError):
        yield "".join(inspect.findsource(code)[0])
    if (module := inspect.getmodule(code)) and module.__name__ != "__main__":
        with contextlib.suppress(AttributeError, ImportError):  # it may have come over the network
            yield module.__loader__.get_source(module.__name__) or ""  # type: ignore[union-attr]
    if code.co_filename == "<string>" and "-c" in sys.orig_argv:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1]


def definition_of(function: types.FunctionType) -> ast.FunctionDef:
    """Give a syntax tree of its own, or raise `CompileError`."""
    code = function.__code__
    where = code.co_name, code.co_firstlineno
    rewritten = any(name.startswith("@py") for name in code.co_names)  # by pytest
    for tree, codes in map(_parsed, texts_of(code)):
        if where in codes and (rewritten or _instructions(codes[where]) == _instructions(code)):
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and where == (
                    node.name,
                    min(part.lineno for part in [node, *node.decorator_list]),
                ):
                    return copy.deepcopy(node)  # type: ignore[return-value]
    refuse_at(
        code.co_filename,
        code.co_firstlineno,
        f"The source of {function.__qualname__} cannot be found, or has changed since it was "
        "imported.\nWrite it with def, in a file or a notebook cell, and run that again.",
    )


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[ast.Module, dict[tuple[str, int], types.CodeType]]:
    try:
        tree = parse(text)
        codes = [compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)]
    except SyntaxError:
        return ast.Module([], []), {}
    for code in codes:
        codes += inner_codes(code)
    return tree, {(code.co_name, code.co_firstlineno): code for code in codes}


def inner_codes(code: types.CodeType) -> list[types.CodeType]:
    return [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]


def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    found = []
    for step in dis.get_instructions(code):
        value = None if step.opcode in dis.hasjrel else step.argval
        if isinstance(value, types.CodeType):
            value = _instructions(value)
        if step.opname not in _INCIDENTAL:
            found.append((step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), value))
    return found


class OuterNames:
    """The names that a function finds outside itself, as attributes."""

    def __init__(self, function: types.FunctionType) -> None:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self.__cells, self.__globals = dict(cells), function.__globals__

    def __getattribute__(self, name: str) -> Any:
        if name.startswith(("_OuterNames__", "__class__")):
            return object.__getattribute__(self, name)
        if name in self.__cells:
            return self.__cells[name].cell_contents
        for names in (self.__globals, vars(builtins)):
            if name in names:
                return names[name]
        raise NameError(f"name {name!r} is not defined")


def look_up(function: types.FunctionType, name: str) -> Any:
    """Give what the function would find under a name that is not its own, or None."""
    try:
        return getattr(OuterNames(function), name)
    except (NameError, ValueError):
        return None


def resolve(function: types.FunctionType, node: ast.AST, variables: Container[str]) -> Any:
    """Give what a global name, or an attribute of a module, stands for in the function, or None."""
    if isinstance(node, ast.Attribute):
        holder = resolve(function, node.value, variables)
        return getattr(holder, node.attr, None) if isinstance(holder, types.ModuleType) else None
    is_outer = isinstance(node, ast.Name) and node.id not in variables
    return look_up(function, node.id) if is_outer else None  # type: ignore[attr-defined]
