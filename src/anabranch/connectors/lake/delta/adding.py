"""Write the Parquet files that a commit adds to a Delta table.

deltalake's own writer keeps a file open for each partition. This one has one open at a time.
"""

import datetime
import json
import time
import uuid
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain
from typing import Any
from urllib.parse import quote

from anabranch.base.extras import LazyModule
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow.library import conversion_errors, pa
from anabranch.connectors.files.folder_fields import NULL_FOLDER
from anabranch.connectors.files.parquet.rolled import row_groups, write_file
from anabranch.connectors.files.parquet.schemas import without_columns
from anabranch.connectors.lake.destination import TableLayout
from anabranch.connectors.staging import tables

transaction: Any = LazyModule("deltalake.transaction", "delta")
_LONGEST_FOLDER, _LONGEST_BOUND = 255, 28
"""deltalake names a folder in the same way when it rewrites a file, so the name must fit."""
_MOST_STATISTICS = 32


def partition_value(value: Any) -> str | None:
    """Give it as Delta's log has it. Raises `ValueError` if it would not be read back."""
    if value in ("", NULL_FOLDER):
        raise ValueError(f"Delta Lake reads the partition {value!r} back as null")
    if isinstance(value, bytes | list | dict):
        raise ValueError(f"it is a {type(value).__name__}")
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, datetime.datetime):
        text = value.replace(tzinfo=None).isoformat("T" if value.tzinfo else " ", "microseconds")
        return f"{text}Z" if value.tzinfo else text
    return None if value is None else f"{value:f}" if isinstance(value, Decimal) else str(value)


def partition_text(value: Any) -> str:
    text = partition_value(value)
    escaped = NULL_FOLDER if text is None else quote(text, safe="")
    if len(escaped) > _LONGEST_FOLDER - 64:
        raise ValueError("it is too long for a folder's name")
    return escaped


def write_files(
    folder: Location, layout: TableLayout, rows: Iterator[Any], size: int, written: list[Location]
) -> list[Any]:
    """Give the add actions. Each file is added to `written` before it is opened."""
    names, actions = layout.partition_by, []
    schema = without_columns(layout.schema, names)
    for label, parts in _partitions(rows, names):
        groups = row_groups(parts, size)
        below = [
            f"{quote(name, safe='')}={text}"
            for name, text in zip(names, label.split("/"), strict=False)
        ]
        now = 0
        for first in groups:
            values = {name: partition_value(first[name][0].as_py()) for name in names}
            path = "/".join([*below, f"part-{uuid.uuid4()}.snappy.parquet"])
            written.append(file := folder / path)
            file.parent.make_folder()
            with file.open("wb") as opened:
                own = (group.drop_columns(names) for group in chain([first], groups))
                metadata = write_file(schema, size, own, opened)
                length = opened.tell()
            for depth in range(len(below) + 2):
                (folder / "/".join(path.split("/")[:depth])).sync()
            # Readers order files by this time, so a partition's next file gets a later one.
            stats, now = _statistics(metadata, schema), max(int(time.time() * 1000), now + 1)
            actions.append(transaction.AddAction(path, length, values, now, True, stats))
    return actions


def _partitions(rows: Iterator[Any], names: list[str]) -> Iterator[tuple[str, Iterator[Any]]]:
    def labelled(table: Any) -> Any:
        labels = tables.labels_of([table[name] for name in names], [partition_text] * len(names))
        return table.append_column("", labels)

    return tables.by_partition(map(labelled, rows)) if names else iter([("", rows)])


def _statistics(metadata: Any, schema: Any) -> str:
    """Readers skip files by these, so only what JSON holds exactly is given."""
    least, greatest, nulls = dict[str, Any](), dict[str, Any](), dict[str, int]()
    leaves = [metadata.schema.column(index) for index in range(metadata.num_columns)]
    flat = [(index, leaf.name) for index, leaf in enumerate(leaves) if leaf.path == leaf.name]
    for index, name in flat[:_MOST_STATISTICS]:
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        found = [group.column(index).statistics for group in groups]
        if not all(own is not None and own.has_null_count for own in found):
            continue
        nulls[name] = sum(own.null_count for own in found)
        with_values = [own for own in found if own.num_values]
        if with_values and all(own.has_min_max for own in with_values):
            try:
                low, high = min(own.min for own in with_values), max(own.max for own in with_values)
                if bounds := _as_json(schema.field(name).type, low, high):
                    least[name], greatest[name] = bounds
            except conversion_errors():
                continue
    counts = {"numRecords": metadata.num_rows, "nullCount": nulls}
    return json.dumps(counts | {"minValues": least, "maxValues": greatest})


def _as_json(kind: Any, low: Any, high: Any) -> tuple[Any, Any] | None:
    if pa.types.is_integer(kind):
        return low, high
    if pa.types.is_string(kind) and len(high.encode()) <= _LONGEST_BOUND:
        return low[:_LONGEST_BOUND], high
    if pa.types.is_date(kind):
        return low.isoformat(), high.isoformat()
    if pa.types.is_timestamp(kind):
        rounded_up = high + datetime.timedelta(microseconds=999)
        texts = (t.replace(tzinfo=None).isoformat("T", "milliseconds") for t in (low, rounded_up))
        first, last = (f"{text}Z" if kind.tz else text for text in texts)
        return first, last
    return None
