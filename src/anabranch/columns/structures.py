"""Build tuples, lists, dicts and dataclasses, and take them apart, without making any.

Each function gives None where it does not apply.
"""

import operator
from collections.abc import Sequence
from typing import Any

from anabranch.columns.functions import expressions as e
from anabranch.columns.library import pc, without_nulls
from anabranch.columns.making import chosen
from anabranch.columns.values import (
    FALSE,
    LIST,
    NONE,
    TRUE,
    TUPLE,
    Built,
    Column,
    Form,
    Kind,
    Same,
    Sometimes,
    Value,
    dict_of,
    may_be_absent,
)

_GET, _COPY = e.Method("get"), e.Method("copy")


def on_structure(function: e.Function, arguments: Sequence[Value], guard: Any) -> Value | None:
    """`guard` is a mask of the records that matter, or None for all."""
    if function is e.make_tuple or function is e.make_list:
        return Built(TUPLE if function is e.make_tuple else LIST, arguments)
    if isinstance(function, e.MakeRecord):
        return Built(Form(function.cls, function.names), arguments)
    if function is e.make_dict:
        names = [_name(key) for key in arguments[::2]]
        return None if None in names else dict_of(dict(zip(names, arguments[1::2], strict=True)))
    if not arguments:
        return None
    first, *rest = arguments
    if isinstance(first, Sometimes):
        if (always := _if_always_present(first, guard)) is not None:
            return on_structure(function, [always, *rest], guard)
        return _on_optional(function, first)
    if not isinstance(first, Built):
        return None
    if function is e.is_none:
        return FALSE
    if first.form.cls is dict:
        return _on_dict(function, first.named_parts(), rest, guard)
    if isinstance(function, e.Attribute) and first.form.names:
        return first.named_parts().get(function.attribute)
    return _on_sequence(function, first, rest) if issubclass(first.form.cls, tuple | list) else None


def _name(key: Value) -> str | None:
    return key.value if isinstance(key, Same) and type(key.value) is str else None


def _if_always_present(value: Sometimes, guard: Any) -> Value | None:
    present = without_nulls(value.present.array)
    missing = pc.invert(present) if guard is None else pc.and_not(guard, present)
    return None if missing.true_count else value.value


def _on_optional(function: e.Function, value: Sometimes) -> Value | None:
    """Of one side of an outer join."""
    if function not in (e.is_none, bool):
        return None
    inner = on_structure(function, [value.value], None)
    if function is bool:
        return value.present if inner is TRUE else None
    return Column(Kind.BOOL, pc.invert(value.present.array)) if inner is FALSE else None


def _on_dict(
    function: e.Function, fields: dict[Any, Value], rest: list[Value], guard: Any
) -> Value | None:
    if not rest:
        if function is bool and not all(map(may_be_absent, fields.values())):
            return TRUE
        return dict_of(fields) if function is dict or function == _COPY else None
    if function in (e.merged, operator.or_):
        return _merged(fields, rest[0])
    if (name := _name(rest[0])) is None:
        return None
    field = fields.get(name)
    optional = field if isinstance(field, Sometimes) and may_be_absent(field) else None
    if function is operator.getitem:
        return _if_always_present(optional, guard) if optional else field
    if function is operator.contains:
        return optional.present if optional else Same(field is not None)
    if function == _GET and len(rest) <= 2:
        default = rest[1] if len(rest) == 2 else NONE
        if optional:
            return chosen(without_nulls(optional.present.array), optional.value, default)
        return field or default
    return None


def _merged(fields: dict[Any, Value], other: Value) -> Value | None:
    if not isinstance(other, Built) or other.form.cls is not dict:
        return None
    if any(map(may_be_absent, [*fields.values(), *other.parts])):  # the keys' order would vary
        return None
    return dict_of(fields | other.named_parts())


def _on_sequence(function: e.Function, items: Built, rest: list[Value]) -> Value | None:
    match rest:
        case [] if items.form.cls in (tuple, list):
            if function is tuple or function is list:
                return Built(Form(function), items.parts)
            return Same(function(items.parts)) if function in (len, bool) else None
        case [Same(value=int(index))] if function is operator.getitem:
            return items.parts[index]
        case [Same(value=int(count))] if function is e.unpacked and count == len(items.parts):
            return Built(TUPLE, items.parts)
    return None
