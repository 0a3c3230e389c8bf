"""Online collaborative filtering: Algorithm 2 of the Java2SDG paper."""

import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

import anabranch as ab
from anabranch import engines, sinks


def add_vectors(vectors: list[dict[Any, float]]) -> dict[Any, float]:
    total: Counter[Any] = Counter()
    for vector in vectors:
        total.update(vector)
    return dict(total)


class Recommender:
    user_item = ab.partitioned(ab.Matrix)
    co_occurrence = ab.partial(ab.Matrix)

    @ab.atomic(False)  # two ratings at once may miss each other, which a recommender can bear
    def add_rating(self, user: str, item: str, rating: int) -> None:
        self.user_item[user, item] = rating
        for other, score in self.user_item.row(user).items():
            if score > 0:
                count = self.co_occurrence[item, other] + 1
                self.co_occurrence[item, other] = self.co_occurrence[other, item] = count

    def recommend(self, user: str) -> dict[Any, float]:
        row = self.user_item.row(user)
        parts = [m.multiply(row) for m in ab.replicas(self.co_occurrence)]
        return add_vectors(parts)


def parse(line: str) -> tuple[str, str, int]:
    user, item, rating, *_ = line.split("::")
    return user, item, int(rating)


def invent(count: int) -> list[str]:
    luck = random.Random(1)
    pairs = ((luck.randrange(500), int(luck.paretovariate(0.5)) % 200) for _ in range(count))
    return [f"{user}::film-{item}::{luck.randint(1, 10)}" for user, item in pairs]


def main(
    ratings: Annotated[Path | None, typer.Argument(help="Lines of user::item::rating.")] = None,
    user: str = "1",
    hosts: int = 2,
) -> None:
    """Load ratings, or invented ones, and print the items that score highest for one user."""
    lines = ab.read_text(ratings) if ratings else ab.stream(invent(5000))
    with tempfile.TemporaryDirectory() as folder, ab.Cluster(folder, hosts=hosts) as cluster:
        service = ab.compile(Recommender).deploy(cluster)
        load = lines.with_engine(engines.Live(cluster=cluster)).filter(str.strip).map(parse)
        load.write(sinks.calls(service.add_rating, star=True))
        scores = ab.wait(service.recommend(user))
    for item in sorted(scores, key=lambda item: (-scores[item], item))[:5]:
        print(f"{scores[item]:>8,} {item}")
