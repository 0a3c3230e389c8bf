"""Damaged input for the parsers that we wrote. `FUZZ=100000` runs them for longer."""

import contextlib
import csv
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import anabranch as ab
from anabranch.vats.store.database import seal, unseal
from anabranch.web.channels.incoming import check_request
from anabranch.web.channels.keys import reference_from
from anabranch.web.protocol import wire
from anabranch.web.protocol.addresses import parse_webkey
from anabranch.web.server.requests import payload_of

fuzz = settings(max_examples=int(os.environ.get("FUZZ", "150")))
KEY = "0" * 40


def made_of(*pieces):
    return st.lists(st.sampled_from(pieces), max_size=30).map(pieces[0][:0].join)


def outcome(read, path, size):
    try:
        return read(path, block_size=size).with_engine("inline").to_list()
    except ab.ReadError:
        return "refused"


@fuzz
@given(
    made_of(
        b"a",
        b"1",
        b",",
        b";",
        b'"',
        b'""',
        b"\n",
        b"\r",
        b"\r\n",
        b" ",
        b"{}",
        b"\xc3\xa9",
        b"\xff",
        b"\0",
    ),
    st.sampled_from([b"", b"x,y\n", b"\xef\xbb\xbfx,y\r\n"]),
    st.sampled_from([ab.read_text, ab.read_csv, ab.read_jsonl]),
    st.integers(1, 9),
)
def test_records_never_depend_on_where_a_file_is_split(tmp_path_factory, body, head, read, size):
    (path := tmp_path_factory.getbasetemp() / "fuzz").write_bytes(head + body)
    assert outcome(read, path, size) == outcome(read, path, 1 << 20)


@pytest.mark.slow
@fuzz
@given(
    st.lists(
        st.lists(made_of("a", ",", '"', "\n", "\r\n", " ", "é"), min_size=2, max_size=2), max_size=6
    ),
    st.integers(1, 9),
)
def test_what_the_csv_module_writes_is_read_back(tmp_path_factory, rows, size):
    rows = [[f"{n}", *row] for n, row in enumerate(rows)]
    csv.writer(text := io.StringIO()).writerows([["n", "x", "y"], *rows])
    (path := tmp_path_factory.getbasetemp() / "fuzz.csv").write_bytes(text.getvalue().encode())
    assert outcome(ab.read_csv, path, size) == [dict(zip("nxy", row, strict=True)) for row in rows]


urls = made_of(
    "http://",
    "https://",
    "127.0.0.1",
    "[::1]",
    "a",
    ":",
    "80",
    "99999",
    "*",
    "/",
    "#",
    KEY,
    "\n",
    "é",
    "@",
    "%",
)
WORDS = "args kwargs @ @@ @bytes channel lasting first calls taken wait id method"
names = st.sampled_from(WORDS.split())
atoms = (
    st.none() | st.booleans() | st.integers() | st.floats() | urls | st.just(f"https://a/#{KEY}")
)
documents = st.recursive(atoms, lambda inner: st.lists(inner) | st.dictionaries(names, inner))
bodies = st.one_of(
    st.binary(),
    documents.map(lambda value: json.dumps(value).encode()),
    documents.map(lambda value: json.dumps({"args": [value]}).encode()),
)


@pytest.mark.slow
@fuzz
@given(bodies, st.sampled_from([b"", b"application/json", b"application/x-www-form-urlencoded"]))
def test_a_request_is_taken_or_refused_with_a_4xx(body, kind):
    def call():
        written = wire.call_in(wire.parse(body))
        wire.decode_call(*written, lambda key: reference_from(key, {}.get, "", None))

    for read in (
        call,
        lambda: check_request(wire.parse(body)),
        lambda: payload_of(body, {b"content-type": kind}),
    ):
        try:
            read()
        except wire.Refusal as refusal:
            assert refusal.status == 400 and wire.dump(refusal.error)


@fuzz
@given(st.sampled_from(["https://", "http://"]), urls)
def test_a_web_key_is_refused_or_means_one_thing(scheme, middle):
    with contextlib.suppress(ab.UsageError):
        base, key = parse_webkey(f"{scheme}{middle}#{KEY}")
        assert parse_webkey(base.webkey(key)) == (base, KEY)


@fuzz
@given(st.binary(), st.integers(0), st.integers(0, 9), st.binary(max_size=9))
def test_a_damaged_blob_is_never_taken_for_data(data, at, removed, inserted):
    blob = seal(data)
    at %= len(blob)
    damaged = blob[:at] + inserted + blob[at + removed :]
    try:
        assert (unseal(damaged, "it"), damaged) == (data, blob)
    except ab.DamagedStoreError:
        assert damaged != blob
