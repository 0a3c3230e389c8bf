"""Read one Parquet file of a Delta table, as rows of the table's schema."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate, groupby
from typing import Any

from anabranch.base.chunks import cut_evenly
from anabranch.base.errors import ReadError
from anabranch.base.sizes import MB
from anabranch.base.system.locations import Location
from anabranch.columns.functions.skipping import Between, Exactly
from anabranch.columns.records import ROWS
from anabranch.connectors.arrow.casting import cast
from anabranch.connectors.arrow.library import Misfit, pa, pq
from anabranch.connectors.arrow.nesting import plain, with_leaf_types
from anabranch.connectors.column_reader import Wanted
from anabranch.connectors.files.finding import File
from anabranch.connectors.files.parquet.columns import Footer
from anabranch.connectors.lake.history import DataFile, Request

_BATCH_BYTES = 8 * MB


@dataclass
class DeltaFile(DataFile):
    location: Location
    size: int
    schema: Any
    partition: dict[str, Any]
    """The values of the partition columns, which the file itself lacks."""
    facts: Mapping[str, Between | Exactly]
    can_be_shared = True

    def __post_init__(self) -> None:
        self.name = str(self.location)
        self.partition_name = "/".join(f"{n}={v}" for n, v in sorted(self.partition.items()))

    def read(self, request: Request) -> Iterator[tuple[int, int, Any]]:
        metadata, wanted = _metadata_of(self.location, self.size), request.wanted
        if not (mine := cut_evenly(metadata.num_row_groups, request.shares)[request.share]):
            return
        sizes = (metadata.row_group(n).num_rows for n in range(metadata.num_row_groups))
        starts = list(accumulate(sizes, initial=0))
        with self.location.open() as data:
            reader = pq.ParquetFile(data, metadata=metadata, coerce_int96_timestamp_unit="us")
            own = [name for name in reader.schema_arrow.names if name not in self.partition]
            names = list(filter(wanted.has, own))
            footer = self._footer(reader, own, request.columns) if request.for_kernels else None
            can_skip = partial(footer.can_skip, wanted) if footer else lambda group: False
            for is_skipped, run in groupby(mine, can_skip):
                if is_skipped:
                    continue
                first = starts[(groups := list(run))[0]]
                if footer:
                    batches = footer.read(groups, wanted)
                else:
                    rows = _rows_at_once(metadata.row_group(groups[0]))
                    batches = reader.iter_batches(rows, groups, names, use_threads=False)
                for batch in batches:
                    yield starts[mine.start], first, self._in_schema(batch, names, wanted)
                    first += len(batch)

    def _footer(self, reader: Any, own: list[str], columns: list[str]) -> Footer | None:
        """It skips row groups, and reads text as dictionaries. Give None if it cannot be used."""
        constants = {name: self.partition.get(name) for name in columns if name not in own}
        footer = Footer(reader, File(self.location, self.size), columns, constants)
        return footer if footer.is_simple and own == reader.schema_arrow.names else None

    def _in_schema(self, batch: Any, own: list[str], wanted: Wanted) -> Any:
        arrays = {
            field.name: self._converted(batch[field.name], field)
            if field.name in own
            else pa.repeat(pa.scalar(self.partition.get(field.name), field.type), len(batch))
            for field in self.schema
            if wanted.has(field.name)
        }
        return pa.record_batch(arrays) if arrays else batch.select([])

    def _converted(self, array: Any, field: Any) -> Any:
        """An older file may lack nested fields. Spark's INT96 instants are read without a zone."""
        if plain(array.type) == field.type:
            return array
        try:
            naive = with_leaf_types(field.type, _without_zone)
            if naive != field.type and with_leaf_types(array.type, _without_zone) == array.type:
                return cast(array, naive, (field.name,)).cast(field.type)
            return cast(array, field.type, (field.name,))
        except Misfit as misfit:
            raise ReadError(f"It does not fit its table. {misfit}", file=self.name) from None


@lru_cache(8)
def _metadata_of(location: Location, size: int) -> Any:
    """A table's files never change, and a task reads several shares of one."""
    with location.open() as data:
        return pq.read_metadata(data)


def _rows_at_once(group: Any) -> int:
    return int(max(1, min(ROWS, _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1))))


def _without_zone(kind: Any) -> Any:
    return pa.timestamp(kind.unit) if pa.types.is_timestamp(kind) else kind
