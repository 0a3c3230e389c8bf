"""anabranch on Spark, Dask and Ray, against the same job written for each of them directly."""

import math

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines
from anabranch.examples import kmeans as example
from bench import inputs, peers
from bench.measure import race, ratio


def _wordcount(engine, natives, at_least):
    words = ab.read_text(inputs.text()).with_engine(engine).flat_map(str.split)
    contenders = {"anabranch": lambda: words.collect(c.frequencies()), **natives}
    took = race(contenders, inputs.word_counts())
    best = min(natives, key=took.get)
    ratio(f"{best} / anabranch", took[best] / took["anabranch"], at_least=at_least)


def spark():
    """WordCount in one Spark session"""
    with engines.Spark() as engine:
        native = {"RDD reduceByKey": lambda: peers.spark_wordcount(engine.session, inputs.text())}
        _wordcount(engine, native, 1.85)


def dask():
    """WordCount on one Dask cluster"""
    with engines.Dask() as engine:
        native = {"bag frequencies": lambda: peers.dask_wordcount(engine.client, inputs.text())}
        _wordcount(engine, native, 3)


def ray():
    """WordCount on one Ray"""
    with engines.Ray() as engine:
        engine.connect()
        natives = {
            "Ray Data, one file": lambda: peers.ray_wordcount(inputs.text()),
            "Ray Data, a file for each core": lambda: peers.ray_wordcount(inputs.text_in_parts()),
        }
        _wordcount(engine, natives, 1.2)


def kmeans():
    """one iteration over 1,000,000 points of 4 dimensions, k = 10"""

    def same(centroids, expected):
        pairs = zip(centroids, expected, strict=True)
        return all(math.dist(*pair) < 1e-6 for pair in pairs)

    def points(engine):
        lines = ab.read_text(inputs.points()).with_engine(engine)
        return lines.map(lambda line: tuple(map(float, line.split())))

    start = points("inline").limit(10).to_list()
    with engines.Spark() as spark, engines.Ray() as ray:
        on_disk, in_memory = points(spark).persist(), points(spark).with_engine(ray).persist()
        contenders = {
            "Ray collection": lambda: example.step(in_memory.stream(), start),
            "Spark, parsed points on disk": lambda: example.step(on_disk.stream(), start),
            "Spark, text on disk": lambda: example.step(points(spark), start),
        }
        took = race(contenders, peers.plain_kmeans_step(inputs.points(), start), same=same)
    for name in list(contenders)[1:]:
        ratio(f"{name} / Ray", took[name] / took["Ray collection"])
    print("     the paper, Hadoop / Coherence: 2.3 to 3.1 x")


BENCHMARKS = {run.__name__: run for run in (spark, dask, ray, kmeans)}
