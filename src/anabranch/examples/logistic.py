"""Logistic regression: Algorithm 1 of the Java2SDG paper, with its indexes and dot product mended.

Each replica learns from the batches that it is given, and after each epoch they are averaged.
"""

import math
import operator
import random
import tempfile
from collections.abc import Sequence
from typing import Any

import anabranch as ab

LabelledPoint = tuple[Sequence[float], int]
"""The features, and the label: 0 or 1."""


class LogisticRegression:
    weights = ab.partial(list[float])

    def __init__(self, features: int, delta: float = 0.01) -> None:
        self.features, self.delta = features, delta

    def train(self, batch: list[LabelledPoint]) -> None:
        weights = self.weights or [0.0] * self.features
        for sample, label in batch:
            step = (label - self._classify(sample, weights)) * self.delta
            weights = [w + step * f for w, f in zip(weights, sample, strict=True)]
        self.weights = weights

    def synchronise(self) -> None:
        learnt = [weights for weights in ab.replicas(self.weights) if weights]
        ab.assign_replicas(self.weights, [sum(w) / len(learnt) for w in zip(*learnt, strict=True)])

    def test(self, sample: Sequence[float]) -> float:
        return self._classify(sample, self.weights)

    def _classify(self, sample: Sequence[float], weights: list[float]) -> float:
        z = sum(map(operator.mul, weights, sample))
        return 0.5 + 0.5 * math.tanh(z / 2)  # the logistic function, in a form that cannot overflow


def fit(service: Any, samples: list[LabelledPoint], epochs: int, size: int = 32) -> None:
    for _ in range(epochs):
        ab.wait(
            ab.gather(service.train(samples[n : n + size]) for n in range(0, len(samples), size))
        )
        ab.wait(service.synchronise())


def accuracy(service: Any, samples: list[LabelledPoint]) -> float:
    answers = ab.wait(ab.gather(service.test(sample) for sample, _ in samples))
    right = sum((p > 0.5) == label for p, (_, label) in zip(answers, samples, strict=True))
    return float(right / len(samples))


def invent(count: int, features: int) -> list[LabelledPoint]:
    luck = random.Random(1)
    truth = [luck.gauss(0, 1) for _ in range(features)]
    points = [[luck.gauss(0, 1) for _ in range(features)] for _ in range(count)]
    return [(x, int(sum(map(operator.mul, truth, x)) + luck.gauss(0, 1) > 0)) for x in points]


def main(samples: int = 5000, features: int = 20, epochs: int = 5, hosts: int = 2) -> None:
    """Train on invented samples, and print the accuracy on as many others."""
    data = invent(2 * samples, features)
    with tempfile.TemporaryDirectory() as folder, ab.Cluster(folder, hosts=hosts) as cluster:
        service = ab.compile(LogisticRegression, features).deploy(cluster)
        fit(service, data[:samples], epochs)
        print(f"accuracy: {accuracy(service, data[samples:]):.1%}")
