"""A partition of a Parquet file, and how the file is opened."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow.library import pa, pq
from anabranch.connectors.files.finding import File
from anabranch.connectors.source import Place


class RowGroups(NamedTuple):
    file: File
    groups: list[int]
    rows_before: int
    size: int

    @property
    def location(self) -> Location:
        return self.file.location


def place_of_row(file: str, before: int, index: int) -> Place:
    return Place(file, before + index + 1, "row")


@contextlib.contextmanager
def opened(file: File, **options: Any) -> Iterator[Any]:
    try:
        with file.location.open() as data:
            yield pq.ParquetFile(data, **options)
    except (pa.ArrowException, OSError) as error:
        raise ReadError(
            f"It is not a Parquet file, or is cut off or damaged ({error}).",
            file=str(file.location),
        ) from error
