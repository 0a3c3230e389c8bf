"""Find the parts of a record that an expression uses, so that the others need not be read.

A *use* is `WHOLE`, or a dict from each key or index that is looked up to the use of what is there.

    lambda pair: pair[0]["price"] * 2       {0: {"price": WHOLE}}
"""

import operator
from collections.abc import Iterator
from typing import Any

from anabranch.columns.functions import expressions as e
from anabranch.columns.functions.expressions import Constant, Expression, Operation, Term

Use = dict[Any, "Use"] | None
WHOLE: Use = None


def united(one: Use, other: Use) -> Use:
    if one is None or other is None:
        return WHOLE
    return {key: united(one.get(key, {}), other.get(key, {})) for key in one | other}


def use_of_item(use: Use, index: int, count: int) -> Use:
    """Give the use of one item of a tuple of `count`."""
    if use is None or not all(type(key) is int and 0 <= key < count for key in use):
        return WHOLE
    return use.get(index, {})


def field_names(use: Use) -> list[str] | None:
    """For a record that is a dict. None means all."""
    return None if use is None or not all(type(key) is str for key in use) else sorted(use)


def use_of_record(expression: Expression, of_result: Use = WHOLE) -> Use:
    uses: dict[Term, Use] = {expression.result: of_result}
    for operation in reversed(expression.operations):
        for term, use in _uses_of_arguments(operation, uses.get(operation, {})):
            uses[term] = united(uses.get(term, {}), use)
    return uses.get(expression.record, {})


def _uses_of_arguments(operation: Operation, use: Use) -> Iterator[tuple[Term, Use]]:
    function, arguments = operation.function, operation.arguments
    key = _key(arguments[1]) if len(arguments) > 1 else None
    is_get = function == e.Method("get") and type(key) is str and len(arguments) <= 3
    if is_get or (function is operator.getitem and key is not None and len(arguments) == 2):
        yield arguments[0], {key: use}
        yield from ((default, use) for default in arguments[2:])
    elif function is operator.contains and type(key) is str:
        yield arguments[0], {key: {}}
    elif function is e.unpacked:
        yield arguments[0], united(use, {0: {}})  # with an index in it, a dict is kept whole
    elif function is e.choose:
        yield from ((value, use) for value in arguments[1::2])
    elif function is e.make_tuple:
        yield from ((item, use_of_item(use, n, len(arguments))) for n, item in enumerate(arguments))
    elif function is e.make_dict and use is not None and all(map(_key, arguments[::2])):
        names, values = map(_key, arguments[::2]), arguments[1::2]
        is_by_name = field_names(use) is not None
        for name, value in zip(names, values, strict=True):
            yield value, use.get(name, {}) if is_by_name else WHOLE
    elif function is not e.is_none:
        yield from ((argument, WHOLE) for argument in arguments)


def _key(term: Term) -> str | int | None:
    return term.value if isinstance(term, Constant) and type(term.value) in (str, int) else None
