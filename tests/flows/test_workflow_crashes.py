"""Workflows on real processes, really killed."""

import json
import os
import random
import signal
import time
from collections import Counter

import pytest
from servers import eventually

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s

WORDS = [f"w{int(random.Random(n).paretovariate(0.7)) % 500}" for n in range(30_000)]
LEFT, RIGHT = ([[n * step % 1500, n] for n in range(3000)] for step in (7, 11))


def dawdle(record):
    if random.random() < 0.02:
        time.sleep(0.001)
    return record


def run_with_kills(flow, folder, node, total):
    """Kill a host at a quarter, a half and three quarters of the input."""
    with ab.Cluster(folder / "state", hosts=2) as cluster:
        job = flow.deploy(cluster)
        for quarter in (1, 2, 3):
            while job.status().nodes[node].records_in < total * quarter // 5:
                time.sleep(0.002)
            assert job.status().state == "running" or quarter > 1
            os.kill(eventually(lambda n=quarter % 2: cluster.hosts()[n].pid), signal.SIGKILL)
        job.wait(120)
        assert sum(host.restarts for host in cluster.hosts()) >= 1
    return [
        json.loads(line)
        for part in (folder / "out").iterdir()
        for line in part.read_text().splitlines()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("grouping", [s.Keyed, s.Shuffle, s.PartialKey, s.WChoices, s.DChoices])
def test_every_grouping_counts_the_same_under_kills(tmp_path, grouping):
    flow = ab.Workflow("words")
    count = ops.KeyedReduce(str, lambda n, _: n + 1, int, merge=lambda a, b: a + b, running=False)
    words = flow.source(sources.items(WORDS), readers=3, batch_size=200) >> flow.node(
        ops.Map(dawdle)
    )
    words >> flow.node(count, strategy=grouping(4)) >> flow.sink(sinks.jsonl(tmp_path / "out"))
    counts = run_with_kills(flow, tmp_path, "keyedreduce", len(WORDS))
    assert sorted(map(tuple, counts)) == sorted(Counter(WORDS).items())


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [s.Keyed, s.JoinMatrix, s.JoinBiclique, s.ContRand])
def test_every_join_gives_the_same_pairs_under_kills(tmp_path, strategy):
    flow = ab.Workflow("pairs")
    join = flow.node(ops.Join(lambda r: r[0], lambda r: r[0]), strategy=strategy(8))
    for port, records in (("left", LEFT), ("right", RIGHT)):
        flow.source(sources.items(records), readers=3, batch_size=50) >> join[port]
    join >> flow.node(ops.Map(dawdle)) >> flow.sink(sinks.jsonl(tmp_path / "out"))
    pairs = run_with_kills(flow, tmp_path, "join", len(LEFT) + len(RIGHT))
    assert sorted(pairs) == sorted([a, b] for a in LEFT for b in RIGHT if a[0] == b[0])


SCRIPT = """
    import dataclasses, enum, sys, time
    import anabranch as ab
    from anabranch import operations as ops, sinks, sources, strategies as s

    class Colour(enum.Enum):
        RED, GREEN, BLUE = range(3)

    @dataclasses.dataclass
    class Tally:
        count: int = 0

    class Count(ab.Operation):
        initial = Tally
        def key(self, n):
            return Colour(n % 3), n % 50
        def react(self, tally, n, ctx):
            tally.count += 1
            time.sleep(0.001 * (n % 20 == 0))
            ctx.emit(f"{n} {tally.count}")
            return tally

    flow = ab.Workflow("count")
    count = flow.node(Count(), strategy=s.Keyed(int(sys.argv[2])))
    flow.source(sources.items(range(60_000))) >> count >> flow.sink(sinks.text("out.txt"))
    with ab.Cluster("state", hosts=int(sys.argv[1])) as cluster:
        print("starting", flush=True)
        flow.deploy(cluster).wait()
"""


@pytest.mark.slow
def test_a_script_killed_again_and_again_writes_each_result_once(scripts):
    out, luck, seen = scripts.folder / "out.txt", random.Random(1), b""
    for attempt, (hosts, workers) in enumerate(
        [(2, 2), (2, 2), (1, 3), (0, 3), (3, 5), (2, 1), (2, 4)]
    ):
        process = scripts.start(SCRIPT, hosts, workers)
        process.stdout.readline()
        if attempt % 3:
            eventually(lambda seen=seen: out.exists() and out.stat().st_size > len(seen) + 5000, 60)
        time.sleep(luck.random() / 5)
        process.kill()
        assert process.communicate()[1] == ""
        before, seen = seen, out.read_bytes() if out.exists() else b""
        assert seen.startswith(before)
    assert seen.count(b"\n") < 60_000
    scripts.run(SCRIPT, 2, 2)
    assert sorted(out.read_text().splitlines()) == sorted(
        f"{n} {n // 150 + 1}" for n in range(60_000)
    )


@pytest.mark.slow
def test_mended_code_takes_over_in_the_same_process(scripts):
    source = """
        import anabranch as ab
        from anabranch import sinks, sources, strategies as s

        BROKEN = True
        class Check(ab.Operation):
            strategy = s.Shuffle()
            def react(self, state, record, ctx):
                if BROKEN and record == 70:
                    raise LookupError("seventy")
                ctx.emit(record)

        flow = ab.Workflow("check")
        checked = flow.source(sources.items(range(100))) >> flow.node(Check())
        checked >> flow.sink(sinks.text("out.txt"))
        with ab.Cluster("state", hosts=2) as cluster:
            try:
                flow.deploy(cluster).wait()
            except LookupError as error:
                print(error, "record: 70" in error.__notes__[0])
            BROKEN = False
            flow.deploy(cluster).wait()
        print(sorted(map(int, open("out.txt"))) == list(range(100)))
    """
    assert scripts.run(source).split() == ["seventy", "True", "True"]
