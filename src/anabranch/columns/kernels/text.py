"""Methods of strings, and making strings. Letter case beyond ASCII is left to Python."""

import operator
from functools import partial
from typing import Any

from anabranch.columns.functions import expressions as e
from anabranch.columns.kernels.operands import Arguments, Kernels, all_bytes, mended, texts
from anabranch.columns.library import integer, least_and_greatest, pa, pc, string
from anabranch.columns.values import TUPLE, Built, Column, Kind, Same, Value

SPACES = "".join(filter(str.isspace, map(chr, range(0x3001))))
"""What `str.strip` takes off."""
_FAR = 2**31 - 1


def _with_constants(arguments: Arguments, *classes: type) -> list[Any] | None:
    """Give an array of text and the constants after it, if those are of these classes."""
    first, *rest = arguments
    constants = [argument.value for argument in rest if isinstance(argument, Same)]
    if len(constants) < len(rest) or tuple(map(type, constants)) != classes:
        return None
    is_text = isinstance(first, Column) and first.kind is Kind.TEXT
    return [texts(first), *constants] if is_text else None


def _by_ascii(method: str, name: str, kind: Kind, arguments: Arguments) -> Value | None:
    if (given := _with_constants(arguments)) is None:
        return None
    result = Column(kind, getattr(pc, name)(given[0]))
    if all_bytes(given[0]).isascii():
        return result
    return mended(result, pc.invert(pc.string_is_ascii(given[0])), e.Method(method), arguments)


def _stripped(name: str, arguments: Arguments) -> Value | None:
    given = _with_constants([*arguments, Same(SPACES)][:2], str) if len(arguments) <= 2 else None
    if given is None:
        return None
    strings, characters = given
    data = all_bytes(strings)
    if data.isascii():
        present = "".join(one for one in characters if one.isascii() and ord(one) in data)
        trim = getattr(pc, f"ascii_{name}")
        return Column(Kind.TEXT, trim(strings, present)) if present else arguments[0]
    return Column(Kind.TEXT, getattr(pc, f"utf8_{name}")(strings, characters))


def _with_pattern(name: str, kind: Kind, count: int, arguments: Arguments) -> Value | None:
    given = _with_constants(arguments, *[str] * count)
    return Column(kind, getattr(pc, name)(*given)) if given and given[1] else None


def _length(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.TEXT) as column]:
            return Column(Kind.INT, pc.utf8_length(column.array).cast(pa.int64()))
        case [Column(kind=Kind.WORDS) as column]:
            return Column(Kind.INT, pc.list_value_length(column.array).cast(pa.int64()))
    return None


def _item(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.TEXT) as column, Same(value=slice(step=None) as cut)]:
            start, stop = (
                0 if cut.start is None else cut.start,
                _FAR if cut.stop is None else cut.stop,
            )
            if type(start) is type(stop) is int and 0 <= start <= stop <= _FAR:
                return column.with_array(pc.utf8_slice_codeunits(column.array, start, stop))
        case [Column(kind=Kind.WORDS) as column, Same(value=index)] if type(index) is int:
            return _word(column.array, index)
    return None


def _word(lists: Any, index: int) -> Value | None:
    fewest, _ = least_and_greatest(pc.list_value_length(lists))
    if lists.null_count or not -fewest <= index < fewest:
        return None
    edges = lists.offsets[:-1] if index >= 0 else lists.offsets[1:]
    return Column(Kind.TEXT, lists.values.take(pc.add(edges, integer(index))))


def _unpacked(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.WORDS) as column, Same(value=count)]:
            lengths = least_and_greatest(pc.list_value_length(column.array))
            words = [_word(column.array, index) for index in range(count)]
            if lengths == (count, count) and all(words):
                return Built(TUPLE, list(filter(None, words)))
    return None


def _joined(arguments: Arguments) -> Value | None:
    parts = list(map(texts, arguments))
    if any(part is None for part in parts):
        return None
    return Column(Kind.TEXT, pc.binary_join_element_wise(*parts, string("")))


def _shown(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.TEXT) as column]:
            return column
        case [Column(kind=Kind.INT | Kind.DATE) as column]:
            return Column(Kind.TEXT, column.array.cast(pa.string()))
    return None


KERNELS: Kernels = {
    **{
        e.Method(method): partial(_by_ascii, method, f"ascii_{method}", Kind.TEXT)
        for method in ("lower", "upper", "title", "capitalize")
    },
    **{
        e.Method(f"is{test}"): partial(_by_ascii, f"is{test}", f"ascii_is_{name}", Kind.BOOL)
        for test, name in [("digit", "decimal"), ("alpha", "alpha"), ("alnum", "alnum")]
    },
    e.Method("strip"): partial(_stripped, "trim"),
    e.Method("lstrip"): partial(_stripped, "ltrim"),
    e.Method("rstrip"): partial(_stripped, "rtrim"),
    e.Method("startswith"): partial(_with_pattern, "starts_with", Kind.BOOL, 1),
    e.Method("endswith"): partial(_with_pattern, "ends_with", Kind.BOOL, 1),
    e.Method("split"): partial(_with_pattern, "split_pattern", Kind.WORDS, 1),
    e.Method("replace"): partial(_with_pattern, "replace_substring", Kind.TEXT, 2),
    len: _length,
    operator.getitem: _item,
    e.unpacked: _unpacked,
    operator.add: _joined,
    e.joined_text: _joined,
    str: _shown,
    format: _shown,
}
