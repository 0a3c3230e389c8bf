"""Make the scenario of a seed."""

import random
from dataclasses import dataclass

from random_programs.methods import CommutingWriter, MixedWriter, OneKeyWriter, source_of
from random_programs.scenario import (
    KEYS,
    Call,
    CrashHosts,
    Deploy,
    Pause,
    Restart,
    ScaleHosts,
    Scenario,
    StopStreams,
    Stream,
)


@dataclass(frozen=True)
class Kind:
    writer: type
    rounds: int
    sends: range
    """How many calls and streams a round has."""
    streamed: range
    """How many calls a stream makes."""
    disturbances: range
    """How many crashes, restarts and deployments a round has."""


KINDS = {
    "one key": Kind(OneKeyWriter, 2, range(12, 24), range(2, 9), range(1, 3)),
    "commuting": Kind(CommutingWriter, 1, range(6, 14), range(2, 9), range(1, 3)),
    "mixed": Kind(MixedWriter, 4, range(2, 4), range(1, 2), range(2)),
}
METHODS = ("f0", "f1", "f2")
VATS = ("ann", "bob")


def scenario_of(seed):
    kind = list(KINDS.values())[seed % len(KINDS)]
    return Generator(random.Random(seed), kind).scenario()


class Generator:
    def __init__(self, luck, kind):
        self.luck, self.kind = luck, kind
        self.faults = luck.random() < 0.7
        self.commutes = kind.writer is CommutingWriter
        self.parameters = {name: luck.choice(["k", *["k, j=1, x=2"] * 3]) for name in METHODS}
        self.versions = self.write_versions()
        self.deployed = Deploy(luck.choice([1, 2, 3, 3, 4, 4]))

    def scenario(self):
        workers = self.deployed.workers
        return Scenario(
            self.versions,
            [self.round() for _ in range(self.kind.rounds)],
            commutes=self.commutes,
            workers=workers,
            hosts=self.luck.randint(1, 3),
            faults=self.faults,
            seed=self.luck.randrange(1000),
        )

    def write_versions(self):
        writer = self.kind.writer(self.luck)
        helpers = [] if self.kind.writer is OneKeyWriter else [writer.helper()]
        methods = {name: writer.method(name, self.parameters[name]) for name in METHODS}
        first = source_of([*helpers, *methods.values()])
        if self.commutes:  # the final state would depend on which version each call met
            return [first]
        edited = self.luck.choice(METHODS)
        methods[edited] = writer.method(edited, self.parameters[edited])
        return [first, source_of([*helpers, *methods.values()])]

    def round(self):
        luck = self.luck
        disturbances = [self.disturbance() for _ in range(luck.choice(self.kind.disturbances))]
        senders = [*self.client_senders(disturbances), *VATS]
        sends = [self.send(senders) for _ in range(luck.choice(self.kind.sends))]
        # A job takes a while to start, so the calls that are to overlap it come after it.
        if luck.random() < 0.7:
            sends.sort(key=lambda send: not isinstance(send, Stream))
        steps = [[send, *[self.pause()] * (luck.random() < 0.1)] for send in sends]
        places = sorted(luck.randrange(len(steps) // 2, len(steps)) for _ in disturbances)
        for place, disturbance in zip(places, disturbances, strict=True):
            steps[place] += [self.pause(), disturbance]
        return [step for group in steps for step in group]

    def client_senders(self, disturbances):
        plain, once = ["client"], ["once"]
        if self.commutes:
            # A restart may lose any of the plain calls, and there would be too many sets to try.
            restarts = any(isinstance(step, Restart) for step in disturbances)
            return once if restarts else plain + once
        return plain + once

    def send(self, senders):
        luck, method = self.luck, self.luck.choice(METHODS)
        if luck.random() < 0.08:
            count, defaults = luck.choice(self.kind.streamed), luck.random() < 0.2
            calls = [self.arguments(method, defaults) for _ in range(count)]
            return Stream(method, calls, luck.randint(1, 3), results=luck.random() < 0.4)
        args = self.arguments(method, luck.random() < 0.2)
        positional = luck.randrange(len(args)) if luck.random() < 0.15 else len(args)
        kwargs = dict(list(zip("kjx", args, strict=False))[positional:])
        sender = luck.choice(senders)
        delay = luck.choice([0, 0, 0.002, 0.005, 0.02]) if sender in VATS else 0
        return Call(sender, method, args[:positional], kwargs, delay)

    def arguments(self, method, defaults):
        args = self.luck.choice(KEYS), self.luck.choice(KEYS), self.luck.randrange(8)
        if self.parameters[method] == "k":
            return args[:1]
        return args[: self.luck.randint(1, 2)] if defaults else args

    def pause(self):
        return Pause(self.luck.choice([0, 0.001, 0.002, 0.004, 0.008, 0.03]))

    def disturbance(self):
        luck = self.luck
        match luck.choice(["crash", "scale", "stop", *["deploy"] * 4, *["restart"] * 2]):
            case "crash":
                return CrashHosts()
            case "scale":
                return ScaleHosts(luck.randint(1, 3))
            case "stop":
                return StopStreams()
            case "deploy":
                return self.deploy()
        deploy = self.deploy()
        return Restart(luck.randint(1, 3), luck.choice([0, 0, 0.05]), deploy)

    def deploy(self):
        luck, old = self.luck, self.deployed
        self.deployed = Deploy(
            luck.choice([old.workers, luck.randint(1, 4), luck.randint(1, 4)]),
            luck.randrange(len(self.versions)),
            renames_table=luck.random() < 0.4,
        )
        return self.deployed
