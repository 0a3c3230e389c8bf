"""One query on several engines, each a private one on loopback."""

import dataclasses
import ipaddress
import itertools
import os
import random
import sys
from collections import Counter
from operator import itemgetter

import pandas
import psutil
import pytest
from servers import need_java

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.connectors.arrow import MapItems
from anabranch.examples.kmeans import kmeans

pytestmark = pytest.mark.servers

NAMES = ["inline", "local", "ray", "spark", "dask"]


@pytest.fixture(scope="module")
def on():
    need_java()
    made = [engines.Inline(), engines.Local(), engines.Ray(), engines.Spark(), engines.Dask()]
    yield dict(zip(NAMES, made, strict=True))
    for engine in made:
        engine.close()


def whereabouts(_=None):
    """Which engine's worker is this?"""
    process = psutil.Process()
    command = " ".join(process.cmdline())
    signs = {"ray::": "ray", "pyspark": "spark", "multiprocessing": "dask", "local.worker": "local"}
    return next((name for sign, name in signs.items() if sign in command), "inline")


@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(NAMES, 2)))
def test_every_pair_of_engines(on, first, second):
    numbers = ab.stream(range(60)).with_engine(on[first]).map(lambda n: (n, whereabouts()))
    moved = numbers.with_engine(on[second]).map(lambda record: (*record, whereabouts()))
    assert moved.to_list() == [(n, first, second) for n in range(60)]
    if "inline" not in (first, second):
        assert "pull:" in moved.explain()


def test_a_change_of_engine_after_a_shuffle_and_inside_a_join(on):
    words = ab.stream(["a b", "b c b"]).with_engine(on["spark"]).flat_map(str.split)
    counts = words.collect_to_stream(c.frequencies()).with_engine(on["ray"])
    names = ab.stream("ab").with_engine(on["dask"]).map(lambda word: (word, word.upper()))
    pairs = counts.join(names, itemgetter(0), itemgetter(0)).with_engine(on["local"]).sorted()
    assert pairs.to_list() == [(("a", 1), ("a", "A")), (("b", 3), ("b", "B"))]
    assert {stage.engine for stage in ab.last_report().stages} == set(NAMES) - {"inline"}


def test_an_endless_stream_crosses_engines(on):
    squares = ab.stream(itertools.count()).with_engine(on["ray"]).map(lambda n: n * n)
    assert squares.with_engine(on["dask"]).map(str).limit(3).to_list() == ["0", "1", "4"]


def engines_used():
    return [stage.engine for stage in ab.last_report().stages if stage.tasks]


def test_stages_that_would_only_move_data_are_left_out(on, tmp_path):
    (path := tmp_path / "in.txt").write_text("1\n2\n")
    detour = ab.stream(ab.read_text(path)).with_engine(on["spark"]).with_engine(on["inline"])
    numbers = detour.with_engine(on["ray"]).map(int)
    assert numbers.with_engine(on["dask"]).with_engine(on["ray"]).collect(c.sum()) == 3
    assert engines_used() == ["ray"]
    numbers.with_engine(on["spark"]).write(sinks.text(tmp_path / "out"))
    assert engines_used() == ["ray"]
    pushed = numbers.with_engine(on["spark"]).persist()
    assert (engines_used(), pushed.engine) == (["ray"], on["spark"])
    assert pushed.stream().with_engine(on["dask"]).count() == 2
    assert engines_used() == ["dask"]


def test_records_do_not_pass_through_the_client(on):
    client = os.getpid()

    def arrive():
        assert os.getpid() != client
        return Watched()

    class Watched:
        def __reduce__(self):
            return arrive, ()

    stream = ab.stream(range(8)).with_engine(on["spark"]).map(lambda _: Watched()).repartition(2)
    kept = stream.with_engine(on["ray"]).repartition(3).persist()
    assert kept.stream().with_engine(on["dask"]).repartition(2).count() == 8
    with pytest.raises(AssertionError):
        list(kept)


@pytest.mark.parametrize("home", NAMES)
def test_a_collection_is_readable_from_every_engine(on, home):
    kept = ab.stream([(1, "a"), (2, "b")]).with_engine(on[home]).map(tuple).persist()
    assert kept.stream().map(whereabouts).to_list() == [home, home]
    for engine in on.values():
        found = kept.stream().with_engine(engine).map(lambda pair: dict(kept)[pair[0]])
        assert found.to_list() == ["a", "b"]


def test_program_5_gives_the_centroids_of_inline(on, tmp_path):
    draws = random.Random(1)
    rows = (f"{draws.gauss(n % 4 * 5, 2)} {draws.gauss(n % 3, 2)}\n" for n in range(3000))
    (path := tmp_path / "points").write_text("".join(rows))

    def centroids(parse_on, iterate_on):
        lines = ab.read_text(path).with_engine(on[parse_on])
        points = lines.map(lambda line: tuple(map(float, line.split()))).with_engine(on[iterate_on])
        return [x for centroid in kmeans(points, k=4, iterations=5) for x in centroid]

    federated = centroids("spark", "ray")
    assert set(engines_used()) == {"ray"}
    assert federated == pytest.approx(centroids("inline", "inline"), rel=1e-9)


def test_rdds_and_dataframes(on):
    spark = on["spark"]
    rdd = spark.session.sparkContext.parallelize(range(3000), 3).filter(lambda n: n >= 1000)
    rows = spark.stream(rdd).with_engine(on["ray"]).map(lambda n: {"n": n, "odd": n % 2 or None})
    assert spark.to_rdd(rows).map(itemgetter("n")).collect() == list(range(1000, 3000))
    frame = spark.to_dataframe(rows.limit(4))
    assert spark.stream(frame.where("odd = 1")).to_list() == [
        {"n": n, "odd": 1} for n in (1001, 1003)
    ]
    assert spark.to_dataframe(ab.stream([]), "n int").count() == 0


def test_records_keep_their_class_in_an_rdd(on):
    point = dataclasses.make_dataclass("Point", ["x"], frozen=True)
    rdd = on["spark"].to_rdd(ab.stream([1]).map(point))
    assert rdd.filter(lambda record: isinstance(record, point)).collect() == [point(1)]


def test_tables_never_change_a_value_or_lose_a_column(on):
    spark, ray = on["spark"], on["ray"]
    pairs, expected = ab.stream([("a", 1), ("b", 2.5)]), [{"k": "a", "v": 1}, {"k": "b", "v": 2.5}]
    assert spark.stream(spark.to_dataframe(pairs, columns=["k", "v"])).to_list() == expected
    assert ray.stream(ray.to_dataset(pairs, columns=["k", "v"])).to_list() == expected
    for convert in (spark.to_dataframe, ray.to_dataset):
        for values in ([2**63], [1, "a"], [(1, 2)], [2**60, 0.5]):
            with pytest.raises(ab.WriteError):
                convert(ab.stream(values))
    maps = ab.stream([{"m": MapItems([(1, "a")])}])
    assert spark.to_dataframe(maps).first().m == {1: "a"}
    with pytest.raises(ab.WriteError, match="column 'item'"):
        spark.to_dataframe(ab.stream([pandas.Timestamp(1)]))
    with pytest.raises(ab.UsageError, match="two columns named 'a'"):
        spark.stream(spark.session.sql("select 1 a, 2 a"))


@pytest.mark.parametrize("name", NAMES)
def test_private_workers_see_the_clients_arguments(on, name):
    assert ab.stream([0]).with_engine(on[name]).map(lambda _: sys.argv).first() == sys.argv


def test_hadoop_input_formats(on, tmp_path):
    spark, path = on["spark"], str(tmp_path / "pairs")
    spark.session.sparkContext.parallelize([("a", 1), ("b", 2)], 2).saveAsSequenceFile(path)
    classes = "org.apache.hadoop.io.Text", "org.apache.hadoop.io.IntWritable"
    for package in ("mapreduce.lib.input", "mapred"):
        pairs = spark.read_hadoop(
            path, f"org.apache.hadoop.{package}.SequenceFileInputFormat", *classes
        )
        assert dict(pairs.with_engine(on["local"]).map(tuple)) == {"a": 1, "b": 2}
    with pytest.raises(ab.ReadError, match="ClassNotFound"):
        spark.read_hadoop(path, "no.Such", *classes)


def test_ray_datasets(on):
    import ray.data

    on["ray"].connect()
    rows = on["ray"].stream(ray.data.range(50)).map(lambda row: {"twice": row["id"] * 2})
    late = rows.concat(ab.stream([{"twice": 100, "late": "kept"}]))
    dataset = on["ray"].to_dataset(late.with_engine(on["dask"]).map(dict))
    assert dataset.sum("twice") == 2550
    assert Counter(row["late"] for row in dataset.take_all()) == {None: 50, "kept": 1}
    assert on["ray"].to_dataset(ab.stream("a")).take_all() == [{"item": "a"}]
    assert on["ray"].to_dataset(ab.stream([])).count() == 0


def test_dask_bags(on):
    import dask.bag

    dask_engine = on["dask"]
    numbers = dask_engine.stream(dask.bag.range(10, npartitions=3).map(abs))
    assert numbers.count() == 10
    bag = dask_engine.to_bag(numbers.with_engine(on["local"]).map(str))
    assert bag.map(int).compute(scheduler=dask_engine.client) == list(range(10))


def test_a_bag_may_use_ones_own_modules_and_is_not_changed(on):
    import dask.bag

    bag = dask.bag.range(2, npartitions=2).map(whereabouts).map(lambda name: [name])
    stream = on["dask"].stream(bag.persist(scheduler=on["dask"].client))
    for _ in range(4):
        assert stream.peek(lambda record: record.append(0)).to_list() == [["dask", 0]] * 2


def test_private_engines_listen_only_on_loopback(on):
    for engine in on.values():
        assert ab.stream([1]).with_engine(engine).count() == 1
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    pids = {process.pid for process in family}
    listeners = [s for s in psutil.net_connections() if s.pid in pids and s.status == "LISTEN"]
    addresses = {ipaddress.ip_address(s.laddr.ip.removeprefix("::ffff:")) for s in listeners}
    assert addresses
    assert all(address.is_loopback for address in addresses)
