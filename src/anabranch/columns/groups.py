"""Reduce the records of each key: the part of the standard collectors that runs on columns.

A *table* is `Columns` of tuples: a key, and then a state for each `Part`. A record is first made
a row of its own, and reducing a table joins the rows of equal keys. Keys keep the order in which
they were first seen, and floats are added in the order of their records.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from anabranch.columns import keys
from anabranch.columns.kernels.numbers import decimals_are_exact
from anabranch.columns.kernels.operands import LARGEST
from anabranch.columns.library import Declined, integer, pa, pc, row_numbers
from anabranch.columns.making import as_column
from anabranch.columns.records import ROWS, Columns, joined, zipped
from anabranch.columns.values import TUPLE, Built, Column, Kind, Same, Selection, Value

ONE = Same(1)


class Part(NamedTuple):
    """For "min", "max" and "top", the state of one record is (sort key, record)."""

    how: Literal["sum", "min", "max", "first", "last", "list", "set", "top"]
    most: int = 0
    """For "top"."""

    @property
    def keeps_many(self) -> bool:
        return self.how in ("list", "set", "top")


def state_of(part: Part, value: Value, records: Columns) -> Value:
    """Give the state of each record alone. Raises `Declined` for values that Python must see."""
    if part.how in ("min", "max", "top"):
        keys.sort_columns(value)
        return Built(TUPLE, [value, records.value])
    if part.how == "set":
        keys.check_members(value)
    if part.how != "sum" or value is ONE:
        return value
    column = as_column(value, len(records))
    if column is None or column.stored().null_count:
        raise Declined
    if column.kind is Kind.BOOL:
        return Column(Kind.INT, column.array.cast(pa.int64()), bounds=(0, 1))
    if column.kind in (Kind.INT, Kind.FLOAT) or (
        column.kind is Kind.DECIMAL and decimals_are_exact()
    ):
        return column
    raise Declined


class Reducing:
    """Takes tables in order, and keeps them reduced."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self._parts = parts
        self._tables: list[Columns] = []
        self._types: list[object] = []
        self._largest_sum = 0
        self.weight = 0

    def __bool__(self) -> bool:
        return bool(self._tables)

    def add(self, table: Columns, *, is_reduced: bool = False) -> None:
        """Raises `Declined` if its types differ from the earlier ones, or a sum may overflow."""
        states = list(zip(self._parts, _states(table), strict=True))
        sums = [state for part, state in states if part.how == "sum" and isinstance(state, Column)]
        exact = [column for column in sums if column.kind is not Kind.FLOAT]
        largest = len(table) * max((abs(end) for c in exact for end in c.bounds), default=0)
        types = [_type_of(part, state) for part, state in states]
        if self._largest_sum + largest > LARGEST or (self._tables and types != self._types):
            raise Declined
        self._types, self._largest_sum = types, self._largest_sum + largest
        has_few_keys = not self._tables or len(self._tables[0]) < ROWS // 4
        if has_few_keys and len(exact) == len(sums) and not is_reduced:
            table = _reduced(self._parts, table)  # so that less is copied
        self._tables.append(table)
        self.weight += table.value.weight()
        if sum(map(len, self._tables)) > 2 * len(self._tables[0]) + ROWS // 2:
            self._reduce()

    def take(self) -> Columns:
        """Give the reduced table, and start afresh."""
        self._reduce()
        table = self._tables.pop()
        self._largest_sum = self.weight = 0
        return table

    def _reduce(self) -> None:
        self._tables = [_reduced(self._parts, joined(self._tables))]
        self.weight = self._tables[0].value.weight()


def _states(table: Columns) -> Sequence[Value]:
    assert isinstance(table.value, Built)
    return table.value.parts[1:]


def _sort_key(state: Value) -> Value:
    assert isinstance(state, Built)
    return state.parts[0]


def _type_of(part: Part, state: Value) -> object:
    if part.how == "sum":
        return (Kind.INT, 0) if state is ONE else keys.type_of(state)
    return keys.type_of(_sort_key(state)) if part.how in ("min", "max", "top") else None


def _reduced(parts: Sequence[Part], table: Columns) -> Columns:
    """Give one row for each key. If a part keeps many records, only leave out what it can spare."""
    if any(part.keeps_many for part in parts):
        return _thinned(parts[0], table) if len(parts) == 1 else table
    return _one_for_each_key(parts, table)


def _one_for_each_key(parts: Sequence[Part], table: Columns) -> Columns:
    if isinstance(key := table.part(0).value, Same) and (totals := _exact_totals(parts, table)):
        return zipped([key, *totals], 1)
    codes, rows = keys.codes_of(table.part(0)).numbers, row_numbers(len(table))
    states = list(zip(parts, _states(table), strict=True))
    wanted: dict[object, tuple[Any, str]] = {"first": (rows, "min")}
    for part, state in states:
        if part.how == "sum":
            wanted[state] = (state.array, "sum") if isinstance(state, Column) else (rows, "count")
        elif part.how == "last":
            wanted["last"] = rows, "max"
    found = dict(zip(wanted, _aggregated(codes, list(wanted.values())), strict=True))
    firsts = Selection(found["first"])
    reduced = [firsts.of(table.part(0).value)]
    for part, state in states:
        if part.how == "sum":
            like = state if isinstance(state, Column) else Column(Kind.INT, None)
            reduced.append(like.with_array(found[state]))
        elif part.how in ("first", "last"):
            reduced.append((firsts if part.how == "first" else Selection(found["last"])).of(state))
        else:
            best = _best_rows(table.part(0), _sort_key(state), part.how)
            reduced.append(Selection(best).of(state))
    return zipped(reduced, firsts.count)


def _exact_totals(parts: Sequence[Part], table: Columns) -> list[Value] | None:
    """Arrow's plain sum is quicker than that by key, but adds floats in another order."""
    totals: list[Value] = []
    for part, state in zip(parts, _states(table), strict=True):
        if part.how != "sum" or (isinstance(state, Column) and state.kind is Kind.FLOAT):
            return None
        if isinstance(state, Column):
            totals.append(state.with_array(pa.repeat(pc.sum(state.array), 1)))
        else:
            totals.append(Column(Kind.INT, pa.repeat(integer(len(table)), 1)))
    return totals


def _aggregated(codes: Any, wanted: list[tuple[Any, str]]) -> list[Any]:
    """Give an array for each (values, function), with a row for each code. The first sorts them."""
    table = pa.table({"code": codes} | {str(n): values for n, (values, _) in enumerate(wanted)})
    functions = [(str(n), function) for n, (_, function) in enumerate(wanted)]
    found = table.group_by("code", use_threads=False).aggregate(functions)
    arrays = [found[f"{name}_{function}"].combine_chunks() for name, function in functions]
    order = pc.sort_indices(arrays[0])
    return [array.take(order) for array in arrays]


def _best_rows(key: Columns, sort_key: Value, function: str) -> Any:
    """For each key, give the index of its first record with the least or greatest sort key."""
    codes, rows = keys.first_seen_codes(key).numbers, row_numbers(len(key))
    for column in keys.sort_columns(sort_key):
        values = column.array.take(rows)
        _, best = _aggregated(codes, [(codes, "min"), (values, function)])
        ties = pc.equal(values, best.take(codes))
        codes, rows = codes.filter(ties), rows.filter(ties)
    return _aggregated(codes, [(codes, "min"), (rows, "min")])[1]


def _thinned(part: Part, table: Columns) -> Columns:
    if part.how == "set":
        return table.selected(Selection(keys.first_rows(keys.first_seen_codes(table))))
    if part.how == "list":
        return table
    order, edges = _by_key(table.part(0), _top_first(table, _states(table)[0], part.most))
    lists = pa.LargeListArray.from_arrays(pa.array(edges, pa.int64()), order)
    kept = pc.list_slice(lists, 0, max(1, part.most)).flatten()
    return table.selected(Selection(kept))


def _top_first(table: Columns, state: Value, most: int) -> Any:
    """Give indexes by falling sort key. With one key, leave out those that cannot be at the top."""
    sort_key, rows = _sort_key(state), row_numbers(len(table))
    if isinstance(table.part(0).value, Same) and 0 < most < len(table) // 8:
        leading = keys.sort_columns(sort_key)[0].array
        least = pc.min(leading.take(pc.top_k_unstable(leading, most)))
        rows = pc.indices_nonzero(pc.greater_equal(leading, least))
    return rows.take(keys.sorted_rows(Selection(rows).of(sort_key), reverse=True))


def _by_key(key: Columns, rows: Any) -> tuple[Any, list[int]]:
    """Sort these indexes stably by key. Also give the edges between the keys, and both ends."""
    codes = keys.first_seen_codes(key).numbers.take(rows)
    order = pc.sort_indices(codes)
    return rows.take(order), [0, *pc.run_end_encode(codes.take(order)).run_ends.to_pylist()]


def in_python(parts: Sequence[Part], table: Columns) -> tuple[list[Any], list[list[Any]]]:
    """Give the keys of a reduced table, and for each part the states of those keys."""
    if not any(part.keeps_many for part in parts):
        return table.part(0).to_list(), [table.part(n + 1).to_list() for n in range(len(parts))]
    key, states = table.part(0), list(zip(parts, _states(table), strict=True))
    single = [(part, state) for part, state in states if not part.keeps_many]
    reduced = _one_for_each_key(
        [part for part, _ in single], zipped([key.value, *(state for _, state in single)], len(key))
    )
    singles = (reduced.part(number + 1).to_list() for number in range(len(single)))
    order, edges = _by_key(key, row_numbers(len(key)))
    listed = []
    for part, state in states:
        values = Selection(order).of(state).to_list(len(key)) if part.keeps_many else None
        listed.append(
            next(singles) if values is None else [values[a:b] for a, b in pairwise(edges)]
        )
    return reduced.part(0).to_list(), listed
