"""JSON Lines: one JSON value on each line."""

import datetime
import decimal
import enum
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from anabranch.base.dataframes import is_missing
from anabranch.base.errors import ReadError
from anabranch.base.extras import if_imported
from anabranch.connectors.classes import fields_of
from anabranch.connectors.files.finding import Paths
from anabranch.connectors.files.lines import LineSource
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.parts import PartWriter, encoded
from anabranch.connectors.files.textfile import MAX_LINE, ByteRange
from anabranch.connectors.sink import Divert
from anabranch.connectors.source import Place, SourceBatch, TextBatch

_decoder = json.JSONDecoder()


def from_json(text: str) -> Any:
    """`json.loads`, by way of msgspec where that agrees.

    msgspec refuses NaN, infinity and lone surrogates. `json` then gives the value, or the error.
    """
    try:
        return _fast_decoder()(text)
    except Exception:  # which kind depends on msgspec's version
        return _decoder.decode(text)


@functools.cache
def _fast_decoder() -> Callable[[str], Any]:
    import msgspec.json  # only a program that reads JSON should wait for this

    return msgspec.json.Decoder().decode


class JsonlSource(LineSource[Any]):
    """The values in JSON Lines files. Blank lines are skipped."""

    reader = "read_jsonl"

    def __init__(
        self,
        paths: Paths,
        *,
        folder_fields: bool = True,
        encoding: str | None = None,
        block_size: int | str | None = None,
        max_line: int | str = MAX_LINE,
        storage_options: Mapping[str, Any] | None = None,
        follow: bool = False,
        olddir: Paths = (),
    ) -> None:
        super().__init__(
            paths,
            encoding=encoding,
            block_size=block_size,
            max_line=max_line,
            storage_options=storage_options,
            follow=follow,
            olddir=olddir,
        )
        self._folder_fields = folder_fields

    def records_in(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        for batch in super().records_in(partition):
            yield from [batch] if isinstance(batch, ReadError) else self.parse_text(batch)

    def column_reader(self) -> Any:
        from anabranch.connectors.files.json_columns import JsonReader

        lines = super().records_in
        return (
            JsonReader(lines, self.parse_text, self._fields_of)
            if type(self) is JsonlSource
            else None
        )

    def text_batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        if self._fields_of(partition) or self._has_own_batches():
            yield from self.batches(partition)
            return
        for batch in super().records_in(partition):
            if isinstance(batch, ReadError):
                yield batch
            elif all(map(str.strip, batch.records)):
                yield TextBatch(*batch)
            else:  # a blank line is no record
                indexes = [n for n, line in enumerate(batch.records) if line.strip()]
                yield TextBatch([batch.records[n] for n in indexes], _located(batch, indexes))

    def parse_text(self, batch: SourceBatch) -> Iterable[SourceBatch | ReadError]:
        try:
            return [SourceBatch(list(map(_fast_decoder(), batch.records)), batch.locate)]
        except Exception:
            return _line_by_line(batch)


def _located(batch: SourceBatch, indexes: list[int]) -> Callable[[int], Place | None]:
    return lambda index: batch.locate(indexes[index])


def _line_by_line(batch: SourceBatch) -> Iterator[SourceBatch | ReadError]:
    values: list[Any] = []
    indexes: list[int] = []
    for index, line in enumerate(batch.records):
        try:
            if line.strip():
                values.append(from_json(line.removeprefix("\ufeff")))  # files joined end to end
                indexes.append(index)
        except (ValueError, RecursionError) as error:
            yield SourceBatch(values, _located(batch, indexes))
            values, indexes = [], []
            place = batch.locate(index)
            assert place is not None
            yield ReadError(_reason(error, line), file=place.source, line=place.position, text=line)
    yield SourceBatch(values, _located(batch, indexes))


def _reason(error: Exception, line: str) -> str:
    if isinstance(error, RecursionError):
        return "The JSON is nested more deeply than Python can read."
    if not isinstance(error, json.JSONDecodeError):
        return f"The JSON cannot be read: {error}"
    reason = f"This is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    if line.lstrip().startswith(("#", "//", "```")):
        reason += "\nJSON has no comments. Remove such lines, or divert them with on_error=."
    elif line.strip() in ("[", "{", "[{") or line.rstrip().endswith(","):
        reason += (
            "\nJSON Lines has one whole value on each line. For a file that is one JSON array, "
            "use ab.stream(json.load(file))."
        )
    return reason


def _plain(value: Any) -> object:
    if is_missing(value):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | os.PathLike) or type(value).__name__ == "UUID":
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if (fields := fields_of(value)) is not None:
        return fields
    if isinstance(value, (if_imported("numpy", "generic"), if_imported("numpy", "ndarray"))):
        return value.tolist()
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


to_json = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain).encode
"""Raises TypeError or ValueError for what JSON cannot hold, which includes NaN and infinity."""
to_json_with_nan = json.JSONEncoder(ensure_ascii=False, default=_plain).encode


class JsonlSink(FileSink[object]):
    """Writes each record as one line of JSON, in UTF-8.

    Dates, decimals, UUIDs and paths become strings, dataclasses and the like objects, and NumPy
    values numbers or arrays. pandas' NaT and NA become null. NaN and infinity are refused, since
    JSON has neither.
    """

    suffix = ".jsonl"

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _JsonlWriter(file, self.on_error)


class _JsonlWriter(PartWriter):
    def __init__(self, file: IO[bytes], on_error: Divert | None) -> None:
        super().__init__(file)
        self._on_error = on_error

    def write(self, records: Sequence[Any]) -> None:
        self.file.write(encoded(records, _json_lines, "JSON", self._on_error))


def _json_lines(records: Sequence[Any]) -> bytes:
    # A lone surrogate can only be inside a string, where this makes it a JSON escape.
    return ("\n".join(map(to_json, records)) + "\n").encode("utf-8", "backslashreplace")
