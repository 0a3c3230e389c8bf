"""The same jobs, as the users of other tools write them. All of it stays on loopback."""

import contextlib
import itertools
import operator
import os
import sys
from collections import Counter, defaultdict

CORES = len(os.sched_getaffinity(0))


def _count_range(path, start, stop):
    counts = Counter()
    with open(path, "rb") as file:
        if start:
            file.seek(start - 1)
            file.readline()
        while (left := stop - file.tell()) > 0:
            data = file.read(min(left, 1 << 16))
            lines = (data if data.endswith(b"\n") else data + file.readline()).decode().split("\n")
            counts.update(itertools.chain.from_iterable(map(str.split, lines)))
    return counts


def pool_wordcount(pool, path):
    """The limit for Python: one byte range for each core, and no Python code for each word."""
    cuts = [os.path.getsize(path) * n // CORES for n in range(CORES + 1)]
    total, *others = pool.starmap(_count_range, [(path, *cut) for cut in itertools.pairwise(cuts)])
    for other in others:
        total.update(other)
    return total


@contextlib.contextmanager
def spark_session():
    from pyspark.sql import SparkSession

    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", PYSPARK_PYTHON=sys.executable)
    builder = SparkSession.builder.master(f"local[{CORES}]")
    for name, value in {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.log.level": "ERROR",
    }.items():
        builder = builder.config(name, value)
    with builder.getOrCreate() as session:
        yield session


@contextlib.contextmanager
def dask_client():
    from distributed import Client

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with Client(n_workers=CORES, **options) as client:
        yield client


def spark_wordcount(session, path):
    words = session.sparkContext.textFile(path).flatMap(str.split)
    return words.map(lambda word: (word, 1)).reduceByKey(operator.add).collectAsMap()


def dask_wordcount(client, path):
    import dask.bag

    lines = dask.bag.read_text(path, blocksize=os.path.getsize(path) // (2 * CORES) + 1)
    return dict(lines.map(str.split).flatten().frequencies().compute(scheduler=client))


def spark_pagerank(session, path, iterations, *, tuned):
    """The textbook form joins cached links with ranks. Tuned, the two are partitioned alike, so
    that the join shuffles nothing and the number of partitions does not grow."""
    partitions = CORES if tuned else None
    rows = session.sparkContext.textFile(path).map(str.split)
    links = rows.map(lambda row: (row[0], row[1:]))
    links = (links.partitionBy(CORES) if tuned else links).cache()
    count = links.count()
    ranks = links.mapValues(lambda _: 1 / count)

    def shares(page):
        name, (targets, rank) = page
        share = rank / len(targets)
        return [(name, 0.0), *[(target, share) for target in targets]]

    for _ in range(iterations):
        sent = links.join(ranks, partitions).flatMap(shares)
        ranks = sent.reduceByKey(operator.add, partitions).mapValues(
            lambda total: 0.15 / count + 0.85 * total
        )
    result = ranks.collectAsMap()
    links.unpersist()
    return result


def plain_pagerank(path, iterations):
    with open(path) as file:
        links = {name: targets for name, *targets in map(str.split, file)}
    ranks = dict.fromkeys(links, 1 / len(links))
    for _ in range(iterations):
        sums = defaultdict(float)
        for name, targets in links.items():
            share = ranks[name] / len(targets)
            for target in targets:
                sums[target] += share
        ranks = {name: 0.15 / len(links) + 0.85 * sums[name] for name in links}
    return ranks
