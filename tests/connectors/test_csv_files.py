"""CSV, as people and spreadsheets really save it."""

import csv
import datetime
import gzip
import io
import json
import re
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
    "details without numbers above": "Account;Giro\nOwner;Ann\n\n" + CLEAN.replace(",", ";"),
    "comments above": "# Exported today\n# by Ann\n" + CLEAN,
    "spaces, but not before quotes": CLEAN.replace(",", ", ").replace(" Oslo", '"Oslo"'),
    "a title with every cell quoted": '"People","",""\n"","",""\n' + CLEAN,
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
        ("People,,\n,,\ntown,2025,2026\nOslo,1,2\n", "line 3: Either .*skip_rows=2"),
        ("Who,,Size,\nname,town,age,kg\nAnn,Oslo,3,9\nBo,Rome,4,8\n", "line 2: Either"),
        ("0,0,7\n0,1,8\n", "line 1: This line holds only numbers.*columns="),
        ("a,b;c\n1,2;3\n", "line 1: .*delimiter="),
        ('a,b\n1,"x\n2,y\n', "line 2: A quote opens .* never closed.*quote=None"),
        ('a,b\n1,"x"y\n', "line 2: The quotes in this row are broken.*quote=None"),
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
        "town,2025\na,n/a\nb,1\nc,2\n",
        '"town","2025"\n"a","n/a"\n"b","1"\n"c","2"\n',
        "tags\nred|blue\ngreen|pink\nred|pink\n",
        "to\na@x.org;b@x.org\nc@x.org;d@x.org\n",
        "a,b,\n1,2,3\n4,5,\n",
        "sep=x\n1\n",
        "a,b\n",
        "",
    ],
)
def test_no_guess_spoils_a_regular_file(tmp_path, text):
    assert ab.read_csv(saved(tmp_path, text)).to_list() == list(csv.DictReader(io.StringIO(text)))


@pytest.mark.parametrize(
    "text",
    [
        "name,city\nAnn,Oslo\nBob,Rome\n\nCy,Bern,CH\nDi,Nice,FR\nEd,Graz,AT\nFy,Pisa,IT\n",
        "name,age\nAnn,31\n\ntown,land,size\nOslo,NO,7\nRome,IT,28\nGraz,AT,3\n",
        "a,b,c\nx,y,z\n\nd,e,f,n\nx,y,z,1\nx,y,z,2\nx,y,z,3\n",
        "Made,2026-01-01,\n,,\nwho,2025,town\nAnn,x,Oslo\n,,\nBob,y,Rome\nCy,z,Graz\n",
        "My report,,\nby Ann,,\n,,\ntown,price,name\n",
        "tags\nred\n\nred|big\nblue|small\nred|small\n",
        "email address\n\na@x.org;b@x.org\nc@x.org;d@x.org\ne@x.org;f@x.org\n",
    ],
)
def test_lines_that_could_be_rows_are_never_skipped(tmp_path, text):
    with pytest.raises(ab.ReadError, match=r"(?s)could be the header.*skip_rows=0"):
        ab.read_csv(saved(tmp_path, text)).count()


@pytest.mark.parametrize("separator", ";|")
def test_the_advised_option_reads_one_column_of_lists(tmp_path, separator):
    values = [separator.join(pair) for pair in ("ab", "cd", "12")]
    path = saved(tmp_path, "tags\n\n" + "\n".join(values))
    assert ab.read_csv(path, skip_rows=0).to_list() == [{"tags": value} for value in values]


@pytest.mark.parametrize(
    ("above", "delimiter", "warned"),
    [("Staff\n\n", ",", 0), ("Staff\nof 2026\n\n", ",", 3), ("Our staff\n\n", ";", 2)],
)
def test_skipping_more_than_a_clear_title_is_logged(tmp_path, caplog, above, delimiter, warned):
    path = saved(tmp_path, above + "name,town\nAnn,Oslo\nBob,Rome\n".replace(",", delimiter))
    rows = ab.read_csv(path, block_size=3).to_list()
    assert rows == [{"name": "Ann", "town": "Oslo"}, {"name": "Bob", "town": "Rome"}]
    assert ab.read_csv(path, skip_rows=above.count("\n")).to_list() == rows
    assert [f"skip_rows={warned} " in line for line in caplog.messages] == [True] * bool(warned)


@pytest.mark.parametrize(
    ("header", "names"),
    [
        ("team,,,won", ["team", "", "_2", "won"]),
        ("a,b,a,a", ["a", "b", "a_2", "a_3"]),
        ("a,a,a_2,b", ["a", "a_3", "a_2", "b"]),
        ("a,b,,", ["a", "b", "", "_2"]),
    ],
)
def test_blank_and_repeated_names_keep_every_value(tmp_path, header, names):
    path = saved(tmp_path, f"{header}\nx,1,2,3\ny,4,5,6\n")
    rows = ab.read_csv(path, types={names[3]: int}).to_list()
    assert [list(row) for row in rows] == [names, names]
    assert [list(row.values()) for row in rows] == [["x", "1", "2", 3], ["y", "4", "5", 6]]


def test_a_late_value_under_a_blank_last_name_is_kept(tmp_path):
    path = saved(tmp_path, "a,b,\n" + "1,2,\n" * 300 + "3,4,note\n")
    late = {"a": "3", "b": "4", "": "note"}
    assert ab.read_csv(path).to_list() == [{"a": "1", "b": "2"}] * 300 + [late]


@pytest.mark.parametrize("block_size", [None, 1, 6])
@pytest.mark.parametrize(
    ("quote", "cells", "values"),
    [
        (None, ['"Big" day', '"Open', "b", '12"'], ['"Big" day', '"Open', "b", '12"']),
        ("'", ["'a\tb\nc'", '"x', "'it''s'"], ["a\tb\nc", '"x', "it's"]),
    ],
)
def test_quoting_can_be_changed_or_turned_off(tmp_path, quote, cells, values, block_size):
    path = saved(tmp_path, "id\ttitle\n" + "".join(f"1\t{cell}\n" for cell in cells))
    expected = [{"id": "1", "title": value} for value in values]
    assert ab.read_csv(path, quote=quote, block_size=block_size).to_list() == expected
    polled = ab.sources.csv(path, quote=quote, follow=True).follower(None, {})
    pieces = [piece for _ in range(3) for piece in polled.poll(100, 0).pieces]
    polled.close()
    assert [r for piece in pieces for batch in piece.batches for r in batch.records] == expected


@pytest.mark.parametrize("quote", ["", "''", ",", "a", False])
def test_a_quote_that_cannot_work_is_refused(quote):
    with pytest.raises(ab.UsageError, match="quote must be"):
        ab.read_csv("anything", quote=quote)


@pytest.mark.parametrize(
    ("text", "kind", "value"),
    [
        ("1,200", int, 1200),
        ("1,200", float, 1200.0),
        ("-1,234,567.5", Decimal, Decimal("-1234567.5")),
        ("1.234,5", float, 1234.5),
        ("1\xa0200", int, 1200),
        ("1'200", int, 1200),
    ],
)
def test_the_hint_for_grouped_digits_reads_them(tmp_path, text, kind, value):
    path = saved(tmp_path, f'id,n\n1,"{text}"\n')
    with pytest.raises(ab.ReadError, match="(?s)line 2: Column 'n' .* groups thousands") as caught:
        ab.read_csv(path, types={"n": kind}).count()
    advice = re.search(r"types=(\{.*\})", str(caught.value))[1]
    assert ab.read_csv(path, types=eval(advice)).to_list() == [{"id": "1", "n": value}]
    assert ('decimal=","' in str(caught.value)) == (text == "1,200" and kind is float)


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
