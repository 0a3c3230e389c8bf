"""Check the arguments of `Stream.map_batches`."""

import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.base.extras import import_extra
from anabranch.connectors.sink import Divert, check_divert
from anabranch.connectors.source import BATCH
from anabranch.shipping.bindings import freeze
from anabranch.streams.plan import Function, Label, MapBatchesStep

Format = Literal["arrow", "numpy", "pandas", "polars"]
_ROWS_IN_TABLE = 65_536


class _Unset(int):
    """A default that can be told from the same number passed by the user."""


USUAL_SIZE = _Unset(BATCH)


def map_batches_step(
    function: Function, format: Format | None, size: int, on_error: Divert | None
) -> MapBatchesStep:
    size = _ROWS_IN_TABLE if format and size is USUAL_SIZE else size
    require_count("size", size, 1)
    label = Label.here("map_batches", function)
    function = freeze(function, "The function given to map_batches")
    if format is not None:
        if format not in get_args(Format):
            raise UsageError(f"format must be one of {get_args(Format)}, not {format!r:.60}.")
        import_extra("pyarrow", "parquet")
        if format != "arrow":
            importlib.import_module(format)  # so that a missing one shows now
        function = partial(in_format, function, format)
    return MapBatchesStep(label, function, check_divert(on_error), size=int(size), format=format)


def in_format(function: Function, format: Format, records: Sequence[Any]) -> Sequence[Any]:
    from anabranch.connectors.arrow.frames import call_in_format

    return call_in_format(function, format, records)
