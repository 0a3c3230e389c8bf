"""Numbers and dates from text. What Arrow refuses goes to Python, which accepts more.

The checks here are for the few forms that Arrow accepts and Python refuses or reads differently.
"""

import datetime
import decimal
from collections.abc import Callable
from functools import partial
from typing import Any

from anabranch.columns.kernels.operands import Arguments, Kernels, all_bytes
from anabranch.columns.library import pa, pc
from anabranch.columns.making import MOST_DIGITS, from_arrow
from anabranch.columns.values import Column, Kind, Value

_DATETIME = r"^\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?$"


def _parsed(parse: Callable[[Any], Any], arguments: Arguments) -> Value | None:
    match arguments:
        case [Column(kind=Kind.TEXT) as column]:
            array = parse(column.array)
            return None if array is None else from_arrow(array)
    return None


def _integers(strings: Any) -> Any:
    data = all_bytes(strings)
    return None if b"x" in data or b"X" in data else strings.cast(pa.int64())  # hexadecimal


def _floats(strings: Any) -> Any:
    numbers = strings.cast(pa.float64())
    has_two_signs = b"+" in (data := all_bytes(strings)) and b"+-" in data
    return None if has_two_signs or pc.is_finite(numbers).false_count else numbers


def _decimals(strings: Any) -> Any:
    """All must have as many digits after the point as the first."""
    first = next(iter(strings[:64].drop_null().to_pylist()), "")
    if (scale := len(first.partition(".")[2])) >= MOST_DIGITS:
        return None
    fraction = rf"\.\d{{{scale}}}" if scale else ""
    if pc.match_substring_regex(
        strings, rf"^-?\d{{1,{MOST_DIGITS - scale}}}{fraction}$"
    ).false_count:
        return None
    if b"-0" in all_bytes(strings) and pc.match_substring_regex(strings, r"^-[0.]*$").true_count:
        return None
    return strings.cast(pa.decimal128(MOST_DIGITS, scale))


def _dates(strings: Any) -> Any:
    return strings.cast(pa.date32())


def _datetimes(strings: Any) -> Any:
    is_usual = not pc.match_substring_regex(strings, _DATETIME).false_count
    return strings.cast(pa.timestamp("us")) if is_usual else None


KERNELS: Kernels = {
    int: partial(_parsed, _integers),
    float: partial(_parsed, _floats),
    decimal.Decimal: partial(_parsed, _decimals),
    datetime.date.fromisoformat: partial(_parsed, _dates),
    datetime.datetime.fromisoformat: partial(_parsed, _datetimes),
}
