"""A live job's first steps give the same on columns as on rows."""

import json
import random

import pytest
from random_functions import exactly

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.engines.live.columns import advancing
from anabranch.testing import Simulator


def write_events(path, seed, count=300):
    """Now and then there is a late record, a missing price, or a blank line."""
    luck, lines = random.Random(seed), []
    for number in range(count):
        event = {"t": number + luck.randrange(4), "kind": luck.choice("aab"), "id": number}
        event |= {
            "key": luck.choice(["x", "y", None]),
            "price": luck.randrange(5),
            "more": [number],
        }
        if luck.random() < 0.005:
            event["t"] -= 40
        if event["kind"] == "b":
            del event["price"]
        lines.append(json.dumps(event) + "\n" * (1 + (luck.random() < 0.01)))
    path.write_text("".join(lines))


def priced(events):
    return events.with_time(lambda e: e["t"], lateness=3).filter(lambda e: e["kind"] == "a")


TOTALS = c.all_of(c.count(), c.sum(lambda e: e["price"] * 2), c.to_set(lambda e: e["price"]))
JOBS = {
    "filtered": lambda events: events.filter(lambda e: e["kind"] == "b"),
    "filtered in time": lambda events: priced(events).stateful_map(
        lambda e: e["key"], lambda n, e: (n + 1, (n, e)), initial=int
    ),
    "filtered before a loop": lambda events: priced(events).map(lambda e: [-x for x in e["more"]]),
    "mapped": lambda events: priced(events).map(lambda e: {"n": e["id"], "p": e["price"] / 4}),
    "tumbling": lambda events: (
        priced(events).window(ab.tumbling(20)).group_by(lambda e: e["key"], TOTALS)
    ),
    "sliding": lambda events: (
        priced(events).window(ab.sliding(30, every=10)).collect_to_stream(TOTALS)
    ),
    "own time": lambda events: (
        events.map(lambda e: (e["t"] / 2, e["id"] % 3, e.get("price", 0)))
        .window(ab.tumbling(20), time=lambda e: e[0], lateness=2)
        .group_by(lambda e: e[1], c.max(lambda e: e[2]))
    ),
}


@pytest.fixture
def advances(monkeypatch):
    """The batches that went through columns."""
    found, advanced = [], advancing.advanced

    def noting(*arguments, **options):
        found.append(advanced(*arguments, **options))
        return found[-1]

    monkeypatch.setattr(advancing, "advanced", noting)
    return found


def run(job, path, seed, out):
    with Simulator(seed=seed) as cluster:
        events = ab.read_jsonl(path).with_engine(engines.Live(cluster=cluster))
        running = job(events).map(lambda r: repr(exactly(r))).start(sinks.text(out))
        running.wait()
        counts = {name: (n.records_in, n.late) for name, n in running.status().nodes.items()}
    return sorted(out.read_text().splitlines()), counts


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_results_and_counts_are_those_of_rows(name, tmp_path, monkeypatch, advances):
    for seed in range(3):
        write_events(path := tmp_path / f"{seed}.jsonl", seed)
        outcomes = []
        for setting in ("0", "always"):
            monkeypatch.setenv("ANABRANCH_COLUMNS", setting)
            outcomes.append(run(JOBS[name], path, seed, tmp_path / f"{seed}-{setting}.txt"))
        assert outcomes[0] == outcomes[1]
    assert advances
    is_window = name in ("tumbling", "sliding", "own time")
    assert any(done.partials for done in advances) == is_window


@pytest.mark.slow
@pytest.mark.parametrize("bad", ['{"t": 9, "kind": "a", "id": 9}', '{"t": "soon"}', '{"t": 9,'])
def test_an_error_is_that_of_rows(bad, tmp_path, monkeypatch):
    write_events(path := tmp_path / "in.jsonl", 0, count=9)
    path.write_text(path.read_text() + bad)
    errors = []
    for setting in ("0", "always"):
        monkeypatch.setenv("ANABRANCH_COLUMNS", setting)
        with Simulator(seed=0) as cluster, pytest.raises((KeyError, ab.Error)) as caught:
            JOBS["mapped"](ab.read_jsonl(path).with_engine(engines.Live(cluster=cluster))).to_list()
        errors.append((repr(caught.value), getattr(caught.value, "__notes__", None)))
    assert errors[0] == errors[1]


def test_explain_says_how_far_columns_go(tmp_path, monkeypatch):
    monkeypatch.setenv("ANABRANCH_COLUMNS", "1")
    write_events(path := tmp_path / "in.jsonl", 0)
    events = ab.read_jsonl(path).with_engine(engines.Live())
    assert "columns source: key, kind, price, t\n" in JOBS["tumbling"](events).explain()
    assert "columns partial window" in JOBS["tumbling"](events).explain()
    assert "source, because its steps are quicker on rows" in JOBS["filtered"](events).explain()
    assert "because it has a comprehension" in events.map(lambda e: [x * 2 for x in e]).explain()
