"""Jobs and programs with far more state than their budget give what plain Python does."""

import operator
import random
import subprocess
from collections import Counter, defaultdict

import psutil
import pytest
from live_jobs import Feed, count, on, same, written
from servers import eventually

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines
from anabranch import strategies as s
from anabranch.testing import Collected, Simulator

KEY, TIME = operator.itemgetter(0), operator.itemgetter(1)


def bytes_in(cluster, table):
    with cluster.reading() as store:
        return store.database.query(f"SELECT SUM(LENGTH(data)) FROM {table}")[0][0] or 0


def lines_in(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


VISITS = """
    import sys, time
    import anabranch as ab
    from anabranch import engines, sinks

    def visit(seen, line):
        seen.append(line.ljust(1000))
        return seen, (line.split()[0], len(seen), line)

    live = engines.Live(sys.argv[1], hosts=2, memory="1MB")
    lines = ab.read_text("in.txt", follow=sys.argv[3] == "follow").with_engine(live)
    visits = lines.stateful_map(lambda line: line.split()[0], visit, initial=list, name="visits")
    with visits.start(sinks.jsonl("out.jsonl")) as job:
        print("started", flush=True)
        job.rescale("visits", workers=int(sys.argv[2]))
        job.cluster.scale(3)
        job.wait()
        states = ab.stream(job.state("visits").items()).with_engine("inline")
        total = states.map(lambda state: len(state[1])).collect(ab.collectors.sum())
        print(len(job.status().nodes["visits"].workers), total)
"""


@pytest.mark.slow
def test_ten_times_the_budget_equals_plain_python_through_kills_and_rescales(new_store, scripts):
    luck, lines = random.Random(1), []
    path, out = scripts.folder / "in.txt", scripts.folder / "out.jsonl"
    for workers in (2, 5, 1, 4):
        lines += (more := [f"{luck.randrange(4000)} {len(lines) + n}" for n in range(5000)])
        with path.open("a") as file:
            file.write("\n".join(more) + "\n")
        least = len(lines) - 4500
        process = scripts.start(VISITS, new_store, workers, "follow", stderr=subprocess.DEVNULL)
        assert process.stdout.readline() == "started\n"
        eventually(lambda least=least: lines_in(out) > least, 90)
        for victim in [psutil.Process(process.pid), *psutil.Process(process.pid).children()]:
            victim.kill()
        process.wait()
    assert scripts.run(VISITS, new_store, 3, "end").split() == ["started", "3", "20000"]
    expected, found = defaultdict(list), defaultdict(list)
    for line in lines:
        (own := expected[line.split()[0]]).append([len(own) + 1, line])
    for key, *visit in written(out):
        found[key].append(visit)
    assert found == expected


PROFILES = """
    import collections, dataclasses, decimal, functools
    import anabranch as ab
    from anabranch import engines
    from anabranch.vats import cluster

    @dataclasses.dataclass
    class Profile:
        total: decimal.Decimal = decimal.Decimal(0)
        pages: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def visit(profile, key):
        profile.pages["home"] += 1
        return profile, key

    # The size of its log alone exceeds this, however fast the machine is.
    cluster.Limits = functools.partial(cluster.Limits, replay_seconds=0.0001)
    live = engines.Live("state", hosts=1)
    keys = ab.stream(range(50_000)).with_engine(live)
    with keys.stateful_map(int, visit, initial=Profile, name="profiles").start() as job:
        job.wait()
        print(ab.wait(job.state("profiles").get(0)).pages["home"])
        with job.cluster.reading() as store:
            print(store.database.query("SELECT COUNT(*) > 100 FROM pages")[0][0])
"""


@pytest.mark.slow
def test_state_that_would_be_slow_to_load_goes_to_pages_without_a_budget(scripts):
    assert [scripts.run(PROFILES).split() for _ in range(2)] == [["1", "1"]] * 2


SLOW_TO_LOAD = """
    import time
    import anabranch as ab

    class Slow:
        def __reduce__(self):
            return time.sleep, (0.1,)

    class Shelf:
        def __init__(self):
            self.things = ab.List()

        def add(self):
            self.things.append(Slow())
            return len(self.things)

    with ab.Cluster("state", hosts=1) as cluster:
        for _ in range(30):
            ab.wait(cluster.spawn(Shelf, name="shelf").add())
    with ab.Cluster("state", hosts=1, turn_timeout=2) as cluster:
        print(ab.wait(cluster.find("shelf").add()), cluster.hosts()[0].restarts)
"""


@pytest.mark.slow
def test_loading_may_take_longer_than_turn_timeout(scripts):
    assert scripts.run(SLOW_TO_LOAD).split() == ["31", "0"]


def events(keys, seconds):
    luck = random.Random(1)
    return [(luck.randrange(keys), n * seconds / 20_000) for n in range(20_000)]


PIPELINES = {
    "windows": lambda x: x.window(ab.tumbling(400), time=TIME).group_by(KEY, c.to_list()),
    "sessions": lambda x: x.window(ab.session(300), time=TIME).group_by(KEY, c.count()),
    "group_by": lambda x: x.group_by(KEY, c.to_list()),
    "in order": lambda x: x.stateful_map(
        KEY, lambda n, e: (n + 1, (e, n)), initial=int, time=TIME, lateness=600
    ),
    "join": lambda x: x.join(ab.stream(events(20_000, 900)[::3]), KEY, KEY),
    "join matrix": lambda x: x.join(
        ab.stream(events(20_000, 900)[::3]), KEY, KEY, strategy=s.JoinMatrix(2)
    ),
    "join within": lambda x: x.join(
        ab.stream(events(20_000, 1000)[::3]), KEY, KEY, within=300, time=TIME
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PIPELINES)
def test_each_kind_of_state_goes_to_pages_and_gives_the_batch_result(tmp_path, name):
    stream, out = ab.stream(events(20_000, 1000), partitions=1), Collected()
    expected = Counter(map(repr, PIPELINES[name](stream.with_engine("inline"))))
    with ab.Cluster(tmp_path, hosts=0, memory="1MB") as cluster:
        job, most = PIPELINES[name](on(cluster, stream)).start(out), 0
        while job.status().state == "running":
            most = max(most, bytes_in(cluster, "pages"))
            with pytest.raises(ab.TimedOutError):
                ab.wait(ab.promise()[0], 0.02)
        job.wait()
    assert Counter(map(repr, out.records)) == expected
    assert most > 200_000


@pytest.mark.slow
def test_state_expires_on_disk_and_the_store_shrinks(tmp_path):
    (path := tmp_path / "in.txt").write_text("".join(f"{n:0300}\n" for n in range(30_000)))
    lines = ab.read_text(path, follow=True).with_engine(
        engines.Live(tmp_path / "state", hosts=1, memory="2MB")
    )
    with lines.stateful_map(same, count, initial=int, ttl=4, name="n").start() as job:
        eventually(lambda: bytes_in(job.cluster, "pages") > 4_000_000)
        eventually(lambda: (tmp_path / "state/store.sqlite").stat().st_size < 3_000_000, 60)
        eventually(lambda: job.status().nodes["n"].records_out == 30_000)
        eventually(lambda: bytes_in(job.cluster, "pages") == 0)
        assert list(job.state("n").items()) == []


class Shop:
    carts = ab.partitioned(dict)
    ratings = ab.partitioned(ab.Matrix)

    def add(self, user, item):
        self.carts.setdefault(user, []).append(item)

    def leave(self, user):
        self.carts.pop(user, None)

    def rate(self, user, item):
        self.ratings[user, item] += 1

    def look(self, user):
        return self.carts.get(user), self.ratings.row(user)

    def sizes(self):
        return len(self.carts), len(self.ratings)


def test_a_programs_partitioned_fields_go_to_pages_and_move_to_other_workers():
    luck, plain = random.Random(1), Shop()
    with Simulator(1, memory=4000, faults=False, check_aliases=False) as sim:
        for workers in (2, 3, 1):
            shop = ab.compile(Shop).deploy(sim, workers=workers)
            for _ in range(150):
                name, user = (
                    luck.choice(("add", "add", "rate", "rate", "leave")),
                    luck.randrange(60),
                )
                arguments = (user,) if name == "leave" else (user, luck.randrange(5))
                getattr(plain, name)(*arguments)
                getattr(shop, name)(*arguments)
            sim.drain()
            assert bytes_in(sim, "pages") > 1000
            assert ab.wait(ab.gather(map(shop.look, range(60)))) == list(map(plain.look, range(60)))
            assert ab.wait(shop.sizes()) == plain.sizes()


@pytest.mark.parametrize("seed", range(3))
def test_records_that_wait_in_chunks_keep_the_order_of_their_ties(seed):
    luck, out = random.Random(seed), Collected()
    records = [("k", luck.randrange(6) + n // 40, n) for n in range(200)]
    with Simulator(seed, memory=20_000, check_aliases=False) as sim:
        stream = on(sim, Feed(records))
        options = {"initial": int, "time": TIME, "lateness": 6, "name": "n"}
        job = stream.stateful_map(KEY, lambda n, record: (n, record), **options).start(out)
        sim.advance(0.3)
        sim.faults, records[:] = False, [*records, ("k", 100, 0)]
        if seed:
            job.rescale("n", workers=2)
        while len(out.records) < 200:
            sim.advance(0.5)
        job.stop()
    assert out.records == sorted(records[:200], key=TIME)


PEAK = """
    import os, re, sys
    import anabranch as ab
    from anabranch import engines

    numbers = ab.stream(range(int(sys.argv[2])), partitions=1)
    numbers = numbers.with_engine(engines.Live("state", hosts=1, memory="4MB"))
    if sys.argv[1] == "waiting":
        timed = numbers.with_time(float, lateness=1e6).map(lambda n: (n % 100, os.urandom(2000)))
        stream = timed.stateful_map(lambda pair: pair[0], lambda n, _: (n + 1, n), initial=int)
    else:
        grow = lambda _, n: (os.urandom(1 if n % 50 else 1_000_000), n)
        stream = numbers.stateful_map(int, grow, initial=int)
    with stream.start() as job:
        job.wait()
        status = open(f"/proc/{job.cluster.hosts()[0].pid}/status").read()
        print(int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) // 1024)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "count"), [("waiting", 100_000), ("a few large", 10_000)])
def test_a_host_takes_less_memory_than_its_200_mb_of_state(scripts, kind, count):
    assert int(scripts.run(PEAK, kind, count)) < 200


SPARE_TIME = """
    import functools, sys, time
    import anabranch as ab
    from anabranch.vats import cluster

    class Ledger:
        def __init__(self):
            self.entries = ab.LargeDict((n, str(n) * 100) for n in range(20_000))

        def get(self, key):
            return self.entries[key]

    def has_pages():
        with running.reading() as store:
            return bool(store.database.query("SELECT 1 FROM pages LIMIT 1"))

    is_scaled = sys.argv[1] == "scaled"
    # The log's size alone takes 0.02 s to read.
    cluster.Limits = functools.partial(cluster.Limits, replay_seconds=0.3 if is_scaled else 0.015)
    with ab.Cluster("state", hosts=1) as running:
        ab.wait((ledger := running.spawn(Ledger)).get(1))
        if is_scaled:
            running.scale(2)
        deadline = time.monotonic() + (0 if is_scaled else 60)
        while not has_pages() and time.monotonic() < deadline:
            time.sleep(0.1)
        print(has_pages(), ab.wait(ledger.get(7)) == "7" * 100)
"""


@pytest.mark.slow
@pytest.mark.parametrize("when", ["idle", "scaled"])
def test_a_long_log_goes_to_pages_when_the_host_is(when, scripts):
    assert scripts.run(SPARE_TIME, when).split() == ["True", "True"]
