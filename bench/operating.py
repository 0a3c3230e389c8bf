"""Looking into a large store, and what watching costs a job."""

import contextlib
import json
import logging
import subprocess
import sys
import time
import urllib.request

import anabranch as ab
from bench import keyed, workflows
from bench.measure import ratio
from bench.workflows import folder, timed

VATS, FAILING = 1_000_000, 200
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def charge(number):
    raise ConnectionError(f"the bank has refused order {number}")


class Order:
    def __init__(self, number):
        self.number = number
        if number % (VATS // FAILING) == 0:
            ab.start(self.pay())

    async def pay(self):
        await ab.effect(charge, self.number, retries=10**6)

    def ping(self):
        pass


def fetch(page_url, view):
    address, _, key = page_url.partition("#")
    request = urllib.request.Request(address + view, headers={"Authorization": f"Bearer {key}"})
    with _OPENER.open(request) as response:
        return response.read()


def many_vats():
    """`anabranch ls --failing`, and the dashboard's pages, with a million vats"""
    logging.disable(logging.WARNING)
    with folder() as path, ab.Cluster(path, hosts=2) as cluster:
        for start in range(0, VATS, 10_000):
            numbers = range(start, start + 10_000)
            orders = [cluster.spawn(Order, n, name=f"order {n}") for n in numbers]
            ab.wait(ab.gather(order.ping() for order in orders[-100:]))
        while len(failing := ab.Operator(cluster).ls(failing=True)) < FAILING:
            time.sleep(0.1)
        command = [sys.executable, "-m", "anabranch", "ls", path, "--failing", "--json"]
        runs = [timed(lambda: subprocess.check_output(command)) for _ in range(3)]
        assert all(len(json.loads(out)) == FAILING for out, _ in runs)
        ratio("ls --failing, with Python's start", max(x for _, x in runs), at_most=1, unit="s")
        for name, view in {
            "the overview": "state",
            "what is stuck": "list",
            "all vats": "list?all=1&page=20",
            "a search of all names": "list?all=1&search=999999",
            "one vat": f"vat?id={failing[0].id}",
        }.items():
            with ab.dashboard(cluster) as page:
                _, seconds = timed(lambda page=page, view=view: fetch(page.url, view))
            ratio(name, seconds, at_most=1, unit="s")
    logging.disable(logging.NOTSET)


WATCHER = """
import sys, time, urllib.request
address, _, key = sys.argv[1].partition("#")
opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
opener.addheaders = [("Authorization", f"Bearer {key}")]
while True:
    opener.open(address + "state").read()
    opener.open(f"http://127.0.0.1:{sys.argv[2]}/metrics").read()
    print(flush=True)
    time.sleep(1)
"""


def keyed_job(*, watched):
    with workflows.warm_cluster() as (cluster, _), contextlib.ExitStack() as stack:
        if watched:
            page, monitor = map(stack.enter_context, (ab.dashboard(cluster), ab.monitor(cluster)))
            command = [sys.executable, "-c", WATCHER, page.url, str(monitor.port)]
            watcher = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(watcher.kill)
            assert watcher.stdout.readline()
        job, seconds = workflows.run_job(cluster, keyed.workflow("keyed", 10_000, workflows.EVENTS))
        return seconds, job.status().nodes["sink"].records_in


def watching():
    """The keyed job, with its metrics and the dashboard's data fetched once a second"""
    contenders = {
        "alone": lambda: keyed_job(watched=False),
        "watched": lambda: keyed_job(watched=True),
    }
    alone, watched = workflows.rates(contenders, rounds=15)
    ratio("watched / alone, in time", alone / watched, at_most=1.03)


BENCHMARKS = {"many-vats": many_vats, "watching": watching}
