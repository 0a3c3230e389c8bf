"""Random Arrow types, values of them, and ways to cut a list."""

import datetime
import struct
import uuid
import zoneinfo
from decimal import Decimal

import pandas as pd
import pyarrow as pa

UNITS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
INTEGERS = [getattr(pa, f"{sign}int{bits}")() for sign in ("", "u") for bits in (8, 16, 32, 64)]
SCALARS = [
    *(pa.null(), pa.bool_(), *INTEGERS, pa.float16(), pa.float32(), pa.float64()),
    *(pa.decimal32(7, 2), pa.decimal64(15, 0), pa.decimal128(38, 9), pa.decimal256(70, 20)),
    *(pa.string(), pa.large_string(), pa.string_view(), pa.json_(), pa.uuid(), pa.bool8()),
    *(pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3)),
    *(pa.date32(), pa.date64(), pa.time32("s"), pa.time32("ms"), pa.time64("us"), pa.time64("ns")),
    *(pa.timestamp(unit, zone) for unit in UNITS for zone in (None, "Europe/Oslo")),
    *map(pa.duration, UNITS),
    pa.dictionary(pa.int32(), pa.string()),
]
NOT_IN_PARQUET = [pa.month_day_nano_interval(), pa.run_end_encoded(pa.int32(), pa.int64())]


def random_type(rng, depth=2):
    shape = rng.choice(["scalar", "list", "struct", "map"]) if depth else "scalar"
    if shape == "scalar":
        return rng.choice(SCALARS)
    if shape == "struct":
        return pa.struct(
            [random_field(rng, name, depth - 1) for name in "xyz"[: rng.randint(1, 3)]]
        )
    item = random_field(rng, "value", depth - 1)
    if shape == "map":
        return pa.map_(rng.choice([pa.string(), pa.int32(), pa.date32()]), item)
    makers = [pa.list_, pa.large_list, pa.list_view, pa.large_list_view, lambda i: pa.list_(i, 2)]
    return rng.choice(makers)(item)


def random_field(rng, name, depth=2):
    kind = random_type(rng, depth)
    return pa.field(name, kind, nullable=kind == pa.null() or rng.random() < 0.8)


def random_value(rng, field):
    """Give a value as our reader gives it."""
    kind, types = field.type, pa.types
    if kind == pa.null() or (field.nullable and rng.random() < 0.2):
        return None
    if types.is_struct(kind):
        return {child.name: random_value(rng, child) for child in kind}
    if types.is_map(kind):
        pair = kind.key_field, kind.item_field
        return [tuple(random_value(rng, f) for f in pair) for _ in range(rng.randint(0, 3))]
    if types.is_run_end_encoded(kind):
        return rng.randint(0, 1)
    if kind.num_fields:
        size = kind.list_size if types.is_fixed_size_list(kind) else rng.randint(0, 3)
        return [random_value(rng, kind.field(0)) for _ in range(size)]
    return _temporal(rng, kind) if types.is_temporal(kind) else _simple(rng, kind)


def _simple(rng, kind):
    types = pa.types
    if kind in (pa.bool_(), pa.bool8()):
        return rng.random() < 0.5
    if types.is_integer(kind):
        low = -(2 ** (kind.bit_width - 1)) if types.is_signed_integer(kind) else 0
        high = low + 2**kind.bit_width - 1
        return rng.choice([low, high, 0, rng.randint(low, high)])
    if types.is_floating(kind):
        code = {16: "e", 32: "f", 64: "d"}[kind.bit_width]
        (value,) = struct.unpack(code, rng.randbytes(kind.bit_width // 8))
        return value if value == value else float("inf")
    if types.is_decimal(kind):
        digits = rng.randrange(10 ** rng.randint(1, kind.precision))
        return Decimal(f"{rng.choice('+-')}{digits}E-{kind.scale}")
    if kind == pa.uuid():
        return uuid.UUID(bytes=rng.randbytes(16))
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(3)):
        return rng.randbytes(3 if kind == pa.binary(3) else rng.randint(0, 20))
    text = "".join(rng.choices("a é😀\0", k=rng.randint(0, 15)))
    return f"[{len(text)}]" if kind == pa.json_() else text


def _temporal(rng, kind):
    if pa.types.is_interval(kind):
        return pa.MonthDayNano([rng.randint(-9, 9) for _ in range(3)])
    if pa.types.is_date(kind):
        return datetime.date.fromordinal(rng.randint(1, datetime.date.max.toordinal()))
    step = UNITS[kind.unit]
    if pa.types.is_time(kind):
        step = max(step, 1000)
        since = datetime.timedelta(microseconds=rng.randrange(0, 86_400 * 10**9, step) // 1000)
        return (datetime.datetime.min + since).time()
    if kind.unit == "ns":
        count = rng.randint(-(2**62), 2**62)
        return (
            pd.Timedelta(count) if pa.types.is_duration(kind) else pd.Timestamp(count, tz=kind.tz)
        )
    since = datetime.timedelta(microseconds=rng.randrange(0, 250 * 10**18, step) // 1000)
    if pa.types.is_duration(kind):
        return since
    moment = datetime.datetime(1970, 1, 1) + since
    if kind.tz is None:
        return moment
    return moment.replace(tzinfo=datetime.UTC).astimezone(zoneinfo.ZoneInfo(kind.tz))


MIXTURES = [
    [1, -7, 2.5],
    [1, 2**60, 2.5],
    [3, 2**62, Decimal("1.25"), Decimal("1E+3"), Decimal("0.0001")],
    [Decimal("12345678901234567.89"), Decimal(1) / 3, 0.5],
    [1, True, "a"],
    ["a", b"a"],
    [datetime.datetime(2026, 1, 1), pd.Timestamp(123), pd.Timestamp("2026-01-01")],
    [datetime.datetime(9999, 1, 1), pd.Timestamp(123), datetime.datetime(2026, 1, 1)],
    [pd.Timestamp(5, tz="Asia/Tokyo"), datetime.datetime(2026, 1, 1, tzinfo=datetime.UTC)],
    [datetime.date(2026, 1, 1), datetime.datetime(2026, 1, 1), pd.Timestamp(0, tz="UTC")],
    [datetime.timedelta(1), pd.Timedelta(7)],
    [{}, {"x": 1}, {"y": "a"}, {"x": 0.5, "z": [1]}],
    [[], [None], [1], [2.5, 1]],
    [1, 2, object],
]


def mixed_records(rng, count):
    """Give records whose types grow as they go on, and sometimes conflict."""
    wrappers = [lambda v: v, lambda v: v, lambda v: [v], lambda v: {"in": v}]
    columns = {name: (rng.choice(MIXTURES), rng.choice(wrappers)) for name in "ab"}
    return [
        {"n": n}
        | {
            name: wrap(rng.choice([None, *values]))
            for name, (values, wrap) in columns.items()
            if rng.random() < 0.6
        }
        for n in range(count)
    ]


def cut(rng, records):
    ends = sorted(rng.sample(range(1, len(records)), rng.randint(0, len(records) - 1)))
    return [records[a:b] for a, b in zip([0, *ends], [*ends, len(records)], strict=True)]


def without_nulls(value):
    """A missing field is read back as None, so leave both out before comparing."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value
