"""The FastAPI example under real servers, through kills of its workers and rolling deploys."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest
from servers import eventually, free_ports

pytestmark = [pytest.mark.slow, pytest.mark.servers]
APP = "anabranch.examples.payments.app:app"


def uvicorn(port):
    return ["uvicorn", APP, "--port", str(port), "--workers", "4", "--log-level", "warning"]


def gunicorn(port, app=APP):
    options = ["--preload", "--workers", "3", "--worker-class", "uvicorn.workers.UvicornWorker"]
    return ["gunicorn", app, "--bind", f"127.0.0.1:{port}", *options]


def request(connection, method, path, key=""):
    connection.request(method, path, headers={"Idempotency-Key": key})
    response = connection.getresponse()
    return response.status, json.loads(response.read())


def ask(port, path):
    with contextlib.closing(
        http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    ) as connection:
        return request(connection, "GET", path)[1]


class Server:
    def __init__(self, command, folder, workers, **env):
        [self.port], self.size = free_ports(1), workers
        self.process = subprocess.Popen(
            [sys.executable, "-m", *command(self.port)], cwd=folder, env=os.environ | env
        )

    def workers(self, without=()):
        """Wait until all of them answer."""
        seen, lock = set(), threading.Lock()

        def look():
            with contextlib.suppress(OSError, http.client.HTTPException):
                pid = ask(self.port, "/worker")["pid"]
                with lock:
                    seen.add(pid)

        def are_all_seen():
            threads = [threading.Thread(target=look) for _ in range(16)]
            for act in (threading.Thread.start, threading.Thread.join):
                list(map(act, threads))
            return len(seen - set(without)) >= self.size

        eventually(are_all_seen, 120)
        return sorted(seen - set(without))

    def stop(self):
        self.process.terminate()
        self.process.wait(60)


class Load:
    """Each client keeps a connection, and so knows which worker a request that failed was at."""

    def __init__(self, port):
        self.port, self._is_over = port, False
        self.acknowledged, self.failed, self.at = Counter(), [], {}
        self._threads = [
            threading.Thread(target=self._run, args=[n], daemon=True) for n in range(6)
        ]
        for thread in self._threads:
            thread.start()

    def _run(self, client):
        while not self._is_over:
            port, pid = self.port, None
            with contextlib.closing(
                http.client.HTTPConnection("127.0.0.1", port, timeout=90)
            ) as link:
                with contextlib.suppress(OSError, http.client.HTTPException):
                    pid = request(link, "GET", "/worker")[1]["pid"]
                self.at[client] = port
                for _ in range(20 if pid else 0):
                    if self._is_over or port != self.port or not self._pay(link, client, pid):
                        break

    def _pay(self, link, client, pid):
        """A payment that failed is sent again with the same key."""
        path = f"/accounts/bank/payments?to=c{client}&amount=1"
        try:
            status, _ = request(link, "POST", path, f"{client} {self.acknowledged[client]}")
        except (OSError, ValueError, http.client.HTTPException):
            status = None
        self.acknowledged[client] += status == 200
        self.failed += [pid] * (status != 200)
        time.sleep(0.005)
        return status == 200

    def progress(self):
        before = dict(self.acknowledged)
        eventually(lambda: all(self.acknowledged[n] > before.get(n, 0) + 2 for n in range(6)), 90)

    def move_to(self, port):
        self.port = port
        eventually(lambda: set(self.at.values()) == {port}, 90)

    def finish(self):
        self.progress()
        self._is_over = True
        for thread in self._threads:
            thread.join()


@pytest.fixture
def serve(tmp_path):
    servers = []

    def serve(command, workers, **env):
        servers.append(Server(command, tmp_path, workers, **env))
        return servers[-1]

    yield serve
    for server in servers:
        server.stop()


@pytest.mark.parametrize(("command", "size", "deploys"), [(uvicorn, 4, 2), (gunicorn, 3, 0)])
def test_every_acknowledged_payment_counts_once(serve, command, size, deploys):
    server = serve(command, size)
    workers, killed = server.workers(), []
    deposit = "/accounts/bank/deposits?amount=1000000"
    assert (
        request(http.client.HTTPConnection("127.0.0.1", server.port), "POST", deposit, "first")[0]
        == 200
    )
    load = Load(server.port)
    for pid in workers:
        load.progress()
        killed.append(pid)
        os.kill(pid, signal.SIGKILL)
        server.workers(without=killed)
    for _ in range(deploys):
        old, server = server, serve(command, size, TAKE_OVER="1")
        server.workers()
        load.move_to(server.port)
        old.stop()
        load.progress()
    load.finish()
    assert set(load.failed) <= set(killed)
    balances = {n: ask(server.port, f"/accounts/c{n}")["balance"] for n in range(6)}
    assert balances == load.acknowledged
    assert ask(server.port, "/accounts/bank")["balance"] == 1_000_000 - sum(balances.values())


OPENED_BEFORE_THE_FORK = """
import os
import anabranch as ab
from fastapi import FastAPI
from anabranch.examples.payments.ledger import Ledger

cluster, app = ab.Cluster("state", hosts=1, shared=True), FastAPI()
ledger = ab.compile(Ledger).deploy(cluster)

@app.get("/worker")
async def worker():
    return {"pid": os.getpid(), "count": await ledger.deposit("calls", 1)}
"""


def test_a_cluster_that_gunicorn_opens_before_it_forks_serves_every_worker(serve, tmp_path):
    (tmp_path / "early.py").write_text(OPENED_BEFORE_THE_FORK)
    server = serve(lambda port: gunicorn(port, "early:app"), 3)
    server.workers()
    first = ask(server.port, "/worker")["count"]
    assert [ask(server.port, "/worker")["count"] - first for _ in range(20)] == list(range(1, 21))
