"""Read the fields in use of JSON Lines into columns. The parser passes over all the others.

pyarrow's own parser is not used: it would make 1 a float beside 1.5, and a missing field null.
"""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

import msgspec

from anabranch.base.errors import ReadError
from anabranch.base.sizes import MB
from anabranch.columns.making import with_absent
from anabranch.connectors.column_reader import ColumnReader, Wanted
from anabranch.connectors.files.folder_fields import with_fields
from anabranch.connectors.files.textfile import ByteRange
from anabranch.connectors.source import SourceBatch, joined

Batches = Iterable[SourceBatch | ReadError]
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
            _decoder(fields, {})
        except ValueError:
            return "the name of a field has a quote, a backslash or a control character"
        return None

    def batches(self, partition: ByteRange, wanted: Wanted) -> Iterator[SourceBatch | ReadError]:
        added, names, done = self._folder_fields(partition), wanted.fields or [], 0
        decode = _decoder(names, added)
        for lines in _gathered(self._lines(partition)):
            if isinstance(lines, ReadError):
                yield lines
                continue
            for batch, columns in self._columns(lines, decode, names, added):
                if isinstance(batch, ReadError):
                    yield batch
                    continue
                rows = range(done, done := done + len(batch.records))
                if columns is None:
                    yield with_fields(added, batch) if added else batch
                else:
                    values = (with_absent(column, msgspec.UNSET) for column in columns)
                    yield wanted.batch(dict(zip(names, values, strict=True)), rows, batch.locate)

    def _columns(
        self, lines: SourceBatch, decode: Any, names: list[str], added: dict[str, Any]
    ) -> Iterator[tuple[SourceBatch | ReadError, list[list[Any]] | None]]:
        """Give batches, each with a list for each name, unless it is better left as rows."""
        try:
            objects = list(map(decode, lines.records))
        except Exception:  # a blank line, NaN, or a line that is bad or is no object
            objects = None
        if objects is not None:
            yield lines, [list(map(attrgetter(f"f{n}"), objects)) for n in range(len(names))]
            return
        for batch in self._parse(lines):
            rows = [] if isinstance(batch, ReadError) else batch.records
            if len(rows) < _FEW_ROWS or set(map(type, rows)) != {dict}:
                yield batch, None
            else:
                defaults = [(name, added.get(name, msgspec.UNSET)) for name in names]
                yield batch, [[row.get(*default) for row in rows] for default in defaults]


def _decoder(names: list[str], defaults: dict[str, Any]) -> Callable[[str], Any]:
    fields = [(f"f{n}", Any, defaults.get(name, msgspec.UNSET)) for n, name in enumerate(names)]
    renamed = {f"f{n}": name for n, name in enumerate(names)}
    return msgspec.json.Decoder(
        msgspec.defstruct("Fields", fields, rename=renamed, gc=False)
    ).decode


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
