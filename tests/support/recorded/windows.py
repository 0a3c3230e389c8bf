"""Open windows of each kind, with the state of every built-in collector in them."""

import operator
import statistics
from collections import Counter, defaultdict

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import strategies as s
from recorded import PATIENCE, bounded, check_lines, lines, wait_until

WAITING = ("promises", "changes")

# (key, time, value). The half-way point is inside a window of each kind.
TIMES = [*range(0, 12), *range(22, 46), *range(60, 72)]
HITS = [("ab"[n % 3 % 2], time, n * 7 % 11) for n, time in enumerate(TIMES)]
key, time, value = map(operator.itemgetter, range(3))


def every_collector():
    return c.all_of(
        count=c.count(),
        list=c.to_list(value),
        set=c.to_set(value),
        sum=c.sum(value),
        mean=c.mean(value),
        min=c.min(value),
        max=c.max(value),
        top=c.top(2, value),
        median=c.quantile(0.5, value),
        sample=c.sample(100, seed=1),
        few=c.sample(2, seed=1),
        fold=c.fold(0, lambda total, hit: total + time(hit), operator.add),
        pair=c.all_of(c.count(), c.max()),
        frequencies=c.frequencies(),
        last=c.to_dict(value, time),
        merged=c.to_dict(value, time, operator.add),
        groups=c.group_by(value, c.count()),
        own=ab.Collector(set, set.add, operator.or_, len),
    )


def in_plain_python(hits):
    values = [value(hit) for hit in hits]
    return {
        "count": len(hits),
        "list": values,
        "set": set(values),
        "sum": sum(values),
        "mean": sum(values) / len(values),
        "min": min(hits, key=value),
        "max": max(hits, key=value),
        "top": sorted(hits, key=value, reverse=True)[:2],
        "median": statistics.median(values),
        "sample": hits,
        "few": hits[:2],
        "fold": sum(map(time, hits)),
        "pair": (len(hits), max(hits)),
        "frequencies": Counter(hits),
        "last": {value(hit): time(hit) for hit in hits},
        "merged": {v: sum(time(hit) for hit in hits if value(hit) == v) for v in values},
        "groups": Counter(values),
        "own": len(set(hits)),
    }


def comparable(results):
    """Remove what is left to chance: the order of sets and dicts, and the choice of a sample."""
    unordered = ("frequencies", "last", "merged", "groups")
    return results | {
        **{name: sorted(results[name].items()) for name in unordered},
        "set": sorted(results["set"]),
        "sample": sorted(results["sample"]),
        "few": len(set(results["few"]) & set(results["sample"])),
        "median": float(results["median"]),
    }


def keyed_row(pair):
    (window, name), result = pair
    result = comparable(result) if isinstance(result, dict) else result
    return int(window.start), int(window.end), name, result


def unkeyed_row(pair):
    return keyed_row(((pair[0], None), pair[1]))


def grid(size, every):
    starts = range(-size, max(TIMES) + 1, every)
    return lambda hits: [(start, start + size) for start in starts]


def sessions(hits):
    spans = []
    for hit in hits:
        start = spans.pop()[0] if spans and time(hit) < spans[-1][1] else time(hit)
        spans.append((start, time(hit) + 5))
    return spans


KINDS = {
    "tumbling": (ab.tumbling(seconds=20), grid(20, 20)),
    "sliding": (ab.sliding(seconds=20, every=10), grid(20, 10)),
    "session": (ab.session(seconds=5), sessions),
}


def expected(spans_of, key_of, collect):
    groups = defaultdict(list)
    for hit in HITS:
        groups[key_of(hit)].append(hit)
    for name, hits in groups.items():
        for start, end in spans_of(hits):
            if inside := [hit for hit in hits if start <= time(hit) < end]:
                yield start, end, name, collect(inside)


def with_branches(stream, kind, windows):
    def keyed(hits):
        windowed = hits.window(windows, time=time, lateness=2)
        return windowed.group_by(key, every_collector(), strategy=s.Keyed(1), name=kind)

    def unkeyed(hits):
        windowed = hits.window(windows, time=time)
        return windowed.collect_to_stream(
            c.sum(value), strategy=s.Keyed(1), name=f"{kind} unkeyed"
        ).map(unkeyed_row)

    stream = stream.tee(
        sinks.text(f"{kind}.txt"),
        through=lambda hits: keyed(hits).map(keyed_row),
        name=f"{kind} sink",
    )
    return stream.tee(
        sinks.text(f"{kind}-unkeyed.txt"), through=unkeyed, name=f"{kind} unkeyed sink"
    )


def start(cluster):
    stream = bounded(HITS).with_engine(engines.Live(cluster=cluster, name="windows", readers=1))
    for kind, (windows, _) in KINDS.items():
        stream = with_branches(stream, kind, windows)
    windowed = stream.window(KINDS["sliding"][0], time=time)
    split = windowed.group_by(key, c.all_of(c.count(), c.sum(value)), strategy=s.PartialKey(2))
    return split.map(keyed_row).start(sinks.text("split.txt"))


def begin(cluster):
    job = start(cluster)
    wait_until(cluster, lambda: job.status().nodes["session"].records_in == len(HITS) // 2)
    wait_until(cluster, lambda: all(lines(f"{kind}.txt") for kind in [*KINDS, "split"]))


def finish(cluster):
    start(cluster).wait(PATIENCE)
    for kind, (_, spans_of) in KINDS.items():
        everything = expected(spans_of, key, lambda hits: comparable(in_plain_python(hits)))
        check_lines(f"{kind}.txt", everything)
        sums = expected(spans_of, lambda hit: None, lambda hits: sum(map(value, hits)))
        check_lines(f"{kind}-unkeyed.txt", sums)
    pairs = expected(grid(20, 10), key, lambda hits: (len(hits), sum(map(value, hits))))
    check_lines("split.txt", pairs)
