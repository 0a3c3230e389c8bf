"""A record that a sink cannot take is diverted once, and a full disk only makes a job wait."""

import errno
import os
import subprocess
import sys
import textwrap

import pytest
from live_jobs import Feed, on, written
from servers import SUPPORT, need_namespaces

import anabranch as ab
from anabranch import engines, sinks, sources
from anabranch.testing import Simulator

ROWS = [{"n": n} if n % 5 else {"n": n, "odd": object} for n in range(1, 40)]
GOOD = [row for row in ROWS if "odd" not in row]
ENGINES = {
    "inline": lambda folder: "inline",
    "local": lambda folder: "local",
    "temporary live": lambda folder: engines.Live(hosts=0),
    "live": lambda folder: engines.Live(folder / "state", hosts=0),
}


@pytest.fixture
def bad(tmp_path):
    return ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))


def diverted(folder, field="record"):
    return [entry[field] for entry in written(folder / "bad.jsonl")]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_file_gets_the_good_records_and_the_others_are_diverted(tmp_path, bad, engine):
    rows = ab.stream(ROWS, partitions=3).with_engine(ENGINES[engine](tmp_path))
    rows.write(sinks.jsonl(tmp_path / "out.jsonl", on_error=bad))
    assert written(tmp_path / "out.jsonl") == GOOD
    assert diverted(tmp_path) == [repr(row) for row in ROWS if row not in GOOD]
    assert set(diverted(tmp_path, "error")) == {"BadRecordError"}


@pytest.mark.parametrize("engine", ENGINES)
def test_a_step_a_tee_and_the_sink_may_share_a_divert(tmp_path, bad, engine):
    numbers = ab.stream([0, 1, 2, 3]).with_engine(ENGINES[engine](tmp_path))
    numbers.map(lambda n: 6 // n, on_error=bad).tee(
        sinks.function(lambda n: 1 / (n - 6), on_error=bad)
    ).write(sinks.function(lambda n: 1 / (n - 3), on_error=bad))
    assert sorted(diverted(tmp_path)) == [0, 3, 6]
    assert set(diverted(tmp_path, "error")) == {"ZeroDivisionError"}


@pytest.mark.parametrize("engine", ENGINES)
def test_the_limit_holds_for_a_sink(tmp_path, engine):
    sink = sinks.jsonl(tmp_path / "out/", on_error=ab.divert(sinks.discard(), limit=3))
    with pytest.raises(ab.DivertLimitError):
        ab.stream(ROWS).with_engine(ENGINES[engine](tmp_path)).write(sink)


@pytest.mark.parametrize("engine", ENGINES)
def test_the_sink_of_a_divert_may_divert_too(tmp_path, bad, engine):
    alarm = ab.divert(sinks.function(lambda entry: {}[entry["record"]], on_error=bad))
    numbers = ab.stream([1, 0]).with_engine(ENGINES[engine](tmp_path))
    numbers.write(sinks.function(lambda n: 1 / n, on_error=alarm))
    assert [entry["error"] for entry in diverted(tmp_path)] == ["ZeroDivisionError"]
    assert diverted(tmp_path, "error") == ["KeyError"]


def test_a_diverted_record_keeps_its_fields_if_one_is_nan(tmp_path, bad):
    ab.stream([{"n": 1, "x": float("nan")}]).write(sinks.jsonl(tmp_path / "out/", on_error=bad))
    assert diverted(tmp_path) == [{"n": 1, "x": "NaN"}]


def test_a_sink_cannot_divert_to_itself(tmp_path, bad):
    with pytest.raises(ab.UsageError, match="twice"):
        ab.stream([1]).write(sinks.jsonl(tmp_path / "bad.jsonl", on_error=bad))


@pytest.mark.parametrize("limit", [None, 100])
def test_sinks_of_a_workflow_divert(tmp_path, limit):
    bad, flow = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"), limit=limit), ab.Workflow("flow")
    flow.source(sources.items([0, 1, 2])) >> [
        flow.sink(sinks.function(lambda n: 1 / n, on_error=bad)),
        flow.sink(sinks.function(lambda n: 1 / (n - 2), on_error=bad)),
    ]
    with Simulator(0) as cluster:
        flow.deploy(cluster).wait()
    assert sorted(diverted(tmp_path)) == [0, 2]


calls = []


def post(number):
    calls.append(number)
    if number % 7 == 3:
        raise ValueError(number)


def post_all(numbers):
    for number in numbers:
        post(number)


@pytest.mark.parametrize("engine", ["inline", "live"])
def test_a_function_is_not_called_again_for_the_records_before_a_bad_one(tmp_path, bad, engine):
    calls.clear()
    numbers = ab.stream(range(100)).with_engine(ENGINES[engine](tmp_path))
    numbers.write(sinks.function(post, on_error=bad))
    assert calls == list(range(100))


@pytest.mark.parametrize("batches", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_under_faults_each_bad_record_is_diverted_once(tmp_path, bad, seed, batches):
    calls.clear()
    sink = sinks.function(post_all if batches else post, batches=batches, on_error=bad)
    with Simulator(seed) as cluster:
        job = on(cluster, ab.stream(range(40))).start(sink)
        job.wait()
        status = job.status().nodes["sink"]
    assert diverted(tmp_path) == list(range(3, 40, 7))
    assert set(calls) == set(range(40))
    assert (status.records_in, status.records_out, status.backlog) == (40, 34, 0)


def test_adding_on_error_frees_a_job_that_a_batch_has_paused(tmp_path, bad):
    calls.clear()
    numbers = ab.stream(range(12)).with_engine(engines.Live(tmp_path / "state", hosts=0))
    with pytest.raises(ValueError, match="3"):
        numbers.write(sinks.function(post))
    numbers.write(sinks.function(post, on_error=bad))
    assert (diverted(tmp_path), set(calls)) == ([3, 10], set(range(12)))


@pytest.mark.parametrize("error", [ab.UnavailableError("down"), OSError(errno.ENOSPC, "down")])
def test_what_may_pass_is_waited_for_and_not_diverted(tmp_path, bad, error):
    calls.clear()
    room = tmp_path / "room"

    def save(number):
        if not room.exists():
            raise error
        calls.append(number)

    with Simulator(0, faults=False) as cluster:
        job = on(cluster, Feed([1, 2])).start(sinks.function(save, on_error=bad))
        cluster.advance(5)
        assert (job.status().state, "down" in job.status().error) == ("waiting", True)
        room.touch()
        cluster.advance(5)
        assert (job.status().state, calls, diverted(tmp_path)) == ("running", [1, 2], [])
        job.stop()


FULL_DISK = """
    import os, subprocess, sys
    import anabranch as ab
    from anabranch import engines, sinks
    from servers import eventually

    kind, path = sys.argv[1:]
    os.mkdir("disk")
    subprocess.run("mount -t tmpfs -o size=4m none disk".split(), check=True)
    with open("disk/ballast", "wb") as file:
        file.write(bytes(3900 << 10))
    rows = [{"text": os.urandom(200).hex()} for _ in range(2000)]
    live = engines.Live("state", hosts=0)
    with ab.stream(rows).with_engine(live).start(getattr(sinks, kind)(path)) as job:
        eventually(lambda: "No space left" in (job.status().error or ""), 30)
        print(job.status().state)
        os.remove("disk/ballast")
        job.wait(30)
    print(getattr(ab, f"read_{kind}")(path).with_engine("inline").to_list() == rows)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path"),
    [("jsonl", "disk/out.jsonl.gz"), ("csv", "disk/out/"), ("parquet", "disk/out/")],
)
def test_a_job_goes_on_when_a_full_disk_has_room(tmp_path, kind, path):
    need_namespaces()
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-c"]
    done = subprocess.run(
        [*command, textwrap.dedent(FULL_DISK), kind, path],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(SUPPORT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.split() == ["waiting", "True"], done.stderr
