"""Processes that share a store, driven line by line."""

import ast
import subprocess
import sys
import textwrap

LEDGER = """
import time
from collections import Counter
import anabranch as ab

VERSION = 1

class Ledger:
    def __init__(self):
        self.seen = ab.Dict()

    def add(self, entry):
        self.seen[entry] = self.seen.get(entry, 0) + 1
        return entry

    def counts(self):
        return Counter(self.seen.values())

    def version(self):
        return VERSION

    def answer(self, resolver):
        resolver.resolve(VERSION)

    def large(self):
        return bytes(1_000_000)

    async def approve(self):
        approval, self.approver = ab.promise()
        return await approval

    def grant(self):
        self.approver.resolve("granted")

class Bank:
    balance = ab.partitioned(Counter)

    @ab.atomic(False)
    def move(self, source, target):
        self.balance[source] -= 1
        self.balance[target] += 1
        return VERSION

    @ab.atomic
    def audit(self):
        return dict(self.balance)
"""

_SERVE = """
import os, sys, threading, time
import anabranch as ab
from anabranch import engines, sinks
import ledger

def load(call, prefix):
    # Call without a pause until finish(), which gives how many calls were answered.
    answers, stop = [], threading.Event()

    def run():
        while not stop.is_set():
            entries = [f"{prefix} {len(answers) + n}" for n in range(5)]
            answers.extend(ab.wait(ab.gather(map(call, entries))))

    def finish():
        count = len(answers)
        while thread.is_alive() and len(answers) == count:
            time.sleep(0.01)
        assert thread.is_alive()
        stop.set(), thread.join()
        return len(answers)

    (thread := threading.Thread(target=run, daemon=True)).start()
    return finish

for line in sys.stdin:
    try:
        *statements, last = line.split(";")
        exec(";".join(statements))
        print(repr(eval(last)), flush=True)
    except Exception as error:
        print(repr(f"{type(error).__name__}: {error}"), flush=True)
"""


class Process:
    """`process("x = 1; x + 1")` runs there, and gives its last value or its error's text."""

    def __init__(self, folder, source=LEDGER, prefix=()):
        folder.mkdir(exist_ok=True)
        for name, text in (("ledger.py", textwrap.dedent(source)), ("serve.py", _SERVE)):
            # Processes that are still starting must never see the file empty.
            (folder / "draft").write_text(text)
            (folder / "draft").replace(folder / name)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        self.popen = subprocess.Popen(
            [*prefix, sys.executable, "-B", "serve.py"], cwd=folder, **pipes
        )
        self.pid = self.popen.pid

    def __call__(self, line):
        self.start(line)
        return self.result()

    def start(self, line):
        print(line, file=self.popen.stdin)

    def result(self):
        return ast.literal_eval(self.popen.stdout.readline())

    def open(self, store, options=""):
        return self(
            f"cluster = ab.Cluster({str(store)!r}, **dict(hosts=2, shared=True) | dict({options}));"
            "vat = cluster.spawn(ledger.Ledger, name='ledger'); cluster.is_owner"
        )

    def kill(self):
        self.popen.kill()
        self.popen.wait()
