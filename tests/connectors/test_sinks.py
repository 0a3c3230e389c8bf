"""An output appears whole or not at all, and holds what was written."""

import collections
import csv
import dataclasses
import datetime
import gzip
import json
from decimal import Decimal

import numpy
import pyarrow
import pyarrow.parquet
import pytest

import anabranch as ab
from anabranch import sinks

pytestmark = pytest.mark.usefixtures("inline")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize("name", ["out.txt", "out"])
def test_an_output_is_replaced_only_when_asked_and_only_on_success(tmp_path, name):
    path = tmp_path / "deep" / name
    ab.stream("abcde").write(sinks.text(path))
    with pytest.raises(ab.OutputExistsError, match="overwrite=True"):
        ab.stream("x").peek(pytest.fail).write(sinks.text(path))
    with pytest.raises(ValueError, match="invalid literal"):
        ab.stream("1x").map(int).write(sinks.text(path, overwrite=True))
    assert ab.read_text(path).to_list() == list("abcde")
    ab.read_text(path).limit(2).map(str.upper).write(sinks.text(path, overwrite=True))
    assert ab.read_text(path).to_list() == ["A", "B"]
    assert names(path.parent) == [name]


def test_an_output_that_appears_meanwhile_is_not_replaced(tmp_path):
    path = tmp_path / "out.txt"
    with pytest.raises(ab.OutputExistsError):
        ab.stream("a").peek(lambda _: path.write_text("theirs")).write(sinks.text(path))
    assert path.read_text() == "theirs"


def test_diverts_to_one_path_share_it_but_not_with_the_output(tmp_path):
    def sink():
        return sinks.jsonl(tmp_path / "bad.jsonl", overwrite=True)

    numbers = ab.stream("x01").map(int, on_error=ab.divert(sink()))
    numbers = numbers.map(lambda n: 1 // n, on_error=ab.divert(sink()))
    assert numbers.to_list() == [1]
    with pytest.raises(ab.UsageError, match="twice"):
        numbers.write(sink())
    assert [entry["record"] for entry in ab.read_jsonl(tmp_path / "bad.jsonl")] == ["x", 0]


def test_one_column_stays_one(tmp_path):
    ab.stream([{"a;b": "x;y"}]).write(sinks.csv(tmp_path / "out.csv"))
    assert ab.read_csv(tmp_path / "out.csv").to_list() == [{"a;b": "x;y"}]


def test_a_folder_of_other_files_is_never_replaced(tmp_path):
    (tmp_path / "thesis.tex").touch()
    with pytest.raises(ab.OutputExistsError, match="thesis.tex"):
        ab.stream("a").write(sinks.text(tmp_path, overwrite=True))
    assert names(tmp_path) == ["thesis.tex"]


def test_a_path_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ab.WriteError, match="out.txt cannot be written"):
        ab.stream("a").write(sinks.text(tmp_path / "file" / "out.txt"))


def test_repartition_sets_the_number_of_parts(tmp_path):
    ab.stream(range(50)).repartition(3).write(sinks.jsonl(tmp_path / "out"))
    assert names(tmp_path / "out") == [f"part-0000{n}.jsonl" for n in range(3)]


@pytest.mark.parametrize("kind", ["text", "csv", "jsonl", "parquet"])
@pytest.mark.parametrize("name", ["out", "out.data"])
def test_an_empty_output_reads_back_empty(tmp_path, kind, name):
    ab.stream([]).write(getattr(sinks, kind)(tmp_path / name))
    assert getattr(ab, f"read_{kind}")(tmp_path / name).to_list() == []


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("name", ["out", "out.data"])
def test_awkward_text_survives(tmp_path, kind, name):
    texts = ["", 'say "hi"', "a,b;c", "two\r\nlines", "é\u2028€", " padded ", "=1+1"]
    rows = [{"x": text, "y": text} for text in texts]
    ab.stream(rows).write(getattr(sinks, kind)(tmp_path / name))
    assert getattr(ab, f"read_{kind}")(tmp_path / name).to_list() == rows


def test_a_file_is_compressed_by_its_name(tmp_path):
    ab.stream([{"a": 1}, {"b": 2}]).write(sinks.csv(tmp_path / "out.csv.gz"))
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()) == b"a,b\r\n1,\r\n,2\r\n"


def test_formulas_can_be_kept_as_text(tmp_path):
    cells = ["=1+1", "+1", "-x", "@a", "\t=1", " =1", -1, -1.5, "plain", "a=b"]
    rows = [{"=name": cell} for cell in cells] + [{"=name": "=2", "late": "=3"}]
    ab.stream(rows).write(sinks.csv(tmp_path / "out.csv", escape_formulas=True))
    with open(tmp_path / "out.csv", newline="") as file:
        written = list(csv.reader(file))
    escaped = ["'=name", "'=1+1", "'+1", "'-x", "'@a", "'\t=1", "' =1"]
    assert [row[0] for row in written] == [*escaped, "-1", "-1.5", "plain", "a=b", "'=2"]
    assert written[-1] == ["'=2", "'=3"]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_rows_may_be_dataclasses_or_tuples(tmp_path, kind):
    sink, read = getattr(sinks, kind), getattr(ab, f"read_{kind}")
    point = dataclasses.make_dataclass("Point", ["x", "y"])
    pair = collections.namedtuple("Pair", ["y", "x"])
    ab.stream([point("a", "b"), pair("b", "a")]).write(sink(tmp_path / "1"))
    ab.stream([("a", "b")] * 2).write(sink(tmp_path / "2", columns=["x", "y"]))
    assert read([tmp_path / "1", tmp_path / "2"]).to_list() == [{"x": "a", "y": "b"}] * 4
    with pytest.raises(ab.WriteError, match=r"(?s)not a row.*columns="):
        ab.stream([("a", "b")]).write(sink(tmp_path / "3"))
    with pytest.raises(ab.WriteError, match="field 'z'"):
        ab.stream([{"x": 1, "z": 2}]).write(sink(tmp_path / "3", columns=["x"]))


def test_json_takes_common_types_and_names_the_rest(tmp_path):
    record = [datetime.date(2026, 1, 2), Decimal("1.10"), numpy.int64(3), numpy.ones(1), "\ud800"]
    ab.stream([record]).write(sinks.jsonl(tmp_path / "out.jsonl"))
    written = json.loads((tmp_path / "out.jsonl").read_text())
    assert written == ["2026-01-02", "1.10", 3, [1.0], "\ud800"]
    with pytest.raises(ab.WriteError, match=r"record \{1\} .* set"):
        ab.stream([1, {1}], partitions=1).write(sinks.jsonl(tmp_path / "bad.jsonl"))


@pytest.mark.parametrize("name", ["out", "out.parquet"])
def test_parquet_types_widen(tmp_path, monkeypatch, name):
    monkeypatch.setattr("anabranch.connectors.files.parquet.sink.ROW_GROUP", 1)
    rows = [{"a": None, "s": {"x": 1}}, {"a": 1, "s": None}] * 3 + [{"a": 1.5, "s": {"y": "late"}}]
    ab.stream(rows).write(sinks.parquet(tmp_path / name))
    expected = [{"a": None, "s": {"x": 1, "y": None}}, {"a": 1.0, "s": None}] * 3
    expected.append({"a": 1.5, "s": {"x": None, "y": "late"}})
    assert pyarrow.parquet.read_table(tmp_path / name).to_pylist() == expected


@pytest.mark.parametrize(
    ("rows", "schema"),
    [
        ([{"size": 1}, {"size": "big"}], None),
        ([{"size": datetime.date(2026, 1, 1)}, {"size": datetime.datetime(2026, 1, 1, 9)}], None),
        ([{"size": [{"x": 1.5}]}, {"size": [{"x": True}]}], None),
        ([{"size": 2**60 + 1}, {"size": 0.5}], None),
        ([{"size": 1.5}], pyarrow.schema({"size": pyarrow.int64()})),
        ([{"size": {"a": 1, "b": 2}}], pyarrow.schema({"size": pyarrow.struct({"a": "int64"})})),
    ],
)
@pytest.mark.parametrize("partitions", [1, 2])
def test_parquet_names_a_field_that_would_lose_data(tmp_path, rows, schema, partitions):
    with pytest.raises(ab.WriteError, match="size"):
        ab.stream(rows, partitions=partitions).write(sinks.parquet(tmp_path / "o", schema=schema))
    assert names(tmp_path) == []


def test_parquet_is_read_by_row_groups_with_folder_fields(tmp_path):
    table = pyarrow.table({"n": range(100), "side": ["a b", "c"] * 50})
    pyarrow.parquet.write_to_dataset(table, tmp_path, ["side"], row_group_size=7)
    rows = ab.read_parquet(tmp_path, block_size=1).with_engine("local")
    assert rows.sorted(lambda row: row["n"]).to_list() == table.to_pylist()
    assert ab.read_parquet(tmp_path / "**/*.parquet").first() == {"n": 0, "side": "a b"}
    assert ab.read_parquet(tmp_path, columns=["n"]).first() == {"n": 0}
    with pytest.raises(ZeroDivisionError, match="parquet, row 11"):
        rows.map(lambda row: 1 / (row["n"] - 20)).count()
    with pytest.raises(ab.ReadError, match="no column 'm'"):
        ab.read_parquet(tmp_path, columns=["m"]).count()


def test_a_cut_parquet_file_is_an_error(tmp_path):
    ab.stream([{"a": 1}]).write(sinks.parquet(path := tmp_path / "in.parquet"))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ab.ReadError, match="in.parquet: .* cut off"):
        ab.read_parquet(path).count()


def test_to_pandas():
    frame = (
        ab.stream("aba").group_by(str.upper, ab.collectors.count()).sorted().to_pandas(["k", "n"])
    )
    assert frame.to_dict("records") == [{"k": "A", "n": 2}, {"k": "B", "n": 1}]


Pair = collections.namedtuple("Pair", "a b")


@pytest.mark.parametrize("columns_mode", ["0", "always"])
@pytest.mark.parametrize(
    ("columns", "row"),
    [("ba", {"a": 1, "b": 2}), ("xy", {"x": 1, "y": 2}), ("bca", {"a": 1, "b": 2, "c": None})],
)
def test_a_named_tuples_values_never_go_under_each_others_names(
    tmp_path, monkeypatch, columns, row, columns_mode
):
    monkeypatch.setenv("ANABRANCH_COLUMNS", columns_mode)
    table = pyarrow.table({"n": [1]})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    pairs = ab.read_parquet(tmp_path / "in.parquet").map(lambda x: Pair(x["n"], x["n"] + 1))
    schema = pyarrow.schema(dict.fromkeys(columns, pyarrow.int64()))
    assert pairs.to_arrow(schema=schema).to_pylist() == [row]
    assert pairs.to_arrow(list(columns)).to_pylist() == [row]
    assert pairs.to_pandas(list(columns)).to_dict("records") == [row]
    pairs.write(sinks.csv(tmp_path / "out.csv", columns=list(columns)))
    [written] = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert written == {name: str(value or "") for name, value in row.items()}


def test_a_named_tuple_that_fits_the_columns_in_neither_way_is_refused(tmp_path):
    with pytest.raises(ab.WriteError, match="the field 'a'"):
        ab.stream([Pair(1, 2)]).write(sinks.csv(tmp_path / "out.csv", columns=["b", "c"]))


@dataclasses.dataclass
class Tally:
    counts: collections.Counter[str]


def test_a_counter_is_written_as_a_map(tmp_path):
    tallies = [Tally(collections.Counter("aab"))]
    ab.stream(tallies).write(sinks.parquet(tmp_path / "out.parquet", schema=Tally))
    [row] = pyarrow.parquet.read_table(tmp_path / "out.parquet").to_pylist()
    assert dict(row["counts"]) == {"a": 2, "b": 1}


def test_a_record_that_cannot_be_shown_is_still_a_bad_record(tmp_path):
    with pytest.raises(ab.BadRecordError, match="too large to show"):
        ab.stream([10**5000]).write(sinks.csv(tmp_path / "out.csv"))
