"""Run a scenario under the simulator, and record what its callers saw."""

import contextlib
import functools
import itertools
import math
import runpy
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import ANY

import anabranch as ab
from anabranch import engines, sinks
from anabranch.testing import Collected
from random_programs.scenario import (
    Call,
    CrashHosts,
    Deploy,
    Pause,
    Restart,
    ScaleHosts,
    StopStreams,
    Stream,
)

SECONDS_WITH_FAULTS, SECONDS_WITHOUT = 0.5, 20


class BrokenPromiseError(AssertionError):
    """The service did something that the manual rules out. The first line says which promise."""


@dataclass
class Observed:
    """One call, as its caller saw it. The times count events in the client."""

    caller: str
    method: str
    args: tuple
    kwargs: dict
    versions: set
    """The versions that were deployed while it was unanswered."""
    sent: int
    answered: float = math.inf
    outcome: object = field(default_factory=lambda: ANY)
    may_be_lost: bool = False


@dataclass
class Resize:
    workers: int
    sent: int
    answered: int


@dataclass
class History:
    """What happened in one round, between two dumps of the state."""

    before: dict
    calls: list = field(default_factory=list)
    resizes: list = field(default_factory=list)
    after: dict = None


def returned(value):
    return "returned", value


def raised(error):
    return "raised", type(error).__name__, str(error)


class Relay:
    """A vat that makes calls for the client, in order. Being asked twice does not repeat a call."""

    def __init__(self, service):
        self.service, self.outcomes, self.queue = service, {}, []

    def call(self, number, step):
        if number not in self.outcomes:
            self.outcomes[number], resolver = ab.promise()
            self.queue.append((step, resolver))
            if len(self.queue) == 1:
                ab.after(step.delay, self._send)
        return self.outcomes[number]

    def _send(self):
        step, resolver = self.queue.pop(0)
        answer = getattr(self.service, step.method)(*step.args, **step.kwargs)
        ab.when(ab.when(answer, returned, raised), resolver.resolve)
        if self.queue and (delay := self.queue[0][0].delay):
            ab.after(delay, self._send)
        elif self.queue:
            self._send()


@functools.lru_cache(maxsize=16)
def compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "program.py")
        path.write_text(source)
        return ab.compile(runpy.run_path(str(path))["Program"])


class Diverted(ab.Sink):
    """Collects the calls of a live job that failed. `ab.divert` does not take a `Collected`."""

    def __init__(self):
        self.collected = Collected()

    def appender(self):
        return self.collected

    def writer(self, ticket):
        raise NotImplementedError("It is only for live jobs.")

    def commit(self, ticket, receipts):
        raise NotImplementedError("It is only for live jobs.")


class StreamJob:
    """The live job of a `Stream` step."""

    def __init__(self, name, step, calls):
        self.name, self.step, self.calls = name, step, calls
        self.results, self.failures = Collected(), Diverted()
        self.star = any(len(args) > 1 for args in step.calls)
        self.records = [args if self.star else args[0] for args in step.calls]

    def start(self, sim, service):
        stream = ab.stream(self.records, partitions=self.step.partitions)
        stream = stream.with_engine(engines.Live(cluster=sim, name=self.name))
        method = getattr(service, self.step.method)
        options = {"star": self.star, "on_error": ab.divert(self.failures)}
        if self.step.results:
            self.job = stream.call(method, **options).start(self.results)
        else:
            self.job = stream.start(sinks.calls(method, **options))

    def note_outcomes(self):
        errors = self.failures.collected.records
        failed, sent = Counter(self.record_of(error) for error in errors), Counter(self.records)
        results = self.results.records if self.step.results else [ANY] * (sent - failed).total()
        if failed - sent or len(results) + len(errors) != len(self.records):
            raise BrokenPromiseError(
                f"A stream's call has one outcome.\n{self.step} gave {results} and {errors}"
            )
        if any(failed[record] < sent[record] for record in failed):
            return  # there is no telling which of two equal records failed
        results, errors = list(results), list(errors)
        for call, record in zip(self.calls, self.records, strict=True):
            if record in failed:
                error = next(error for error in errors if self.record_of(error) == record)
                errors.remove(error)
                call.outcome = "raised", error["error"], error["message"]
            else:
                call.outcome = returned(results.pop(0))

    def record_of(self, error):
        return tuple(error["record"]) if self.star else error["record"]


class Client:
    """Takes the steps of a scenario."""

    def __init__(self, sim, scenario):
        self.sim, self.scenario = sim, scenario
        self.clock, self.restarts = itertools.count(), 0
        self.unanswered, self.jobs = {}, []
        self.deployed, self.table = Deploy(scenario.workers), "table"
        self.install(self.deployed)
        steps = [step for steps in scenario.rounds for step in steps]
        vats = {step.sender for step in steps if isinstance(step, Call)} - {"client", "once"}
        self.relays = {name: sim.spawn(Relay, self.service, name=name) for name in sorted(vats)}
        sim.drain()  # a restart must not lose the relays
        self.state = self.dump()

    def run_round(self, steps):
        self.history = History(self.state)
        self.sim.faults = self.scenario.faults
        for step in steps:
            self.take(step)
        for _, promise in list(self.unanswered.values()):
            self.wait(functools.partial(ab.wait, promise))
        for job in self.jobs:
            self.wait(job.job.wait)
            job.note_outcomes()
        if any(call.may_be_lost for call in self.history.calls):
            self.sim.drain()
        self.jobs, self.sim.faults = [], False
        self.state = self.history.after = self.dump()
        return self.history

    def take(self, step):
        match step:
            case Call(sender, method, args, kwargs):
                caller = f"client {self.restarts}" if sender in ("client", "once") else sender
                self.send(step, self.observe(caller, method, args, kwargs))
            case Stream(method, calls):
                name = f"stream-{next(self.clock)}"
                observed = [self.observe(name, method, args, {}) for args in calls]
                self.jobs.append(StreamJob(name, step, observed))
                self.jobs[-1].start(self.sim, self.service)
            case Pause(seconds):
                self.sim.advance(seconds)
            case CrashHosts():
                self.sim.crash()
            case ScaleHosts(hosts):
                self.sim.scale(hosts)
            case StopStreams():
                for job in self.jobs:
                    job.job.stop()
                    job.start(self.sim, self.service)
            case Deploy():
                self.deploy(step)
            case Restart():
                self.restart(step)

    def observe(self, caller, method, args, kwargs):
        call = Observed(caller, method, args, kwargs, {self.deployed.version}, next(self.clock))
        self.history.calls.append(call)
        return call

    def send(self, step, call):
        if step.sender in self.relays:
            promise = self.relays[step.sender].call(call.sent, step)
        else:
            target = ab.once(call.sent, self.service) if step.sender == "once" else self.service
            answer = getattr(target, step.method)(*step.args, **step.kwargs)
            promise = ab.when(answer, returned, raised)
        note = functools.partial(self.note_answer, call, self.restarts)
        self.unanswered[call.sent] = step, ab.when(promise, note, lambda e: note(raised(e)))

    def note_answer(self, call, restarts, outcome):
        if restarts == self.restarts:  # a restart breaks the client's promises
            call.outcome, call.answered = outcome, next(self.clock)
            del self.unanswered[call.sent]

    def restart(self, step):
        self.restarts += 1
        self.sim.restart(hosts=step.hosts)
        self.sim.advance(step.seconds)
        try:
            self.deploy(step.deploy)
        except ab.UsageError as error:
            edited = step.deploy.renames_table or step.deploy.version != self.deployed.version
            if not edited or "Deploy the old code once" not in str(error):
                raise
            self.deploy(Deploy(self.deployed.workers, self.deployed.version))
            self.deploy(step.deploy)
        interrupted, self.unanswered = self.unanswered, {}
        for call in self.history.calls:
            if call.sent in interrupted:
                sent, _ = interrupted[call.sent]
                if sent.sender == "client":
                    call.may_be_lost = True
                else:
                    self.send(sent, call)
        for job in self.jobs:
            job.start(self.sim, self.service)

    def deploy(self, step):
        for call in self.history.calls:
            if call.answered == math.inf:
                call.versions.add(step.version)
        began = next(self.clock)
        self.install(step)
        if step.workers != self.deployed.workers:
            self.history.resizes.append(Resize(step.workers, began, next(self.clock)))
        self.deployed = step

    def install(self, step):
        table, drop = (f"{self.table}2", [self.table]) if step.renames_table else (self.table, [])
        graph = compiled(self.scenario.versions[step.version].replace("table", table))
        self.service = graph.deploy(self.sim, "program", workers=step.workers, drop=drop)
        self.table = table

    def dump_after_a_crash(self):
        self.sim.crash()
        return self.dump()

    def dump(self):
        return self.wait(functools.partial(ab.wait, self.service.dump()))

    def wait(self, wait):
        """Faults may hold an answer up for any time, but it must come soon after they stop."""
        with contextlib.suppress(ab.TimedOutError):
            return wait(timeout=SECONDS_WITH_FAULTS)
        self.sim.faults = False
        try:
            return wait(timeout=SECONDS_WITHOUT)
        except ab.TimedOutError:
            waiting = [step for step, _ in self.unanswered.values()]
            raise BrokenPromiseError(
                f"Every call is answered.\nUnanswered: {waiting}\n{self.sim.status()}"
            ) from None
