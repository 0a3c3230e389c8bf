"""What runs on a Dask worker."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

from anabranch.base.chunks import chunked
from anabranch.connectors.source import BATCH
from anabranch.engines.remote.blocks import frames_in, run_task
from anabranch.streams.natives import exported_records
from anabranch.streams.tasks.program import Program


def task(program: Program, work: bytes, outputs: int, *inputs: Any) -> tuple[Any, ...]:
    report, blocks = run_task(program, work, outputs, [_read(block) for block in inputs])
    return report, *map(b"".join, blocks)


def _read(block: Any) -> Iterable[Any]:
    """A bag's partition is the worker's own list, which a step must not change."""
    return frames_in(block) if isinstance(block, bytes) else map(deepcopy, chunked(block, BATCH))


def records(_: None, block: bytes, rows: int) -> list[Any]:
    return list(exported_records(frames_in(block), rows))
