"""The benchmarks of `async def` methods."""

import contextlib
import functools
import itertools
import os
import signal
import subprocess
import sys
import time

import anabranch as ab
from anabranch.base.sizes import MB
from bench.large_state_job import peak_of
from bench.measure import race, ratio
from bench.nexmark.peers import ROOT, fetching, peer, temporal_server
from bench.vats import folder

SDKS = ["restate-sdk==1.5.5", "hypercorn==0.18.0", "aiohttp==3.14.5", "temporalio==1.38.0"]
RESTATE = "@restatedev/restate-server-linux-x64@1.8.1"


def add_one(n):
    return n + 1


class Steps:
    async def five(self, n):
        for _ in range(5):
            n = await ab.effect(add_one, n)
        return n

    def add_one(self, n):
        return n + 1

    async def with_await(self, ask, count):
        n = 0
        while n < count:
            n = await ask(n)
        return n

    def with_when(self, ask, count):
        done, resolver = ab.promise()
        self._go_on(ask, count, resolver, 0)
        return done

    def _go_on(self, ask, count, resolver, n):
        if n < count:
            ab.when(ask(n), functools.partial(self._go_on, ask, count, resolver))
        else:
            resolver.resolve(n)

    async def count(self, count):
        self.times = []
        for n in range(count + 1):
            if n % (count // 10) == 0:
                self.times.append(time.perf_counter())
            self.done = await ab.effect(add_one, n)
        return self.times

    async def sleep(self, n):
        await ab.sleep(days=30)
        return n

    def begin_sleep(self, n):
        ab.start(self.sleep(n))


def peers_folder():
    """Give a folder with the SDKs' Python and Restate's server."""
    path = ROOT / ".cache" / "durable-peers"
    with fetching("durable"):
        if not (path / "package").exists():
            subprocess.run([sys.executable, "-m", "venv", "--clear", path], check=True)
            subprocess.run([path / "bin/pip", "install", "--quiet", *SDKS], check=True)
            subprocess.run(
                ["npm", "pack", "--silent", RESTATE],
                cwd=path,
                check=True,
                stdout=subprocess.DEVNULL,
            )
            subprocess.run(["tar", "xf", *path.glob("*.tgz")], cwd=path, check=True)
            (path / "package/bin/restate-server").chmod(0o755)
    return path


def five_steps():
    """1,000 workflows of five steps, each in a new vat, beside Restate, DBOS and Temporal"""
    count, path, rates = 1000, peers_folder(), {}
    python, temporal = path / "bin/python", temporal_server()
    peers = {
        "Restate": (python, path / "package/bin/restate-server"),
        "DBOS": (sys.executable, ""),
        "Temporal": (python, temporal),
    }
    with folder() as home, ab.Cluster(home, hosts=2) as cluster:

        def ours():
            return ab.wait(ab.gather(cluster.spawn(Steps).five(n) for n in range(count)))

        for name, (python, server) in peers.items():  # one at a time, since idle servers are busy
            with peer(python, f"bench.durable.{name.lower()}_peer", SERVER=str(server)) as other:
                contenders = {"anabranch": ours, name: functools.partial(other.call, "run", count)}
                took = race(contenders, list(range(5, count + 5)), rounds=3)
                other.commands.close()  # so that it stops its server
                time.sleep(2)
            rates[name] = took[name] / took["anabranch"]
    best = min(rates, key=rates.get)
    ratio(f"our rate / the best peer's, {best}", rates[best], at_least=2)


def await_cost():
    """A chain of awaits, and the same written with ab.when"""
    with folder() as home, ab.Cluster(home, hosts=2) as cluster:
        first, near, far = (cluster.spawn(Steps, host=f"host-{n}") for n in (0, 0, 1))
        for what, ask, count in (
            ("effects", functools.partial(ab.effect, add_one), 1000),
            ("calls to another host", far.add_one, 1000),
            ("calls on one host", near.add_one, 20_000),
        ):
            contenders = {
                f"{name}, {what}": lambda m=method, a=ask, c=count: ab.wait(m(a, c))
                for name, method in (("await", first.with_await), ("when", first.with_when))
            }
            awaits, whens = race(contenders, count, rounds=7).values()
            ratio(f"await / when, {what}", awaits / whens, at_most=1.2)


def long_loop():
    """A loop of 100,000 awaits of an effect"""
    with folder() as home, ab.Cluster(home, hosts=1) as cluster:
        times, sizes = cluster.spawn(Steps).count(100_000), []
        while True:
            with contextlib.suppress(ab.TimedOutError):
                tenths = [b - a for a, b in itertools.pairwise(ab.wait(times, timeout=2))]
                break
            with cluster.reading() as store:
                rows = store.database.query("SELECT LENGTH(data) FROM methods")
            sizes += [(size, os.path.getsize(f"{home}/store.sqlite")) for (size,) in rows]
    print("  each tenth, in seconds:", *(f"{seconds:.2f}" for seconds in tenths))
    print(f"  the method's row and the store's file, in bytes: {sizes[0]}, then {sizes[-1]}")
    ratio("the last fifth / the first", sum(tenths[-2:]) / sum(tenths[:2]), at_most=1.2)
    ratio("the store at the end / at the start", sizes[-1][1] / sizes[0][1], at_most=1.2)


def restart(home):
    """In a process of its own: print the first answer, and then the memory of all processes."""
    with ab.Cluster(home, hosts=2) as cluster:
        print(ab.wait(cluster.find("workflow 500000").add_one(1)), flush=True)
        time.sleep(3)
        print(sum(map(peak_of, [os.getpid(), *(host.pid for host in cluster.hosts())])), flush=True)
        time.sleep(60)


def sleepers():
    """A million workflows that sleep, each in its own vat"""
    with folder() as home:
        with ab.Cluster(home, hosts=2) as cluster:
            for start in range(0, 1_000_000, 10_000):
                numbers = range(start, start + 10_000)
                vats = {n: cluster.spawn(Steps, name=f"workflow {n}") for n in numbers}
                ab.wait(ab.gather(vat.begin_sleep(n) for n, vat in vats.items()))
            assert cluster.status().methods == 1_000_000
        waits, code = [], f"from {__name__} import restart; restart({home!r})"
        for _ in range(3):
            start = time.perf_counter()
            with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
                assert int(process.stdout.readline()) == 2
                waits.append(time.perf_counter() - start)
                memory = int(process.stdout.readline())
                process.send_signal(signal.SIGKILL)
        print(f"  a store of {os.path.getsize(f'{home}/store.sqlite') / MB:,.0f} MB")
    ratio("first answer after a restart", max(waits), at_most=3, unit="s")
    ratio("the owner and both hosts", memory / MB, at_most=300, unit="MB")


BENCHMARKS = {f.__name__: f for f in (five_steps, await_cost, long_loop, sleepers)}
