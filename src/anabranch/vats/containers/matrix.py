"""A sparse matrix that saves only the cells that changed."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, repeat
from typing import Any, Self

from anabranch.base.errors import UsageError
from anabranch.base.keys import PLAIN
from anabranch.vats.containers.tracking import (
    SLOTS,
    Container,
    KeyLog,
    apply_change,
    as_key,
    restored,
)

_NO_CELLS: dict[Any, Any] = {}


class Matrix(Container):
    """Numbers indexed by `[row, column]`, each any key. An absent cell reads 0, and 0 is not kept.

    `len` counts the cells that are kept, and iteration gives their indices in no promised order.
    """

    __slots__ = (*SLOTS, "__weakref__", "_rows", "_size")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, cells: Any = (), /) -> None:
        for index, value in cells.items() if hasattr(cells, "items") else cells:
            self[index] = value

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return ((i, j) for i, row in self._rows.items() for j in row)

    def __contains__(self, index: tuple[Any, Any]) -> bool:
        return bool(self[index] != 0)

    def __getitem__(self, index: tuple[Any, Any]) -> Any:
        i, j = _pair(index)
        return self._rows.get(i, _NO_CELLS).get(j, 0)

    def __setitem__(self, index: tuple[Any, Any], value: Any) -> None:
        if type(value) not in (int, float) and not isinstance(value, numbers.Number):
            raise UsageError(f"A Matrix holds numbers, not a {type(value).__qualname__}.")
        index = _pair(index)
        self._put(*index, value)
        (self._log or self._open_log()).touched[index] = None

    def __delitem__(self, index: tuple[Any, Any]) -> None:
        self[index] = 0

    def __eq__(self, other: object) -> bool:
        return self._rows == other._rows if isinstance(other, Matrix) else NotImplemented

    def __repr__(self) -> str:
        return f"{type(self).__name__}({dict(self.items())!r})"

    def items(self) -> Iterator[tuple[tuple[Any, Any], Any]]:
        return (((i, j), value) for i, row in self._rows.items() for j, value in row.items())

    def rows(self) -> list[Any]:
        """Give the index of each row that has a cell."""
        return list(self._rows)

    def row(self, index: Any) -> dict[Any, Any]:
        """Give a copy of a row's cells, by column."""
        return self._rows.get(as_key(index), _NO_CELLS).copy()

    def multiply(self, vector: Mapping[Any, Any]) -> dict[Any, Any]:
        """Give the product with a column vector, as a dict by row, without the zeros."""
        if not isinstance(vector, Mapping):
            raise UsageError("multiply takes a dict by column. For a list: dict(enumerate(list)).")
        factors = {as_key(j): factor for j, factor in vector.items()}
        product = {}
        for i, row in self._rows.items():
            few, many = (row, factors) if len(row) < len(factors) else (factors, row)
            if total := sum([value * many[j] for j, value in few.items() if j in many]):
                product[i] = total
        return product

    def clear(self) -> None:
        self._start()
        (self._log or self._open_log()).clear()

    def copy(self) -> Self:
        copied = type(self).__new__(type(self))
        apply_change(copied, self._as_change(self._snapshot()))
        return copied

    def _put(self, i: Any, j: Any, value: Any) -> None:
        row = self._rows.get(i)
        if value != 0:
            if row is None:
                row = self._rows[i] = {}
            self._size += j not in row
            row[j] = value
        elif row is not None and row.pop(j, None) is not None:
            self._size -= 1
            if not row:
                del self._rows[i]

    def _start(self) -> None:
        self._rows: dict[Any, dict[Any, Any]] = {}
        self._size = 0

    _new_log = staticmethod(KeyLog)

    def _change(self, log: KeyLog) -> Any:
        cells, row = log.touched, self._rows.get
        values = [row(i, _NO_CELLS).get(j, 0) for i, j in cells]
        return log.cleared, [i for i, _ in cells], [j for _, j in cells], values

    def _apply(self, change: Any) -> None:
        cleared, rows, columns, values = change
        if cleared:
            self._start()
        for cell in zip(restored(rows), restored(columns), values, strict=True):
            self._put(*cell)

    def _snapshot(self) -> tuple[Sequence[Any], ...]:
        rows = self._rows.values()
        return (
            list(chain.from_iterable(map(repeat, self._rows, map(len, rows)))),
            list(chain.from_iterable(rows)),
            list(chain.from_iterable(map(dict.values, rows))),
        )

    def _as_change(self, columns: tuple[Sequence[Any], ...]) -> Any:
        return False, *columns


def _pair(index: Any) -> tuple[Any, Any]:
    if type(index) is not tuple or len(index) != 2:
        raise UsageError(f"A Matrix is indexed by [row, column], not [{index!r}]. See row(i).")
    return index if type(index[0]) in PLAIN and type(index[1]) in PLAIN else as_key(index)
