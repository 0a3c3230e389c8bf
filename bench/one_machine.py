"""The local engine against a hand-tuned pool, PySpark and Dask."""

import json
import math
import multiprocessing
import operator
import os
import statistics
import subprocess
import sys

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines
from anabranch.examples.pagerank import pagerank as our_pagerank
from bench import inputs, peers
from bench.measure import race, ratio


def wordcount():
    """100 MB of Zipf words, warm"""
    path = inputs.text()
    words = ab.read_text(path).with_engine("local").flat_map(str.split)
    paper = c.to_dict(lambda w: w, lambda w: 1, lambda a, b: a + b)
    called = c.to_dict(lambda w: w or "", lambda w: w and 1, lambda a, b: a + b)
    with (
        multiprocessing.get_context("spawn").Pool(peers.CORES) as pool,
        engines.Spark() as spark,
        engines.Dask() as dask,
    ):
        contenders = {
            "hand-tuned pool": lambda: peers.pool_wordcount(pool, path),
            "frequencies": lambda: words.collect(c.frequencies()),
            "to_dict": lambda: words.collect(paper),
            "to_dict, no lambda left out": lambda: words.collect(called),
            "PySpark RDD": lambda: peers.spark_wordcount(spark.session, path),
            "Dask bag": lambda: peers.dask_wordcount(dask.client, path),
        }
        took = race(contenders, inputs.word_counts())
    ours, limit = took["frequencies"], took["hand-tuned pool"]
    ratio("frequencies / pool", ours / limit, at_most=1.2)
    ratio("PySpark / frequencies", took["PySpark RDD"] / ours, at_least=3.5)
    ratio("PySpark / the same lambdas", took["PySpark RDD"] / took["to_dict, no lambda left out"])
    ratio("Dask / frequencies", took["Dask bag"] / ours, at_least=6)
    ratio("to_dict / pool", took["to_dict"] / limit, at_most=1.8)
    ratio("to_dict, no lambda left out / pool", took["to_dict, no lambda left out"] / limit)


def pagerank():
    """100,000 vertices, 1,000,000 edges, 10 iterations"""

    def same(ranks, expected):
        return len(ranks) == len(expected) and all(
            math.isclose(ranks[name], rank) for name, rank in expected.items()
        )

    path = inputs.graph()
    lines = ab.read_text(path).with_engine("local")
    with engines.Spark() as spark:
        contenders = {
            "anabranch": lambda: dict(our_pagerank(lines, 10).to_list()),
            "PySpark RDD": lambda: peers.spark_pagerank(spark.session, path, 10, tuned=False),
            "PySpark RDD, tuned": lambda: peers.spark_pagerank(spark.session, path, 10, tuned=True),
        }
        took = race(contenders, peers.plain_pagerank(path, 10), rounds=3, same=same)
    ratio("PySpark / anabranch", took["PySpark RDD"] / took["anabranch"], at_least=2.5)
    ratio("tuned PySpark / anabranch", took["PySpark RDD, tuned"] / took["anabranch"], at_least=2.5)


def _python(source, *arguments, engine="local"):
    command = [sys.executable, "-c", source, *arguments]
    # Where Python may not cache byte code, every start would include compiling the library.
    environment = {**os.environ, "ANABRANCH_ENGINE": engine, "PYTHONDONTWRITEBYTECODE": ""}
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout


_SMALL_JOB = """
import anabranch as ab
from anabranch import collectors as c

lines = [f"line {n} of ten" for n in range(10)]
counts = (
    ab.stream(lines)
    .flat_map(str.split)
    .filter(lambda word: word.isalpha())
    .collect(c.frequencies())
)
assert counts == {"line": 10, "of": 10, "ten": 10}
"""


def startup():
    """start Python, import, run a ten-line job, exit"""
    contenders = {
        "python -c pass": lambda: _python("pass"),
        "inline": lambda: _python(_SMALL_JOB, engine="inline"),
        "local": lambda: _python(_SMALL_JOB),
    }
    took = race(contenders, b"", rounds=21)
    ratio("inline / python", took["inline"] / took["python -c pass"], at_most=10)
    ratio("local / python", took["local"] / took["python -c pass"], at_most=25)


_MEASURED_JOB = """
import json, sys, time
import psutil
import anabranch as ab

ab.stream(range(99)).map(str).count()
start = time.perf_counter()
counts = ab.read_text(sys.argv[1]).flat_map(str.split).collect(ab.collectors.frequencies())
seconds = time.perf_counter() - start
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
lines = [line for process in family for line in open(f"/proc/{process.pid}/status")]
peak = sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
json.dump([seconds, peak / 1024, counts], sys.stdout)
"""


def scaling():
    """WordCount on ten times the text; memory is the sum of every process's peak"""
    runs = {1: [], 10: []}
    for _ in range(3):
        for times, path in ((1, inputs.text()), (10, inputs.text_ten_times())):
            seconds, megabytes, counts = json.loads(_python(_MEASURED_JOB, path))
            if counts != {word: n * times for word, n in inputs.word_counts().items()}:
                raise AssertionError("wrong counts")
            runs[times].append((seconds, megabytes))
    medians = {n: list(map(statistics.median, zip(*runs[n], strict=True))) for n in runs}
    for times, (seconds, megabytes) in medians.items():
        print(f"  {f'{times * 100} MB':<44}{seconds:8.3f} s  {megabytes:.0f} MB")
    time, memory = map(operator.truediv, medians[10], medians[1])
    ratio("time", time, at_most=11)
    ratio("peak memory", memory, at_most=1.2)


BENCHMARKS = {run.__name__: run for run in (wordcount, pagerank, startup, scaling)}
