"""Join columns, giving the pairs in the order in which the join of rows gives them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch.base.sizes import MB
from anabranch.columns.keys import first_seen_codes
from anabranch.columns.library import integer, pa, pc, row_numbers
from anabranch.columns.records import ROWS, Columns, joined, zipped
from anabranch.columns.values import NONE, Column, Kind, Selection, Sometimes, Value

Keyed = tuple[Columns, Columns]
"""Keys, and their records."""


def pairs(
    lefts: Iterable[Keyed], right: Keyed | None, keeps_left: bool, keeps_right: bool
) -> Iterator[Columns]:
    """Give batches of (left record, right record)."""
    if right is None:
        yield from (zipped([left.value, NONE], len(left)) for _, left in lefts if keeps_left)
        return
    right_keys, others = right
    codes = first_seen_codes(right_keys)
    order, ends = _by_code(codes.numbers)
    # The last list is for the keys that the right side lacks.
    rows = pa.concat_arrays([order, pa.nulls(int(keeps_left), order.type)])
    matches = pa.LargeListArray.from_arrays(_edges(ends, len(rows)), rows)
    matched = []
    for left_keys, left in lefts:
        together = first_seen_codes(joined([right_keys, left_keys])).numbers[len(others) :]
        found = pc.min_element_wise(together, pa.scalar(codes.size, together.type))
        matched += [pc.unique(found)] if keeps_right else []
        yield from _expanded(left, others, matches, found)
    if keeps_right:
        seen = pa.concat_arrays([codes.numbers[:0], *matched])
        alone = order.filter(pc.invert(pc.is_in(codes.numbers.take(order), seen)))
        if len(alone):
            yield zipped([NONE, Selection(alone).of(others.value)], len(alone))


def _by_code(codes: Any) -> tuple[Any, Any]:
    order = pc.sort_indices(codes)
    return order, pc.run_end_encode(codes.take(order), pa.int64()).run_ends


def _edges(ends: Any, last: int) -> Any:
    return pa.concat_arrays([row_numbers(1), ends, pa.repeat(integer(last), 1)])


def _expanded(left: Columns, right: Columns, matches: Any, found: Any) -> Iterator[Columns]:
    """`found` has for each left record the index of its list in `matches`."""
    width = sum(side.value.weight() // len(side) for side in (left, right))
    most = max(1, min(ROWS, 16 * MB // (width + 1)))
    totals = pc.cumulative_sum(pc.list_value_length(matches).take(found))
    start = done = 0
    while start < len(left):
        stop = max(start + 1, bisect_right(totals, done + most, start, key=lambda n: n.as_py()))
        lists = matches.take(found[start:stop])
        lefts, rights = pc.add(pc.list_parent_indices(lists), integer(start)), lists.flatten()
        for at in range(0, len(rights), most):
            some = rights[at : at + most]
            other = Selection(some).of(right.value)
            if some.null_count:
                other = Sometimes(Column(Kind.BOOL, pc.is_valid(some)), other, None)
            yield zipped([Selection(lefts[at : at + most]).of(left.value), other], len(some))
        start, done = stop, done + len(rights)


class KeyFilter:
    """Knows the keys of one side, and drops most records of the other that cannot match."""

    def __init__(self, batches: Sequence[Columns]) -> None:
        keys = joined(batches).value
        self._keys = keys if isinstance(keys, Column) and keys.kind is not Kind.FLOAT else None
        self._slots = None
        if self._keys and self._keys.kind is Kind.INT and not self._keys.array.null_count:
            self._slots = _slots_of(self._keys.array)
            self._keys = None

    def weight(self) -> int:
        return self._keys.weight() if self._keys else len(self._slots or ()) // 8

    def candidates(self, key: Value) -> Selection | None:
        """Give None unless that is quick to tell."""
        if not isinstance(key, Column):
            return None
        if key.kind is Kind.INT and self._slots is not None:
            slots = pc.bit_wise_and(key.array, integer(len(self._slots) - 1))
            return Selection.where(pc.take(self._slots, slots, boundscheck=False))
        if self._keys and key.is_like(self._keys):
            return Selection.where(pc.is_in(key.array, self._keys.array))
        return None


def _slots_of(keys: Any) -> Any:
    """Mark the low bits of each key. This is far quicker to ask than a hash table."""
    table = bytearray(min(8 * MB, 32 << len(keys).bit_length()))
    for slot in pc.bit_wise_and(keys, integer(len(table) - 1)).to_pylist():
        table[slot] = 1
    marks = pa.Array.from_buffers(pa.uint8(), len(table), [None, pa.py_buffer(table)])
    return marks.cast(pa.bool_())
