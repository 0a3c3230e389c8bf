"""K-means: Programs 4 and 5 of the DistributableStream paper.

One engine parses the points, another holds them and assigns them to clusters, and the client
updates the centroids.
"""

import math
import operator
import random
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import typer

import anabranch as ab
from anabranch import collectors as c

Point = tuple[float, ...]
Total = tuple[Point, int]


def parse(dimensions: int | None, line: str) -> Point:
    fields = line.replace(",", " ").split()[:dimensions]
    try:
        point = tuple(map(float, fields))
    except ValueError as error:
        raise ab.ReadError(
            f"The line {line!r:.80} is not a point ({error}).\n"
            "Use --skip-rows for a header, and --dimensions to leave out the last columns."
        ) from None
    if not all(map(math.isfinite, point)):
        raise ab.ReadError(f"The line {line!r:.80} has a coordinate that is not finite.")
    return point


def nearest(centroids: Sequence[Point], point: Point) -> int:
    if len(point) != len(centroids[0]):
        raise ab.ReadError(f"The points {point} and {centroids[0]} differ in length.")
    distances = [math.dist(point, centroid) for centroid in centroids]
    return distances.index(min(distances))


def add(left: Total, right: Total) -> Total:
    return tuple(map(operator.add, left[0], right[0])), left[1] + right[1]


def step(points: ab.Stream[Point], centroids: list[Point]) -> list[Point]:
    """Move each centroid to the mean of its points. One without points stays."""
    totals = points.collect(c.to_dict(partial(nearest, centroids), lambda p: (p, 1), add))
    means = {index: tuple(x / n for x in total) for index, (total, n) in totals.items()}
    return [means.get(index, centroid) for index, centroid in enumerate(centroids)]


def kmeans(
    points: ab.Stream[Point], k: int, iterations: int = 20, seed: int = 1, threshold: float = 1e-9
) -> list[Point]:
    kept = points.persist()
    try:
        centroids = kept.stream().collect(c.sample(k, seed=seed))
        for _ in range(iterations if centroids else 0):
            before, centroids = centroids, step(kept.stream(), centroids)
            if sum(map(math.dist, before, centroids)) <= threshold:
                break
    finally:
        kept.drop()
    return sorted(centroids)


def main(
    file: Annotated[str | None, typer.Argument(help="By default, invented points.")] = None,
    k: int = 3,
    iterations: int = 20,
    seed: int = 1,
    skip_rows: int = 0,
    dimensions: int | None = None,
    iterate_on: str | None = None,
    encoding: str | None = None,
) -> None:
    """Print the centroids of a file of points, one to a line, with commas or spaces between.

    The points are parsed on --engine, and clustered on --iterate-on if that is given.
    """
    luck = random.Random(1)
    invented = [f"{luck.gauss(n % 3 * 10, 1)} {luck.gauss(0, 1)}" for n in range(900)]
    lines = ab.read_text(file, encoding=encoding) if file else ab.stream(invented)
    rows = lines.skip(skip_rows) if skip_rows else lines
    points = rows.filter(str.strip).map(partial(parse, dimensions))
    for centroid in kmeans(
        points.with_engine(iterate_on) if iterate_on else points, k, iterations, seed
    ):
        print(", ".join(f"{x:.6g}" for x in centroid))
