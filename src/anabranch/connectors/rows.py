"""See a record as a row of a table."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from anabranch.base.errors import BadRecordError, UsageError


def check_columns(columns: Sequence[str] | None) -> list[str] | None:
    if columns is None:
        return None
    names = [] if isinstance(columns, str) else list(columns)
    if not names or len(set(names)) < len(names):
        raise UsageError(f"columns must be a list of distinct names, not {columns!r:.100}.")
    return names


def named_row(record: Any, columns: Sequence[str] | None) -> Mapping[Any, Any]:
    """Give the fields of a dict, a dataclass or a named tuple, or of a sequence with `columns`."""
    if isinstance(record, Mapping):
        return record
    if dataclasses.is_dataclass(record):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    if isinstance(record, tuple | list):
        names = columns or getattr(record, "_fields", None)
        if names and len(names) == len(record):
            return dict(zip(names, record, strict=True))
    wanted = f"a tuple of {len(columns)} values" if columns else "pass columns=[...] for tuples"
    raise BadRecordError(
        f"The record {record!r:.200} is not a row.\n"
        f"Write dicts, dataclasses or named tuples, or {wanted}."
    )


def unexpected_field(name: object, option: str) -> BadRecordError:
    return BadRecordError(
        f"A record has the field {name!r}, which is not in {option}=.\n"
        f"Add it there, drop it in a map step, or leave {option}= out to keep every field."
    )
