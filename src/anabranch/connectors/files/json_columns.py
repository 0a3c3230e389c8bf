"""Read the fields in use of JSON Lines into columns. The parser passes over all the others.

pyarrow's own parser is not used: it would make 1 a float beside 1.5, and a missing field null.
"""

import functools
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import msgspec

from anabranch.base.errors import ReadError
from anabranch.base.sizes import MB
from anabranch.columns.making import with_absent
from anabranch.columns.records import Columns
from anabranch.columns.values import Value, dict_of
from anabranch.connectors.column_reader import ColumnReader, Wanted
from anabranch.connectors.files.folder_fields import with_fields
from anabranch.connectors.files.textfile import ByteRange
from anabranch.connectors.source import SourceBatch, joined

Batches = Iterable[SourceBatch | ReadError]
Lists = list[list[Any]]
_BLOCK, _FEW_ROWS = 2 * MB, 32


class JsonReader(ColumnReader):
    def __init__(
        self,
        lines: Callable[[ByteRange], Batches],
        parse: Callable[[SourceBatch], Batches],
        folder_fields: Callable[[ByteRange], dict[str, Any]],
    ) -> None:
        self._lines, self._parse, self._folder_fields = lines, parse, folder_fields

    def obstacle(self, fields: list[str] | None) -> str | None:
        if fields is None:
            return "all of each JSON value is used, so Python's objects must be made anyway"
        try:
            _decoder(tuple(fields))
        except ValueError:
            return "the name of a field has a quote, a backslash or a control character"
        return None

    def parse_text(self, lines: list[str], fields: list[str]) -> Columns | None:
        lists = _parsed(lines, fields, {})
        return None if lists is None else Columns(dict_of(_columns(fields, lists)), len(lines))

    def batches(self, partition: ByteRange, wanted: Wanted) -> Iterator[SourceBatch | ReadError]:
        added, names, done = self._folder_fields(partition), wanted.fields or [], 0
        for batch, lists in self._with_lists(partition, names, added):
            if isinstance(batch, ReadError):
                yield batch
                continue
            rows = range(done, done := done + len(batch.records))
            if lists is None:
                yield with_fields(added, batch) if added else batch
            else:
                yield wanted.batch(_columns(names, lists), rows, batch.locate)

    def _with_lists(
        self, partition: ByteRange, names: list[str], added: dict[str, Any]
    ) -> Iterator[tuple[SourceBatch | ReadError, Lists | None]]:
        """Give batches, each with the values of each name, unless it is better left as rows."""
        defaults = [(name, added.get(name, msgspec.UNSET)) for name in names]
        for lines in _gathered(self._lines(partition)):
            if isinstance(lines, ReadError):
                yield lines, None
            elif (lists := _parsed(lines.records, names, added)) is not None:
                yield lines, lists
            else:
                for batch in self._parse(lines):
                    rows = [] if isinstance(batch, ReadError) else batch.records
                    if len(rows) < _FEW_ROWS or set(map(type, rows)) != {dict}:
                        yield batch, None
                    else:
                        yield batch, [[row.get(*default) for row in rows] for default in defaults]


def _columns(names: list[str], lists: Lists) -> dict[str, Value]:
    return {n: with_absent(values, msgspec.UNSET) for n, values in zip(names, lists, strict=True)}


def _parsed(lines: list[str], names: list[str], defaults: dict[str, Any]) -> Lists | None:
    """Give None for a blank line, for NaN, and for a line that is bad or is no object."""
    most_digits = sys.get_int_max_str_digits()  # passing over a number does not check this
    if most_digits and max(map(len, lines), default=0) > most_digits:
        too_long = re.compile(rf"(?<!\d)\d{{{most_digits}}}").search
        if any(too_long(line) for line in lines if len(line) > most_digits):
            return None
    decode = _decoder(tuple(names))
    try:
        objects = list(map(decode, lines))
    except Exception:
        return None
    lists = [list(map(attrgetter(f"f{number}"), objects)) for number in range(len(names))]
    for name, values in zip(names, lists, strict=True):
        if name in defaults:
            values[:] = [defaults[name] if value is msgspec.UNSET else value for value in values]
    return lists


@functools.lru_cache(64)
def _decoder(names: tuple[str, ...]) -> Callable[[str], Any]:
    renamed = {f"f{number}": name for number, name in enumerate(names)}
    fields: list[Any] = [(field, Any, msgspec.UNSET) for field in renamed]
    struct = msgspec.defstruct("Fields", fields, rename=renamed, gc=False)
    return msgspec.json.Decoder(struct).decode


def _gathered(batches: Batches) -> Iterator[SourceBatch | ReadError]:
    some: list[SourceBatch] = []
    size = 0
    for batch in batches:
        if isinstance(batch, SourceBatch):
            some.append(batch)
            size += sum(map(len, batch.records))
        if some and (size >= _BLOCK or isinstance(batch, ReadError)):
            yield joined(some)
            some, size = [], 0
        if isinstance(batch, ReadError):
            yield batch
    if some:
        yield joined(some)
