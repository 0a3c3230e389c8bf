"""Spawn/gather, which takes 14 lines in the Clusterken paper."""

import math
import tempfile

import anabranch as ab


class Worker:
    def count_primes(self, numbers: range) -> int:
        return sum(all(n % d for d in range(2, math.isqrt(n) + 1)) for n in numbers)


class Boss:
    def count_primes(self, below: int, workers: int) -> ab.Promise[int]:
        shares = [range(2 + n, below, workers) for n in range(workers)]
        return ab.when(ab.gather(ab.spawn(Worker).count_primes(s) for s in shares), sum)


def main(below: int = 100_000, workers: int = 7, hosts: int = 2) -> None:
    """Count primes in several vats, and gather their answers."""
    with tempfile.TemporaryDirectory() as store, ab.Cluster(store, hosts=hosts) as cluster:
        print(ab.wait(cluster.spawn(Boss).count_primes(below, workers)))
