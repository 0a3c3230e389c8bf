"""Revocable references, makers and a FarFile, used by a vat that goes through a list of steps."""

from pathlib import Path

import anabranch as ab
from recorded import HERE, pause, require_second_half, wait

WAITING = ("held", "promises")


class Account:
    def __init__(self, balance=0):
        self.balance = balance

    def deposit(self, amount):
        self.balance += amount
        return self.balance

    def statement(self):
        require_second_half()
        return self.balance

    def savings(self):
        return ab.export(Account(1000))


class Steps:
    """Each step gives a promise, whose outcome is kept under the step's name."""

    steps = ()

    def __init__(self, *arguments):
        self.arguments, self.got = arguments, {}
        self.done = self._run(0)

    def _run(self, index):
        if index == len(self.steps):
            return None
        name, step = self.steps[index]
        outcome = ab.when(ab.gather([step(self.got, *self.arguments)]), first, error_name)
        return ab.when(ab.gather([index, name, outcome]), self._keep)

    def _keep(self, ready):
        index, name, outcome = ready
        self.got[name] = outcome
        return self._run(index + 1)

    def outcomes(self, names):
        return ab.when(ab.gather([names, self.done]), self._pick)

    def _pick(self, ready):
        return {name: self.got[name] for name in ready[0]}


def first(values):
    return values[0]


def error_name(error):
    return type(error).__name__


class Delegation(Steps):
    steps = (
        ("team", lambda got, root: root.subcluster(["host-0"], classes=[Account])),
        ("inner", lambda got, root: got["team"][0].subcluster()),
        ("united", lambda got, root: root.supercluster({"east": got["inner"][0]})),
        ("hosts", lambda got, root: got["united"][0].hosts()),
        ("account", lambda got, root: got["united"][0].spawn(Account, 5, name="cash")),
        ("again", lambda got, root: got["united"][0].spawn(Account, 99, name="cash")),
        ("found", lambda got, root: got["united"][0].find("cash").deposit(1)),
        ("narrow", lambda got, root: ab.revocable(got["again"], only=["statement", "savings"])),
        ("savings", lambda got, root: got["narrow"][0].savings()),
        ("denied", lambda got, root: got["narrow"][0].deposit(1)),
        ("statement", lambda got, root: got["narrow"][0].statement()),
        ("derived", lambda got, root: got["savings"].deposit(1)),
        ("revoke", lambda got, root: got["narrow"][1].revoke()),
        ("revoked", lambda got, root: got["savings"].deposit(1)),
        ("spare", lambda got, root: got["inner"][0].spawn(Account, name="spare")),
        ("destroy", lambda got, root: got["inner"][0].destroy("spare")),
        ("missing", lambda got, root: got["inner"][0].find("spare")),
        ("part", lambda got, root: got["united"][0].subcluster(["east/host-0"])),
        ("end", lambda got, root: got["team"][1].revoke(vats=True)),
        ("gone", lambda got, root: got["account"].deposit(1)),
    )


class Logging(Steps):
    steps = (
        ("first", lambda got, log: log.append("one\n")),
        ("quick", lambda got, log: ab.gather([log.append(f"{n}\n", wait=False) for n in (2, 3)])),
        ("last", lambda got, log: log.append(b"four\n")),
        ("reader", lambda got, log: log.read_only()),
        ("read", lambda got, log: got["reader"][0].read(0, 3)),
        ("lines", lambda got, log: got["reader"][0].lines()),
    )


def start(cluster):
    log = cluster.spawn(ab.FarFile, f"{HERE}/audit.txt", name="log")
    delegation = cluster.spawn(Delegation, cluster.maker, name="delegation")
    return delegation, cluster.spawn(Logging, log, name="logging")


def begin(cluster):
    start(cluster)
    pause(cluster, 2)


def check(steps, expected):
    assert (outcomes := wait(steps.outcomes(list(expected)))) == expected, outcomes


def finish(cluster):
    cluster.resume()
    delegation, logging = start(cluster)
    expected = {
        "hosts": ["east/host-0"],
        "found": 6,
        "denied": "UnknownMethodError",
        "statement": 6,
        "derived": 1001,
        "revoked": "RevokedError",
        "missing": None,
        "end": None,
        "gone": "NoSuchVatError",
    }
    check(delegation, expected)
    whole = {"lines": ["one", "2", "3", "four"], "next": 13}
    check(logging, {"first": 4, "quick": [6, 8], "last": 13, "read": b"one", "lines": whole})
    assert Path("audit.txt").read_text() == "one\n2\n3\nfour\n"


def moments(commits, halfway):
    return {"write-under-way": next(c for c in commits if c.count("effects", b"four"))}
