"""Text and JSON Lines, as people really save them."""

import bz2
import gzip
import http.server
import io
import lzma
import os
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from collections import Counter
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from input_files import diverted, saved

import anabranch as ab
from anabranch import collectors as c
from anabranch import sinks
from anabranch.connectors.files import compression, opening

pytestmark = pytest.mark.usefixtures("inline")

PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
PACKERS["zst"] = partial(compression.packed, compression="zstd")


@pytest.mark.slow
@settings(max_examples=400)
@given(
    text=st.text("a€\r\n\u2028\x0c", max_size=25),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    block=st.integers(1, 12),
    chunk=st.integers(1, 9),
)
def test_lines_equal_those_of_open(tmp_path, monkeypatch, text, encoding, block, chunk):
    monkeypatch.setattr(opening, "CHUNK", chunk)
    path = saved(tmp_path, text.encode(encoding))
    expected = [line.removesuffix("\n") for line in io.StringIO(text, newline=None)]
    assert ab.read_text(path, block_size=block).to_list() == expected


@pytest.mark.slow
@settings(max_examples=300)
@given(
    lines=st.lists(st.sampled_from([b"", b"ok", b"b\xffd", b"far too long"]), max_size=8),
    end=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    block=st.integers(1, 20),
    chunk=st.integers(1, 20),
)
def test_each_bad_line_is_diverted_once_with_its_number(
    tmp_path, monkeypatch, lines, end, block, chunk
):
    monkeypatch.setattr(opening, "CHUNK", chunk)
    path = saved(tmp_path, b"".join(line + end for line in lines))
    good, bad = diverted(tmp_path, partial(ab.read_text, path, block_size=block, max_line=5))
    assert good == [line.decode() for line in lines if len(line) < 3]
    assert [e["line"] for e in bad] == [n for n, line in enumerate(lines, 1) if len(line) >= 3]


@pytest.mark.slow
@pytest.mark.parametrize("block_size", [None, 7, 1000, 65536, 10**7])
@pytest.mark.parametrize(
    ("book", "encoding"), [("alice-11-0.txt", None), ("faust-2229-8.txt", "latin-1")]
)
def test_word_counts_of_real_books(data, book, encoding, block_size):
    path = data / "books" / book
    lines = ab.read_text(path, encoding=encoding, block_size=block_size).with_engine("local")
    expected = Counter(path.read_text(encoding or "utf-8-sig").split())
    assert lines.flat_map(str.split).collect(c.frequencies()) == expected


@pytest.mark.parametrize("suffix", PACKERS)
@pytest.mark.parametrize("name", ["in.txt.{}", "no-telling-name"])
def test_compressed_files_are_unpacked(tmp_path, suffix, name):
    pack = PACKERS[suffix]
    path = saved(tmp_path, pack("\ufeffé\r\nb".encode()) + pack(b"c\n"), name.format(suffix))
    assert ab.read_text(path, block_size=5).to_list() == ["é", "bc"]


@pytest.mark.parametrize("suffix", PACKERS)
def test_an_archive_cut_anywhere_is_an_error(tmp_path, suffix):
    whole = PACKERS[suffix](b"one\ntwo\nthree\n")
    for length in range(len(whole)):
        path = saved(tmp_path, whole[:length], f"in.{suffix}")
        with pytest.raises(ab.ReadError, match=rf"in.{suffix}, line \d: The archive is cut off"):
            ab.read_text(path).count()


@pytest.mark.parametrize("suffix", PACKERS)
def test_a_damaged_later_stream_is_an_error_and_padding_is_not(tmp_path, suffix):
    whole = PACKERS[suffix](b"".join(b"%d\n" % n for n in range(1000)))
    assert ab.read_text(saved(tmp_path, whole + bytes(4) + whole)).count() == 2000
    for at in (0, len(whole) // 2):
        damaged = whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]
        with pytest.raises(ab.ReadError):
            ab.read_text(saved(tmp_path, whole + damaged + whole)).count()


@pytest.mark.parametrize("command", ["zstd", "zstd --long=30", "pzstd -p 1"])
def test_zstd_goes_both_ways_with_the_real_tools(tmp_path, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"{command} is not installed")
    run = partial(subprocess.run, capture_output=True, check=True)
    path = saved(tmp_path, run([*command.split(), "-c"], input=b"a\nb\n").stdout)
    assert ab.read_text(path).to_list() == ["a", "b"]
    ab.read_text(path).write(sinks.text(tmp_path / "out.zst"))
    assert run([*command.split(), "-dc", tmp_path / "out.zst"]).stdout == b"a\nb\n"


def test_zstd_without_its_extra_says_what_to_install(tmp_path, monkeypatch):
    path = saved(tmp_path, PACKERS["zst"](b"a\n"))
    for module in ("backports.zstd", "compression.zstd"):
        monkeypatch.setitem(sys.modules, module, None)
    for use in (ab.read_text(path).count, partial(sinks.text, tmp_path / "out.zst")):
        with pytest.raises(ab.MissingExtraError, match=r"anabranch\[zstd\]"):
            use()


def test_the_start_of_a_cut_archive_can_be_kept(tmp_path):
    lines = [f"line {n}" for n in range(50_000)]
    path = saved(tmp_path, gzip.compress("\n".join(lines).encode())[:50_000], "in.gz")
    good, (bad,) = diverted(tmp_path, partial(ab.read_text, path))
    assert len(good) > 10_000
    assert good == lines[: len(good)]
    assert bad["line"] == len(good) + 1
    assert lines[len(good)].startswith(bad["record"])


def test_undecodable_bytes_name_the_line_and_the_option(tmp_path):
    path = saved(tmp_path, "a\nb\nSchön\n".encode("cp1252"))
    with pytest.raises(ab.ReadError, match=r"(?s)in.txt, line 3: Byte 0xf6.*encoding=") as caught:
        ab.read_text(path, block_size=2).with_engine("local").count()
    assert (caught.value.file, caught.value.line) == (str(path), 3)
    assert ab.read_text(path, encoding="cp1252").to_list()[-1] == "Schön"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_is_never_misread(tmp_path, encoding):
    path = saved(tmp_path, "one\ntwo".encode(encoding))
    with pytest.raises(ab.ReadError, match=f"encoding='{encoding}'"):
        ab.read_text(path).count()
    for given_as in (encoding, "utf-16"):
        assert ab.read_text(path, encoding=given_as).to_list() == ["one", "two"]


def test_damage_in_a_wide_encoding_has_a_line(tmp_path):
    path = saved(tmp_path, "one\ntwo".encode("utf-16")[:-1])
    with pytest.raises(ab.ReadError, match="line 2: Some bytes are not valid utf-16"):
        ab.read_text(path).count()


def test_an_endless_line_is_refused_without_reading_it(tmp_path):
    path = saved(tmp_path, "first\n" + "x" * 2000)
    os.truncate(path, 50 * 2**30)  # sparse
    with pytest.raises(ab.ReadError, match=r"(?s)line 2: .* longer than 16 MB.*max_line="):
        ab.read_text(path).with_engine("local").count()


def test_a_workbook_is_not_read_as_text(tmp_path):
    with zipfile.ZipFile(tmp_path / "book.xlsx", "w") as archive:
        archive.writestr("a.txt", "one\n")
    with pytest.raises(ab.ReadError, match="Excel workbook"):
        ab.read_csv(tmp_path / "book.xlsx").count()
    assert ab.read_text(f"zip://*.txt::{tmp_path}/book.xlsx").to_list() == ["one"]


def test_parquet_and_tar_are_not_read_as_text(tmp_path):
    for name, rows in (("full", [{"a": 1}]), ("empty", [])):
        ab.stream(rows).write(sinks.parquet(tmp_path / f"{name}.parquet"))
        with pytest.raises(ab.ReadError, match="Use ab.read_parquet"):
            ab.read_text(tmp_path / f"{name}.parquet").count()
    with tarfile.open(tmp_path / "in.tgz", "w:gz") as archive:
        archive.add(saved(tmp_path, "one\n"))
    with pytest.raises(ab.ReadError, match="tar archive"):
        ab.read_text(tmp_path / "in.tgz").count()


def test_paths_globs_and_folders(tmp_path, monkeypatch):
    root = tmp_path / "odd [1]"
    for name in ("b.txt", "a.txt", "sub/c.txt", "sub/d.log", ".hidden", "_SUCCESS"):
        saved(root, name, name)
    monkeypatch.chdir(root)
    assert ab.read_text(".").to_list() == ["a.txt", "b.txt", "sub/c.txt", "sub/d.log"]
    assert ab.read_text("*.txt").to_list() == ["a.txt", "b.txt"]
    assert ab.read_text("**/*.txt").to_list() == ["a.txt", "b.txt", "sub/c.txt"]
    assert ab.read_text("sub/**").to_list() == ["sub/c.txt", "sub/d.log"]
    assert ab.read_text([root / "b.txt", f"file://{root}/a.txt"]).to_list() == ["b.txt", "a.txt"]


@pytest.mark.parametrize("name", ["*.nothing", "missing.txt", "empty", "no/such/*"])
def test_input_that_is_not_there_is_an_error(tmp_path, name):
    (tmp_path / "empty").mkdir()
    with pytest.raises(ab.ReadError, match=re.escape(name)):
        ab.read_text(tmp_path / name).count()


def test_a_pipe_is_refused_instead_of_hanging(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ab.ReadError, match="pipe or a device"):
        ab.read_text(tmp_path / "pipe").count()


def test_a_file_system_in_the_clients_memory_works_from_workers():
    ab.stream(range(9)).with_engine("local").map(str).write(sinks.text("memory://t/out/"))
    for path in ("memory://t/out", "memory://t/out/part-*"):
        assert ab.read_text(path).with_engine("local").collect(c.sum(int)) == 36
    ab.stream("ab").write(sinks.text("memory://at-the-root.txt"))
    assert ab.read_text("memory://at-the-root.txt").to_list() == ["a", "b"]


def test_a_web_server_without_ranges(tmp_path):
    saved(tmp_path, "\ufeffa,b\n" + "1,2\n" * 5000, "in.csv")
    saved(tmp_path, gzip.compress(b"one\ntwo\n"), "in.gz")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}"
            assert ab.read_csv(f"{url}/in.csv?x=1").to_list() == [{"a": "1", "b": "2"}] * 5000
            assert ab.read_text(f"{url}/in.gz").to_list() == ["one", "two"]
        finally:
            server.shutdown()


def test_json_lines_skip_blank_lines(tmp_path):
    path = saved(tmp_path, '\ufeff{"a": 1}\r\n\r\n  \n[2]\n"x\u2028"')
    assert ab.read_jsonl(path).to_list() == [{"a": 1}, [2], "x\u2028"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"a": }', "not valid JSON.* column 7"),
        ("1 2", "Extra data"),
        ("// note", "no comments"),
        ("[", "one JSON array"),
        ("[" * 200_000, "nested more deeply"),
        ("9" * 5000, "cannot be read"),
    ],
    ids=range(6),
)
def test_broken_json_names_its_line(tmp_path, line, message):
    with pytest.raises(ab.ReadError, match=f"(?s)line 3: .*{message}"):
        ab.read_jsonl(saved(tmp_path, f"1\n\n{line}\n2\n")).count()


@pytest.mark.parametrize(
    "options", [{"block_size": 0}, {"block_size": "big"}, {"encoding": "hex"}, {"on_error": "skip"}]
)
def test_bad_options_are_refused_at_once(options):
    with pytest.raises(ab.UsageError, match=next(iter(options))):
        ab.read_text("anything", **options)
