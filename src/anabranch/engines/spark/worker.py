"""What runs in Spark's Python workers.

A task's output is one cached partition of (output, number, pickled frame). When the tasks that
read it are known, Spark's shuffle brings each its frames, keyed (task, input, number).
"""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.chunks import chunked
from anabranch.base.errors import WriteError
from anabranch.connectors.arrow import TableBuilder, as_rows, conformed, to_records
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.arrow.nesting import with_leaf_types
from anabranch.connectors.source import BATCH
from anabranch.engines.remote.blocks import SortedInputs, run_task
from anabranch.streams.natives import exported_records
from anabranch.streams.tasks.program import Program

WORK = -1
"""The input under which a task's own description travels, ahead of its frames."""

KeyedFrame = tuple[tuple[int, int, int], Any]


def task(
    program: Program, reports: Any, items: Iterator[KeyedFrame]
) -> Iterator[tuple[int, int, bytes]]:
    (index, _, _), (work, input_count, outputs) = next(items)
    inputs = SortedInputs((key[1], frame) for key, frame in items)
    report, blocks = run_task(program, work, outputs, [inputs[n] for n in range(input_count)])
    inputs.skip_rest()  # Spark replaces a Python worker that leaves input unread
    for output, frames in enumerate(blocks):
        for number, frame in enumerate(frames):
            yield output, number, frame
    reports.add({index: report})


def records(
    _: None, rows: int, classes: dict[str, type], items: Iterable[tuple[int, int, bytes]]
) -> Iterator[Any]:
    """`classes` came by Spark's own pickling, so they are the ones that its functions see."""
    frames = (pickle.loads(frame) for output, _, frame in items if output == 0)
    return exported_records(frames, rows, classes)


def column_types(_: None, columns: Any, records: Iterable[Any]) -> list[Any]:
    """Give the partition's types, if it has records, or what is wrong."""
    builder, found = TableBuilder(columns), []
    try:
        for batch in chunked(records, BATCH):
            table = builder.convert(as_rows(batch, columns))
            # Spark would drop nanoseconds without a word.
            conformed(table, pa.schema(with_leaf_types(pa.struct(table.schema), _in_microseconds)))
            found = [builder.types]
    except WriteError as error:
        return [error]
    return found


def _in_microseconds(kind: Any) -> Any:
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.duration("us") if pa.types.is_duration(kind) else kind


def rows(_: None, columns: Any, schema: Any, records: Iterable[Any]) -> Iterator[Any]:
    builder = TableBuilder(columns)
    for batch in chunked(records, BATCH):
        table = conformed(builder.convert(as_rows(batch, columns)), schema)
        yield from to_records(table, map_class=dict)
