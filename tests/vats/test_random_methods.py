"""Random async methods give asyncio's result and order of side effects, whatever restarts."""

import asyncio
import os

import pytest
from random_methods import module_of

import anabranch as ab
from anabranch.testing import Simulator

pytestmark = pytest.mark.filterwarnings("ignore::SyntaxWarning")
SEEDS = range(int(os.environ.get("RANDOM_METHODS", "36")))
DRIVERS = """
class UnderAsyncio(Subject):
    def ask(self, n):
        self.note(("ask", n))
        return self.answer(n)
    async def answer(self, n):
        self.meanwhile()
        return outcome(n)

class InVat(Subject):
    result = None
    def begin(self):
        ab.when(self.run(1), self.ended, self.ended)
    def ended(self, result):
        self.result = [repr(result), self.log, self.count, self.items, self.table]
    def report(self):
        return self.result

class StepByStep(InVat):
    resolver = None
    def ask(self, n):
        self.note(("ask", n))
        promise, self.resolver = ab.promise()
        self.asked = n
        return promise
    def answer(self):
        self.meanwhile()
        try:
            self.resolver.resolve(outcome(self.asked))
        except Exception as error:
            self.resolver.reject(error)

class WithEffects(InVat):
    def ask(self, n):
        self.note(("ask", n))
        return ab.when(ab.effect(outcome, n, retries=0), self.passed, self.failed)
    def passed(self, value):
        self.meanwhile()
        return value
    def failed(self, error):
        self.meanwhile()
        raise error
"""
MOST_AWAITS = 150


def under_asyncio(module):
    subject = module.UnderAsyncio()
    try:
        result = asyncio.run(subject.run(1))
    except Exception as error:
        result = error
    if len(subject.log) > 4 * MOST_AWAITS:
        return None
    return [repr(result), subject.log, subject.count, subject.items, subject.table]


def cases(load, seeds):
    for seed in seeds:
        text = module_of(seed) + DRIVERS
        if expected := under_asyncio(module := load(text)):
            yield seed, text, module, expected


@pytest.mark.slow
@pytest.mark.parametrize("part", range(3))
def test_a_restart_at_every_await_changes_nothing(load, part):
    restarts = 0
    for seed, text, module, expected in cases(load, SEEDS[part::3]):
        with Simulator(seed, hosts=1, faults=False) as sim:
            (vat := sim.spawn(module.StepByStep)).begin()
            sim.drain()
            while (found := ab.wait(vat.report())) is None:
                if (restarts := restarts + 1) % 150 == 0:  # an edit that moves every line
                    load("\n" * restarts + text.replace("    b, c,", "    pass; b, c,"))
                sim.restart()
                vat.answer()
                sim.drain()
                assert not sim.log, f"seed {seed}"
            assert found == expected, f"seed {seed}"
            assert sim.status().methods == sim.status().promises == 0
    assert restarts > 3 * len(SEEDS[part::3])


@pytest.mark.slow
def test_faults_change_nothing(load):
    for seed, _, module, expected in cases(load, SEEDS[::3]):
        with Simulator(seed, hosts=2) as sim:
            (vat := sim.spawn(module.WithEffects)).begin()
            sim.advance(5)
            sim.drain()
            assert ab.wait(vat.report()) == expected, f"seed {seed}"
