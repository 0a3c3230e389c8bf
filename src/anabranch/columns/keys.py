"""Keys in columns: which are equal, how they sort, and their hashes. All as Python has it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from anabranch.base.keys import canonical_all, stable_hashes
from anabranch.columns.library import Declined, integer, pa, pc, row_numbers
from anabranch.columns.records import Columns
from anabranch.columns.values import TUPLE, Built, Column, Kind, Same, Selection, Value

_HASH_MODULUS = 2**61 - 1
_XXH3_SECRET = 0x1CAD21F72C81017C ^ 0xDB979083E96DD4DE
_XXH3_FACTOR = 0x9FB21C651E98DF25


class Codes(NamedTuple):
    """A number below `size` for each record. Records have the same one if their keys are equal."""

    numbers: Any
    size: int


def check_keys(keys: Columns) -> None:
    """Raise `Declined` unless each can be a key."""
    for part in _parts(keys.value):
        if not isinstance(part, Column) or part.kind is Kind.WORDS:
            count = 1 if isinstance(part, Same) else len(keys)
            try:
                canonical_all(part.to_list(count))
            except Exception:
                raise Declined from None


def check_members(value: Value) -> None:
    """Raise `Declined` unless a set would tell them apart as keys are. It keeps each NaN."""
    for part in _parts(value):
        if not isinstance(part, Column) or part.kind is Kind.WORDS or _has_nan(part):
            raise Declined


def _has_nan(column: Column) -> bool:
    return column.kind is Kind.FLOAT and bool(pc.is_nan(column.array).true_count)


def _parts(key: Value) -> Iterator[Value]:
    if isinstance(key, Built) and key.form == TUPLE:
        for part in key.parts:
            yield from _parts(part)
    else:
        yield key


def codes_of(keys: Columns) -> Codes:
    """The numbers may have gaps."""
    codes = None
    for part in _parts(keys.value):
        if not isinstance(part, Same):
            own = _codes_of_part(part, len(keys))
            codes = own if codes is None else _of_pairs(codes, own)
    return codes or Codes(pa.repeat(pa.scalar(0, pa.int32()), len(keys)), 1)


def first_seen_codes(keys: Columns) -> Codes:
    """The keys are numbered from 0 without gaps, in the order in which they first appear."""
    if isinstance(keys.value, Column) and keys.value.kind is Kind.INT:
        return _encoded(keys.value.array)
    return _encoded(codes_of(keys).numbers)


def _encoded(array: Any) -> Codes:
    encoded = pc.dictionary_encode(array, null_encoding="encode")
    return Codes(encoded.indices, len(encoded.dictionary))


def _codes_of_part(part: Value, count: int) -> Codes:
    if isinstance(part, Column) and part.kind is not Kind.FLOAT:
        stored = part.stored()
        if not isinstance(stored, pa.DictionaryArray) or len(stored.dictionary) > count:
            return _encoded(part.array)
        words = _encoded(stored.dictionary)
        numbers = stored.indices
        if words.size < len(stored.dictionary):  # a word is in the dictionary twice
            numbers = words.numbers.take(numbers)
        return Codes(
            numbers.fill_null(words.size) if numbers.null_count else numbers, words.size + 1
        )
    seen: dict[Any, int] = {}
    numbers = [seen.setdefault(key, len(seen)) for key in canonical_all(part.to_list(count))]
    return Codes(pa.array(numbers, pa.int32()), len(seen))


def _of_pairs(one: Codes, other: Codes) -> Codes:
    if (size := one.size * other.size) < 2**31:
        factor = pa.scalar(other.size, pa.int32())
        return Codes(pc.add(pc.multiply(one.numbers, factor), other.numbers), size)
    return _encoded(pc.add(pc.multiply(one.numbers, integer(other.size)), other.numbers))


def by_bucket(keys: Columns, buckets: int, shift: int = 0) -> Iterator[tuple[int, Selection]]:
    """Give the records of each bucket in use: those where `(hash >> shift) % buckets` is that."""
    if buckets == 1:
        yield 0, Selection(range(len(keys)))
        return
    hashes, count = pc.shift_right(hashes_of(keys), _unsigned(shift)), _unsigned(buckets)
    if buckets & (buckets - 1):
        numbers = pc.subtract(hashes, pc.multiply(pc.divide(hashes, count), count))
    else:
        numbers = pc.bit_wise_and(hashes, _unsigned(buckets - 1))
    order = pc.sort_indices(numbers)
    runs, start = pc.run_end_encode(pc.take(numbers, order, boundscheck=False)), 0
    for bucket, stop in zip(runs.values.to_pylist(), runs.run_ends.to_pylist(), strict=True):
        yield bucket, Selection(order[start:stop])
        start = stop


def hashes_of(keys: Columns) -> Any:
    """Give `stable_hash` of each key."""
    column = keys.value
    if isinstance(column, Column) and column.kind is Kind.INT and not column.array.null_count:
        least, greatest = column.bounds
        if least >= 0 and greatest < _HASH_MODULUS:  # so Python's hash is the number itself
            return _xxh3(column.array.view(pa.uint64()))
    codes = first_seen_codes(keys)
    distinct = keys.selected(Selection(first_rows(codes))).to_list()
    return pa.array(stable_hashes(distinct), pa.uint64()).take(codes.numbers)


def first_rows(codes: Codes) -> Any:
    """For codes in the order of first appearance, give the index of the first record of each."""
    highest = pc.cumulative_max(codes.numbers)
    return pa.concat_arrays([row_numbers(1), pc.run_end_encode(highest, pa.int64()).run_ends[:-1]])


def _unsigned(number: int) -> Any:
    return pa.scalar(number, pa.uint64())


def _xxh3(numbers: Any) -> Any:
    """Give the XXH3 hash of each number's eight bytes, by the steps of its specification."""

    def shifted(values: Any, bits: int) -> Any:
        return pc.shift_right(values, _unsigned(bits))

    def rotated(values: Any, bits: int) -> Any:
        return pc.bit_wise_or(pc.shift_left(values, _unsigned(bits)), shifted(values, 64 - bits))

    xor, factor = pc.bit_wise_xor, _unsigned(_XXH3_FACTOR)
    mixed = xor(rotated(numbers, 32), _unsigned(_XXH3_SECRET))
    mixed = pc.multiply(xor(mixed, xor(rotated(mixed, 49), rotated(mixed, 24))), factor)
    mixed = pc.multiply(xor(mixed, pc.add(shifted(mixed, 35), _unsigned(8))), factor)
    return xor(mixed, shifted(mixed, 28))


def sort_columns(key: Value) -> list[Column]:
    """Give columns that sort as the keys do. Raises `Declined` for None, NaN and other objects."""
    columns = []
    for part in _parts(key):
        if not isinstance(part, Column) or part.kind is Kind.WORDS or part.stored().null_count:
            raise Declined
        if _has_nan(part):
            raise Declined
        columns.append(part)
    if not columns:
        raise Declined
    return columns


def type_of(key: Value) -> object:
    """Give something that is equal for two sort keys or sums only if they are of the same types."""
    if isinstance(key, Built):
        return list(map(type_of, key.parts))
    return (key.kind, key.scale) if isinstance(key, Column) else None


def sorted_rows(key: Value, reverse: bool) -> Any:
    """Give the indexes of the records in the order of their keys. Equal ones keep their order."""
    arrays = {str(number): column.array for number, column in enumerate(sort_columns(key))}
    order = "descending" if reverse else "ascending"
    return pc.sort_indices(pa.record_batch(arrays), sort_keys=[(name, order) for name in arrays])
