"""Take nested types and arrays apart, and put them together. A map counts as a list of entries."""

from collections.abc import Callable, Iterator
from itertools import accumulate, compress
from typing import Any

from anabranch.connectors.arrow.library import ITEMS, ColumnPath, Misfit, pa, pc


def is_listlike(kind: Any) -> bool:
    return kind.num_fields == 1 and isinstance(
        kind,
        pa.ListType
        | pa.MapType
        | pa.LargeListType
        | pa.FixedSizeListType
        | pa.ListViewType
        | pa.LargeListViewType,
    )


def is_text(kind: Any) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def plain(kind: Any) -> Any:
    """Give the type of the values, where `kind` only says how they are laid out."""
    if isinstance(kind, pa.DictionaryType | pa.RunEndEncodedType):
        return plain(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(kind) else kind


def with_item(kind: Any, item: Any) -> Any:
    """Give a list or map type with another field for its items."""
    if pa.types.is_map(kind):
        return pa.map_(*item.type, kind.keys_sorted)
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(item, kind.list_size)
    makers = {
        pa.ListType: pa.list_,
        pa.LargeListType: pa.large_list,
        pa.ListViewType: pa.list_view,
        pa.LargeListViewType: pa.large_list_view,
    }
    return makers[type(kind)](item)


def with_leaf_types(kind: Any, change: Callable[[Any], Any]) -> Any:
    """Give the type with `change` applied to each type in it that is not nested."""
    fields = [kind.field(index) for index in range(kind.num_fields)]
    fields = [field.with_type(with_leaf_types(field.type, change)) for field in fields]
    if pa.types.is_struct(kind):
        return pa.struct(fields)
    return with_item(kind, fields[0]) if is_listlike(kind) else change(kind)


def nested_types(kind: Any, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, Any]]:
    """Give the type itself, and every type in it."""
    yield path, kind
    if is_listlike(kind):
        yield from nested_types(kind.field(0).type, (*path, ITEMS))
    elif pa.types.is_struct(kind):
        for field in kind:
            yield from nested_types(field.type, (*path, field.name))


def leaves(array: Any, path: ColumnPath = ()) -> Iterator[tuple[ColumnPath, Any]]:
    """Give the arrays of single values in an array."""
    if isinstance(array, pa.ChunkedArray):
        for chunk in array.chunks:
            yield from leaves(chunk, path)
    elif is_listlike(array.type):
        yield from leaves(as_list(array).flatten(), (*path, ITEMS))
    elif pa.types.is_struct(array.type):
        for field, child in zip(array.type, array.flatten(), strict=True):
            yield from leaves(child, (*path, field.name))
    else:
        yield path, array


def as_list(array: Any) -> Any:
    """pyarrow's functions for lists do not take maps. A null map becomes an empty list."""
    if pa.types.is_map(array.type):
        return pa.ListArray.from_arrays(array.offsets, array.values)
    return array


def list_array(kind: Any, sizes: list[int], items: Any, nulls: Any, path: ColumnPath) -> Any:
    """Cut `items` into lists of these sizes. `nulls` marks the missing lists."""
    require_values(kind.field(0), items, 0, (*path, ITEMS))
    offsets = list(accumulate(sizes, initial=0))
    large = isinstance(kind, pa.LargeListType | pa.LargeListViewType)
    starts = pa.array(offsets, pa.int64() if large else pa.int32())
    if pa.types.is_map(kind):
        return pa.MapArray.from_arrays(starts, *items.flatten(), type=kind, mask=nulls)
    if pa.types.is_fixed_size_list(kind):
        return _fixed_size_lists(kind, sizes, items, nulls)
    if isinstance(kind, pa.ListViewType | pa.LargeListViewType):
        view = pa.LargeListViewArray if large else pa.ListViewArray
        return view.from_arrays(starts[:-1], pa.array(sizes, starts.type), items, kind, mask=nulls)
    return (pa.LargeListArray if large else pa.ListArray).from_arrays(
        starts, items, kind, mask=nulls
    )


def _fixed_size_lists(kind: Any, sizes: list[int], items: Any, nulls: Any) -> Any:
    present = [not null for null in nulls.to_pylist()]
    if set(compress(sizes, present)) - {kind.list_size}:
        raise ValueError(f"it does not have {kind.list_size} items")
    if not any(present):
        return pa.nulls(len(present), kind)
    if not kind.list_size:
        return pa.array([[] if there else None for there in present], kind)
    lists = pa.FixedSizeListArray.from_arrays(items, type=kind)
    if all(present):
        return lists
    counts = zip(present, accumulate(present), strict=True)
    return lists.take(pa.array([count - 1 if there else None for there, count in counts]))


def struct_array(fields: list[Any], children: list[Any], nulls: Any, path: ColumnPath) -> Any:
    """`nulls` has a flag for each struct. Where it is set, the children are null too."""
    if not fields:
        return pa.array([None if null else {} for null in nulls.to_pylist()], pa.struct([]))
    missing = pc.sum(nulls, min_count=0).as_py()
    for field, child in zip(fields, children, strict=True):
        require_values(field, child, missing, (*path, field.name))
    return pa.StructArray.from_arrays(children, fields=fields, mask=nulls if missing else None)


def require_values(field: Any, array: Any, null_parents: int, path: ColumnPath) -> None:
    if not field.nullable and array.null_count > null_parents:
        raise Misfit(path, "is not nullable, so it needs a value")
