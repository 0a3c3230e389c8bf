"""A small job that goes by event time: ordered state, late records, and a table to load first."""

import operator

import anabranch as ab
from anabranch import engines, sinks
from anabranch import strategies as s
from recorded import PATIENCE, Feed, bounded, check_lines, lines, pause, wait_until

WAITING = ("promises", "changes")
# Each is two seconds out of order, which is allowed, but for one in each half, which is late.
LATE = [("a", 1), ("b", 2)]
PUNCTUAL = [("ab"[n // 4 % 2], 10 + (n ^ 1) * 2) for n in range(22)]
EVENTS = [*PUNCTUAL[:8], LATE[0], *PUNCTUAL[8:11], LATE[1], *PUNCTUAL[11:]]
TABLE = [("a", "first"), ("b", "second")]
key, time = operator.itemgetter(0), operator.itemgetter(1)


def count(seen, event):
    return seen + 1, (event, seen + 1)


def counted_in_order(ttl):
    last = {}
    for event in sorted(PUNCTUAL, key=time):
        seen, at = last.get(key(event), (0, 0))
        seen = 1 if time(event) >= at + ttl else seen + 1
        last[key(event)] = seen, time(event)
        yield event, seen


def start(cluster):
    events = bounded(EVENTS).with_engine(engines.Live(cluster=cluster, name="ordered", readers=1))
    timing = {"time": time, "lateness": 3, "ttl": 7, "late": sinks.text("late.txt")}
    counted = events.stateful_map(key, count, initial=int, strategy=s.Keyed(1), **timing)
    letters = bounded(list("abab"), 1).with_engine(
        engines.Live(cluster=cluster, name="lookup", readers=1)
    )
    # Its second half repeats its first, so the answers do not depend on which side is ahead.
    table = ab.read(Feed(TABLE * 2))
    found = letters.lookup(table, str, key).start(sinks.text("found.txt"))
    return counted.start(sinks.text("ordered.txt")), found


def begin(cluster):
    start(cluster)
    wait_until(cluster, lambda: lines("late.txt") and lines("found.txt"))
    pause(cluster, 1)


def finish(cluster):
    ordered, found = start(cluster)
    ordered.wait(PATIENCE)
    wait_until(cluster, lambda: len(lines("found.txt")) >= 4)
    found.stop(PATIENCE)
    check_lines("ordered.txt", counted_in_order(ttl=7))
    check_lines("late.txt", LATE)
    check_lines("found.txt", [(letter, (letter, dict(TABLE)[letter])) for letter in "abab"])
