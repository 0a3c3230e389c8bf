"""The paper's programs, through the command line."""

import functools
import itertools
import math
import random
import re
import subprocess
import sys
from collections import Counter

import pytest
from servers import ROOT

import anabranch as ab
from anabranch import collectors as c
from anabranch.cli.examples import examples
from anabranch.examples import cards, recommender
from anabranch.examples.pagerank import pagerank


def command(*arguments, fails=False):
    done = subprocess.run(
        [sys.executable, "-m", "anabranch", *map(str, arguments)],
        capture_output=True,
        text=True,
        check=False,
    )
    assert bool(done.returncode) == fails, done.stderr
    return done.stderr if fails else done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["inline", "local"])
def test_wordcount(tmp_path, engine):
    (tmp_path / "a").write_text("b a \x1b[2J\nb")
    (tmp_path / "b").write_text("c b a")
    out = command("example", "wordcount", *tmp_path.iterdir(), "--top", 3, "--engine", engine)
    assert out.split() == ["3", "b", "2", "a", "1", r"\x1b[2J"]


@pytest.mark.slow
def test_an_error_of_ours_is_a_message(tmp_path):
    (tmp_path / "a").write_bytes(b"Sch\xf6n")
    message = command("example", "wordcount", tmp_path, fails=True)
    assert "line 1" in message
    assert "--encoding cp1252" in message
    assert "Traceback" not in message
    assert "local" in command("example", "wordcount", tmp_path, "--engine", "nope", fails=True)


@pytest.mark.slow
def test_sample(tmp_path):
    (tmp_path / "a").write_text("\n".join(map(str, range(100))))
    one, other = (
        command("example", "sample", tmp_path, "--seed", 1, "--engine", engine).split()
        for engine in ("inline", "local")
    )
    assert one == other
    assert len({*map(int, one)} & {*range(100)}) == 10


@pytest.mark.slow
def test_sampling_is_uniform_over_uneven_partitions():
    """Each of the 45 pairs of ten records must be equally likely, not just each record."""
    uneven = (
        ab.stream([[0], [], [1, 2], [3, 4, 5, 6, 7, 8, 9]]).with_engine("inline").flat_map(list)
    )
    runs = 1800
    seen = Counter(frozenset(uneven.collect(c.sample(2, seed=seed))) for seed in range(runs))
    pairs = map(frozenset, itertools.combinations(range(10), 2))
    assert sum((seen[p] - runs / 45) ** 2 / (runs / 45) for p in pairs) < 78.7  # p = 0.001


@pytest.mark.slow
def test_pagerank_matches_ldbc(data):
    graphs = data / "graphs"
    out = command("example", "pagerank", graphs / "pr-dir-input", "--iterations", 14, "--top", 99)
    ranks = {name: float(rank) for name, rank in map(str.split, out.splitlines())}
    published = map(str.split, (graphs / "pr-dir-output").read_text().splitlines())
    assert ranks == pytest.approx({name: float(rank) for name, rank in published}, rel=1e-4)


def test_pagerank_equals_the_plain_loop():
    links = {"a": "bc", "b": "cd", "c": "a", "d": "", "e": "aa"}
    ranks = dict.fromkeys(links, 0.2)
    for _ in range(4):
        sent = Counter()
        for page, targets in links.items():
            for target in targets or links:
                sent[target] += ranks[page] / len(targets or links)
        ranks = {page: 0.03 + 0.85 * sent[page] for page in links}
    lines = ab.stream(["a b", "b c d", "", "c a", "e a a", "a c"])
    assert dict(pagerank(lines, 4)) == pytest.approx(ranks)


@pytest.mark.slow
def test_kmeans_finds_clusters(tmp_path):
    around = [(x + dx, y + dy) for x, y in [(0, 0), (50, 9)] for dx in (-1, 1) for dy in (-2, 2)]
    (tmp_path / "a").write_text("x,y,label\n" + "".join(f"{x},{y},z\n" for x, y in around))
    options = ["--k", 2, "--skip-rows", 1, "--dimensions", 2, "--iterate-on", "inline"]
    assert command("example", "kmeans", tmp_path / "a", *options) == "0, 0\n50, 9\n"
    assert "--skip-rows" in command("example", "kmeans", tmp_path / "a", fails=True)


def test_kmeans_finds_setosa(data):
    out = command("example", "kmeans", data / "uci/iris.csv", "--skip-rows", 1, "--dimensions", 4)
    first = map(float, out.splitlines()[0].split(","))
    assert math.dist(list(first), [5.006, 3.428, 1.462, 0.246]) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "same_process"), [("inline", True), ("local", False)])
def test_run_chooses_the_engine_and_passes_arguments(tmp_path, engine, same_process):
    (script := tmp_path / "job.py").write_text(
        "import os, sys, anabranch as ab\n"
        "print(ab.stream([0]).map(lambda _: os.getpid()).first() == os.getpid(), *sys.argv[1:])"
    )
    assert command("run", script, "x", "--engine", engine, "--y") == f"{same_process} x --y\n"


@pytest.mark.slow
def test_sessions_are_the_same_as_a_backfill_and_live():
    backfill, live = command("example", "sessions").splitlines()
    assert live == f"live, while the log grew: {backfill.split()[1]} sessions, the same"


@pytest.mark.slow
def test_cards_without_servers():
    payments = cards.invent(3000)
    fast = [
        p
        for p in payments
        if sum(q["card"] == p["card"] and 0 <= p["t"] - q["t"] < 60 for q in payments) > 3
    ]
    assert command("example", "cards").splitlines()[-1] == f"{len(fast)} alerts"


@pytest.mark.slow
def test_the_programs_of_java2sdg():
    luck, plain = random.Random(1), recommender.Recommender()
    visits = Counter(int(luck.paretovariate(1)) for _ in range(5000))
    for line in recommender.invent(5000):
        plain.add_rating(*recommender.parse(line))
    best, score = Counter(plain.recommend("1")).most_common(1)[0]
    assert f"user 2: {visits[2]} visits" in command("example", "key-value", "--visits", 5000)
    assert command("example", "recommender").split()[:2] == [f"{score:,}", best]
    assert float(command("example", "logistic").split()[-1].rstrip("%")) > 90


@pytest.mark.slow
@pytest.mark.parametrize("name", [command.name for command in examples.registered_commands])
def test_every_example_is_listed_and_runs_with_no_arguments(name):
    assert name in listing()
    assert name == "orders" or command("example", name).strip()  # that one needs PostgreSQL


@pytest.mark.servers
def test_orders_reach_the_lake_and_the_total():
    *_, live, source, copy = command("example", "orders", "--orders", 200).splitlines()
    assert source.removeprefix("PostgreSQL") == copy.removeprefix("Delta Lake")
    assert live.split()[-1] == source.split()[-1]


@functools.cache
def listing():
    return command("example")


@pytest.mark.slow
def test_the_demo_kills_a_host_in_mid_run():
    output = command("example", "demo", ROOT / "README.md", *ROOT.glob("docs/*.md"))
    seen, words = re.search(r"kill -9 .* after (\d+) of (\d+)", output.replace(",", "")).groups()
    assert 0 < int(seen) < int(words) and "nothing was lost" in output
