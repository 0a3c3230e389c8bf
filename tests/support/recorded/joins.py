"""Joins and lookups of live streams, each half way through its input."""

import operator

import anabranch as ab
from anabranch import engines, sinks
from anabranch import strategies as s
from recorded import PATIENCE, Feed, bounded, check_lines, lines, pause, wait_until

WAITING = ("promises", "changes")
LEFT = [("abcd"[n % 4], n * 2) for n in range(24)]
RIGHT = [("abe"[n % 3], n * 2 + 1) for n in range(24)]
TABLE = [("a", 1), ("b", 2), ("a", 3), ("z", 4)]
ONE = {"strategy": s.Keyed(1)}
HOWS = ("inner", "left", "outer")
key, time = operator.itemgetter(0), operator.itemgetter(1)


def joined(lefts, rights, how, within=float("inf")):
    pairs = [
        (left, right)
        for left in lefts
        for right in rights
        if key(left) == key(right) and abs(time(left) - time(right)) <= within
    ]
    lone_lefts = [(left, None) for left in lefts if left not in map(key, pairs)]
    lone_rights = [(None, right) for right in rights if right not in map(time, pairs)]
    return pairs + lone_lefts * (how != "inner") + lone_rights * (how == "outer")


def start(cluster):
    def live(stream, name):
        return stream.with_engine(engines.Live(cluster=cluster, name=name, readers=1))

    streams = {}
    for how in HOWS:
        streams[f"plain-{how}"] = bounded(LEFT), "join", ab.stream(TABLE), {"how": how, **ONE}
        timed = {"how": how, "within": 5, "time": time, **ONE}
        streams[f"timed-{how}"] = bounded(LEFT), "join", bounded(RIGHT), timed
    streams["lookup"] = bounded(LEFT), "lookup", ab.stream(TABLE), {"name": "table"}
    streams["endless"] = ab.read(Feed(LEFT)), "join", ab.read(Feed(RIGHT[:6])), ONE
    jobs = {}
    for name, (left, step, right, options) in streams.items():
        pairs = getattr(live(left, name), step)(right, key, key, **options)
        jobs[name] = pairs.start(sinks.text(f"{name}.txt"))
    return jobs


def begin(cluster):
    jobs = start(cluster)
    wait_until(cluster, lambda: all(lines(f"{name}.txt") for name in jobs))
    pause(cluster, 2)


def finish(cluster):
    jobs = start(cluster)
    pairs = joined(LEFT, RIGHT[:6], "inner")
    wait_until(cluster, lambda: len(lines("endless.txt")) >= len(pairs))
    jobs.pop("endless").stop(PATIENCE)
    check_lines("endless.txt", pairs)
    for job in jobs.values():
        job.wait(PATIENCE)
    for how in HOWS:
        check_lines(f"plain-{how}.txt", joined(LEFT, TABLE, how))
        check_lines(f"timed-{how}.txt", joined(LEFT, RIGHT, how, within=5))
    latest = {key(row): row for row in TABLE}
    check_lines("lookup.txt", [(left, latest.get(key(left))) for left in LEFT])
