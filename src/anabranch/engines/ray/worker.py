"""What runs on a Ray worker."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.arrow import TableBuilder, as_rows, conformed, to_records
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
    return map(to_records, block.to_batches(BATCH))


def table(_: None, block: Any, rows: int, columns: Any, schema: Any) -> tuple[Any, Any]:
    """Give a block as an Arrow table and its types, or in place of the types what is wrong."""
    builder = TableBuilder(columns, schema)
    try:
        made = builder.convert(as_rows(exported_records(frames_in(block), rows), columns))
    except WriteError as error:
        return None, error
    return made, builder.types


def widen(_: None, narrow: Any, schema: Any) -> Any:
    return conformed(narrow, schema)
