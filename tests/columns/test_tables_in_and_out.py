"""`ab.stream(table)`, `to_arrow`, the Arrow C stream, and `map_batches(format=)`."""

import json
from datetime import date
from decimal import Decimal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import anabranch as ab
from anabranch import engines, sinks
from anabranch.testing import Simulator

ROWS = [{"id": 1, "name": "a", "price": 1.5}, {"id": 2, "name": None, "price": None}]
MAKERS = {
    "Table": pa.Table.from_pylist,
    "RecordBatch": pa.RecordBatch.from_pylist,
    "pandas": pd.DataFrame,
    "pandas with an index": lambda rows: pd.DataFrame(rows).set_index("id"),
    "pandas after a filter": lambda rows: pd.DataFrame([*rows, rows[0]], index=[5, 9, 2])[:2],
    "Polars": pl.DataFrame,
    "lazy Polars": pl.LazyFrame,
    "DuckDB": lambda rows: duckdb.from_arrow(pa.Table.from_pylist(rows)),
}


@pytest.fixture(params=["0", "always"])
def on_and_off(request, monkeypatch):
    monkeypatch.setenv("ANABRANCH_COLUMNS", request.param)


@pytest.mark.usefixtures("on_and_off")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_table_gives_its_rows(make):
    assert ab.stream(make(ROWS)).to_list() == ROWS


def test_a_frame_that_arrow_cannot_hold_is_refused_with_advice():
    with pytest.raises(ab.UsageError, match="to_dict"):
        ab.stream(pd.DataFrame({"mixed": [1, "a"]}))


def test_a_reader_of_batches_stays_an_iterable_of_batches():
    (batch,) = ab.stream(pa.Table.from_pylist(ROWS).to_reader()).to_list()
    assert batch.to_pylist() == ROWS


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["local", "live"])
def test_a_table_reaches_other_processes(engine):
    frame = pl.DataFrame({"n": range(5000), "text": [f"a long text {n}" for n in range(5000)]})
    with Simulator(0) as cluster:
        rows = ab.stream(frame).with_engine(
            engines.Live(cluster=cluster) if engine == "live" else engine
        )
        assert sorted(rows.to_list(), key=lambda row: row["n"]) == frame.to_dicts()


def test_nothing_is_copied_on_the_way_through():
    table = pa.table({"n": range(100), "text": list(map(str, range(100)))})
    result = ab.stream(table).map(lambda r: {**r, "twice": 2 * r["n"]}).to_arrow()
    for name in table.column_names:
        assert (
            result[name].chunk(0).buffers()[-1].address
            == table[name].chunk(0).buffers()[-1].address
        )


@pytest.mark.usefixtures("on_and_off")
def test_other_libraries_read_a_stream():
    rows = ab.stream(pa.Table.from_pylist(ROWS)).filter(lambda r: r["id"] > 0)
    assert pa.table(rows).to_pylist() == pl.DataFrame(rows).to_dicts() == ROWS
    assert pd.DataFrame.from_arrow(rows)["id"].tolist() == [1, 2]
    assert duckdb.sql("select sum(id) from rows").fetchall() == [(3,)]


@pytest.mark.usefixtures("on_and_off")
def test_to_arrow_names_and_types_its_columns():
    rows = ab.stream(pa.Table.from_pylist(ROWS))
    pairs = rows.map(lambda r: (r["id"], Decimal(r["id"]) * Decimal("0.25")))
    assert pairs.to_arrow().schema == pa.schema(
        {"column_0": pa.int64(), "column_1": pa.decimal128(2, 2)}
    )
    assert pairs.to_arrow(["a", "b"]).column_names == ["a", "b"]
    schema = pa.schema({"a": pa.int8(), "b": pa.decimal128(9, 4)})
    assert pairs.to_arrow(schema=schema).schema == schema
    assert rows.map(lambda r: date(2024, 1, r["id"])).to_arrow().column_names == ["item"]
    assert rows.filter(lambda r: False).to_arrow(schema=schema) == schema.empty_table()
    with pytest.raises(ab.WriteError, match="The record"):
        rows.map(lambda r: {"a": r["name"] or 5}).to_arrow()


DOUBLING = {
    "arrow": lambda table: table.append_column("twice", pc.multiply(table["n"], 2)),
    "numpy": lambda arrays: arrays | {"twice": arrays["n"] * 2},
    "pandas": lambda frame: frame.assign(twice=frame["n"] * 2),
    "polars": lambda frame: frame.with_columns(twice=pl.col("n") * 2),
}


@pytest.mark.usefixtures("on_and_off")
@pytest.mark.parametrize("source", [list, pa.Table.from_pylist])
@pytest.mark.parametrize("name", DOUBLING)
def test_map_batches_in_each_format(name, source):
    rows = ab.stream(source([{"n": n} for n in range(10)]), partitions=2)
    doubled = rows.map_batches(DOUBLING[name], format=name, size=3).filter(lambda r: r["twice"] > 2)
    assert doubled.to_list() == [{"n": n, "twice": 2 * n} for n in range(2, 10)]


@pytest.mark.usefixtures("on_and_off")
def test_tables_have_the_given_size_even_after_a_filter():
    odd = ab.stream(pa.table({"n": range(150_000)}), partitions=1).filter(lambda r: r["n"] % 2)
    assert odd.map_batches(lambda table: [len(table)], format="arrow").to_list() == [65_536, 9464]


def test_map_batches_diverts_the_record_that_fails_in_a_table(tmp_path):
    def inverse(table):
        return {"inverse": pc.divide_checked(1.0, table["n"])}

    divert = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
    rows = ab.stream(pa.table({"n": [1, 2, 0, 4]})).map_batches(
        inverse, format="arrow", on_error=divert
    )
    assert [row["inverse"] for row in rows] == [1, 0.5, 0.25]
    assert json.loads((tmp_path / "bad.jsonl").read_text())["record"] == {"n": 0}


def test_a_wrong_format_or_result_is_refused():
    with pytest.raises(ab.UsageError, match="format must be"):
        ab.stream(ROWS).map_batches(list, format="torch")
    with pytest.raises(ab.UsageError, match="must return a table"):
        ab.stream(ROWS).map_batches(len, format="arrow").to_list()


@pytest.mark.usefixtures("on_and_off")
def test_to_arrow_takes_rows_and_other_values_together():
    mixed = ab.stream(pa.table({"n": [0, 1]})).map(lambda r: r["n"] or r)
    assert mixed.to_arrow().to_pylist() == [{"n": 0, "item": None}, {"n": None, "item": 1}]
