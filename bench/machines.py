"""Hosts on Ray and the store in PostgreSQL, on machines that are namespaces of this one.

Each benchmark runs as `python -m bench.machines NAME`, inside them.
"""

import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import anabranch as ab
from bench import keyed
from bench.measure import latencies, ratio
from bench.vats import Counter, counting
from bench.workflows import EVENTS, ours, rates, run_job

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
_schemas = itertools.count()


@contextlib.contextmanager
def on_ray(machines):
    url = f"{machines.postgres.url}?schema=s{next(_schemas)}"
    with ab.Cluster(url, on="ray", hosts=2) as cluster:
        (job := keyed.workflow("warm-up", 100, 2000).deploy(cluster)).wait()
        job.delete()
        yield cluster


def keyed_job(machines):
    wal = "SELECT pg_current_wal_lsn() - '0/0'::pg_lsn"

    def totals(cluster):
        time.sleep(0.6)  # for the hosts' next beat
        commits, size, _ = map(sum, zip(*cluster.fleet.meters(), strict=True))
        times = (p.cpu_times() for p in machines.postgres.processes())
        cpu = sum(t.user + t.system + t.children_user + t.children_system for t in times)
        return commits, size, int(machines.postgres.run(wal)[0][0]), cpu

    def far():
        with on_ray(machines) as cluster:
            before = totals(cluster)
            job, seconds = run_job(cluster, keyed.workflow("keyed", 10_000, EVENTS))
            costs.append([b - a for a, b in zip(before, totals(cluster), strict=True)])
            return seconds, job.status().nodes["sink"].records_in

    costs = []
    there, here = rates({"Ray and PostgreSQL": far, "local and SQLite": lambda: ours(10_000)})
    ratio("Ray / local, in rate", there / here, at_least=0.5)
    commits, size, log, cpu = (statistics.median(x) / EVENTS for x in zip(*costs, strict=True))
    print(
        f"  for each record: {size:.1f} bytes, {log:.1f} of WAL, {cpu * 1e6:.2f} us of the server"
    )
    print(f"  one commit for {1 / commits:,.0f} records")


def one_call(machines):
    import ray

    class Bare:
        def nothing(self):
            return None

    machines.postgres.run("CREATE TABLE counter AS SELECT 0 AS count")
    with on_ray(machines) as cluster, machines.postgres.connect(autocommit=True) as link:
        actor, counter = ray.remote(num_cpus=1)(Bare).remote(), cluster.spawn(Counter)
        ours, call, commit = latencies(
            {
                "a durable call": counting(lambda: ab.wait(counter.add())),
                "a bare Ray call": lambda: ray.get(actor.nothing.remote()),
                "a PostgreSQL commit": lambda: link.execute("UPDATE counter SET count = count + 1"),
            }
        ).values()
    ratio("durable / (Ray + commit)", ours / (call + commit), at_most=2)
    ratio("durable / (2 Ray + commit)", ours / (2 * call + commit), at_most=1)


def failover(machines):
    from machines import address_of
    from servers import eventually

    delays = []
    with on_ray(machines) as cluster:
        counter = cluster.spawn(Counter, host="host-0")
        for round in range(3):
            ab.wait(counter.add())
            victim = next(n for n in range(2) if address_of(n) == cluster.hosts()[0].machine)
            machines.kill(victim)
            answered = ab.when(counter.add(), lambda count: (count, time.monotonic()))
            eventually(lambda victim=victim: address_of(victim) not in machines.alive(), 90)
            declared, (count, resumed) = time.monotonic(), ab.wait(answered)
            if count != 2 * round + 2:
                raise AssertionError("a wrong count")
            delays.append(resumed - declared)
            machines.start(victim)
    ratio("from Ray's verdict to an answer", statistics.median(delays), at_most=5, unit="s")


def inside(name, what):
    def run():
        from machines import isolated

        subprocess.run(isolated(sys.executable, "-u", "-m", "bench.machines", name), check=True)

    run.__doc__ = what
    return run


BENCHMARKS = {
    "ray-keyed": inside("keyed_job", "The keyed job on two machines and PostgreSQL"),
    "ray-call": inside("one_call", "One durable call on Ray and PostgreSQL"),
    "failover": inside("failover", "The time until a lost machine's vats answer again"),
}

if __name__ == "__main__":
    from machines import Machines

    with Machines(2) as running:
        globals()[sys.argv[1]](running)
