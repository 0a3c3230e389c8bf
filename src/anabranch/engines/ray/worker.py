"""What runs on a Ray worker."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.extras import import_extra
from anabranch.connectors.rows import named_row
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


def table(_: None, block: Any, rows: int) -> Any:
    """A Dataset's rows are dicts. Ray Data itself puts any other value under "item"."""
    records = [_row(record) for record in exported_records(frames_in(block), rows)]
    names = dict.fromkeys(name for record in records for name in record)
    columns = {name: [record.get(name) for record in records] for name in names}
    return import_extra("pyarrow", "ray").table(columns)


def _row(record: Any) -> Any:
    named = isinstance(record, dict) or hasattr(record, "__dataclass_fields__")
    return named_row(record, None) if named or hasattr(record, "_fields") else {"item": record}
