"""A batch of records that is held in columns."""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from anabranch.base.sizes import weigh
from anabranch.columns.library import pa
from anabranch.columns.making import concatenated
from anabranch.columns.values import TUPLE, Built, Objects, Selection, Value

ROWS = 65_536
"""The records in a batch, unless they are large."""
_MADE_AT_ONCE = 2048


class Columns(Sequence[Any]):
    """It can be read like a list, but makes new records each time."""

    def __init__(self, value: Value, size: int) -> None:
        self.value, self._size = value, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: Any) -> Any:
        rows = range(self._size)[index]
        if isinstance(rows, int):
            return self[rows : rows + 1].to_list()[0]
        if len(rows) == self._size and rows.step == 1:
            return self
        return self.selected(Selection(rows if rows.step == 1 else pa.array(rows, pa.int64())))

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(records for _, records in self.lists())

    def lists(self) -> Iterator[tuple[int, list[Any]]]:
        """Give the records in lists that fit a processor's cache, each with its first index."""
        for start in range(0, self._size, _MADE_AT_ONCE):
            yield start, self[start : start + _MADE_AT_ONCE].to_list()

    def to_list(self) -> list[Any]:
        return self.value.to_list(self._size)[:]

    def selected(self, selection: Selection) -> "Columns":
        return Columns(selection.of(self.value), selection.count)

    def part(self, index: int) -> "Columns":
        """Of records that `zipped` made."""
        assert isinstance(self.value, Built)
        return Columns(self.value.parts[index], self._size)

    def weight_as_rows(self) -> int:
        """Estimate the bytes that the records would take as Python objects."""
        sample = self[:: self._size // 4 + 1].to_list()
        return max(self.value.weight(), weigh(sample) * self._size // max(1, len(sample)))


def zipped(values: Sequence[Value], count: int) -> Columns:
    return Columns(Built(TUPLE, values), count)


def as_columns(records: Sequence[Any]) -> Columns:
    return (
        records if isinstance(records, Columns) else Columns(Objects(list(records)), len(records))
    )


def joined(batches: Sequence[Columns]) -> Columns:
    value = concatenated([(batch.value, len(batch)) for batch in batches])
    return Columns(value, sum(map(len, batches)))
