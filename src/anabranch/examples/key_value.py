"""The key/value store of the Java2SDG paper, its Algorithm 3."""

import random
import tempfile

import anabranch as ab
from anabranch import engines, sinks


class Visits:
    store = ab.partitioned(dict[int, int])

    def count_visit(self, uid: int) -> None:
        visits = 0
        if uid in self.store:
            visits = self.store[uid]
        self.store[uid] = visits + 1

    def visits_of(self, uid: int) -> int:
        return self.store.get(uid, 0)


def main(visits: int = 100_000, hosts: int = 2) -> None:
    """Count invented visits in a partitioned store, and ask for those of three users."""
    luck = random.Random(1)
    users = ab.stream([int(luck.paretovariate(1)) for _ in range(visits)])
    with tempfile.TemporaryDirectory() as folder, ab.Cluster(folder, hosts=hosts) as cluster:
        service = ab.compile(Visits).deploy(cluster)
        users.with_engine(engines.Live(cluster=cluster)).write(sinks.calls(service.count_visit))
        for user in (1, 2, 3):
            print(f"user {user}: {ab.wait(service.visits_of(user)):,} visits")
