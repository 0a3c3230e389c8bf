"""Choose the `name=value` folder of each record, as Hive and Spark name a table's partitions."""

import datetime
import enum
import functools
import numbers
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.base.dataframes import is_missing
from anabranch.base.errors import BadRecordError, UsageError
from anabranch.base.text import shown_record
from anabranch.connectors.blaming import calling_user_code
from anabranch.connectors.classes import fields_of
from anabranch.connectors.files.folder_fields import NULL_FOLDER
from anabranch.connectors.rows import named_row
from anabranch.connectors.sink import Divert
from anabranch.shipping.bindings import freeze

PartitionBy = str | Sequence[str] | Mapping[str, Callable[[Any], Any]]
LONGEST_FOLDER = 255
"""Bytes. Few file systems take a longer name."""
_LONGEST_PATH = 700
"""Bytes of all a record's folders. S3 allows 1,024 for the whole name of a file."""
_SPECIAL = re.compile(r"""[\x00-\x1f"#%'*/:<=>?\[\\\]^{|}\x7f]|[ .]\Z""")
"""What Hive escapes, and what a file system would drop. Spark expects other letters as they are."""


class Partitioning:
    """`columns` names the values of plain tuples."""

    def __init__(
        self, by: PartitionBy, columns: Sequence[str] | None, on_error: Divert | None
    ) -> None:
        self.names = check_partition_by(by)
        self._columns, self._on_error = columns, on_error
        self._functions = (
            [freeze(function, f"partition_by[{name!r}]") for name, function in by.items()]
            if isinstance(by, Mapping)
            else []
        )
        self.fields = [] if self._functions else self.names
        """The records' own fields that go into the folders' names, and not into the files."""
        if columns and (missing := [name for name in self.fields if name not in columns]):
            raise UsageError(f"partition_by names {missing[0]!r}, which is not one of {columns}.")

    def folders(self, records: Sequence[Any]) -> list[str]:
        """Give each record's folder, such as "day=2026-01-01/country=NO"."""
        folders = []
        for record in records:
            values = self._computed(record) if self._functions else self._read(record)
            try:
                folder = "/".join(map(folder_name, self.names, values))
                if len(folder) > _LONGEST_PATH // 4 and len(folder.encode()) > _LONGEST_PATH:
                    raise ValueError(f"together they take more than {_LONGEST_PATH} bytes")
            except (TypeError, ValueError) as error:
                raise BadRecordError(
                    f"The record {shown_record(record)} cannot be partitioned by {self.names}: "
                    f"{error}.\n"
                    "Convert the value in a map step, or give the sink on_error=ab.divert(...)."
                ) from None
            folders.append(folder)
        return folders

    def without_fields(self, record: Any) -> Any:
        if not self.fields:
            return record
        row = named_row(record, self._columns)
        return {name: value for name, value in row.items() if name not in self.fields}

    def _read(self, record: Any) -> list[Any]:
        row = record if type(record) is dict else named_row(record, self._columns)
        try:
            return [row[name] for name in self.names]
        except KeyError as error:
            raise BadRecordError(
                f"The record {shown_record(record)} has no field {error}, which partition_by names."
            ) from None

    def _computed(self, record: Any) -> list[Any]:
        with calling_user_code(self._on_error):
            values = [function(record) for function in self._functions]
        own = record if isinstance(record, Mapping) else fields_of(record) or {}
        for name, value in zip(self.names, values, strict=True):
            if name in own and own[name] != value:
                raise BadRecordError(
                    f"The record {shown_record(record)} has a field {name!r} of its own, which "
                    "readers would confuse with the partition.\nGive the partition another name."
                )
        return values


def check_partition_by(by: Any) -> list[str]:
    names = [by] if isinstance(by, str) else list(by) if isinstance(by, Sequence | Mapping) else []
    are_names = all(isinstance(name, str) and name for name in names)
    if not names or not are_names or len(set(names)) < len(names):
        raise UsageError(f"partition_by must be a list of distinct names, not {by!r:.100}.")
    return names


def folder_name(name: str, value: Any) -> str:
    """The result is always one folder below the output, whatever the name and the value hold."""
    text = value if type(value) is str else _text_of(name, value)
    return _escaped_pair(name, text)


@functools.lru_cache(16_384)
def _escaped_pair(name: str, text: str | None) -> str:
    """Readers skip a folder that starts with _ or a dot, and one text stands for null."""
    left = _escaped(name, also_first=name.startswith(("_", ".")))
    right = NULL_FOLDER if text is None else _escaped(text, also_first=text == NULL_FOLDER)
    if len(f"{left}={right}".encode()) > LONGEST_FOLDER:
        raise ValueError(f"{name!r} makes a folder's name longer than {LONGEST_FOLDER} bytes")
    return f"{left}={right}"


def _escaped(text: str, *, also_first: bool) -> str:
    first, rest = (f"%{ord(text[0]):02X}", text[1:]) if also_first else ("", text)
    return first + _SPECIAL.sub(lambda found: f"%{ord(found[0]):02X}", rest)


def _text_of(name: str, value: Any) -> str | None:
    if value is None or is_missing(value):
        return None
    if isinstance(value, enum.Enum):
        return _text_of(name, value.value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, numbers.Number | datetime.date | datetime.time | uuid.UUID):
        return str(value)
    raise TypeError(f"{name!r} is a {type(value).__name__}, which cannot be a folder's name")
