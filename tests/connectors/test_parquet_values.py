"""A value is kept exactly, or refused with its column and record."""

import collections
import dataclasses
import datetime as dt
import os
import pickle
import random
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_values import (
    NOT_IN_PARQUET,
    SCALARS,
    cut,
    mixed_records,
    random_field,
    random_value,
    without_nulls,
)

import anabranch as ab
from anabranch import sinks
from anabranch.connectors.arrow import TableBuilder, to_records

Address = dataclasses.make_dataclass("Address", ["city"])
Point = collections.namedtuple("Point", "x y")
NOON = dt.datetime(2026, 1, 1, 12)
TICK = pd.Timestamp("2026-01-01 00:00:00.000000123")


def write(records, path, **options):
    ab.stream(records, partitions=1).with_engine("inline").write(sinks.parquet(path, **options))


def read(path, **options):
    return ab.read_parquet(path, **options).with_engine("inline").to_list()


def schema_of(kind):
    return None if kind is None else pa.schema({"v": kind})


def write_in_pieces(sink, tasks):
    """Each task is a list of batches."""
    ticket = sink.begin()
    try:
        writers = [sink.writer(ticket) for _ in tasks]
        try:
            for writer, batches in zip(writers, tasks, strict=True):
                for batch in batches:
                    writer.write(batch)
            sink.commit(ticket, [writer.close() for writer in writers])
        finally:
            for writer in writers:
                writer.abandon()
    finally:
        sink.end(ticket)


@pytest.mark.parametrize("kind", SCALARS + NOT_IN_PARQUET, ids=str)
def test_every_type_goes_to_arrow_and_back(kind):
    rng, field = random.Random(0), pa.field("v", kind)
    records = [{"v": random_value(rng, field)} for _ in range(30)]
    table = TableBuilder(schema=pa.schema([field])).convert(records)
    table.validate(full=True)
    assert table.schema.types == [kind]
    assert table.to_pylist() == to_records(table) == records


@pytest.mark.slow
def test_random_nested_types_go_to_parquet_and_back(tmp_path):
    for seed in range(int(os.environ.get("PARQUET_SEEDS", "100"))):
        rng = random.Random(seed)
        schema = pa.schema([random_field(rng, name) for name in "ab"])
        records = [{f.name: random_value(rng, f) for f in schema} for _ in range(8)]
        typed, inferred = tmp_path / f"{seed}.parquet", tmp_path / f"{seed}-copy.parquet"
        write_in_pieces(sinks.parquet(typed, schema=schema), [cut(rng, records)])
        assert pq.ParquetFile(typed).read().to_pylist() == records, schema
        found = read(typed)
        assert found == records, schema
        if "uint64" not in str(schema):  # which is never inferred
            write_in_pieces(sinks.parquet(inferred), [[batch] for batch in cut(rng, found)])
            assert read(inferred) == records, schema


@pytest.mark.slow
def test_the_output_does_not_depend_on_partitions_or_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("anabranch.connectors.files.parquet.sink.ROW_GROUP", 40)
    kept = 0
    for seed in range(int(os.environ.get("PARQUET_SEEDS", "50"))):
        rng = random.Random(seed)
        records, results = mixed_records(rng, 6), []
        ways = [[[records]], [[[r]] for r in records], cut(rng, cut(rng, records))]
        for number, tasks in enumerate(ways):
            path = tmp_path / f"{seed}-{number}"
            try:
                write_in_pieces(sinks.parquet(path), tasks)
            except ab.WriteError:
                results.append(None)
            else:
                results.append(pq.read_table(path))
        assert results[0] == results[1] == results[2], records
        if results[0] is not None:
            kept += 1
            assert without_nulls(results[0].to_pylist()) == without_nulls(records)
    assert 10 < kept < seed


@pytest.mark.parametrize(
    ("values", "kind", "expected"),
    [
        ([TICK, NOON], None, [TICK, NOON]),
        ([pd.Timedelta(1)], None, [pd.Timedelta(1)]),
        ([pd.NaT, NOON, pd.NA], None, [None, NOON, None]),
        ([2**63 - 1, Decimal("0.5")], None, [2**63 - 1, Decimal("0.5")]),
        ([Address("Oslo"), {"city": "Rome"}], None, [{"city": "Oslo"}, {"city": "Rome"}]),
        ([[(1, 2)], {(3, 4)}], None, [[[1, 2]], [[3, 4]]]),
        ([np.array([1, 2], "int8"), [0.5]], None, [[1, 2], [0.5]]),
        ([np.array([1, 2]), None, np.array([3])], pa.list_(pa.int8()), [[1, 2], None, [3]]),
        ([np.float32(0.5), np.int8(1), 2], None, [0.5, 1, 2]),
        ([np.datetime64(1, "s"), np.datetime64(1, "ns")], None, [*map(pd.Timestamp, (10**9, 1))]),
        ([{"a": 1}, [("b", 2)], {}], pa.map_("string", "int8"), [[("a", 1)], [("b", 2)], []]),
        ([Point(1, 2)], pa.struct({"x": "int8", "y": "int8"}), [{"x": 1, "y": 2}]),
        (["2026-01-01T12:00:00", NOON], pa.timestamp("ms"), [NOON, NOON]),
        (["7", 8.0, Decimal(9)], pa.int8(), [7, 8, 9]),
        ([19.99, 3, "0.5"], pa.decimal128(4, 2), [Decimal("19.99"), 3, Decimal("0.5")]),
        ([10**30], pa.decimal128(38, 0), [10**30]),
        ([Decimal("1.5"), Decimal("2.25"), 3], pa.string(), ["1.5", "2.25", "3"]),
        ([uuid.UUID(int=1)], pa.string(), [str(uuid.UUID(int=1))]),
        ([0.1], pa.float32(), [float(np.float32(0.1))]),
    ],
)
def test_a_value_is_kept(tmp_path, values, kind, expected):
    write([{"v": value} for value in values], tmp_path / "o", schema=schema_of(kind))
    assert pq.read_table(tmp_path / "o")["v"].to_pylist() == expected


@pytest.mark.parametrize(
    ("value", "kind"),
    [
        (2**63, None),
        (Decimal("NaN"), None),
        (dt.time(1, tzinfo=dt.UTC), None),
        (dt.timedelta.max, None),
        ("\ud800", None),
        ({1: 2}, None),
        ([1, "a"], None),
        ([2**53 + 1, 0.5], None),
        (1j, None),
        (TICK, pa.timestamp("us")),
        (dt.datetime(9999, 1, 1), pa.timestamp("ns")),
        (NOON, pa.date32()),
        (NOON, pa.time64("us")),
        (NOON, pa.timestamp("us", "UTC")),
        (NOON.replace(tzinfo=dt.UTC), pa.timestamp("us")),
        (dt.time(1, 1, 1, 1), pa.time32("ms")),
        (2, pa.bool_()),
        (-1, pa.uint64()),
        (1.5, pa.int64()),
        (2**24 + 1, pa.float32()),
        (1e300, pa.float32()),
        ("1e300", pa.float32()),
        ("1e999", pa.float64()),
        (str(2**53 + 1), pa.float64()),
        (19.999, pa.decimal128(5, 2)),
        (Decimal("1E+40"), pa.decimal128(38, 0)),
        (Decimal("12345678901234567.89"), pa.float64()),
        ([1], pa.list_(pa.int8(), 2)),
        ([None], pa.list_(pa.field("item", pa.int8(), nullable=False))),
        ({None: 1}, pa.map_("string", "int8")),
        ("ab", pa.list_(pa.string())),
        ({"x": 1, "y": 2}, pa.struct({"x": "int8"})),
    ],
    ids=ascii,
)
def test_a_value_that_would_change_is_refused_or_diverted(tmp_path, value, kind):
    records = [{"v": None}, {"v": value}, {"v": None}]
    with pytest.raises(ab.BadRecordError, match="column 'v") as caught:
        write(records, tmp_path / "o", schema=schema_of(kind))
    assert repr(records[1]) in str(caught.value)
    divert = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
    write(records, tmp_path / "o", schema=schema_of(kind), on_error=divert)
    assert read(tmp_path / "o") == [{"v": None}] * 2
    assert ab.read_jsonl(tmp_path / "bad.jsonl").count() == 1


def test_odd_rows_are_refused(tmp_path):
    (circle := []).append(circle)
    needed = pa.schema([pa.field("v", pa.int8(), nullable=False)])
    for record, schema in [({"v": circle}, None), ({1: 1, "1": 2}, None), ({}, needed)]:
        with pytest.raises(ab.BadRecordError):
            write([record], tmp_path / "o", schema=schema)
    for records in ([{}, {}], [{"v": {}}]):
        with pytest.raises(ab.WriteError, match="fields"):
            write(records, tmp_path / "o")
    with pytest.raises(ab.WriteError, match="Parquet cannot hold"):
        sinks.parquet(tmp_path / "o", schema=schema_of(NOT_IN_PARQUET[0]))
    write_in_pieces(sinks.parquet(tmp_path / "o"), [[[{}], [{}]], [[{"v": 1}]]])
    assert read(tmp_path / "o") == [{"v": None}, {"v": None}, {"v": 1}]


@pytest.mark.parametrize("partitions", [1, 2, 4])
@pytest.mark.parametrize("first", ["text", 2**60, Decimal("0.1")])
def test_a_conflict_names_its_record_and_is_not_diverted(tmp_path, partitions, first):
    records = [{"v": first}, {"v": None}, {"v": None}, {"v": 0.5}]
    sink = sinks.parquet(tmp_path / "o", on_error=ab.divert(sinks.jsonl(tmp_path / "bad.jsonl")))
    with pytest.raises(ab.WriteError, match=r"column 'v'.*\nThe record: {'v': 0.5}"):
        ab.stream(records, partitions=partitions).with_engine("inline").write(sink)


def test_a_map_that_was_read_is_written_as_a_map(tmp_path):
    kind = pa.list_(pa.map_("string", "string"))
    pq.write_table(pa.table({"v": pa.array([[[]], [[("a", "b")]]], kind)}), tmp_path / "in")
    write(pickle.loads(pickle.dumps(read(tmp_path / "in"))), tmp_path / "out")
    assert pq.read_table(tmp_path / "out") == pq.read_table(tmp_path / "in")


def test_to_pandas_does_not_round_whole_numbers():
    records = [{"id": 2**60 + 1, "small": 1, "far": 1e300}, {"id": None, "small": None, "far": 1}]
    frame = ab.stream(records).with_engine("inline").to_pandas()
    assert frame["id"].tolist() == [2**60 + 1, None]
    assert [dtype.kind for dtype in frame.dtypes] == ["O", "f", "f"]
