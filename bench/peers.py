"""The same jobs, as the users of other tools write them."""

import itertools
import logging
import math
import operator
import os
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


def spark_wordcount(session, path):
    words = session.sparkContext.textFile(path).flatMap(str.split)
    return words.map(lambda word: (word, 1)).reduceByKey(operator.add).collectAsMap()


def dask_wordcount(client, path):
    import dask.bag

    lines = dask.bag.read_text(path, blocksize=os.path.getsize(path) // (2 * CORES) + 1)
    return dict(lines.map(str.split).flatten().frequencies().compute(scheduler=client))


def ray_wordcount(paths):
    """Ray Data's best form: count each whole block in map_batches, and merge in the driver."""
    import ray.data

    def count(table):
        counts = Counter(itertools.chain.from_iterable(map(str.split, table["text"].to_pylist())))
        return table.from_pydict({"word": list(counts), "count": list(counts.values())})

    ray.data.DataContext.get_current().enable_progress_bars = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    lines = ray.data.read_text(paths, override_num_blocks=CORES)
    counted = lines.map_batches(count, batch_format="pyarrow", batch_size=None)
    total = Counter()
    for table in counted.iter_batches(batch_format="pyarrow", batch_size=None):
        total.update(dict(zip(table["word"].to_pylist(), table["count"].to_pylist(), strict=True)))
    return total


def plain_kmeans_step(path, centroids):
    members = defaultdict(list)
    with open(path) as file:
        for line in file:
            point = list(map(float, line.split()))
            members[min(centroids, key=lambda centroid: math.dist(point, centroid))].append(point)
    groups = (members[centroid] for centroid in centroids)
    return [[sum(axis) / len(group) for axis in zip(*group, strict=True)] for group in groups]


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
