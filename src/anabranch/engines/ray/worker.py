"""What runs on a Ray worker."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.connectors.arrow import conformed, table_of
from anabranch.connectors.source import BATCH
from anabranch.engines.ray.held import References, held
from anabranch.engines.remote.blocks import frames_in, run_task
from anabranch.streams.natives import exported_records
from anabranch.streams.program import Program


def task(
    program: Program, collections: dict[str, Any], work: bytes, outputs: int, *inputs: Any
) -> Iterator[Any]:
    """Ray stores each value as it is yielded. A buffer is read from shared memory in place."""
    references = {key: References(refs) for key, refs in collections.items()}
    held.update(references)
    report, blocks = run_task(program, work, outputs, [_read(block) for block in inputs])
    yield report
    for frames in blocks:
        yield pickle.PickleBuffer(b"".join(frames))


def _read(block: Any) -> Iterable[Any]:
    if not hasattr(block, "to_batches"):
        return frames_in(block)
    return (batch.to_pylist() for batch in block.to_batches(BATCH))


def table(_: None, block: Any, rows: int) -> tuple[Any, Any]:
    """Give a block as an Arrow table, and its schema."""
    made = table_of([_row(record) for record in exported_records(frames_in(block), rows)])
    return made, made.schema


def _row(record: Any) -> Any:
    """Ray Data itself puts a value that is not a row under "item"."""
    named = any(hasattr(record, name) for name in ("keys", "__dataclass_fields__", "_fields"))
    return record if named else {"item": record}


def widen(_: None, narrow: Any, schema: Any) -> Any:
    return conformed(narrow, schema)
