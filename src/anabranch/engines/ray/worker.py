"""What runs on a Ray worker."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.files.arrow import conformed, table_of_any
from anabranch.connectors.source import BATCH
from anabranch.engines.ray.held import References, held
from anabranch.engines.remote.blocks import frames_in, run_task
from anabranch.streams.natives import exported_records
from anabranch.streams.tasks.program import Program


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


def table(_: None, block: Any, rows: int, columns: Any, schema: Any) -> tuple[Any, Any]:
    """Give a block as an Arrow table and its schema, or in place of the schema what is wrong."""
    try:
        made = table_of_any(exported_records(frames_in(block), rows), columns, schema)
    except WriteError as error:
        return None, error
    return made, made.schema


def widen(_: None, narrow: Any, schema: Any) -> Any:
    return conformed(narrow, schema)
