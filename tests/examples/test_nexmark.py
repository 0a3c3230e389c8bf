"""Nexmark's queries agree in plain Python, in batch, and live on a growing file through kills."""

import json
import random
from collections import Counter, defaultdict
from statistics import fmean

import pytest
from live_jobs import kill_a_host, written
from servers import patiently

import anabranch as ab
from anabranch import engines, sinks
from anabranch.examples.nexmark.events import DISORDER, generate
from anabranch.examples.nexmark.queries import QUERIES

EVENTS = list(generate(6000, per_second=50))
PEOPLE, AUCTIONS, BIDS = (
    [e for e in EVENTS if e["kind"] == k] for k in ("person", "auction", "bid")
)
UPDATING = ("q4", "q18", "q19")
"""Of these only each key's last result counts."""


def grouped(items, key):
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def tens(event):
    return event["t"] // 10 * 10


def sales():
    by_auction = grouped(sorted(BIDS, key=lambda bid: bid["t"]), lambda bid: bid["auction"])
    for auction in sorted(AUCTIONS, key=lambda auction: auction["expires"]):
        opened, bids = EVENTS.index(auction), by_auction[auction["id"]]
        bids = [b for b in bids if auction["t"] <= b["t"] <= auction["expires"]]
        if bids := [b for b in bids if b["t"] > auction["t"] or EVENTS.index(b) > opened]:
            best = max(bids, key=lambda bid: bid["price"])
            own = {name: auction[name] for name in ("id", "seller", "category")}
            yield own | {"price": best["price"], "bidder": best["bidder"]}


def hot_items():
    starts = ((int(b["t"] // 2 * 2) - back, b) for b in BIDS for back in range(0, 10, 2))
    for start, pairs in grouped(starts, lambda pair: pair[0]).items():
        counts = Counter(bid["auction"] for _, bid in pairs)
        most = max(counts.values())
        yield from ((((start, start + 10), a), n) for a, n in counts.items() if n == most)


def sellers_averages():
    for seller, own in grouped(sales(), lambda sale: sale["seller"]).items():
        for count in range(1, len(own) + 1):
            yield seller, fmean(sale["price"] for sale in own[:count][-10:])


def sessions():
    for bidder, bids in grouped(BIDS, lambda bid: bid["bidder"]).items():
        runs = []
        for time in sorted(round(bid["t"] * 1e6) for bid in bids):
            if runs and time < runs[-1][-1] + 10_000_000:
                runs[-1].append(time)
            else:
                runs.append([time])
        yield from ((((r[0] / 1e6, (r[-1] + 10_000_000) / 1e6), bidder), len(r)) for r in runs)


PLAIN = {
    "q0": lambda: BIDS,
    "q1": lambda: [bid | {"price": 0.908 * bid["price"]} for bid in BIDS],
    "q2": lambda: [(b["auction"], b["price"]) for b in BIDS if b["auction"] % 123 == 0],
    "q3": lambda: [
        (p["name"], p["state"], a["id"])
        for a in AUCTIONS
        for p in PEOPLE
        if a["seller"] == p["id"] and a["category"] == 10 and p["state"] in ("OR", "ID", "CA")
    ],
    "q4": lambda: [
        (category, sum(sale["price"] for sale in own) / len(own))
        for category, own in grouped(sales(), lambda sale: sale["category"]).items()
    ],
    "q5": hot_items,
    "q6": sellers_averages,
    "q7": lambda: [
        bid
        for bids in grouped(BIDS, tens).values()
        for bid in bids
        if bid["price"] == max(other["price"] for other in bids)
    ],
    "q8": lambda: [
        (p["id"], p["name"], tens(p))
        for p in PEOPLE
        if any(a["seller"] == p["id"] and tens(a) == tens(p) for a in AUCTIONS)
    ],
    "q9": sales,
    "q11": sessions,
    "q18": lambda: [
        (key, max(bids, key=lambda bid: (bid["t"], bid["price"])))
        for key, bids in grouped(BIDS, lambda bid: (bid["bidder"], bid["auction"])).items()
    ],
    "q19": lambda: [
        (key, sorted(bids, key=lambda b: (b["price"], b["t"], b["bidder"]), reverse=True)[:10])
        for key, bids in grouped(BIDS, lambda bid: bid["auction"]).items()
    ],
    "q20": lambda: [
        (b, a) for a in AUCTIONS if a["category"] == 10 for b in BIDS if b["auction"] == a["id"]
    ],
}


def comparable(results, query):
    results = json.loads(json.dumps(list(results)), parse_int=float)
    if query in UPDATING:
        results = {json.dumps(key): [key, value] for key, value in results}.values()
    return sorted(json.dumps(result, sort_keys=True) for result in results)


def test_the_events_have_nexmarks_proportions_and_disorder():
    assert [len(PEOPLE), len(AUCTIONS), len(BIDS)] == [120, 360, 5520]
    behind = [EVENTS[n - 1]["t"] - EVENTS[n]["t"] for n in range(1, len(EVENTS))]
    assert DISORDER - 1 < max(behind) < DISORDER
    assert QUERIES.keys() - PLAIN.keys() == {"q12"}


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["inline", "local"])
@pytest.mark.parametrize("query", PLAIN)
def test_in_batch(query, engine):
    found = QUERIES[query](ab.stream(EVENTS).with_engine(engine)).to_list()
    assert found
    assert comparable(found, query) == comparable(PLAIN[query](), query)


@pytest.mark.parametrize("engine", ["inline", engines.Live(hosts=0)], ids=["inline", "live"])
def test_the_windows_of_the_clock_count_each_bid_once(engine):
    totals = Counter()
    for (_, bidder), count in QUERIES["q12"](ab.stream(EVENTS).with_engine(engine)):
        totals[bidder] += count
    assert totals == Counter(bid["bidder"] for bid in BIDS)


@pytest.mark.slow
@pytest.mark.parametrize("query", PLAIN)
def test_live_on_a_growing_file_through_kills(query, tmp_path):
    """The input never ends. A last event, an hour on, only moves the watermark."""
    path, out, luck = tmp_path / "events.jsonl", tmp_path / "out.jsonl", random.Random(query)
    last = {"kind": "person", "id": -1, "name": "", "state": "", "t": EVENTS[-1]["t"] + 3600}
    expected = comparable(PLAIN[query](), query)
    path.touch()
    events = ab.read_jsonl(path, follow=True).with_engine(engines.Live(tmp_path / "s", hosts=2))
    with QUERIES[query](events).start(sinks.jsonl(out)) as job:
        for start in range(0, len(EVENTS), 2000):
            with path.open("a") as file:
                file.writelines(json.dumps(event) + "\n" for event in EVENTS[start : start + 2000])
            patiently(lambda: job.status().nodes["source"].records_out > start)  # noqa: B023
            if start:
                kill_a_host(job, luck.randrange(2))
        with path.open("a") as file:
            file.write(json.dumps(last) + "\n")
        patiently(lambda: comparable(written(out), query) == expected)
        assert not any(node.late for node in job.status().nodes.values())
    assert comparable(written(out), query) == expected
