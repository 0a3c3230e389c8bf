"""Files give the same in columns as in rows, and what is not needed is not read."""

import json
import random
from datetime import date, datetime
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from random_functions import exactly

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.connectors.column_reader import Wanted


@pytest.fixture
def both_ways(monkeypatch, tmp_path):
    """Give a function that checks that a job ends alike, and says whether columns had a part."""

    def outcome(run):
        diverted = tmp_path / "diverted.jsonl"
        diverted.unlink(missing_ok=True)
        try:
            result = exactly(run(ab.divert(sinks.jsonl(diverted))))
        except Exception as error:
            return repr(error), getattr(error, "__notes__", None)
        return result, diverted.exists() and diverted.read_text()

    def check(run, about=None):
        monkeypatch.setenv("ANABRANCH_COLUMNS", "0")
        as_rows = outcome(run)
        monkeypatch.setenv("ANABRANCH_COLUMNS", "always")
        assert outcome(run) == as_rows, about
        return bool(ab.last_report().stages[0].rows_in_columns)

    return check


def rows_read():
    return ab.last_report().stages[0].rows_in


CELLS = [
    "a",
    "b c",
    "",
    " ",
    "é",
    '"q"',
    '"x,y"',
    '"l1\nl2"',
    '"say ""hi"""',
    '""',
    '5" nail',
    "\0",
]
BAD_CELLS = ['"open', '"a"b', "x,y", "\ufeffz", '"a\rb"', "\udcff", "\r", ' "a,b"']
NUMBERS = ["1", " 2 ", "-3", "", '"4"']


@pytest.mark.slow
def test_random_csv(tmp_path, both_ways):
    in_columns = 0
    for seed in range(300):
        luck, path = random.Random(seed), tmp_path / "in.csv"
        lines = ["name,n,note"] + ["a,1,b"] * 3
        for _ in range(40):
            cells = [luck.choice(CELLS), luck.choice(NUMBERS), luck.choice(CELLS)]
            if luck.random() < 0.02:
                cells[luck.randrange(3)] = luck.choice([*BAD_CELLS, "0x1", "1_0"])
            lines.append(
                luck.choice(["", ",,", " , ,"]) if luck.random() < 0.01 else ",".join(cells)
            )
        end = luck.choice(["\n", "\r\n", "\r"])
        path.write_bytes(
            (end.join(lines) + luck.choice([end, ""])).encode(errors="surrogateescape")
        )
        options = {
            "block_size": luck.choice([60, 200, 9999]),
            "quote": luck.choice(['"', '"', None]),
        }
        step = luck.choice([dict, lambda r: r["note"], lambda r: 1 / (r["n"] or 0), lambda r: 1])
        diverts = luck.random() < 0.6

        def run(divert, path=path, step=step, diverts=diverts, options=options):
            on_error = divert if diverts else None
            rows = ab.read_csv(path, types={"n": int}, on_error=on_error, **options)
            return rows.map(step, on_error=on_error).to_list()

        in_columns += both_ways(run, seed)
    assert in_columns > 100


VALUES = ["1", "1.0", "-0.0", "null", '"a"', "true", "[1, {}]", '{"a": 2}', "9" * 30, '"\\u00e9"']
ODD_VALUES = [
    "NaN",
    "1e999",
    '"\\ud800"',
    "01",
    '"\\x"',
    "[1,]",
    '"\t"',
    "9" * 5000,
    "[" * 5000 + "]" * 5000,
]
ODD_VALUES += ["1.", "-", "tru", '{"a" 1}', "{1: 2}", '"\\u12"', "1e", "+1"]
ODD_LINES = ["", " ", "[1]", "3", "{} {}", '{"a": 1, "a": 2}', '{"\\u0061": 5}', '\ufeff{"a": 1}']


@pytest.mark.slow
def test_random_json_lines(tmp_path, both_ways):
    in_columns = 0
    for seed in range(300):
        luck, path = random.Random(seed), tmp_path / "b=folder" / "in.jsonl"
        values, lines = luck.sample(VALUES, luck.choice([1, 2, 5])), []
        for _ in range(50):
            fields = [
                f'"{name}": {luck.choice(ODD_VALUES if luck.random() < 0.005 else values)}'
                for name in luck.sample("abc", luck.choice([3] * 9 + [2]))
            ]
            lines.append(
                luck.choice(ODD_LINES) if luck.random() < 0.005 else f"{{{', '.join(fields)}}}"
            )
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines))
        steps = [
            lambda r: r.get("a"),
            lambda r: ("a" in r, r.get("b", 7)),
            lambda r: r["c"],
            lambda r: 1,
        ]
        step, diverts = luck.choice(steps), luck.random() < 0.5

        def run(divert, step=step, diverts=diverts):
            values = ab.read_jsonl(
                tmp_path / "*" / "in.jsonl", on_error=divert if diverts else None
            )
            return values.map(step).to_list()

        in_columns += both_ways(run, seed)
    assert in_columns > 100


@pytest.fixture
def sales(tmp_path):
    """Two folders of 100 rows, in groups of 10."""
    for year in (2023, 2024):
        table = pa.table(
            {
                "n": range(100),
                "day": [date(year, 1 + n // 10, 1) for n in range(100)],
                "at": [datetime(year, 1 + n // 10, 1) for n in range(100)],
                "price": [Decimal(n) / 4 + Decimal("0.00") for n in range(100)],
                "name": [f"{n:02}" for n in range(100)],
                "rare": [None if n == 95 else n for n in range(100)],
                "ratio": [float("nan") if n == 5 else n for n in range(100)],
            }
        )
        (folder := tmp_path / "sales" / f"year={year}").mkdir(parents=True)
        pq.write_table(table, folder / "0.parquet", row_group_size=10)
    return tmp_path / "sales"


@pytest.mark.parametrize(
    ("test", "read"),
    [
        (lambda r: r["year"] == "2024", 100),
        (lambda r: int(r["year"]) > 2023 and 15 <= r["n"] < 25, 20),
        (lambda r: r["n"] < 5 or r["n"] in (42, 43), 40),
        (lambda r: r["day"] >= date(2024, 10, 1), 10),
        (lambda r: r["at"] < datetime(2023, 2, 1), 10),
        (lambda r: r["price"] > 24.5, 20),
        (lambda r: r["name"] == "33", 20),
        (lambda r: r["rare"] is None, 20),
        (lambda r: not r["ratio"] < 1000, 200),
        (lambda r: r["n"] % 2 and r["n"] > 1000, 200),
    ],
)
def test_row_groups_and_folders_that_cannot_match_are_skipped(sales, both_ways, test, read):
    both_ways(lambda _: ab.read_parquet(sales).filter(test).to_list())
    assert rows_read() == read


def test_a_group_in_which_the_filter_would_raise_is_not_skipped(sales, both_ways):
    negative = ab.read_parquet(sales).filter(lambda r: r["rare"] < 0)
    both_ways(lambda _: negative.count())
    with pytest.raises(TypeError) as caught:
        negative.count()
    assert "'name': '95'" in caught.value.__notes__[0]
    assert "row 96" in caught.value.__notes__[0]


def test_a_folder_of_csv_that_cannot_match_is_skipped(tmp_path):
    for year in (2023, 2024):
        (tmp_path / f"year={year}").mkdir()
        (tmp_path / f"year={year}" / "0.csv").write_text("a,b\n1,2\n3,4\n")
    rows = ab.read_csv(tmp_path, types={"year": int}).filter(lambda r: r["year"] > 2023)
    assert (rows.count(), rows_read()) == (2, 2)


def test_only_the_fields_in_use_are_read(tmp_path, monkeypatch):
    table = pa.table({"used": range(1000), "unused": [f"text {n}" for n in range(1000)]})
    pq.write_table(table, path := tmp_path / "in.parquet")
    damaged = pq.read_metadata(path).row_group(0).column(1).data_page_offset
    with path.open("r+b") as file:
        file.seek(damaged)
        file.write(b"\xff" * 30)
    total = c.sum(lambda r: r["used"])
    assert ab.read_parquet(path).collect(total) == sum(range(1000))
    monkeypatch.setenv("ANABRANCH_COLUMNS", "0")
    with pytest.raises(ab.ReadError):
        ab.read_parquet(path).collect(total)


@pytest.mark.parametrize("diverts", [False, True])
def test_a_date_out_of_range_is_an_error_even_if_it_is_not_used(tmp_path, both_ways, diverts):
    days = pa.array([0, 1, 2, 10**7, 4, 5], pa.int32()).view(pa.date32())
    pq.write_table(pa.table({"n": range(6), "day": days}), path := tmp_path / "in.parquet", 2)

    def run(divert):
        rows = ab.read_parquet(path, on_error=divert if diverts else None)
        return rows.filter(lambda r: r["n"] > 3).count()

    both_ways(run)


@pytest.mark.parametrize("columns", [["name", "n"], ["year", "n"], ["extra", "n"]])
def test_chosen_columns_keep_their_order(sales, both_ways, columns):
    pq.write_table(
        pa.table({"n": [1], "extra": [2], "year": [3]}), sales / "year=2024" / "1.parquet"
    )
    assert both_ways(lambda _: ab.read_parquet(sales, columns=columns).to_list())


def test_a_subclass_of_a_source_keeps_its_own_records(tmp_path):
    class Doubled(ab.sources.jsonl):
        def batches(self, partition):
            for batch in super().batches(partition):
                yield batch._replace(records=[{"n": 2 * r["n"]} for r in batch.records])

    (path := tmp_path / "in.jsonl").write_text(json.dumps({"n": 2}))
    assert ab.read(Doubled(path)).collect(c.sum(lambda r: r["n"])) == 4


def test_long_repeated_texts_come_in_small_batches(tmp_path):
    texts = pa.DictionaryArray.from_arrays([0] * 5000, ["x" * 100_000])
    pq.write_table(pa.table({"text": texts}), path := tmp_path / "in.parquet", store_schema=False)
    source = ab.sources.parquet(path)
    batches = source.column_reader().batches(source.partitions()[0], Wanted(None, [], 0))
    assert max(len(batch.records) for batch in batches) < 400
