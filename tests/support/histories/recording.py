"""Make concurrent calls of a program under faults, and record what their callers see."""

import itertools
import random
from collections import defaultdict

from live_jobs import on

import anabranch as ab
from anabranch.programs.runtime.service import Routes, Service
from anabranch.testing import Collected, Simulator
from anabranch.vats.references import ping
from histories.checking import Call

KEYS = 6


class UnmarkedLists:
    """Even keys are in one field, and odd keys in the other."""

    even = ab.partitioned(dict)
    odd = ab.partitioned(lambda: defaultdict(list))

    def _read(self, key):
        return list(self.odd.get(key, ()) if key % 2 else self.even.get(key, ()))

    def _run(self, steps):
        events = []
        for kind, key, number in steps:
            if kind == "follow":  # it appends to a key that comes from what it read
                events.append(("read", key, self._read(key)))
                kind, key = "append", (key + len(events[-1][2]) + 1) % KEYS
            if kind == "append":
                if key % 2:
                    self.odd[key].append(number)
                else:
                    self.even[key] = [*self.even.get(key, ()), number]
                events.append((kind, key, number))
            elif kind == "read":
                events.append((kind, key, self._read(key)))
            elif kind == "read all":
                lists = dict(self.even) | dict(self.odd)
                events += [("read", n, list(lists.get(n, ()))) for n in range(KEYS)]
            else:
                raise ValueError("as asked")
        return events

    @ab.atomic(False)
    def run(self, steps):
        return self._run(steps)

    def read_cut(self, steps):
        return [("read", key, self._read(key)) for _, key, _ in steps]

    def append_odd(self, key, number):
        self.odd[key].append(number)
        return [("append", key, number), ("read", key, self.odd[key][:])]

    def read_odd(self, key):
        return [("read", key, list(self.odd.get(key, ())))]


class Lists(UnmarkedLists):
    @ab.atomic
    def run(self, steps):
        return self._run(steps)


class Relay:
    def call(self, service, method, args):
        return getattr(service, method)(*args)


def record(seed, cls=Lists, may_fail=True):
    """Give the calls, and each key's list after them."""
    luck = random.Random(seed)
    options = {"hosts": luck.randint(1, 3), "memory": luck.choice([None, None, 200, 2000])}
    with Simulator(seed, faults=luck.random() < 0.7, check_aliases=False, **options) as sim:
        run = _Run(sim, luck, ab.compile(cls), may_fail)
        for _ in range(50):
            run.act()
        return run.calls, run.finish()


class _Run:
    def __init__(self, sim, luck, graph, may_fail):
        self.sim, self.luck, self.graph, self.may_fail = sim, luck, graph, may_fail
        self.calls, self.waiting, self.streams = [], [], []
        self.clock, self.numbers, self.restarts = itertools.count(), itertools.count(), 0
        # A cut read may see some unmarked appends and not others, so a run has one of the two.
        self.unmarked = ["read_odd", *luck.choice([["append_odd"], ["read_cut"] * 3])]
        self.at_once = luck.choice([2, 3, 5, 8, 30])
        self.relays = [sim.spawn(Relay) for _ in range(2)]
        ab.wait(ab.gather(map(ping, self.relays)))
        self.deploy()

    def deploy(self):
        self.service = self.graph.deploy(self.sim, "lists", workers=self.luck.randint(1, 4))

    def act(self):
        chance = self.luck.random()
        if chance < 0.02:
            self.deploy()
        elif chance < 0.03:
            self.sim.crash()
        elif chance < 0.04:
            self.sim.fail_over(self.luck.randint(1, 3))
        elif chance < 0.06 and not self.streams:
            self.sim.restart(hosts=self.luck.randint(1, 3))
            self.waiting, self.restarts = [], self.restarts + 1
            self.deploy()
        elif chance < 0.08:
            self.stream()
        elif chance < 0.2:
            self.sim.advance(self.luck.choice([0.001, 0.003, 0.01, 0.05]))
        else:
            self.send()
            if len(self.waiting) >= self.at_once:
                ab.wait(self.waiting.pop(self.luck.choice([0, 0, -1])))

    def steps(self, kinds):
        luck = self.luck
        return [
            (luck.choice(kinds), luck.randrange(KEYS), next(self.numbers))
            for _ in range(luck.randint(1, 4))
        ]

    def transaction(self, may_fail):
        steps = self.steps(["append"] * 4 + ["read"] * 3 + ["follow", "follow", "read all"])
        numbers = [number for kind, _, number in steps if kind in ("append", "follow")]
        return [*steps, *[("fail", 0, 0)] * (may_fail and self.luck.random() < 0.15)], numbers

    def send(self):
        luck, numbers = self.luck, []
        method, key = luck.choice(["run"] * 3 + self.unmarked), luck.randrange(1, KEYS, 2)
        if method == "run":
            steps, numbers = self.transaction(self.may_fail)
            args = [steps]
        elif method == "append_odd":
            args = [key, *(numbers := [next(self.numbers)])]
        else:
            args = [key] if method == "read_odd" else [self.steps(["read"])]
        self.calls.append(call := Call(numbers, next(self.clock)))
        sender = luck.choice(["client", "client", "once", *self.relays])
        if method != "run" and luck.random() < 0.6:
            answer, caller = getattr(self.of_another_process(), method)(*args), None
        elif isinstance(sender, str):
            target = ab.once(call.sent, self.service) if sender == "once" else self.service
            answer, caller = getattr(target, method)(*args), ("client", self.restarts)
        else:  # the calls that a restart drops, or that it leaves to go on, keep no order
            answer, caller = sender.call(self.service, method, args), (sender, self.restarts)
        call.caller = caller if method == "run" and self.graph.methods["run"].transaction else None
        self.waiting.append(ab.when(answer, *self.observers(call)))

    def of_another_process(self):
        """It knows nothing of this one's transactions, so it calls the workers directly."""
        service, routes = self.service, Routes()
        routes.supply, routes.workers = service._routes.supply, service._routes.workers
        return Service(service, service._controller, "lists", routes)

    def observers(self, call):
        def committed(events):
            call.answered, call.outcome, call.events = next(self.clock), "committed", events

        def failed(error):
            if error.args == ("as asked",):
                call.answered, call.outcome = next(self.clock), "failed"
            elif "was closed" not in str(error):
                raise error

        return committed, failed

    def stream(self):
        batch, out = [self.transaction(False) for _ in range(4)], Collected()
        calls = [Call(numbers, next(self.clock)) for _, numbers in batch]
        steps = on(self.sim, ab.stream([steps for steps, _ in batch]), f"job {calls[0].sent}")
        self.streams.append((steps.call(self.service.run).start(out), out, calls))
        self.calls += calls

    def finish(self):
        ab.wait(ab.gather(self.waiting))
        for job, out, calls in self.streams:
            job.wait()
            for call, events in zip(calls, out.records, strict=True):
                self.observers(call)[0](events)
        self.sim.drain()
        self.sim.restart()  # the final lists come from what the workers have stored
        self.deploy()
        return {key: seen for _, key, seen in ab.wait(self.service.run([("read all", 0, 0)]))}
