"""Building, running, pausing and redeploying workflows, under the simulator's faults."""

import csv
import gc
import gzip
import json
import operator
import shutil
import threading
import xml.etree.ElementTree as xml
from collections import Counter

import pytest
from seeding import scaled

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s
from anabranch.flows.runtime.throttle import Throttle
from anabranch.testing import Collected, Crash, Simulator


@pytest.fixture(params=range(scaled(4)))
def sim(request):
    with Simulator(request.param) as simulator:
        yield simulator


@pytest.fixture
def calm():
    with Simulator(1, faults=False) as simulator:
        yield simulator


def chain(source, *steps, name="job", **options):
    """Each step is an operation, a sink, or either with a dict of options."""
    flow = ab.Workflow(name)
    source = source if isinstance(source, ab.Source) else sources.items(source)
    node = flow.source(source, **{"batch_size": 5, **options})
    for step in steps:
        step, own = step if isinstance(step, tuple) else (step, {})
        node >>= (flow.sink if isinstance(step, ab.Sink | ab.Appender) else flow.node)(step, **own)
    return flow


def counter(strategy=None, name="count", **options):
    operation = ops.KeyedReduce(str, lambda n, _: n + 1, int, merge=operator.add, **options)
    return operation, {"strategy": strategy, "name": name}


# Operations


@pytest.mark.slow
def test_the_stateless_operations_keep_order_and_bindings(sim, capsys):
    filters = [ops.Filter(lambda n: n % d) for d in (2, 3)]  # noqa: B023
    out = Collected()
    steps = (ops.FlatMap(lambda n: [n, n + 100]), *filters, ops.Map(str), ops.Print("> "), out)
    chain(range(30), *steps).deploy(sim).wait()
    expected = [str(m) for n in range(30) for m in (n, n + 100) if m % 2 and m % 3]
    assert out.records == expected
    assert set(capsys.readouterr().out.splitlines()) == {f"> {text}" for text in expected}


@pytest.mark.slow
def test_each_key_sees_its_records_in_order_and_each_output_is_a_snapshot(sim):
    collect = ops.KeyedReduce(lambda n: n % 3, lambda seen, n: seen.append(n) or seen, list)
    chain(range(20), collect, out := Collected()).deploy(sim).wait()
    assert sorted(out.records) == sorted((n % 3, list(range(n % 3, n + 1, 3))) for n in range(20))


def set_n(record):
    record["n"] = 2
    return record


@pytest.mark.slow
@pytest.mark.parametrize("changed_first", [True, False])
def test_two_branches_do_not_share_a_mutable_record(sim, changed_first):
    flow, changed, other, records = ab.Workflow("fan"), Collected(), Collected(), [{"n": 1}]
    branches = [flow.node(ops.Map(set_n)), flow.sink(other)]
    branches[0] >> flow.sink(changed)
    flow.source(sources.items(records)) >> (branches if changed_first else branches[::-1])
    flow.deploy(sim).wait()
    assert (changed.records, other.records, records) == ([{"n": 2}], [{"n": 1}], [{"n": 1}])


class Parity(ab.Operation):
    outputs = ("even", "odd")

    def react(self, state, record, ctx):
        ctx.emit(record, port=self.outputs[record % 2])


def signed_sum():
    inner = ab.Workflow("signed sum")
    parity, total = (
        inner.node(Parity()),
        inner.node(ops.KeyedReduce(bool, operator.add, int, running=False)),
    )
    inner.input() >> parity
    [parity["even"], parity["odd"] >> inner.node(ops.Map(operator.neg))] >> total
    total >> inner.output("total")
    parity["odd"] >> inner.output("odd")
    return inner


@pytest.mark.slow
def test_a_workflow_nests_twice_with_ports_and_fan_in(sim):
    flow, totals, odds, inner = ab.Workflow("outer"), Collected(), Collected(), signed_sum()
    first, second = flow.node(inner), flow.node(inner, name="second")
    flow.source(sources.items(range(1, 11))) >> first
    first["odd"] >> second
    [first["total"], second["total"]] >> flow.sink(totals)
    second["odd"] >> flow.sink(odds)
    (job := flow.deploy(sim)).wait()
    assert (sorted(totals.records), odds.records) == ([(True, -25), (True, 5)], [1, 3, 5, 7, 9])
    assert job.status().nodes["second/keyedreduce"].records_in == 5


class Session(ab.Operation):
    """Emits a key's count once it has been quiet for a minute, and forgets it."""

    strategy, key, initial = s.Keyed(2), staticmethod(str.lower), int

    def react(self, count, record, ctx):
        if record.isupper():
            return ab.DROP
        ctx.set_timer(60)
        return count + 1

    def on_timer(self, count, ctx):
        ctx.emit((ctx.key, count))
        return ab.DROP

    def finish(self, count, ctx):
        ctx.emit(("left over", ctx.key))


class Gate(ab.Strategy):
    """Holds a job open for a day, by never finishing with its one record."""

    def deploy(self, ctx):
        return ctx.spawn()

    def deliver(self, ctx, batch):
        ctx.send(ctx.deployment, batch)

    def process(self, ctx, batch, state, role):
        raise ab.Undo("held open")


def sessions(records, out, workers=2, endless=True):
    flow = ab.Workflow("sessions")
    session = flow.node(Session(), strategy=s.Keyed(workers))
    flow.source(sources.items(records), name="events", batch_size=10) >> session >> flow.sink(out)
    if endless:
        (
            flow.source(sources.items([1]), name="gate")
            >> flow.node(ops.Map(str), strategy=Gate())
            >> session
        )
    return flow


@pytest.mark.slow
def test_a_keys_timer_fires_once_and_its_state_is_dropped(sim):
    out = Collected()
    sessions("aabcCbBb", out).deploy(sim)
    sim.advance(50)
    assert out.records == []
    sim.restart()
    sessions("aabcCbBb", out).deploy(sim)
    sim.advance(200)
    assert sorted(out.records) == [("a", 2), ("b", 1)]


@pytest.mark.slow
def test_timers_fire_at_the_end_of_input_and_leave_no_state(sim):
    sessions("aabcCbBb", out := Collected(), endless=False).deploy(sim).wait()
    assert sorted(out.records) == [("a", 2), ("b", 1)]
    assert ab.now() < 1_800_000_000 + 50


@pytest.mark.slow
def test_stopping_is_not_the_end_of_input_and_timers_move_with_their_keys():
    with Simulator(2, faults=False) as sim:
        records, out = [chr(97 + n % 26) for n in range(26_000)], Collected()
        job = sessions(records, out, endless=False).deploy(sim)
        sim.advance(0.05)
        job.stop()
        job.wait()
        status = job.status()
        assert status.state == "stopped"
        assert 26 < status.nodes["session"].records_in < len(records)
        sim.advance(1000)
        assert out.records == []
        read = status.nodes["session"].records_in
        sessions(records[:read], out, workers=5, endless=False).deploy(sim).wait()
        assert sorted(out.records) == sorted(Counter(records[:read]).items())


# Strategies of one's own


class Textbook(ab.Strategy):
    requires, roles = ("key", "react"), ("keeper",)

    def deploy(self, ctx):
        return [ctx.spawn(ab.Dict(), role="keeper") for _ in range(ctx.workers)]

    def deliver(self, ctx, batch):
        for worker, part in ab.scatter(batch, ctx.operation.key, ctx.deployment):
            ctx.send(worker, part)

    def process(self, ctx, batch, states, role):
        op = ctx.operation
        for record in batch:
            key = op.key(record)
            states[key] = op.react(states[key] if key in states else op.initial(), record, ctx)


@pytest.mark.slow
def test_the_designs_own_strategy_runs_a_reduce_and_a_join(sim):
    flow, counts, pairs = ab.Workflow("own"), Collected(), Collected()
    join = flow.node(ops.Join(len, int), strategy=Textbook())
    words = flow.source(sources.items(["a", "bb", "a"]), name="words")
    words >> flow.node(counter()[0], strategy=Textbook()) >> flow.sink(counts, name="counts")
    words >> join["left"]
    flow.source(sources.items([1, 2, 3]), name="sizes") >> join["right"]
    join >> flow.sink(pairs, name="pairs")
    flow.deploy(sim).wait()
    assert sorted(counts.records) == [("a", 1), ("a", 2), ("bb", 1)]
    assert sorted(pairs.records) == [("a", 1), ("a", 1), ("bb", 2)]


class Ring(ab.Strategy):
    """Each record goes round the node's workers as many times as it says, and then to a tail."""

    roles = ("station", "tail")

    def deploy(self, ctx):
        return [ctx.spawn(0) for _ in range(3)], ctx.spawn([], "tail")

    def deliver(self, ctx, batch):
        ctx.send(ctx.deployment[0][0], batch)

    def process(self, ctx, batch, state, role):
        if role == "tail":
            return state + batch
        stations = ctx.deployment[0]
        ctx.send(stations[stations.index(ctx.worker) - 1], [n - 1 for n in batch if n])
        return state + len(batch)

    def finish(self, ctx, state, role):
        ctx.send(ctx.deployment[1], [state]) if role == "station" else ctx.emit(sum(state))


@pytest.mark.slow
def test_a_node_with_cycles_drains_before_each_role_finishes(sim):
    chain(range(12), (ops.Map(int), {"strategy": Ring()}), out := Collected()).deploy(sim).wait()
    assert out.records == [sum(range(1, 13))]


class Placed(Ring):
    def deploy(self, ctx):
        pinned, labelled = ctx.spawn(0, host="host-2"), ctx.spawn(0, label="disk=ssd")
        near = ctx.spawn(0, near=labelled)
        away = [ctx.spawn(0, away_from=pinned) for _ in range(4)]
        return [pinned, labelled, near, *away], ctx.spawn([], "tail", label="gpu")


def test_workers_are_placed_as_asked():
    flow = chain([], (ops.Map(int), {"strategy": Placed()}))
    with Simulator(
        1, labels={"host-1": {"disk": "ssd"}, "host-0": {"disk": "hdd", "gpu": "1"}}
    ) as sim:
        hosts = [worker.host[-1] for worker in flow.deploy(sim).status().nodes["map"].workers]
    assert (hosts[:3], set(hosts[3:7]), hosts[7]) == (["2", "1", "1"], {"0", "1"}, "0")
    with (
        Simulator(1) as sim,
        pytest.raises(ab.UsageError, match=r"'map' \(.*py:\d+\).* label 'disk=ssd'"),
    ):
        flow.deploy(sim)


def test_more_hosts_only_move_the_workers():
    with Simulator(1, hosts=1) as sim:
        chain("abc", counter(s.Keyed(4))).deploy(sim).wait()
        sim.restart(hosts=4)
        workers = chain("abc", counter(s.Keyed(4))).deploy(sim).status().nodes["count"].workers
    assert len({worker.host for worker in workers}) == 4


@pytest.mark.slow
def test_sources_and_sinks_take_strategies(sim, tmp_path):
    sink = sinks.text(tmp_path / "out"), {"strategy": s.Shuffle(2)}
    job = chain(range(60), sink, strategy=s.RepartitionedOutput(3)).deploy(sim)
    job.wait()
    assert [worker.load for worker in job.status().nodes["source"].workers] == [20] * 3
    parts = [path.read_text().split() for path in (tmp_path / "out").iterdir()]
    assert (len(parts), sorted(int(n) for part in parts for n in part)) == (2, list(range(60)))


# Mistakes


def mistakes():
    flow = ab.Workflow("wrong")
    source, one, two = (
        flow.source(sources.items([1])),
        flow.node(ops.Map(str)),
        flow.node(ops.Map(int)),
    )
    join = flow.node(ops.Join(int, int))
    source >> one >> two
    yield lambda: join["middle"], "node 'join' has no port 'middle' .*left, right"
    yield lambda: source >> join, r"node 'join' has several inputs.*node\['left'\]"
    yield lambda: one >> source, "node 'source' has no input"
    yield lambda: two >> one, "'map-2' >> 'map' would close a cycle"
    yield lambda: one >> one, "cycle"
    yield lambda: one >> two, "linked twice"
    yield lambda: one >> ops.Map(str), "only to a node"
    yield lambda: one >> ab.Workflow("other").node(ops.Map(str)), "different workflows"
    yield lambda: flow.node(ops.Map), "an instance of ab.Operation"
    yield lambda: flow.node(ops.Map(str), strategy=s.Keyed), "must be an instance"
    yield lambda: flow.node(ops.Map(str), name="map"), "already a node named"
    yield lambda: flow.source([1, 2]), r"sources.items\(list\)"
    yield lambda: flow.sink("out/"), "sinks.jsonl"


def test_a_wrong_link_is_refused_at_its_line():
    for mistake, text in mistakes():
        with pytest.raises(ab.UsageError, match=rf"test_workflows.py:\d+: .*{text}"):
            mistake()


def joined(join, strategy, ports=("left", "right")):
    flow = ab.Workflow("join")
    node = flow.node(join, strategy=strategy, name="culprit")
    flow.source(sources.items([1])) >> [node[port] for port in ports]
    return flow


class Yielding(ab.Operation):
    def react(self, state, record, ctx):
        yield record


def culprit(operation, strategy):
    return chain("ab", (operation, {"strategy": strategy, "name": "culprit"}))


@pytest.mark.parametrize(
    ("flow", "text"),
    [
        (joined(ops.Join(int, int), None, ["left"]), "Nothing leads to the input 'right'"),
        (joined(ops.Join(predicate=operator.lt), s.ContRand()), "needs JoinMatrix or JoinBiclique"),
        (joined(ops.Join(predicate=operator.lt), s.Keyed()), "needs JoinMatrix or JoinBiclique"),
        (joined(ops.Join(int, int), s.JoinMatrix(5, rows=2)), "5 workers do not make 2"),
        (culprit(ops.Map(str), s.Keyed()), "needs the callback key"),
        (culprit(ops.Map(str), s.JoinMatrix()), "needs the callback keep"),
        (culprit(ops.Map(str), ab.Strategy()), "no deliver hook"),
        (culprit(Yielding(), None), "react cannot yield"),
        (culprit(counter(running=False)[0], Textbook()), "would never call finish"),
        (culprit(counter()[0], s.Local()), "keeps no state"),
        *[
            (culprit(ops.KeyedReduce(str, max, str), grouping()), "needs merge.*merge=False")
            for grouping in (s.Shuffle, s.PartialKey, s.WChoices, s.DChoices)
        ],
    ],
)
def test_a_wrong_workflow_is_refused_before_anything_runs(calm, flow, text):
    with pytest.raises(ab.UsageError, match=text) as caught:
        flow.deploy(calm)
    assert "node 'culprit' (" + __file__ in str(caught.value)
    assert calm.status().vats == 0


def test_what_cannot_be_shipped_or_read_twice_is_refused(tmp_path):
    lock = threading.Lock()
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        with pytest.raises(ab.ShippingError, match=r"node 'map' .* lock is a lock"):
            chain("a", ops.Map(lambda x: lock)).deploy(cluster)
        with pytest.raises(ab.UsageError, match="cannot read a generator"):
            chain(n for n in "a").deploy(cluster)
        assert cluster.status().vats == 0


def lenient(text):
    return int(text) if text.isdigit() else 0


@pytest.mark.slow
@pytest.mark.parametrize("strategy", [s.Local(), s.Shuffle(2)], ids=repr)
def test_a_record_that_raises_pauses_the_job_and_mended_code_goes_on(sim, tmp_path, strategy):
    lines = [str(n) for n in range(50)]
    lines[31] = "oops"
    (tmp_path / "in.txt").write_text("\n".join(lines))

    def flow(parse):
        total = ops.KeyedReduce(bool, operator.add, int, running=False)
        return chain(
            sources.text(tmp_path / "in.txt"), (ops.Map(parse), {"strategy": strategy}), total, out
        )

    out = Collected()
    for _ in range(2):
        job = flow(int).deploy(sim)
        with pytest.raises(ValueError, match="oops") as caught:
            job.wait()
    notes = "\n".join(caught.value.__notes__)
    assert f"In the node 'map' ({__file__}" in notes
    assert "record: 'oops'" in notes
    assert ("in.txt, line 32" in notes) == (not strategy.workers)
    assert (job.status().state, "record: 'oops'" in str(job.status())) == ("paused", True)
    flow(lenient).deploy(sim).wait()
    assert sorted(out.records) == [(False, 0), (True, sum(range(50)) - 31)]


def crash_at_seven(n):
    if n == 7:
        raise Crash
    return n


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "error", "text"),
    [
        (crash_at_seven, ab.PoisonError, "its host died"),
        (lambda n: threading.Lock() if n == 7 else n, ab.ShippingError, "is a lock"),
        (lambda n: next(iter(())) if n == 7 else n, RuntimeError, "StopIteration"),
        (lambda n: object() if n == 7 else n, ab.UnroutableKeyError, "object"),
    ],
)
def test_no_kind_of_failure_loses_a_record(calm, function, error, text):
    def flow(function):
        first = ops.KeyedReduce(bool if error is ab.ShippingError else lambda n: n, max, int)
        return chain(range(20), ops.Map(function), (first, {"name": "first"}), out)

    out = Collected()
    with pytest.raises(error, match=text):
        flow(function).deploy(calm).wait()
    (job := flow(int).deploy(calm)).wait()
    assert job.status().nodes["first"].records_in == 20


@pytest.mark.slow
def test_a_bad_line_pauses_the_job_until_the_file_is_mended(sim, tmp_path):
    (file := tmp_path / "in.jsonl").write_text("1\n2\n{oops\n4\n")
    out = Collected()
    with pytest.raises(ab.ReadError, match="in.jsonl, line 3"):
        chain(sources.jsonl(file), out).deploy(sim).wait()
    file.write_text("1\n2\n3\n4\n")
    chain(sources.jsonl(file), out).deploy(sim).wait()
    assert out.records == [1, 2, 3, 4]


# Deploying again


@pytest.mark.slow
@pytest.mark.parametrize("second", [s.Keyed(3), s.Keyed(1), s.WChoices(3)], ids=repr)
def test_rescaling_keeps_each_keys_state(sim, second):
    out = Collected()
    chain("abcdef", counter(s.Keyed(2)), out).deploy(sim).wait()
    (job := chain("abcdef" * 2, counter(second), out).deploy(sim)).wait()
    assert sorted(out.records) == [(key, n) for key in "abcdef" for n in (1, 2)]
    assert job.status().nodes["count"].records_out == 12
    sim.drain()
    assert sim.status().vats == 2 + len(job.status().nodes["count"].workers)


@pytest.mark.slow
def test_a_finished_job_emits_nothing_more_until_its_input_grows(sim):
    out = Collected()
    for letters in ("aab", "aab", "aabb", "aabb"):
        (job := chain(letters, counter(running=False), out).deploy(sim)).wait()
        assert job.status().state == "finished"
    assert sorted(out.records) == [("a", 2), ("a", 2), ("b", 1), ("b", 2)]
    job.delete()
    assert sim.status().vats == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "text"),
    [
        (counter(Textbook(2)), counter(Textbook(3)), r"'count' \(.*py:\d+\) .* no rescale hook"),
        (counter(s.Keyed(2)), counter(Textbook(2)), "no rescale hook"),
        (counter(s.WChoices(2)), counter(s.Keyed(2)), "no rescale hook"),
        (counter(s.WChoices(2)), counter(s.WChoices(2, merge=False)), "no rescale hook"),
        (
            counter(),
            counter(name="renamed"),
            r"node 'renamed' \(.*pass name='count'.*drop=\['count'\]",
        ),
    ],
)
def test_a_deployment_that_would_misplace_state_is_refused(calm, first, second, text):
    chain("ab", first, out := Collected()).deploy(calm).wait()
    with pytest.raises(ab.UsageError, match=text):
        chain("abab", second, out).deploy(calm)
    chain("abab", first, out).deploy(calm).wait()
    assert sorted(out.records) == [("a", 1), ("a", 2), ("b", 1), ("b", 2)]


def test_a_join_whose_records_would_lie_elsewhere_is_refused(calm):
    joined(ops.Join(int, int), s.JoinMatrix(4)).deploy(calm).wait()
    for join, rows in ((ops.Join(predicate=operator.eq), None), (ops.Join(int, int), 1)):
        with pytest.raises(ab.UsageError, match=r"4 workers of JoinMatrix\(workers=4\)"):
            joined(join, s.JoinMatrix(4, rows=rows)).deploy(calm)


def test_unnamed_nodes_are_matched_only_without_doubt(calm):
    def flow(*keys):
        flow = ab.Workflow("twins")
        source = flow.source(sources.items("aB"))
        source >> [flow.node(ops.KeyedReduce(key, max, str)) for key in keys]
        return flow

    def by(name):
        return lambda x: getattr(x, name)()

    lower, upper = by("lower"), by("upper")
    flow(lower, upper).deploy(calm).wait()
    for doubtful in (flow(upper, lower), flow(len, lower, upper), flow(len, ord)):
        with pytest.raises(ab.UsageError, match="(?s)has no name.*'keyedreduce', 'keyedreduce-2'"):
            doubtful.deploy(calm)
    for clear in (flow(lower, upper), flow(lower, str.upper), flow(lower, str.upper, len)):
        clear.deploy(calm).wait()


@pytest.mark.slow
def test_a_running_job_gains_and_drops_nodes_and_loses_nothing(sim):
    out = Collected()
    spread = [
        (ops.Map(int), {"strategy": st, "name": "spread"})
        for st in (s.Local(), s.Shuffle(3), s.Single())
    ]
    for step in spread:
        flow = chain(range(300), step, out)
        if step is spread[1]:
            flow.source(sources.items("abc" * 50), name="extra") >> flow.node(
                counter()[0], name="gone"
            )
        job = flow.deploy(sim, drop=["extra", "gone"] if step is spread[2] else [])
        sim.advance(0.02)
    job.wait()
    assert sorted(out.records) == list(range(300))
    sim.drain()
    assert sim.status().vats == 3


# Files


@pytest.mark.slow
def test_files_are_read_once_as_they_grow_arrive_and_move(sim, tmp_path, monkeypatch):
    monkeypatch.setattr("anabranch.connectors.files.finding._TRACK_BLOCK", 16)
    (folder := tmp_path / "in").mkdir()
    out, written = Collected(), []
    for round in range(4):
        for name in ("a.csv", "b.csv", "c.csv")[: round + 1]:
            rows = [f"{name}\n{round} {n}" for n in range(round + 4)]
            header = [] if (folder / name).exists() else ["text"]
            with open(folder / name, "a", newline="") as file:
                csv.writer(file).writerows(zip(header + rows))
            written += rows
        folder = folder.rename(tmp_path / f"moved {round}")
        chain(sources.csv(folder / "*.csv"), out, readers=2).deploy(sim).wait()
    assert sorted(row["text"] for row in out.records) == sorted(written)


@pytest.mark.parametrize(
    ("other", "text"),
    [("xbc", "begins differently"), ("ab", "is shorter"), ("axbc", "other record")],
)
def test_another_input_under_the_same_name_is_refused(calm, other, text):
    chain("abc", out := Collected()).deploy(calm).wait()
    with pytest.raises(ab.ReadError, match=text):
        chain(other, out).deploy(calm).wait()
    with pytest.raises(ab.UsageError, match="readers=1"):
        chain("abc", out, readers=2).deploy(calm)
    assert out.records == list("abc")


ROWS = [{"n": n, "text": f'é,"{n}"\n'} for n in range(80)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "path", ["out.jsonl", "out.jsonl.gz", "jsonl/", "out.csv", "csv/", "parquet/"]
)
def test_a_file_sink_is_exactly_once(sim, tmp_path, path, inline):
    kind = next(kind for kind in ("jsonl", "csv", "parquet") if kind in path)
    spread = ops.Map(dict), {"strategy": s.Shuffle(3)}
    for count in (30, 80):
        chain(ROWS[:count], spread, getattr(sinks, kind)(f"{tmp_path}/{path}")).deploy(sim)
        sim.advance(0.03)
        sim.restart()
    chain(ROWS, spread, getattr(sinks, kind)(f"{tmp_path}/{path}")).deploy(sim).wait()
    options = {"types": {"n": int}} if kind == "csv" else {}
    rows = getattr(ab, f"read_{kind}")(tmp_path / path, **options).to_list()
    assert sorted(rows, key=operator.itemgetter("n")) == ROWS
    assert [p.name for p in tmp_path.iterdir()] == [path.rstrip("/")]
    if path.endswith(".gz"):
        assert len(gzip.decompress((tmp_path / path).read_bytes()).splitlines()) == 80


def test_a_sink_replaces_nothing_unless_asked(calm, tmp_path):
    (file := tmp_path / "out.txt").write_text("precious")
    with pytest.raises(ab.OutputExistsError):
        chain("ab", sinks.text(file)).deploy(calm)
    with pytest.raises(ab.UsageError, match="is one file, so it needs one worker"):
        chain("ab", (sinks.text(file, overwrite=True), {"strategy": s.Shuffle(2)})).deploy(calm)
    with pytest.raises(ab.UsageError, match="Name a folder"):
        chain(ROWS, sinks.parquet(tmp_path / "out.parquet"))
    assert file.read_text() == "precious"
    for letters in ("ab", "abc"):
        chain(letters, sinks.text(file, overwrite=True)).deploy(calm).wait()
    assert file.read_text() == "a\nb\nc\n"


@pytest.mark.slow
def test_a_sink_refuses_a_store_that_is_behind_it_and_a_file_that_was_cut(tmp_path):
    def run(store, count):
        with ab.Cluster(tmp_path / store, hosts=0) as cluster:
            chain(range(count), sinks.text(file)).deploy(cluster).wait()

    file = tmp_path / "out.txt"
    run("store", 10)
    shutil.copytree(tmp_path / "store", tmp_path / "older")
    run("store", 50)
    whole = file.read_text()
    with pytest.raises(ab.WriteError, match="holds more than this job"):
        run("older", 60)
    assert file.read_text() == whole
    file.write_text(whole[:20])
    with pytest.raises(ab.WriteError, match="holds less than this job"):
        run("store", 60)
    file.write_text(whole)
    run("store", 60)
    assert file.read_text().split() == list(map(str, range(60)))


def test_a_record_that_a_sink_cannot_take_pauses_the_job(calm, tmp_path):
    rows = [{"a": 1}, {"a": 2, "b": 3}]
    with pytest.raises(ab.WriteError, match="field 'b'"):
        chain(rows, sinks.csv(tmp_path / "out"), batch_size=1).deploy(calm).wait()


# Back-pressure and pictures


class Slow(ab.Appender):
    def encode(self, records, memo):
        return b"x", memo

    def append(self, writer, number, pieces, position):
        raise TimeoutError


def test_a_source_stops_reading_when_its_sink_does(calm):
    job = chain(range(10**9), counter(), Slow(), batch_size=1000).deploy(calm)
    calm.advance(60)
    assert 0 < job.status().nodes["source"].records_out < 1000
    assert job.status().nodes["sink"].backlog > 0
    json.dumps(job.status().to_dict())


def test_a_workflow_draws_itself_and_its_names_stay_text():
    name = '<b>"a\\" & b'
    flow = chain("a", counter(s.Keyed(4), name=name), sinks.discard())
    assert '"source" -> "<b>\\"a\\\\\\" & b"' in flow.to_dot()
    texts = [node.text for node in xml.fromstring(flow._repr_svg_()).iter() if node.text]
    assert {name, "KeyedReduce", "Keyed(workers=4)"} <= set(texts)


def test_a_sink_of_slow_and_uneven_writes_gets_large_batches():
    throttle, done = Throttle(), 0
    for turn in range(60):
        throttle.in_flight += (count := throttle.share(1000, 1))
        throttle.finished(count, 0.1 if turn % 10 == 0 else 1.0)
        done += count
    assert done > 10_000


def test_each_sink_for_diverted_records_gets_a_node_of_its_own():
    flow = ab.Workflow("many")
    for _ in range(20):
        flow.sink(sinks.function(print, on_error=ab.divert(sinks.function(lambda entry: None))))
        gc.collect(0)
    assert len([spec for spec in flow.specs.values() if spec.kind == "diverted"]) == 20
