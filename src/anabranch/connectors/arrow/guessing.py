"""Give a declared type to the columns that have had no value yet.

Nothing checks an annotation, so such a type is only a guess. The first value's type replaces it.
"""

from collections.abc import Container
from typing import Any

from anabranch.connectors.arrow.library import ITEMS, ColumnPath, pa
from anabranch.connectors.arrow.nesting import is_listlike, with_item


def with_guesses(kind: Any, declared: Any, path: ColumnPath, guessed: set[ColumnPath]) -> Any:
    """Fill each null type in `kind` from `declared`, and add its path to `guessed`."""
    if pa.types.is_null(kind):
        if not pa.types.is_null(declared):
            guessed.add(path)
        return declared
    if pa.types.is_struct(kind) and pa.types.is_struct(declared):
        known = {field.name: field.type for field in declared}
        return pa.struct(
            field.with_type(with_guesses(field.type, known[name], (*path, name), guessed))
            if (name := field.name) in known
            else field
            for field in kind
        )
    if pa.types.is_list(kind) and pa.types.is_list(declared):
        item = with_guesses(kind.value_type, declared.value_type, (*path, ITEMS), guessed)
        return with_item(kind, kind.field(0).with_type(item))
    return kind


def without_guesses(kind: Any, path: ColumnPath, guessed: Container[ColumnPath]) -> Any:
    if path in guessed:
        return pa.null()
    if pa.types.is_struct(kind):
        return pa.struct(
            field.with_type(without_guesses(field.type, (*path, field.name), guessed))
            for field in kind
        )
    if is_listlike(kind):
        item = without_guesses(kind.field(0).type, (*path, ITEMS), guessed)
        return with_item(kind, kind.field(0).with_type(item))
    return kind
