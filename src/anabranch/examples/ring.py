"""A streaming ring, which takes 16 lines in the Clusterken paper."""

import tempfile

import anabranch as ab


class Station:
    def link(self, following: "ab.Ref[Station]") -> None:
        self.following = following

    def carry(self, value: int, hops: int) -> int | ab.Promise[int]:
        return self.following.carry(value + 1, hops - 1) if hops else value


def main(stations: int = 8, laps: int = 10, values: int = 100, hosts: int = 2) -> None:
    """Stream values round a ring of vats, each adding 1, and print their sum."""
    with tempfile.TemporaryDirectory() as store, ab.Cluster(store, hosts=hosts) as cluster:
        ring = [cluster.spawn(Station) for _ in range(max(1, stations))]
        ab.wait(ab.gather(ring[n - 1].link(station) for n, station in enumerate(ring)))
        print(sum(ab.wait(ab.gather(ring[0].carry(v, laps * len(ring)) for v in range(values)))))
