"""What runs on columns, what `explain` says of it, and that the rest behaves as it did."""

import dataclasses
import os
import random
import re
import subprocess
import sys
import time
from decimal import Decimal, localcontext

import pyarrow as pa
import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines
from anabranch.base.keys import stable_hashes
from anabranch.columns.keys import hashes_of
from anabranch.columns.making import from_values
from anabranch.columns.records import Columns

TABLE = pa.table({"n": range(10), "key": list("ababababab"), "unused": [0.5] * 10})
ROWS = TABLE.to_pylist()
seen = []


def notes(record):
    seen.append(record)
    return record


def with_try(record):
    try:
        return 1 / record["n"]
    except ZeroDivisionError:
        return None


@dataclasses.dataclass
class Checked:
    n: int

    def __post_init__(self):
        seen.append(self.n)


def all_in_columns():
    return all(stage.rows_in_columns == stage.rows_in for stage in ab.last_report().stages)


def test_explain_marks_each_step():
    stream = ab.stream(TABLE).filter(lambda r: r["n"] > 2).map(lambda r: (r["key"], r["n"] * 2))
    lines = stream.map(lambda p: (p[0], hash(p))).explain(c.count()).splitlines()[2:]
    assert lines == [
        "  columns stream: key, n",
        "  columns filter(lambda)",
        "  columns map(lambda)",
        "  rows    map(lambda), because it calls hash: hash(p)",
        "  rows    partial count -> send to the client",
    ]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (notes, "it calls the method append"),
        (with_try, "it has a try or a with statement"),
        (lambda r: id(r["key"]), 'it calls id: id(r["key"])'),
        (lambda r: r["n"] + random.random(), "it calls random"),
        (lambda r: time.time(), "it calls time"),
        (lambda r: r.pop("n"), "it calls the method pop"),
        (lambda r: os.environ["HOME"], "it uses a _Environ"),
        (lambda r: Checked(r["n"]), "it calls Checked"),
        (lambda r: [x * 2 for x in r], "it has a"),
    ],
)
def test_a_function_that_could_have_an_effect_is_not_translated(function, reason):
    assert f", because {reason}" in ab.stream(TABLE).map(function).explain()


def test_a_step_sees_what_a_later_one_changes():
    keys = set()
    new = ab.stream(TABLE).filter(lambda r: r["key"] not in keys)
    assert "columns filter" in new.explain()
    assert new.peek(lambda r: keys.add(r["key"])).to_list() == ROWS[:2]


def test_pairs_share_a_record_where_a_step_could_tell():
    def count(pair):
        pair[1]["n"] += 1
        return pair[1]["n"]

    first = ab.stream(TABLE).limit(1)
    pairs = ab.stream(TABLE).join(first, lambda r: r["key"], lambda r: r["key"])
    assert pairs.map(count).to_list() == [1, 2, 3, 4, 5]


def test_the_decimal_context_counts():
    prices = ab.stream(pa.table({"price": [Decimal("1.23"), Decimal("4.56")]}))
    with localcontext(prec=3):
        assert prices.map(lambda r: r["price"] * r["price"]).to_list() == [
            Decimal("1.51"),
            Decimal("20.8"),
        ]


def test_large_results_are_not_piled_up():
    texts = ab.stream(pa.table({"n": [1_000_000] * 300})).map(lambda r: "x" * r["n"])
    assert texts.map(len).collect(c.sum()) == 300_000_000
    assert not all_in_columns()


def test_a_limit_keeps_functions_from_records_far_beyond_it():
    texts = ab.stream(pa.table({"text": ["ab"] * 100 + ["a" * 99 + "!"]}), partitions=1)
    words = texts.filter(lambda r: re.fullmatch(r"(\w+\s?)+", r["text"]))  # the last takes years
    assert words.limit(3).count() == 3


def test_an_error_after_a_join_shows_the_whole_records():
    pairs = ab.stream(TABLE).join(ab.stream(TABLE), lambda r: r["n"], lambda r: r["n"])
    with pytest.raises(ZeroDivisionError) as caught:
        pairs.map(lambda p: 1 / (p[0]["n"] - 3)).count()
    assert f"record: {(dict(sorted(ROWS[3].items())),) * 2}" in caught.value.__notes__[0]


@pytest.mark.slow
def test_an_error_arrives_even_if_its_record_cannot_be_sent():
    matches = ab.stream(TABLE).with_engine("local").map(lambda r: (r, re.match("(.)", r["key"])))
    with pytest.raises(IndexError, match="no such group"):
        matches.map(lambda p: p[1].group(p[0]["n"])).count()


def test_the_left_sides_error_comes_first_though_it_runs_second():
    left, right = ab.stream(TABLE), ab.stream(TABLE[:5])
    with pytest.raises(KeyError, match="left"):
        left.join(right, lambda r: r["left"], lambda r: r["right"]).count()


def test_keys_hash_as_they_do_in_rows():
    luck = random.Random(0)
    numbers = [luck.getrandbits(luck.randrange(1, 61)) for _ in range(1000)]
    for keys in (numbers, [-1, 2**61 - 1, 2**62, None, -1], ["a", "é", "a"], [1.0, -0.0, 0.0]):
        assert hashes_of(Columns(from_values(keys), len(keys))).to_pylist() == stable_hashes(keys)


def test_sums_beyond_64_bits_and_of_floats_are_pythons():
    luck = random.Random(1)
    table = pa.table({"n": [2**45] * 300_000, "x": [luck.random() for _ in range(300_000)]})
    floats = 0
    for x in table["x"].to_pylist():
        floats += x
    rows = ab.stream(table, partitions=1)
    assert rows.collect(c.sum(lambda r: r["n"])) == 300_000 * 2**45
    assert rows.collect(c.sum(lambda r: r["x"])) == floats
    assert all_in_columns()


@pytest.mark.slow
def test_shuffles_stay_in_columns_and_within_a_small_memory():
    luck, count = random.Random(2), 150_000
    keys = [luck.randrange(count) for _ in range(count)]
    with engines.Local(workers=2, memory="1MB") as small:
        rows = ab.stream(pa.table({"key": keys, "n": range(count)})).with_engine(small)
        firsts = rows.distinct(lambda r: r["key"]).sorted(lambda r: r["n"]).map(lambda r: r["key"])
        assert firsts.to_list() == list(dict.fromkeys(keys))
        assert all_in_columns()
        pairs = rows.join(rows, lambda r: r["key"], lambda r: r["n"])
        assert pairs.collect(c.sum(lambda p: p[1]["key"])) == sum(keys[key] for key in keys)
        assert all_in_columns()


def test_small_files_and_the_setting_0_mean_rows(tmp_path, monkeypatch):
    (path := tmp_path / "in.csv").write_text("a,b\n1,2\n")
    for setting, text in [("1", "the input is under 256 KB"), ("0", "ANABRANCH_COLUMNS is 0")]:
        monkeypatch.setenv("ANABRANCH_COLUMNS", setting)
        assert (ab.read_csv(path).count(), all_in_columns()) == (1, False)
        assert text in ab.read_csv(path).explain()
    monkeypatch.setenv("ANABRANCH_COLUMNS", "off")
    with pytest.raises(ab.UsageError, match="must be 0, 1 or always"):
        ab.read_csv(path).count()


def test_without_pyarrow_all_runs_on_rows(tmp_path):
    (path := tmp_path / "in.csv").write_text("a,b\n1,2\n")
    code = "import sys; sys.modules['pyarrow'] = None; import anabranch as ab; "
    code += f"print(ab.read_csv({str(path)!r}).map(lambda r: r['b']).to_list())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "['2']\n"


def test_a_function_typed_at_the_prompt_is_translated():
    typed = "import anabranch as ab, pyarrow as pa\nLIMIT = 1\n"
    typed += (
        "print(ab.stream(pa.table({'n': [1, 2]})).filter(lambda r: r['n'] > LIMIT).explain())\n"
    )
    done = subprocess.run(
        [sys.executable, "-i"], input=typed, capture_output=True, text=True, check=True
    )
    assert "columns filter(lambda)" in done.stdout
