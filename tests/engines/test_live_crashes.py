"""Live jobs on real processes, really killed."""

import os
import random
import re
import signal
import time
from datetime import datetime, timedelta

import psutil
import pytest
from live_jobs import written
from servers import eventually, is_alive

import anabranch as ab
from anabranch import sinks
from anabranch.examples.sessions import invent, sessions

SESSIONS = """
    import anabranch as ab
    from anabranch import engines, sinks
    from anabranch.examples.sessions import sessions

    lines = ab.read_text("access.log", follow=True).with_engine(engines.Live("state", hosts=2))
    job = sessions(lines, sinks.jsonl("bad.jsonl")).start(sinks.jsonl("out/"))
    print(*(host.pid for host in job.cluster.hosts()), flush=True)
    job.wait()
"""


def plain_sessions(lines):
    hits, found = {}, []
    for line in lines:
        if line.count('"') % 2 == 0:
            stamp = re.search(r"\[(.*?)\]", line)[1]
            hits.setdefault(line.split()[0], []).append(
                datetime.strptime(stamp, "%d/%b/%Y:%H:%M:%S %z")
            )
    for visitor, times in hits.items():
        end = None
        for moment in sorted(times):
            if end is None or moment >= end:
                found.append([visitor, moment, None, 0])
            found[-1][2] = end = moment + timedelta(minutes=30)
            found[-1][3] += 1
    return sorted(found)


@pytest.mark.slow
@pytest.mark.parametrize("log", ["real", "invented"])
def test_sessions_are_the_same_from_a_job_that_is_killed_while_the_log_grows(scripts, request, log):
    if log == "real":
        lines = (request.getfixturevalue("data") / "logs/access.log").read_text().splitlines(True)
    else:
        lines = invent(3000)
    expected, path, luck = plain_sessions(lines), scripts.folder / "access.log", random.Random(1)
    assert log != "real" or len(expected) == 3052
    path.write_bytes(data := "".join(lines).encode())
    batch = sessions(ab.read_text(path).with_engine("local"), sinks.discard())
    assert sorted(list(row.values()) for row in batch) == expected

    path.write_bytes(b"")
    rounds = 8 if log == "real" else 3
    cuts = iter(sorted(luck.sample(range(len(data)), rounds * 20)))
    for number in range(rounds):
        process = scripts.start(SESSIONS)
        hosts = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        for step in range(20):
            with path.open("ab") as file:
                file.write(data[file.tell() : next(cuts)])
            time.sleep(luck.random() * 0.05)
            if step == 10 and number % 2:
                luck.choice(hosts).kill()
        process.kill()
        eventually(lambda hosts=hosts: not any(map(is_alive, hosts)))
    assert 0 < len(written(scripts.folder / "out")) < len(expected)

    with path.open("ab") as file:
        file.write(data[file.tell() :] + b'last - - [01/Jan/2100:00:00:00 +0000] "GET /" 200 1\n')
    process = scripts.start(SESSIONS)
    eventually(lambda: len(written(scripts.folder / "out")) >= len(expected), 60)
    process.terminate()
    assert process.wait(30) == 0, process.stderr.read()
    found = [
        [row["visitor"], *map(datetime.fromisoformat, (row["start"], row["end"])), row["hits"]]
        for row in written(scripts.folder / "out")
    ]
    assert sorted(found) == expected
    assert [e["line"] for e in written(scripts.folder / "bad.jsonl")] == [8899] * (log == "real")


COUNTING = """
    import enum, sys
    import anabranch as ab
    from anabranch import engines, sinks

    class Parity(enum.Enum):
        EVEN, ODD = range(2)

    live = engines.Live("state", hosts=int(sys.argv[1]))
    parities = ab.read_text("in", follow=True).with_engine(live).map(lambda x: Parity(int(x) % 2))
    counts = parities.stateful_map(lambda x: x, lambda n, x: (n + 1, n + 1), initial=int)
    counts.write(sinks.jsonl("out.jsonl"))
    sys.exit("it should not get here")
"""


@pytest.mark.slow
@pytest.mark.parametrize(("hosts", "everyone"), [(0, False), (2, False), (2, True)])
def test_sigterm_commits_and_exits_with_0(scripts, hosts, everyone):
    for total in (1000, 2000):
        (scripts.folder / "in").write_text("".join(f"{n}\n" for n in range(total)))
        process = scripts.start(COUNTING, hosts, start_new_session=True)
        eventually(lambda n=total: len(written(scripts.folder / "out.jsonl")) > n - 1000, 30)
        if total == 2000:
            eventually(lambda: len(written(scripts.folder / "out.jsonl")) >= 2000, 30)
        for member in [
            process,
            *psutil.Process(process.pid).children(recursive=everyone) * everyone,
        ]:
            os.kill(member.pid, signal.SIGTERM)
        assert (process.wait(30), process.stderr.read()) == (0, "")
    assert sorted(written(scripts.folder / "out.jsonl")) == sorted([*range(1, 1001)] * 2)


FED = """
    import time
    import anabranch as ab
    from anabranch import engines, sinks

    doubled = ab.stream(range(30_000)).with_engine("inline").map(lambda x: x * 2)
    live = doubled.with_engine(engines.Live("state", hosts=1))
    slow = live.peek(lambda x: x % 400 or time.sleep(0.02))
    slow.stateful_map(bool, lambda n, x: (n, x), initial=int).write(sinks.jsonl("out.jsonl"))
"""


@pytest.mark.slow
def test_a_batch_stage_goes_on_feeding_a_job_after_each_kill(scripts):
    out = scripts.folder / "out.jsonl"
    for _ in range(5):
        before, process = len(written(out)), scripts.start(FED)
        eventually(lambda n=before: len(written(out)) >= min(30_000, n + 3000), 30)
        family = psutil.Process(process.pid).children()
        process.kill()
        eventually(lambda family=family: not any(map(is_alive, family)))
    scripts.run(FED)
    assert sorted(written(out)) == list(range(0, 60_000, 2))
