"""Make an array of any values, nested and mixed ones too.

Values of different sorts are converted apart and then widened, just as they would be if they had
come in different batches.
"""

import enum
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Set, ValuesView
from itertools import chain
from types import NoneType
from typing import Any

from anabranch.base.extras import if_imported
from anabranch.connectors.arrow import scalars
from anabranch.connectors.arrow.casting import cast
from anabranch.connectors.arrow.library import ITEMS, ColumnPath, Misfit, conversion_errors, pa
from anabranch.connectors.arrow.nesting import is_listlike, list_array, plain, struct_array
from anabranch.connectors.arrow.records import MapItems
from anabranch.connectors.arrow.widening import wider_type
from anabranch.connectors.classes import is_record_class
from anabranch.connectors.rows import named_row


def array_of(values: list[Any], kind: Any, path: ColumnPath) -> Any:
    """Give an array of the type `kind`, or with None, of the narrowest type that fits."""
    classes = set(map(type, values))
    classes.discard(NoneType)
    if not classes:
        return pa.nulls(len(values), kind)
    try:
        array = _convert(values, classes, kind and _inner(kind), path)
    except conversion_errors() as error:
        as_kind = f" as {kind}" if kind else ""
        raise Misfit(path, f"cannot hold a value{as_kind}: {error}") from None
    return array if kind is None else cast(array, kind, path)


def field_arrays(
    rows: list[Any], kinds: Mapping[str, Any] | None, path: ColumnPath
) -> dict[str, Any]:
    """Give an array for each field of the dicts. `kinds` has the allowed fields and their types."""
    names = dict.fromkeys(chain(kinds or (), *rows[:1]))
    if not names.keys() >= set().union(*rows):  # which is quicker than keeping their order
        names = dict.fromkeys(chain(names, *rows))
    if not all(type(name) is str for name in names):
        return field_arrays([_with_text_names(row, path) for row in rows], kinds, path)
    if kinds is not None and len(names) > len(kinds):
        raise Misfit((*path, list(names)[len(kinds)]), "is not in the schema")
    kinds = kinds or {}
    return {
        name: array_of([row.get(name) for row in rows], kinds.get(name), (*path, name))
        for name in names
    }


def _with_text_names(row: Mapping[Any, Any], path: ColumnPath) -> dict[str, Any]:
    if path and not all(isinstance(name, str | bytes) for name in row):
        raise Misfit(path, "has a dict whose keys are not text, which needs a map type in schema=")
    named = {_as_text(name): value for name, value in row.items()}
    if len(named) < len(row):
        raise Misfit(path, "has two fields whose names are the same as text")
    return named


def _as_text(name: object) -> str:
    if isinstance(name, str):
        return str.__str__(name)
    return name.decode() if isinstance(name, bytes) else str(name)


def _inner(kind: Any) -> Any:
    return _inner(kind.storage_type) if isinstance(kind, pa.BaseExtensionType) else plain(kind)


def _convert(values: list[Any], classes: set[type], kind: Any, path: ColumnPath) -> Any:
    if kind is not None and pa.types.is_map(kind):
        return _maps(values, kind, path)
    sorts = {cls: _sort_of(cls) for cls in classes}
    found = set(sorts.values())
    if found == {scalars.integers, scalars.floats} and kind in (None, pa.float64()):
        return scalars.floats(values, kind)
    if len(found) > 1:
        return _in_groups(values, lambda value: sorts.get(type(value)), kind, path)
    sort = found.pop()
    if sort is _lists and kind is not None and pa.types.is_struct(kind):
        return _structs(values, kind, path)  # named tuples
    if sort in (_enums, _lists, _maps, _structs):
        return sort(values, kind, path)
    if not isinstance(sort, type):
        return sort(values, kind)
    if len({_own_type(value) for value in values if value is not None}) > 1:
        return _in_groups(values, _own_type, kind, path)
    return pa.array(values)


@functools.lru_cache(256)
def _sort_of(cls: type) -> Any:
    """Give the function for this class, or the class if it is left to pyarrow, as NumPy's are."""
    if convert := scalars.converter_of(cls):
        return convert
    if issubclass(cls, pa.MonthDayNano | pa.Scalar):
        return cls
    if issubclass(cls, enum.Enum):
        return _enums
    if issubclass(cls, Mapping) or (is_record_class(cls) and not issubclass(cls, tuple)):
        return _structs
    if issubclass(cls, MapItems):
        return _maps
    if issubclass(cls, list | tuple | Set | ValuesView) or cls is if_imported("numpy", "ndarray"):
        return _lists
    return cls


def _own_type(value: Any) -> Hashable:
    return getattr(value, "type" if isinstance(value, pa.Scalar) else "dtype", None)


def _in_groups(
    values: list[Any], key: Callable[[Any], Hashable], kind: Any, path: ColumnPath
) -> Any:
    groups: dict[Hashable, list[int]] = defaultdict(list)
    for index, value in enumerate(values):
        groups[key(value)].append(index)
    arrays = [array_of([values[i] for i in group], kind, path) for group in groups.values()]
    common = functools.reduce(lambda a, b: wider_type(a, b, path), (a.type for a in arrays))
    order = list(chain.from_iterable(groups.values()))
    places = pa.array(sorted(range(len(order)), key=order.__getitem__))
    return pa.concat_arrays([cast(array, common, path) for array in arrays]).take(places)


def _nulls(values: list[Any]) -> Any:
    return pa.array([value is None for value in values], pa.bool_())


def _enums(values: list[Any], kind: Any, path: ColumnPath) -> Any:
    return array_of([None if member is None else member.value for member in values], kind, path)


def _structs(values: list[Any], kind: Any, path: ColumnPath) -> Any:
    if kind is not None and not pa.types.is_struct(kind):
        raise ValueError("it has fields")
    rows = [value if type(value) is dict else _fields_of(value) for value in values]
    kinds = None if kind is None else {field.name: field.type for field in kind}
    children = field_arrays(rows, kinds, path)
    fields = [pa.field(name, child.type) for name, child in children.items()]
    fields = fields if kind is None else list(kind)
    return struct_array(fields, list(children.values()), _nulls(values), path)


def _fields_of(value: Any) -> Mapping[Any, Any]:
    if value is None:
        return {}
    if isinstance(value, Mapping) or is_record_class(type(value)):
        return named_row(value, None)
    raise ValueError(f"a {type(value).__name__} has no fields")


def _lists(values: list[Any], kind: Any, path: ColumnPath) -> Any:
    if kind is not None and not is_listlike(kind):
        raise ValueError("it is a list")
    item_kind, inside = None if kind is None else kind.field(0).type, (*path, ITEMS)
    lists = [value for value in values if value is not None]
    items = _joined_numpy_arrays(lists)
    if items is None:
        items = array_of(list(chain.from_iterable(lists)), item_kind, inside)
    elif item_kind is not None:
        items = cast(items, item_kind, inside)
    return _cut(values, pa.list_(items.type) if kind is None else kind, items, path)


def _joined_numpy_arrays(lists: list[Any]) -> Any:
    """Give their numbers without making an object of each, or None if they are anything else."""
    dtype = getattr(lists[0], "dtype", None)
    if dtype is None or dtype.kind not in "biuf" or not any(map(len, lists)):
        return None
    if not all(hasattr(one, "dtype") and (one.dtype, one.ndim) == (dtype, 1) for one in lists):
        return None
    return pa.array(sys.modules["numpy"].concatenate(lists))


def _maps(values: list[Any], kind: Any, path: ColumnPath) -> Any:
    pairs = [pair for value in values if value is not None for pair in _pairs(value)]
    inside = (*path, ITEMS)
    key_kind, value_kind = (None, None) if kind is None else (kind.key_type, kind.item_type)
    keys = array_of([key for key, _ in pairs], key_kind, (*inside, "key"))
    items = array_of([item for _, item in pairs], value_kind, (*inside, "value"))
    if kind is None:
        if not pairs:
            # pyarrow's maps need a type for their keys, and an empty list can become any map.
            return _cut(values, pa.list_(pa.null()), pa.nulls(0), path)
        kind = pa.map_(keys.type, items.type)
    entries = struct_array(list(kind.field(0).type), [keys, items], _nulls(pairs), inside)
    return _cut(values, kind, entries, path)


def _pairs(value: Any) -> Iterable[Any]:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, list | tuple) and all(isinstance(pair, tuple | list) for pair in value):
        return value
    raise ValueError("a map is a dict, or a list of (key, value) pairs")


def _cut(values: list[Any], kind: Any, items: Any, path: ColumnPath) -> Any:
    sizes = [0 if value is None else len(value) for value in values]
    return list_array(kind, sizes, items, _nulls(values), path)
