"""Fingerprints of code that are the same under every version of Python.

Stores keep them to tell whether code was edited. Byte code, `ast.dump` and `ast.unparse` all change
from one version to the next, so these come from the parts of the syntax tree that were written.
"""

import ast
import contextlib
import dis
import functools
import linecache
import re
import types
from collections.abc import Iterator
from typing import Any

from anabranch.base.keys import stable_hash

_NOT_WRITTEN = ("ctx", "kind", "type_comment", "type_ignores")
_OPERATOR = re.compile(r"[-+*/%@&|^<>=!]+")

_Definition = ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef


def tree_fingerprint(node: ast.AST) -> int:
    """Lines, layout and comments do not count."""
    return stable_hash(_as_text(node))


def code_fingerprint(code: types.CodeType) -> int:
    """Of a function's own source, or if that cannot be found, of what the function mentions."""
    definition = _definition_of(code)
    if definition is not None:
        return tree_fingerprint(definition)
    return stable_hash((code.co_name, frozenset(_mentions(code))))


def _as_text(value: Any) -> str:
    if isinstance(value, ast.Constant):
        return ascii(value.value)
    if isinstance(value, ast.JoinedStr):  # versions cut its text into different pieces
        pieces = (
            ascii(piece.value)[1:-1] if isinstance(piece, ast.Constant) else _as_text(piece)
            for piece in value.values
        )
        return f"f({''.join(pieces)})"
    if isinstance(value, ast.AST):
        # A field that a later version adds is empty in code that an earlier one can run.
        fields = [
            f"{name}={_as_text(field)}"
            for name, field in sorted(ast.iter_fields(value), key=lambda pair: pair[0])
            if name not in _NOT_WRITTEN and field not in (None, [])
        ]
        return f"{type(value).__name__}({', '.join(fields)})"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_text, value))}]"
    return ascii(value)


def _definition_of(code: types.CodeType) -> _Definition | None:
    source = "".join(linecache.getlines(code.co_filename))
    found = _definitions(source).get((code.co_name, code.co_firstlineno), [])
    if len(found) > 1:  # several lambdas on one line; the innermost that fits is the one
        found = [node for node in found if _is_compiled_from(code, node)][-1:]
    return found[0] if found else None


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], list[_Definition]]:
    """By name and first line, outer ones before those inside them."""
    found: dict[tuple[str, int], list[_Definition]] = {}
    try:
        tree = parse(source)
    except (SyntaxError, ValueError):  # the file has changed since it was imported
        return found
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = min(part.lineno for part in (node, *node.decorator_list))
            found.setdefault((node.name, first_line), []).append(node)
    return found


def parse(source: str) -> ast.Module:
    """Python 3.11 fails if a finalizer or another thread parses something meanwhile."""
    for _ in range(5):
        with contextlib.suppress(SystemError):
            return ast.parse(source)
    return ast.parse(source)


def _is_compiled_from(code: types.CodeType, node: Any) -> bool:
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    spans = [
        ((line, column), (end_line, end_column))
        for line, end_line, column, end_column in code.co_positions()
        if end_column
    ]
    if not spans:  # Python 3.12 gives no position to a lambda that only returns a constant
        with contextlib.suppress(ValueError):
            return repr(ast.literal_eval(body)) == repr(code.co_consts[-1])
        return False
    # Some instructions have the position of the whole lambda.
    whole = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    inside = [start <= span[0] and span[1] <= end for span in spans if span != whole]
    return bool(inside) and all(inside)


def _mentions(code: types.CodeType) -> Iterator[str]:
    """Give its names, constants and operators, which versions of Python nearly always agree on."""
    yield from code.co_names
    for instruction in dis.get_instructions(code):
        value = instruction.argval
        if isinstance(value, types.CodeType):
            yield from _mentions(value)
        elif "CONST" in instruction.opname or instruction.opname == "LOAD_SMALL_INT":
            if isinstance(value, str | bytes | int | float) and "KEY_MAP" not in instruction.opname:
                yield ascii(value)
        elif instruction.opname in ("BINARY_OP", "COMPARE_OP"):
            yield from _OPERATOR.findall(instruction.argrepr)
