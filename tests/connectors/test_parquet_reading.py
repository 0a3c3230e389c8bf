"""Folders whose schema grows, empty outputs, and values that Python cannot hold."""

import datetime as dt

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anabranch as ab
from anabranch import engines, sinks


def read(path, **options):
    return ab.read_parquet(path, **options).with_engine("inline").to_list()


def write(records, path, **options):
    ab.stream(records).with_engine("inline").write(sinks.parquet(path, **options))


@pytest.fixture
def grown(tmp_path):
    (folder := tmp_path / "in").mkdir()
    pq.write_table(pa.table({"id": [1]}), folder / "a.parquet")
    pq.write_table(pa.table({"id": [2.5], "tip": [5]}), folder / "b.parquet")
    return folder


def test_a_column_may_be_in_only_some_files(grown):
    assert read(grown) == [{"id": 1}, {"id": 2.5, "tip": 5}]
    assert read(grown, columns=["tip"]) == [{"tip": None}, {"tip": 5}]
    assert [list(row) for row in read(grown, columns=["tip", "id"])] == [["tip", "id"]] * 2
    with pytest.raises(ab.ReadError, match=r"no column 'top' in any file.*\['id', 'tip'\]"):
        read(grown, columns=["top"])


def test_a_live_job_looks_for_a_column_in_all_its_paths(grown):
    paths, live = sorted(grown.iterdir()), engines.Live(hosts=0)
    tips = ab.read_parquet(paths, columns=["tip"]).with_engine(live)
    assert tips.to_list() == [{"tip": None}, {"tip": 5}]
    with pytest.raises(ab.ReadError, match="no column 'top'"):
        ab.read_parquet(paths, columns=["top"]).with_engine(live).to_list()


def test_odd_column_names(tmp_path):
    table = pa.table([[{"b": 1}], [2], [3], [4]], names=["a", "a.b", "twice", "twice"])
    pq.write_table(table, path := tmp_path / "in.parquet")
    assert read(path, columns=["a.b"]) == [{"a.b": 2}]
    with pytest.raises(ab.ReadError, match="in.parquet: Two columns are named 'twice'"):
        read(path)


@pytest.mark.parametrize("name", ["out/", "out.parquet"])
def test_an_empty_output_keeps_its_schema(tmp_path, name):
    schema, path = pa.schema({"id": "int32", "tags": pa.list_(pa.string())}), tmp_path / name
    write([], path, schema=schema)
    assert pq.read_table(path).schema == schema
    write([], path, columns=["id"], overwrite=True)
    assert pq.read_table(path).column_names == ["id"]
    write([], path, overwrite=True)
    assert read(path) == read(path, columns=["id"]) == []


@pytest.mark.parametrize("records", [[], [{"id": object}]])
def test_an_empty_folder_does_not_hide_the_columns_of_others(tmp_path, records):
    table, divert = tmp_path / "t", ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
    write(records, table / "day=1", on_error=divert)
    assert read(table) == read(table / "day=1") == read(table / "day=1/*.parquet") == []
    write([{"id": 7}], table / "day=2")
    assert read(table) == [{"day": "2", "id": 7}]
    assert pd.read_parquet(table)["id"].tolist() == [7]
    assert duckdb.sql(f"select id from '{table}/*/*.parquet'").fetchall() == [(7,)]
    write([{"id": 6}], table / "day=1", overwrite=True)
    assert [row["id"] for row in read(table)] == [6, 7]
    with pytest.raises(ab.ReadError):
        read(table / "day=3")


def test_an_empty_folder_does_not_excuse_a_wrong_path(tmp_path):
    write([], tmp_path / "t/day=1")
    write([{"id": 7}], tmp_path / "t/day=2")
    assert read([tmp_path / "t/day=1", tmp_path / "t/day=2"]) == [{"id": 7}]
    with pytest.raises(ab.ReadError, match="matches no file"):
        read(tmp_path / "t/month=*")
    (tmp_path / "t/day=1/link").symlink_to("nowhere")
    with pytest.raises(ab.ReadError, match="link to nothing"):
        read(tmp_path / "t/day=1")


def test_an_empty_file_without_columns_is_warned_of(tmp_path, caplog):
    write([], tmp_path / "out.parquet")
    assert "out.parquet has no records" in caplog.text


@pytest.mark.parametrize(
    "column",
    [
        pa.array([0, 2**62, 0], pa.timestamp("us")),
        pa.array([0, -(2**63), 0], pa.timestamp("ns")),
        pa.array([[0], [2**30], [0]], pa.list_(pa.date32())),
        pa.array([0, 123, 0], pa.time64("ns")),
        pa.array([0, 2**62, 0], pa.duration("s")),
        pa.array([b"a", b"\xff", b"a"]).view(pa.string()),
    ],
    ids=lambda column: str(column.type),
)
def test_a_value_that_python_cannot_hold_is_named_or_diverted(tmp_path, column):
    path, bad = tmp_path / "in.parquet", tmp_path / "bad.jsonl"
    pq.write_table(pa.table({"n": range(6), "v": pa.concat_arrays([column] * 2)}), path, 4)
    with pytest.raises(ab.ReadError, match="in.parquet, row 2: The column 'v'"):
        read(path)
    rows = read(path, block_size=1, on_error=ab.divert(sinks.jsonl(bad)))
    assert rows == [{"n": n, "v": column[0].as_py()} for n in (0, 2, 3, 5)]
    found = [(entry["file"], entry["line"], entry["record"]) for entry in ab.read_jsonl(bad)]
    assert found == [(str(path), 2, "{'n': 1}"), (str(path), 5, "{'n': 4}")]
    assert len(read(path, columns=["n"])) == 6


def test_int96_keeps_far_years_and_nanoseconds(tmp_path):
    far = [
        dt.datetime(9999, 12, 31, 0, 0, 0, 1),
        None,
        dt.datetime(2026, 1, 1),
        dt.datetime(1500, 6, 1),
    ]
    ticks = [pd.Timestamp(n) for n in range(4)]
    table = pa.table(
        {
            "far": far,
            "nested": [{"all": [t, t]} for t in far],
            "tick": pa.array(range(4), "timestamp[ns]"),
        }
    )
    pq.write_table(table, path := tmp_path / "in.parquet", use_deprecated_int96_timestamps=True)
    assert read(path) == [
        {"far": t, "nested": {"all": [t, t]}, "tick": tick}
        for t, tick in zip(far, ticks, strict=True)
    ]


def test_int96_that_fits_neither_unit_is_an_error(tmp_path):
    table = pa.table({"t": pa.array([1, 2], pa.timestamp("ns")), "far": [dt.datetime.max] * 2})
    both = pa.table({"s": table.to_struct_array()})
    pq.write_table(both, path := tmp_path / "in.parquet", use_deprecated_int96_timestamps=True)
    with pytest.raises(ab.ReadError, match="row 1: The column 's' .* nanoseconds"):
        read(path)
