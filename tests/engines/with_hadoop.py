"""HDFS, YARN and Coherence. test_hadoop.py runs these in a namespace."""

import os
import random
import signal
from collections import Counter
from functools import partial
from operator import itemgetter

import hadoop
import psutil
import pytest
from servers import is_alive

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.base.system.locations import Location
from anabranch.examples import kmeans
from anabranch.testing.engine.faults import DyingSink


@pytest.fixture(scope="module")
def yarn(tmp_path_factory):
    with (
        hadoop.mini_cluster(tmp_path_factory.mktemp("x") / "mini"),
        engines.MapReduce(workers=2) as e,
    ):
        assert not e.shares_disk()
        yield e


@pytest.fixture(scope="module")
def hdfs(yarn):
    return yarn.storage.parent.path


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    with hadoop.coherence(tmp_path_factory.mktemp("coherence")) as started:
        yield started


ROWS = [{"n": str(n), "text": f"é,\n{n}"} for n in range(30_000)]


@pytest.mark.parametrize("name", ["a b#.csv", "rows.jsonl.gz", "jsonl/", "parquet/"])
def test_files_in_hdfs_need_no_job(hdfs, name):
    kind = next(kind for kind in ("csv", "jsonl", "parquet") if kind in name)
    with engines.Local(workers=2) as local:
        for rows in (ROWS[:9], ROWS):
            sink = getattr(sinks, kind)(f"{hdfs}/{name}", overwrite=True)
            ab.stream(rows).with_engine(local).write(sink)
        read = getattr(ab, f"read_{kind}")
        assert read(f"{hdfs}/{name}").with_engine(local).to_list() == ROWS
        assert read(f"{hdfs}/?{name[1:]}").with_engine(local).count() == len(ROWS)
    with pytest.raises(ab.Error, match="missing"):
        read(f"{hdfs}/missing").count()
    with pytest.raises(ab.Error, match="NameNode"):
        read("hdfs://127.0.0.1:1/x").count()


def test_word_count_and_a_query_of_two_stages_on_yarn(yarn, hdfs, tmp_path):
    luck = random.Random(1)
    lines = [" ".join(f"w{luck.randrange(999)}" for _ in range(9)) for _ in range(60_000)]
    ab.stream(lines).with_engine("inline").write(sinks.text(f"{hdfs}/words.txt"))
    expected, large = Counter(" ".join(lines).split()), luck.randbytes(100_000)

    def split(line):
        if line == lines[0] and large and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return line.split()

    words = ab.read_text(f"{hdfs}/words.txt").with_engine(yarn).flat_map(split)
    words.group_by(str, c.count()).persist("counts")
    assert (tmp_path / "died").exists()
    assert Location(f"{hdfs}/anabranch/counts.json").exists()
    counts = yarn.collection("counts").stream()
    assert dict(counts.with_engine("inline").to_list()) == expected
    assert counts.map(itemgetter(1)).collect(c.max()) == max(expected.values())


def test_plain_values_go_both_ways_between_java_and_python(grid):
    address, in_java = grid
    read = partial(ab.read_coherence, address=address)
    theirs = {"text": "é\n", "list": [1, 2.5, True], "map": {"a": 1}, "big": 10**30, 7: 1 << 40}
    assert dict(read("java").to_list()) == theirs
    assert set(read("java", what="keys").to_list()) == set(theirs)
    ours = theirs | {
        "text": "é",
        "nulls": {"a": None, "b": {"c": None}},
        ("a", 1): {"py/object": "os.system"},
    }
    pairs = sinks.coherence("python", address=address, key=itemgetter(0), value=itemgetter(1))
    ab.stream(ours.items()).write(pairs)
    assert dict(read("python").to_list()) == ours
    for entry in (
        "7=Long 1099511627776",
        f"big=BigInteger {10**30}",
        "list=List [1, 2.5, true]",
        "map=Map {a=1}",
        "nulls=Map {a=null, b={c=null}}",
        "text=String é",
    ):
        assert entry in in_java("python")
    for wrong in ({2}, None, {1: 2}, "x" * 5_000_000):
        with pytest.raises(ab.WriteError, match="plain values"):
            ab.stream([(1, wrong)]).write(pairs)


def test_a_retried_task_overwrites_its_own_entries(grid, tmp_path):
    sink = sinks.coherence("numbers", address=grid[0])
    with engines.Local(workers=2) as local:
        ab.stream(range(12_000)).with_engine(local).write(DyingSink(sink, tmp_path / "died"))
        values = ab.read_coherence("numbers", address=grid[0], what="values").with_engine(local)
        assert (tmp_path / "died").exists() and values.to_list() == list(range(12_000))
        assert ab.last_report().stages[0].tasks > 1
        ab.stream(range(9)).with_engine(engines.Live(tmp_path / "store", hosts=0)).write(sink)
        assert values.count() == 12_009


def test_a_cache_that_is_out_of_reach_says_what_to_do():
    for run in (
        lambda: ab.read_coherence("a", address="127.0.0.1:1").count(),
        lambda: ab.stream([1]).write(sinks.coherence("a", address="127.0.0.1:1")),
        lambda: engines.Inline(storage="coherence://127.0.0.1:1/a").collection("points"),
    ):
        with pytest.raises(ab.UnavailableError, match="gRPC proxy"):
            run()


def test_the_papers_k_means(yarn, hdfs, grid):
    luck, storage = random.Random(1), f"coherence://{grid[0]}/collections"
    lines = [f"{luck.gauss(n % 3 * 10, 1)} {luck.gauss(0, 1)}" for n in range(90_000)]
    ab.stream(lines).with_engine("inline").write(sinks.text(f"{hdfs}/points.txt"))
    parse, start = partial(kmeans.parse, None), [(1.0, 1.0), (8.0, 0.0), (15.0, 0.0)]
    with engines.Ray(workers=2, storage=storage) as ray:
        parsed = ab.read_text(f"{hdfs}/points.txt").with_engine(yarn).map(parse)
        points, centroids = parsed.with_engine(ray).persist("points"), start
        assert ab.last_report().stages[0].engine == "mapreduce"
        for _ in range(3):
            centroids = kmeans.step(points.stream(), centroids)
        assert {stage.engine for stage in ab.last_report().stages} == {"ray"}
    assert "points.json" in grid[1]("collections")
    kept = engines.Inline(storage=storage).collection("points")
    assert list(kept) == list(map(parse, lines))
    for _ in range(3):
        groups = [[], [], []]
        for point in map(parse, lines):
            groups[kmeans.nearest(start, point)].append(point)
        start = [tuple(sum(axis) / len(axis) for axis in zip(*g, strict=True)) for g in groups]
    assert centroids == [pytest.approx(centroid) for centroid in start]
    kept.drop()
    assert grid[1]("collections") == grid[1]("collections-data") == "[]"


def test_a_cache_that_goes_away_is_an_error(grid):
    assert ab.read_coherence("java", address=grid[0]).with_engine("inline").count()
    children = filter(is_alive, psutil.Process().children())
    (member,) = (child for child in children if "CacheClient" in str(child.cmdline()))
    member.kill()
    for _ in range(2):
        with pytest.raises(ab.UnavailableError):
            ab.read_coherence("java", address=grid[0]).with_engine("inline").count()
