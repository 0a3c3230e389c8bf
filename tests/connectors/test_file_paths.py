"""Files, folders and globs mean the same in every format, on a disk and behind a URL."""

import os

import fsspec
import pytest
from input_files import saved

import anabranch as ab
from anabranch import sinks, sources
from anabranch.testing import Simulator

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(params=["disk", "URL"])
def root(request, tmp_path):
    if request.param == "disk":
        yield str(tmp_path)
        return
    yield (url := f"memory://{os.urandom(4).hex()}")
    fsspec.filesystem("memory").rm(url, recursive=True)


def put(path, text):
    with fsspec.open(path, "w", expand=False, auto_mkdir=True) as file:
        file.write(text)


NAMES = [
    *("a.txt", "a/b.txt", "_c.txt", ".d.txt", "_SUCCESS", "_temporary/0/e.txt", ".staging/f.txt"),
    *("x[1]/g.txt", "x1/h.txt", "x2/i.txt"),
]


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("", "b a h i g"),
        ("*", "b a h i g"),
        ("**/*.txt", "c a b h i g"),
        ("*/*/*.txt", None),
        ("*.txt", "c a"),
        ("_*/0/*", "e"),
        ("_temporary", "e"),
        ("**/_temporary/**", "e"),
        (".*", "d f"),
        ("x[1]", "g"),
        ("x[1]/g.txt", "g"),
        ("x[1]/*.txt", "g"),
        ("x[12]/*.txt", "h i"),
    ],
)
def test_what_a_path_matches(root, path, found):
    for name in NAMES:
        put(f"{root}/{name}", name.removesuffix(".txt")[-1])
    if found:
        assert ab.read_text(f"{root}/{path}").to_list() == found.split()
    else:
        with pytest.raises(ab.ReadError, match="matches no file.* start with . or _"):
            ab.read_text(f"{root}/{path}").count()


@pytest.mark.parametrize("name", ["out[1]/", "out[1].txt", "t[1]/out.txt"])
def test_an_output_with_brackets_touches_no_other(root, name):
    other = f"{root}/{name.replace('[1]', '1')}"
    ab.stream("xyz").write(sinks.text(other))
    ab.stream("abc").write(sinks.text(f"{root}/{name}"))
    ab.stream("d").write(sinks.text(f"{root}/{name}", overwrite=True))
    assert ab.read_text(f"{root}/{name}").to_list() == ["d"]
    assert ab.read_text(other).to_list() == list("xyz")
    system, path = fsspec.core.url_to_fs(root)
    assert not [left for left in system.find(path, withdirs=True) if ".anabranch" in left]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_folders_add_their_fields(root, kind):
    sink, read = getattr(sinks, kind), getattr(ab, f"read_{kind}")
    ab.stream([{"n": "1"}]).write(sink(f"{root}/v=1/shop=a%20b/day=2/"))
    ab.stream([{"n": "2", "day": "own"}]).write(
        sink(f"{root}/v=1/shop=__HIVE_DEFAULT_PARTITION__/day=3/")
    )
    rows = [{"shop": None, "day": "own", "n": "2"}, {"shop": "a b", "day": "2", "n": "1"}]
    for path in ("v=1", "v=1/*", f"v=1/**/*.{kind}"):
        assert read(f"{root}/{path}").to_list() == rows
    assert read(f"{root}/v=1/shop=a%20b").to_list() == [{"day": "2", "n": "1"}]


def test_folder_fields_take_types_and_can_be_turned_off(tmp_path):
    saved(tmp_path, "n\n1\n", "csv/year=2026/a.csv")
    saved(tmp_path, '{"n": 1}\n[2]\n', "json/year=2026/a.jsonl")
    rows = ab.read_csv(tmp_path / "csv", types={"year": int, "n": int})
    assert rows.to_list() == [{"year": 2026, "n": 1}]
    assert ab.read_csv(tmp_path / "csv", folder_fields=False).to_list() == [{"n": "1"}]
    assert ab.read_jsonl(tmp_path / "json").to_list() == [{"year": "2026", "n": 1}, [2]]
    assert ab.read_jsonl(tmp_path / "json", folder_fields=False).to_list() == [{"n": 1}, [2]]
    with pytest.raises(ab.ReadError, match="folder above it: Column 'year' holds '2026'"):
        ab.read_csv(tmp_path / "csv", types={"year": bool}).count()


@pytest.mark.parametrize("path", ["v=1", "v=1/*/*.csv"])
def test_followed_files_get_folder_fields(tmp_path, path):
    saved(tmp_path, "n\n1\n", "v=1/shop=a/in.csv")
    follower = sources.csv(tmp_path / path, follow=True).follower(None, {})
    pieces = [piece for _ in range(3) for piece in follower.poll(100, 0).pieces]
    follower.close()
    records = [record for piece in pieces for batch in piece.batches for record in batch.records]
    assert records == [{"shop": "a", "n": "1"}]


def test_a_position_does_not_depend_on_folder_fields(tmp_path):
    """Stores from before these formats had folder fields hold such positions."""
    with Simulator(1, faults=False) as simulator:
        for fields, text in ((False, "n\n1\n"), (True, "n\n1\n2\n"), (False, "n\n1\n2\n3\n")):
            saved(tmp_path, text, "in/shop=a/part.csv")
            flow = ab.Workflow("copy")
            source = flow.source(sources.csv(tmp_path / "in", folder_fields=fields), name="in")
            source >> flow.sink(sinks.jsonl(tmp_path / "out.jsonl"), name="out")
            flow.deploy(simulator).wait()
    written = ab.read_jsonl(tmp_path / "out.jsonl").to_list()
    assert written == [{"n": "1"}, {"shop": "a", "n": "2"}, {"n": "3"}]
