"""Read CSV into columns. pyarrow parses a block only if it must agree with the parser of rows."""

import codecs
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.base.extras import LazyModule
from anabranch.base.system.locations import Location
from anabranch.columns.evaluating import apply, evaluate
from anabranch.columns.functions.expressions import Expression, Method, Untranslatable
from anabranch.columns.functions.skipping import Exactly, drop_all
from anabranch.columns.functions.translating import translate
from anabranch.columns.library import Declined, pa, pc, string
from anabranch.columns.making import from_values
from anabranch.columns.records import Columns
from anabranch.columns.values import Column, Kind, Same, Value
from anabranch.connectors.column_reader import ColumnReader, Wanted
from anabranch.connectors.files.csv.cells import CellTypes, Converter
from anabranch.connectors.files.csv.layout import CsvLayout
from anabranch.connectors.files.folder_fields import with_fields
from anabranch.connectors.files.textfile import ByteRange
from anabranch.connectors.source import ColumnBatch, Place, SourceBatch

_csv: Any = LazyModule("pyarrow.csv", "parquet")
_FEW_ROWS = 32


def _cell(convert: Converter, text: str) -> Any:
    text = text.strip()
    return convert(text) if text else None


class CsvReader(ColumnReader):
    def __init__(
        self,
        types: CellTypes,
        open_file: Callable[[Location], Any],
        folder_fields: Callable[[ByteRange], dict[str, Any]],
    ) -> None:
        self._types, self._open_file, self._folder_fields = types, open_file, folder_fields

    @cached_property
    def _conversions(self) -> dict[str, Expression]:
        converters = self._types.converters
        return {name: translate(partial(_cell, convert)) for name, convert in converters.items()}

    def obstacle(self, fields: list[str] | None) -> str | None:
        for name, convert in self._types.converters.items():
            try:
                changeable = translate(partial(_cell, convert)).changeable
            except Untranslatable as reason:
                return f"in types[{name!r}], {reason}"
            if changeable:
                return f"types[{name!r}] reads {changeable}, which other code could change"
        return None

    def batches(self, partition: ByteRange, wanted: Wanted) -> Iterator[SourceBatch | ReadError]:
        file, added = self._open_file(partition.location), self._folder_fields(partition)
        own = [*file.layout.names, *file.layout.spare_names]
        known = {name: Exactly(value) for name, value in added.items() if name not in own}
        if drop_all(wanted.filters, known.get):
            return
        blocks = _Blocks(file.layout, self._conversions, added, wanted)
        for batch in file.read(partition.start, partition.stop, blocks.parse):
            if isinstance(batch, ReadError | ColumnBatch):
                yield batch
            else:
                yield blocks.from_rows(batch)


class _Blocks:
    """Makes the batches of one partition."""

    def __init__(
        self,
        layout: CsvLayout,
        conversions: dict[str, Expression],
        added: dict[str, Any],
        wanted: Wanted,
    ) -> None:
        self._layout, self._conversions, self._wanted = layout, conversions, wanted
        self._added, self._done = added, 0
        # The first column shows which rows may be blank.
        self._names = [
            name
            for index, name in enumerate(layout.names)
            if not index or wanted.has(name) or name in conversions
        ]

    def parse(self, data: bytes, locate: Callable[[int], Place]) -> SourceBatch | None:
        if not self._is_regular(data) or (texts := self._texts(data, self._names)) is None:
            return None
        if _blank_rows(texts) and _blank_rows(self._texts(data, self._layout.names)):
            return None
        count, fields = len(next(iter(texts.values())).array), dict[str, Value](texts)
        try:
            for name in self._conversions.keys() & texts.keys():
                fields[name] = evaluate(self._conversions[name], Columns(texts[name], count))
        except Declined:
            return None
        return self._batch(fields, count, locate)

    def from_rows(self, batch: SourceBatch) -> SourceBatch:
        """Convert rows to columns, since a collector that gets rows takes no more columns."""
        rows, names = batch.records, self._layout.names
        if len(rows) < _FEW_ROWS or set(map(len, rows)) != {len(names)}:
            self._done += len(rows)
            return with_fields(self._added, batch) if self._added else batch
        used = filter(self._wanted.has, names)
        fields = {name: from_values([row[name] for row in rows]) for name in used}
        return self._batch(fields, len(rows), batch.locate)

    def _batch(self, fields: dict[str, Value], count: int, locate: Any) -> SourceBatch:
        added: dict[str, Value] = {name: Same(value) for name, value in self._added.items()}
        self._done += count
        return self._wanted.batch(added | fields, range(self._done - count, self._done), locate)

    def _is_regular(self, data: bytes) -> bool:
        """pyarrow would drop a byte-order mark, and would let broken quotes pass."""
        layout = self._layout
        if layout.skip_spaces or not 1 < len(layout.names) == layout.width:
            return False
        if not layout.delimiter.isascii() or data.startswith(codecs.BOM_UTF8):
            return False
        if not layout.quote or layout.quote.encode() not in data:
            return True
        quote, ends = rf"\x{ord(layout.quote):02x}", rf"\x{ord(layout.delimiter):02x}\r\n"
        field = f"(?:{quote}(?:[^{quote}]|{quote}{quote})*{quote}|[^{quote}{ends}][^{ends}]*|)"
        whole = pa.array([data], pa.binary())
        return bool(pc.match_substring_regex(whole, rf"\A{field}(?:[{ends}]{field})*\z").true_count)

    def _texts(self, data: bytes, names: list[str]) -> dict[str, Column] | None:
        layout = self._layout
        numbers = {name: str(number) for number, name in enumerate(layout.names)}
        try:
            table = _csv.read_csv(
                pa.py_buffer(data),
                _csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=[*numbers.values()]
                ),
                _csv.ParseOptions(
                    delimiter=layout.delimiter,
                    quote_char=layout.quote or False,
                    newlines_in_values=True,
                    ignore_empty_lines=False,
                ),
                _csv.ConvertOptions(
                    check_utf8=False,
                    column_types=dict.fromkeys(numbers.values(), pa.string()),
                    include_columns=[numbers[name] for name in names],
                ),
            )
        except (pa.ArrowException, ValueError):
            return None
        arrays = (
            column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
            for column in table.columns
        )
        return {name: Column(Kind.TEXT, array) for name, array in zip(names, arrays, strict=True)}


def _blank_rows(texts: dict[str, Column] | None) -> bool:
    """Is there a row with only spaces in all these columns?"""
    blank = None
    for column in (texts or {}).values():
        stripped = apply(Method("strip"), [column], len(column.array))
        assert isinstance(stripped, Column)
        is_empty = pc.equal(stripped.array, string(""))
        blank = is_empty if blank is None else pc.and_(blank, is_empty)
        if not blank.true_count:
            return False
    return True
