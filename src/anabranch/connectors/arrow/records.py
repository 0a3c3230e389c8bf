"""Make dicts of a table's rows, and say which rows have a value that Python cannot hold."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.connectors.arrow.library import conversion_errors, pa, pc
from anabranch.connectors.arrow.nesting import is_listlike, leaves, nested_types
from anabranch.connectors.source import Place, SourceBatch


class MapItems(list[tuple[Any, Any]]):
    """The (key, value) pairs of an Arrow map: a list, which is written as a map again."""

    __slots__ = ()


class UnreadableRow(NamedTuple):
    reason: str
    """A sentence that names the column."""
    others: dict[str, Any]
    """The fields that could be read."""


Rows = tuple[list[dict[str, Any]], dict[int, UnreadableRow]]


def to_records(table: Any, map_class: type = MapItems) -> list[dict[str, Any]]:
    """Give a dict for each row of a table or a record batch, or raise `ReadError`.

    `map_class` is given the pairs of each map. `dict` is refused where a key is repeated.
    """
    records, unreadable = read_rows(table, map_class)
    if unreadable:
        row = unreadable[min(unreadable)]
        raise ReadError(f"{row.reason}\nThe rest of its row: {row.others!r:.300}")
    return records


def read_rows(table: Any, map_class: type = MapItems) -> Rows:
    """Give a dict for each row, and by their index the rows whose dicts are not to be used."""
    names = table.column_names
    if len(set(names)) < len(names):
        repeated = next(name for name in names if names.count(name) > 1)
        raise ReadError(f"Two columns are named {repeated!r}, and a dict can hold one.")
    if not names:
        return [{} for _ in range(len(table))], {}
    try:
        return _exact_rows(table, map_class), {}
    except conversion_errors():
        return zip_rows(names, [to_values(column, map_class) for column in table.columns])


def batches_of_rows(rows: Rows, place: Callable[[int], Place]) -> Iterator[SourceBatch | ReadError]:
    """For a source: give the records, with an error in place of each unreadable one."""
    (records, unreadable), start = rows, 0
    for index in [*sorted(unreadable), len(records)]:
        yield SourceBatch(records[start:index], partial(_place_from, place, start))
        if index in unreadable:
            yield _row_error(place(index), unreadable[index])
        start = index + 1


def _place_from(place: Callable[[int], Place], start: int, index: int) -> Place:
    return place(start + index)


def _row_error(place: Place, row: UnreadableRow) -> ReadError:
    error = ReadError(
        f"{place}: {row.reason}\nLeave the column out with columns=, or pass on_error=.",
        text=repr(row.others),
    )
    error.file, error.line = place.source, place.position
    return error


def _exact_rows(table: Any, map_class: type) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = table.to_pylist()
    for index, kind in enumerate(table.schema.types):
        if kind.num_fields or pa.types.is_temporal(kind):
            _check_times(table.column(index))
            if make := _map_maker(kind, map_class):
                name = table.column_names[index]
                for record in records:
                    if (value := record[name]) is not None:
                        record[name] = make(value)
    return records


class Values(NamedTuple):
    """A column in Python. Where `faults` has a reason, the value is None."""

    values: list[Any]
    faults: dict[int, str]

    def followed_by(self, other: "Values") -> "Values":
        later = {len(self.values) + index: fault for index, fault in other.faults.items()}
        return Values(self.values + other.values, self.faults | later)


def zip_rows(names: Sequence[str], columns: Sequence[Values]) -> Rows:
    rows = zip(*(column.values for column in columns), strict=True)
    records = [dict(zip(names, row, strict=True)) for row in rows]
    unreadable: dict[int, UnreadableRow] = {}
    for name, column in zip(names, columns, strict=True):
        for index, fault in column.faults.items():
            del records[index][name]
            reason = f"The column {name!r} has a value that Python cannot hold: {fault}."
            unreadable.setdefault(index, UnreadableRow(reason, records[index]))
    return records, unreadable


def to_values(array: Any, map_class: type = MapItems) -> Values:
    try:
        return Values(_exact_values(array, map_class), {})
    except conversion_errors() as error:
        if len(array) <= 1:
            return Values([None] * len(array), dict.fromkeys(range(len(array)), str(error)))
    middle = len(array) // 2
    first, second = (to_values(half, map_class) for half in (array[:middle], array[middle:]))
    return first.followed_by(second)


def _exact_values(array: Any, map_class: type) -> list[Any]:
    _check_times(array)
    values: list[Any] = array.to_pylist()
    if make := _map_maker(array.type, map_class):
        return [None if value is None else make(value) for value in values]
    return values


def _check_times(array: Any) -> None:
    """Refuse what pyarrow would cut short, wrap round, or turn into pandas' NaT."""
    kinds = (kind for _, kind in nested_types(array.type))
    if any(pa.types.is_time(kind) or getattr(kind, "unit", "") == "ns" for kind in kinds):
        for _, leaf in leaves(array):
            _check_leaf(leaf)


def _check_leaf(leaf: Any) -> None:
    kind = leaf.type
    if pa.types.is_time(kind):
        microseconds = leaf.cast(pa.time64("us"), safe=False)
        if not microseconds.cast(kind).equals(leaf):
            raise ValueError("a time of day has no nanoseconds")
        ends = pc.min_max(microseconds.view(pa.int64())).as_py().values()
        if not all(0 <= (end or 0) < 86_400_000_000 for end in ends):
            raise ValueError("the time is not within a day")
    elif getattr(kind, "unit", "") == "ns" and pc.min(leaf.view(pa.int64())).as_py() == -(2**63):
        raise ValueError("the time is out of range")


def _map_maker(kind: Any, map_class: type) -> Callable[[Any], Any] | None:
    """Give a function that gives the maps in a value this class, if the type has any."""
    if pa.types.is_map(kind):
        make = MapItems if map_class is MapItems else partial(_checked_map, map_class)
        if (item := _map_maker(kind.item_type, map_class)) is None:
            return make
        return lambda pairs: make([(k, None if v is None else item(v)) for k, v in pairs])
    if is_listlike(kind) and (each := _map_maker(kind.value_type, map_class)):
        return lambda items: [None if value is None else each(value) for value in items]
    if pa.types.is_struct(kind):
        makers = {f.name: maker for f in kind if (maker := _map_maker(f.type, map_class))}
        if makers:
            return lambda row: row | {n: m(row[n]) for n, m in makers.items() if row[n] is not None}
    return None


def _checked_map(map_class: type, pairs: list[Any]) -> Any:
    if len(made := map_class(pairs)) < len(pairs):
        raise ValueError("a map has the same key twice")
    return made
