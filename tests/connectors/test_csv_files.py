"""CSV, as people and spreadsheets really save it."""

import csv
import datetime
import gzip
import io
import json
from decimal import Decimal
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from input_files import diverted, saved

import anabranch as ab
from anabranch.connectors.files import opening
from anabranch.connectors.files.csv import quotes

pytestmark = pytest.mark.usefixtures("inline")

CLEAN = "name,town,age\nAnn,Köln,31\nBob,Oslo,4\nCy,Rome,59\n"
ROWS = list(csv.DictReader(io.StringIO(CLEAN)))

SAME_AS_CLEAN = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "UTF-16 with tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no final newline": CLEAN.rstrip(),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n") + ",,\n   \n",
    "semicolons": CLEAN.replace(",", ";"),
    "pipes": CLEAN.replace(",", "|"),
    "spaces around names": CLEAN.replace("name,town,age", " name , town,age "),
    "spaces after commas": CLEAN.replace(",", ", ").replace("Oslo", '"Oslo"'),
    "spaces at the ends": CLEAN.replace("\n", " \n"),
    "title": "People\n" + CLEAN,
    "title and a gap": "People, 2026\n\n" + CLEAN.replace(",", ";"),
    "title from a spreadsheet": "People,,\n,,\n" + CLEAN,
    "details above": "Exported,2026-01-01,\nBy,Ann,\n,,\n" + CLEAN,
    "Excel's hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "an empty last column": CLEAN.replace("\n", ",\n"),
    "gzip with a title": gzip.compress(("People\n\n" + CLEAN).encode()),
}


@pytest.mark.parametrize("block_size", [None, 1, 7])
@pytest.mark.parametrize("form", SAME_AS_CLEAN)
def test_a_file_as_saved_equals_the_clean_one(tmp_path, form, block_size):
    path = saved(tmp_path, SAME_AS_CLEAN[form])
    assert ab.read_csv(path, block_size=block_size).to_list() == ROWS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3\n4,5\n", "line 3: This row has 1 field"),
        ("a,b\n1,2\n3,4,\n", "line 3: This row has 3 fields"),
        ("People\nname,town\nAnn,Oslo\nBob,Rome\n", "line 2: Either .*skip_rows=1"),
        ("Sales, 2024\nname,age\nAnn,31\nBob,4\n", "line 2: Either .*skip_rows=1"),
        ("By,Ann\n\nname,age\nBob,4\n", "line 3: Either .*skip_rows=2"),
        ("a,b;c\n1,2;3\n", "line 1: .*delimiter="),
        ('a,b\n1,"x\n2,y\n', "line 2: A quote opens .* never closed"),
        ('a,b\n1,"x"y\n', "line 2: The quotes in this row are broken"),
        (b"\xff,b\n1,2\n", "line 1: Byte 0xff"),
        (b'a,b\n1,"x\n\xff"\n', "line 2: Byte 0xff"),
    ],
)
@pytest.mark.parametrize("block_size", [None, 2])
def test_what_is_wrong_or_ambiguous_is_named(tmp_path, text, message, block_size):
    with pytest.raises(ab.ReadError, match=f"(?s)in.txt, {message}"):
        ab.read_csv(saved(tmp_path, text), block_size=block_size).count()


def test_options_settle_what_is_ambiguous(tmp_path):
    path = saved(tmp_path, "People\na,b;c\n1,2;3\n")
    assert ab.read_csv(path, skip_rows=1, delimiter=";").to_list() == [{"a,b": "1,2", "c": "3"}]
    named = ab.read_csv(path, skip_rows=2, delimiter=",", columns=["x", "y"])
    assert named.to_list() == [{"x": "1", "y": "2;3"}]


@pytest.mark.parametrize(
    "text",
    [
        "note\nmilk; eggs\ntea\nrice\n",
        ",a\n0,x\n1,y\n",
        "a,b\nx, y\nz,w\n",
        'a,b\n5" disk,1\n"",""\n',
        "a,tags\n1,x;y;z\n2,x;y;z\n",
        "a,b,c\nx,,\ny,,\nz,1,2\n",
        "a,b\n",
        "",
    ],
)
def test_no_guess_spoils_a_regular_file(tmp_path, text):
    assert ab.read_csv(saved(tmp_path, text)).to_list() == list(csv.DictReader(io.StringIO(text)))


@pytest.mark.slow
@settings(max_examples=500)
@given(
    rows=st.lists(st.tuples(*[st.text('a,"\n\ré', max_size=5)] * 2).filter(any), max_size=8),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    block=st.integers(1, 15),
    chunk=st.integers(1, 15),
)
def test_rows_ignore_the_block_size(tmp_path, monkeypatch, rows, end, block, chunk):
    monkeypatch.setattr(opening, "CHUNK", chunk)
    monkeypatch.setattr(quotes, "FIRST_REACH", 3)
    lines = []
    for row in [("x", "y"), *rows]:
        csv.writer(text := io.StringIO()).writerow(row)
        lines.append(text.getvalue().removesuffix("\r\n") + end)
    stream = ab.read_csv(saved(tmp_path, "".join(lines)), block_size=block, skip_rows=0)
    assert stream.to_list() == [{"x": x, "y": y} for x, y in rows]


@pytest.mark.slow
@settings(max_examples=500)
@given(text=st.text('a,"\n', max_size=40), block=st.integers(1, 9))
def test_malformed_files_ignore_the_block_size_too(tmp_path, monkeypatch, text, block):
    monkeypatch.setattr(quotes, "FIRST_REACH", 3)
    path = saved(tmp_path, "x,y\n" + text)

    def outcome(size):
        source = ab.sources.csv(path, block_size=size, skip_rows=0, delimiter=",")
        found = []
        for partition in source.partitions():
            source.partitions()  # forget the range before, as another worker would have
            for batch in source.batches(partition):
                found += [batch.line] if isinstance(batch, ab.ReadError) else batch.records
        return found

    assert outcome(block) == outcome(1000)


def test_a_long_quoted_field_that_looks_like_rows(tmp_path):
    field = "1,2\n" * 100_000
    path = saved(tmp_path, f'a,b\n0,0\n7,"{field}"\n8,9\n')
    rows = ab.read_csv(path, block_size="20KB").with_engine("local").to_list()
    assert rows == [{"a": "0", "b": "0"}, {"a": "7", "b": field}, {"a": "8", "b": "9"}]


def test_a_quote_that_stays_open_is_refused_at_the_limit(tmp_path):
    path = saved(tmp_path, 'a,b\n0,"oops\n' + "1,2\n" * 100_000)
    with pytest.raises(ab.ReadError, match="line 2: .* not closed within 1 KB"):
        diverted(tmp_path, partial(ab.read_csv, path, max_line="1KB"))


def test_bad_rows_are_diverted_with_their_text(tmp_path):
    path = saved(tmp_path, 'a,b\n1,"x\ny"\n2\nthree,z\n4,w\n')
    good, bad = diverted(tmp_path, partial(ab.read_csv, path, types={"a": int}))
    assert good == [{"a": 1, "b": "x\ny"}, {"a": 4, "b": "w"}]
    assert [(entry["line"], entry["record"]) for entry in bad] == [(4, "2"), (5, "three,z")]


def test_a_step_error_names_the_line_after_multi_line_rows(tmp_path):
    path = saved(tmp_path, 'a,b\n1,"x\ny"\n\nbad,z\n')
    with pytest.raises(ValueError, match="in.txt, line 5"):
        ab.read_csv(path).map(lambda row: int(row["a"])).count()


def test_types(tmp_path):
    path = saved(tmp_path, "n;x;d;ok;day;s\n007;1,5;2,25;FALSE;2026-01-02;\n;;;yes;;a\n")
    types = {"n": int, "x": float, "d": Decimal, "ok": bool, "day": datetime.date, "s": str}
    rows = ab.read_csv(path, types=types, decimal=",").with_engine("local").to_list()
    assert [list(row.values()) for row in rows] == [
        [7, 1.5, Decimal("2.25"), False, datetime.date(2026, 1, 2), ""],
        [None, None, None, True, None, "a"],
    ]
    with pytest.raises(ab.ReadError, match=r"(?s)line 2: Column 'x' holds '1,5'.*decimal="):
        ab.read_csv(path, types=types).count()
    with pytest.raises(ab.ReadError, match="names the column 'age'"):
        ab.read_csv(path, types={"age": int}).count()


@pytest.mark.parametrize("block_size", [None, 1, 5])
def test_csv_spectrum(data, block_size):
    files = sorted((data / "csv-spectrum" / "csvs").iterdir())
    assert len(files) == 11
    for path in files:
        expected = json.loads((data / "csv-spectrum" / "json" / f"{path.stem}.json").read_text())
        assert ab.read_csv(path, block_size=block_size).to_list() == expected, path.name
