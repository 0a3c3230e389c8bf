"""See a record as a row of a table."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.base.errors import BadRecordError, UsageError
from anabranch.base.text import shown_record
from anabranch.connectors.classes import fields_of


def check_columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) else list(columns)
    if not names or len(set(names)) < len(names):
        raise UsageError(f"columns must be a list of distinct names, not {columns!r:.100}.")
    return names


def named_row(record: Any, columns: Sequence[str] | None) -> Mapping[Any, Any]:
    """Give the fields of a dict or of a record class, or of a sequence with `columns`."""
    if type(record) is dict or isinstance(record, Mapping):
        return record
    if isinstance(record, tuple | list):
        names = names_of_items(type(record), columns)
        if names and len(names) == len(record):
            return dict(zip(names, record, strict=True))
    elif (fields := fields_of(record)) is not None:
        return fields
    wanted = f"a tuple of {len(columns)} values" if columns else "pass columns=[...] for tuples"
    raise BadRecordError(
        f"The record {shown_record(record)} is not a row.\n"
        f"Write dicts or instances of a class with fields, such as a dataclass, or {wanted}."
    )


def names_of_items(cls: type, columns: Sequence[str] | None) -> Sequence[str] | None:
    """For a tuple or a list of this class."""
    fields = getattr(cls, "_fields", None)
    return columns if columns and (not fields or _renames(tuple(columns), fields)) else fields


@functools.lru_cache(maxsize=100)
def _renames(columns: tuple[str, ...], fields: tuple[str, ...]) -> bool:
    """Columns may give a named tuple's fields other names, but never each other's."""
    return len(columns) == len(fields) and all(
        column == field or column not in fields
        for column, field in zip(columns, fields, strict=True)
    )


def unexpected_field(name: object, option: str) -> BadRecordError:
    return BadRecordError(
        f"A record has the field {name!r}, which is not in {option}=.\n"
        f"Add it there, drop it in a map step, or leave {option}= out to keep every field."
    )
