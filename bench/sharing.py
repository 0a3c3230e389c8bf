"""Several processes on one store: the cost of attaching, and the pauses of changing the owner."""

import contextlib
import os
import signal
import statistics
import subprocess
import sys
import threading
import time

import anabranch as ab
from anabranch.examples.payments.ledger import Ledger
from bench.measure import ratio
from bench.vats import Counter
from bench.workflows import folder

ROUNDS = 5


def member(store, how):
    """Runs in a process of its own. Each line on its input has it time some calls."""
    options = {"shared": how != "alone", "take_over": how == "take over"}
    with ab.Cluster(store, hosts=2, **options) as cluster:
        counter = cluster.spawn(Counter, name="counter")
        ab.compile(Ledger).deploy(cluster)
        print(flush=True)
        for _ in sys.stdin:
            print(median_call(counter), flush=True)


def median_call(counter):
    times = []
    for _ in range(500):
        start = time.perf_counter()
        ab.wait(counter.add())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def start_member(running, store, how):
    code = f"from bench.sharing import member; member({store!r}, {how!r})"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    process = running.enter_context(subprocess.Popen([sys.executable, "-c", code], **pipes))
    process.stdout.readline()
    return process


def attached_call():
    """One call at a time, from the owner and from an attached process"""
    with folder() as path, contextlib.ExitStack() as running:
        owner, own, attached = start_member(running, f"{path}/store", "alone"), [], []
        counter = running.enter_context(ab.attach(f"{path}/store")).find("counter")
        for _ in range(2 * ROUNDS):
            print(file=owner.stdin)
            own.append(float(owner.stdout.readline()))
            attached.append(median_call(counter))
    own, attached = statistics.median(own), statistics.median(attached)
    print(f"  from the owner {own * 1e3:.3f} ms, attached {attached * 1e3:.3f} ms")
    ratio("attached / owner, in time", attached / own, at_most=1.5)


def longest_pause(ledger, change):
    """Give the longest that one of a series of payments took, during and just after the change."""
    changing, longest = threading.Thread(target=change), 0.0
    changing.start()
    calls_after = 0
    while calls_after < 50:
        start = time.perf_counter()
        ab.wait(ledger.pay("bank", "ann", 1))
        longest = max(longest, time.perf_counter() - start)
        calls_after += not changing.is_alive()
    return longest


def changing_owner():
    """The longest wait of a payment when the owner is killed, and in a rolling deploy"""
    kills, deploys = [], []
    with folder() as path, contextlib.ExitStack() as running:
        store = f"{path}/store"
        start_member(running, store, "shared")
        with ab.attach(store) as cluster:
            ledger = ab.Deployment(cluster, "Ledger").service
            ab.wait(ledger.deposit("bank", 10**9))
            ab.wait(ab.gather(ledger.deposit(n, 1) for n in range(100_000)))
            for _ in range(ROUNDS):
                deploys.append(
                    longest_pause(ledger, lambda: start_member(running, store, "take over"))
                )
                owner = cluster.status().owner
                kills.append(longest_pause(ledger, lambda pid=owner: os.kill(pid, signal.SIGKILL)))
    for what, pauses, most in (("a kill", kills, 3), ("a rolling deploy", deploys, 2)):
        print(f"  {what}: {min(pauses):.2f} to {max(pauses):.2f} s")
        ratio(f"the longest pause in {what}", max(pauses), at_most=most, unit="s")


BENCHMARKS = {"attached": attached_call, "changing-owner": changing_owner}
