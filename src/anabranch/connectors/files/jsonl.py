"""JSON Lines: one JSON value on each line."""

import dataclasses
import datetime
import decimal
import enum
import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from anabranch.base.errors import ReadError, WriteError
from anabranch.connectors.files.lines import LineSource
from anabranch.connectors.files.output import FileSink
from anabranch.connectors.files.parts import PartWriter
from anabranch.connectors.files.textfile import ByteRange
from anabranch.connectors.source import Place, SourceBatch

_decoder: Any = json.JSONDecoder()
_scan = _decoder.scan_once


def from_json(text: str) -> Any:
    """`json.loads`, without its look for white space where there is none."""
    try:
        value, end = _scan(text, 0)
        if end == len(text):
            return value
    except StopIteration:
        pass
    return _decoder.decode(text)


class JsonlSource(LineSource[Any]):
    """The values in JSON Lines files. Blank lines are skipped."""

    reader = "read_jsonl"

    def batches(self, partition: ByteRange) -> Iterator[SourceBatch | ReadError]:
        for batch in super().batches(partition):
            if isinstance(batch, ReadError):
                yield batch
                continue
            try:
                values = list(map(from_json, batch.records))
            except (ValueError, RecursionError):
                yield from _line_by_line(batch)
            else:
                yield SourceBatch(values, batch.locate)


def _line_by_line(batch: SourceBatch) -> Iterator[SourceBatch | ReadError]:
    def located(indexes: list[int]) -> Callable[[int], Place | None]:
        return lambda index: batch.locate(indexes[index])

    values: list[Any] = []
    indexes: list[int] = []
    for index, line in enumerate(batch.records):
        try:
            if line.strip():
                values.append(from_json(line.removeprefix("\ufeff")))  # files joined end to end
                indexes.append(index)
        except (ValueError, RecursionError) as error:
            yield SourceBatch(values, located(indexes))
            values, indexes = [], []
            place = batch.locate(index)
            assert place is not None
            yield ReadError(_reason(error, line), file=place.source, line=place.position, text=line)
    yield SourceBatch(values, located(indexes))


def _reason(error: Exception, line: str) -> str:
    if isinstance(error, RecursionError):
        return "The JSON is nested more deeply than Python can read."
    if not isinstance(error, json.JSONDecodeError):
        return f"The JSON cannot be read: {error}"
    reason = f"This is not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    if line.strip() in ("[", "{", "[{") or line.rstrip().endswith(","):
        reason += (
            "\nJSON Lines has one whole value on each line. For a file that is one JSON array, "
            "use ab.stream(json.load(file))."
        )
    return reason


def _plain(value: Any) -> object:
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | os.PathLike) or type(value).__name__ == "UUID":
        return str(value)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.generic | numpy.ndarray):
        return value.tolist()
    raise TypeError(f"JSON has no form for a {type(value).__name__}")


to_json = json.JSONEncoder(ensure_ascii=False, default=_plain).encode


class JsonlSink(FileSink[object]):
    """Writes each record as one line of JSON, in UTF-8.

    Dates, decimals, UUIDs and paths become strings, dataclasses objects, and NumPy values numbers
    or arrays.
    """

    suffix = ".jsonl"

    def part_writer(self, file: IO[bytes]) -> PartWriter:
        return _JsonlWriter(file)


class _JsonlWriter(PartWriter):
    def write(self, records: Sequence[Any]) -> None:
        lines: list[str] = []
        try:
            lines.extend(map(to_json, records))
        except (TypeError, ValueError) as error:
            raise WriteError(
                f"The record {records[len(lines)]!r:.200} cannot be written as JSON: {error}.\n"
                "Convert it in a map step first."
            ) from error
        # A lone surrogate can only be inside a string, where this makes it a JSON escape.
        self.file.write(("\n".join(lines) + "\n").encode("utf-8", "backslashreplace"))
