"""A `Value` holds one Python value for each record of a batch. It is never changed.

Same        one object for all the records
Column      an Arrow array, for the types in `Kind`; a null is None
Objects     a list, for anything else
Built       a tuple, list, dict or dataclass for each record, held as one `Value` for each part
Sometimes   a `Value` that some records lack
"""

import datetime
import decimal
import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from anabranch.base.sizes import weigh
from anabranch.columns.functions.allowed import are_plain
from anabranch.columns.library import integer, least_and_greatest, pa, pc

Lists = dict[int, list[Any]]
"""The lists made so far, by the `id` of their `Value`. So what is used twice is one object."""

EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()


class Selection:
    """Some records of a batch: a range of them, or an array of their indexes.

    For a null index, a `Value` may give anything.
    """

    def __init__(self, rows: range | Any) -> None:
        self.rows, self.count = rows, len(rows)
        self._selected: dict[int, tuple[Value, Value]] = {}

    @classmethod
    def where(cls, mask: Any) -> "Selection":
        return cls(pc.indices_nonzero(mask))

    def of(self, value: "Value") -> "Value":
        if id(value) not in self._selected:
            self._selected[id(value)] = value, value.selected(self)
        return self._selected[id(value)][1]


def _taken(make: Callable[[], Any], rows: range | Any) -> Any:
    if isinstance(rows, range):
        return make().slice(rows.start, len(rows))
    return pc.take(make(), rows, boundscheck=False)


class Value(ABC):
    @property
    def is_plain(self) -> bool:
        """Whether it is made only of built-in types, so that using it runs no user's code."""
        return True

    @abstractmethod
    def selected(self, selection: Selection) -> "Value":
        """Call `Selection.of` instead."""

    @abstractmethod
    def weight(self) -> int:
        """Estimate its bytes. After this, it holds on to no other batch's selection."""

    @abstractmethod
    def _listed(self, count: int, lists: Lists) -> list[Any]: ...

    def to_list(self, count: int, lists: Lists | None = None) -> list[Any]:
        """The caller must not change the list."""
        lists = {} if lists is None else lists
        if id(self) not in lists:
            lists[id(self)] = self._listed(count, lists)
        return lists[id(self)]


class Same(Value):
    def __init__(self, value: Any, is_plain: bool = True) -> None:
        self.value, self._is_plain = value, is_plain

    @property
    def is_plain(self) -> bool:
        return self._is_plain

    def selected(self, selection: Selection) -> Value:
        return self

    def weight(self) -> int:
        return 0

    def _listed(self, count: int, lists: Lists) -> list[Any]:
        return [self.value] * count


TRUE, FALSE, NONE = Same(True), Same(False), Same(None)


class Kind(enum.Enum):
    BOOL = "bool"
    INT = "int64"
    FLOAT = "float64"
    TEXT = "string"
    DECIMAL = "int64, in units of the last digit"
    DATE = "date32"
    DATETIME = "microseconds, without a zone"
    UTC = "microseconds, in UTC"
    WORDS = "list of string, from str.split"


class Column(Value):
    def __init__(
        self, kind: Kind, array: Any, scale: int = 0, bounds: tuple[int, int] | None = None
    ) -> None:
        """`array` may be a function that gives it, so that it costs nothing unless it is used."""
        self.kind, self.scale = kind, scale
        """The digits after the point, of every decimal in it."""
        self._array, self._bounds, self._decoded = array, bounds, None

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        if self.kind in _PLAIN_BYTES and not array.null_count and len(array):
            width = array.type.byte_width
            data = array.buffers()[1].slice(width * array.offset, width * len(array)).to_pybytes()
            return _from_bytes, (self.kind.name, data, self.scale, self._bounds)
        if array.get_total_buffer_size() > 2 * array.nbytes:  # a slice pickles with all the rest
            array = pa.concat_arrays([array])
        return Column, (self.kind, array, self.scale, self._bounds)

    def stored(self) -> Any:
        """Give the array, which for text may be dictionary-encoded."""
        if callable(self._array):
            self._array = self._array()
        return self._array

    @property
    def array(self) -> Any:
        if self._decoded is None:
            stored = self.stored()
            is_encoded = isinstance(stored, pa.DictionaryArray)
            self._decoded = stored.dictionary_decode() if is_encoded else stored
        return self._decoded

    @property
    def bounds(self) -> tuple[int, int]:
        """For integers and decimals: two numbers that all of the array's lie between."""
        if self._bounds is None:
            self._bounds = least_and_greatest(self.array)
        return self._bounds

    def with_array(self, array: Any) -> "Column":
        return Column(self.kind, array, self.scale)

    def is_like(self, other: "Column") -> bool:
        return self.kind is other.kind and self.scale == other.scale

    def selected(self, selection: Selection) -> Value:
        taken = functools.partial(_taken, self.stored, selection.rows)
        return Column(self.kind, taken, self.scale, self._bounds)

    def weight(self) -> int:
        stored = self.stored()
        return int(
            len(stored) * stored.type.byte_width if self.kind in _PLAIN_BYTES else stored.nbytes
        )

    def as_decimals(self, precision: int = 19) -> Any:
        whole = self.array.cast(pa.decimal128(19, 0))
        kind = pa.decimal128(max(precision, self.scale), self.scale)
        return pa.Array.from_buffers(kind, len(whole), whole.buffers(), offset=whole.offset)

    def _listed(self, count: int, lists: Lists) -> list[Any]:
        """pyarrow is several times slower at making decimals and dates than Python is."""
        stored = self.stored()
        if isinstance(stored, pa.DictionaryArray) and len(stored.dictionary) < count:
            return _each(stored.dictionary.to_pylist().__getitem__, stored.indices)
        if self.kind is Kind.DECIMAL:
            return _each(decimal.Decimal, self.as_decimals().cast(pa.string()))
        if self.kind is Kind.DATE:
            days = pc.add(self.array.view(pa.int32()), integer(EPOCH_ORDINAL))
            return _each(datetime.date.fromordinal, days)
        if self.kind is Kind.DATETIME:
            return _each(datetime.datetime.fromisoformat, self.array.cast(pa.string()))
        if self.kind is Kind.UTC:
            epoch = pa.scalar(0, self.array.type).as_py()
            micros = self.array.view(pa.int64())
            return _each(lambda since: epoch + datetime.timedelta(0, 0, since), micros)
        values: list[Any] = self.array.to_pylist()
        return values


_PLAIN_BYTES = {
    Kind.INT: "int64",
    Kind.DECIMAL: "int64",
    Kind.FLOAT: "float64",
    Kind.DATE: "date32",
}
"""These are pickled as their bytes, which for a small array is several times quicker."""


def _from_bytes(name: str, data: bytes, scale: int, bounds: tuple[int, int] | None) -> Column:
    arrow_type = getattr(pa, _PLAIN_BYTES[Kind[name]])()
    count = len(data) // arrow_type.byte_width
    array = pa.Array.from_buffers(arrow_type, count, [None, pa.py_buffer(data)])
    return Column(Kind[name], array, scale, bounds)


def _each(function: Callable[[Any], Any], array: Any) -> list[Any]:
    if array.null_count:
        return [None if value is None else function(value) for value in array.to_pylist()]
    return list(map(function, array.to_pylist()))


class Objects(Value):
    def __init__(self, values: list[Any], is_plain: bool | None = None) -> None:
        self.values, self._is_plain = values, is_plain

    @property
    def is_plain(self) -> bool:
        if self._is_plain is None:
            self._is_plain = are_plain(self.values)
        return self._is_plain

    def selected(self, selection: Selection) -> Value:
        rows = selection.rows
        if isinstance(rows, range):
            return Objects(self.values[rows.start : rows.stop], self._is_plain or None)
        return Objects(_each(self.values.__getitem__, rows), self._is_plain or None)

    def weight(self) -> int:
        return weigh(self.values, 8)

    def _listed(self, count: int, lists: Lists) -> list[Any]:
        return self.values


class Form(NamedTuple):
    cls: type
    """tuple, list or dict, or a class that `allowed.fields_of` accepts."""
    names: tuple[Any, ...] = ()
    """A dict's keys, or the fields of such a class."""


TUPLE, LIST = Form(tuple), Form(list)


class Built(Value):
    def __init__(self, form: Form, parts: Sequence[Value]) -> None:
        self.form, self.parts = form, parts

    @property
    def is_plain(self) -> bool:
        return self.form.cls in (tuple, list, dict) and all(part.is_plain for part in self.parts)

    def named_parts(self) -> dict[Any, Value]:
        return dict(zip(self.form.names, self.parts, strict=True))

    def selected(self, selection: Selection) -> Value:
        return Built(self.form, list(map(selection.of, self.parts)))

    def weight(self) -> int:
        return sum(part.weight() for part in self.parts)

    def _listed(self, count: int, lists: Lists) -> list[Any]:
        cls, names = self.form
        columns = [part.to_list(count, lists) for part in self.parts]
        rows: Iterable[Any] = zip(*columns, strict=True) if columns else repeat((), count)
        if cls is tuple or cls is list:
            return list(rows) if cls is tuple else list(map(list, rows))
        dicts: list[Any] = _dict_maker(len(names))(rows, *names)
        for name, part, column in zip(names, self.parts, columns, strict=True):
            if may_be_absent(part):
                for record, value in zip(dicts, column, strict=True):
                    if value is Absent:
                        del record[name]
        return dicts if cls is dict else [cls(**fields) for fields in dicts]


def dict_of(fields: dict[Any, Value]) -> Built:
    return Built(Form(dict, tuple(fields)), list(fields.values()))


@functools.cache
def _dict_maker(width: int) -> Any:
    """A dict display is twice as fast as `dict(zip(...))`. The source has no user's text in it."""
    keys, values = ("".join(f"{letter}{n}, " for n in range(width)) for letter in "kv")
    items = ", ".join(f"k{n}: v{n}" for n in range(width))
    return eval(f"lambda rows, {keys}: [{{{items}}} for ({values}) in rows]")


class Absent:
    """In place of a field that a dict lacks. A class, so that it is still itself after pickling."""


class Sometimes(Value):
    """`value` where `present` is true, and elsewhere `filler`, which is None or `Absent`."""

    def __init__(self, present: Column, value: Value, filler: Any) -> None:
        self.present, self.value, self.filler = present, value, filler

    @property
    def is_plain(self) -> bool:
        return self.value.is_plain

    def selected(self, selection: Selection) -> Value:
        present = selection.of(self.present)
        assert isinstance(present, Column)
        return Sometimes(present, selection.of(self.value), self.filler)

    def weight(self) -> int:
        return self.present.weight() + self.value.weight()

    def _listed(self, count: int, lists: Lists) -> list[Any]:
        pairs = zip(self.present.to_list(count), self.value.to_list(count, lists), strict=True)
        return [value if is_present else self.filler for is_present, value in pairs]


def may_be_absent(value: Value) -> bool:
    return isinstance(value, Sometimes) and value.filler is Absent
