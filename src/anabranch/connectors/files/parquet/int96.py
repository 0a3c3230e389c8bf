"""Read INT96 timestamps, which are Spark's default, without changing them.

pyarrow reads them either as nanoseconds, which wrap round outside the years 1677 to 2262, or as
microseconds, which drops nanoseconds. So they are read both ways, and each row gets the exact one.
"""

from typing import Any

from anabranch.connectors.arrow.library import pa, pc
from anabranch.connectors.arrow.nesting import leaves
from anabranch.connectors.arrow.records import Rows, Values, read_rows, to_values, zip_rows

_MOST_MICROSECONDS = 2**63 // 1000 - 1
_FAULT = "it has nanoseconds, and a time outside the years 1677 to 2262"


def has_int96(reader: Any) -> bool:
    return any(column.physical_type == "INT96" for column in reader.schema)


def exact_rows(nanoseconds: Any, microseconds: Any) -> Rows:
    """Give a batch's rows, from the two ways of reading it. The second needs only INT96 columns."""
    names = nanoseconds.column_names
    coarse = dict(zip(microseconds.column_names, microseconds.columns, strict=True))
    pairs = [(nanoseconds[name], coarse.get(name, nanoseconds[name])) for name in names]
    if not any(_has_far(coarse) for pair in pairs for _, coarse in _timestamps(*pair)):
        return read_rows(nanoseconds)
    return zip_rows(names, [_exact_values(*pair) for pair in pairs])


def _exact_values(nanoseconds: Any, microseconds: Any) -> Values:
    if not any(_has_far(coarse) for _, coarse in _timestamps(nanoseconds, microseconds)):
        return to_values(nanoseconds)
    if pa.types.is_timestamp(nanoseconds.type):
        return _flat_values(nanoseconds, microseconds)
    if len(nanoseconds) == 1:
        pairs = _timestamps(nanoseconds, microseconds)
        if any(pc.any(_has_nanoseconds(fine, coarse)).as_py() for fine, coarse in pairs):
            return Values([None], {0: _FAULT})
        return to_values(microseconds)
    middle = len(nanoseconds) // 2
    first = _exact_values(nanoseconds[:middle], microseconds[:middle])
    return first.followed_by(_exact_values(nanoseconds[middle:], microseconds[middle:]))


def _flat_values(nanoseconds: Any, microseconds: Any) -> Values:
    far = _is_far(microseconds)
    near_ones = to_values(pc.if_else(far, None, nanoseconds))
    far_ones = to_values(pc.if_else(far, microseconds, None))
    cut = pc.indices_nonzero(pc.and_(far, _has_nanoseconds(nanoseconds, microseconds)))
    pairs = zip(near_ones.values, far_ones.values, strict=True)
    values = [far_one if near_one is None else near_one for near_one, far_one in pairs]
    faults = dict.fromkeys(cut.to_pylist(), _FAULT) | near_ones.faults | far_ones.faults
    return Values(values, faults)


def _timestamps(nanoseconds: Any, microseconds: Any) -> list[tuple[Any, Any]]:
    if nanoseconds.type == microseconds.type:
        return []
    pairs = zip(leaves(nanoseconds), leaves(microseconds), strict=True)
    return [(fine, coarse) for (_, fine), (_, coarse) in pairs if fine.type != coarse.type]


def _has_far(microseconds: Any) -> bool:
    return bool(pc.any(_is_far(microseconds)).as_py())


def _is_far(microseconds: Any) -> Any:
    return pc.greater(pc.abs(microseconds.view(pa.int64())), _MOST_MICROSECONDS)


def _has_nanoseconds(nanoseconds: Any, microseconds: Any) -> Any:
    """This product wraps round just as the nanoseconds did."""
    product = pc.multiply(microseconds.view(pa.int64()), 1000)
    return pc.not_equal(product, nanoseconds.view(pa.int64()))
