"""A workflow's timers, its calls of a vat, and a node whose state moves to more workers."""

from collections import Counter

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks
from anabranch import strategies as s
from recorded import (
    PATIENCE,
    Feed,
    check_lines,
    in_second_half,
    lines,
    pause,
    rows,
    wait,
    wait_until,
)

WAITING = ("timers", "promises")
# The keys "a" and "b" come only in the first half, so only their stored timers can emit them.
LETTERS = list("abcabcaccdcddcdc")


class Debounce(ab.Operation):
    strategy = s.Keyed(1)

    def key(self, letter):
        return letter

    def initial(self):
        return 0

    def react(self, seen, letter, ctx):
        ctx.set_timer(0.05 if in_second_half() else 5)
        return seen + 1

    def on_timer(self, seen, ctx):
        ctx.emit([ctx.key, seen])
        return ab.DROP


class Register:
    def __init__(self):
        self.letters = []

    def note(self, letter):
        self.letters.append(letter)
        return len(self.letters)

    def all(self):
        return self.letters


def start(cluster):
    flow = ab.Workflow("operations")
    letters = flow.source(Feed(LETTERS, 4), readers=1)
    letters >> flow.node(Debounce()) >> flow.sink(sinks.jsonl("debounced.jsonl"), name="debounced")
    register = cluster.spawn(Register, name="register")
    (
        letters
        >> flow.node(ops.Call(register.note))
        >> flow.sink(sinks.text("calls.txt"), name="calls")
    )
    counts = ops.KeyedReduce(str, lambda seen, letter: seen + 1, int)
    moving = flow.node(counts, strategy=s.Keyed(2 if in_second_half() else 1), name="moving")
    letters >> moving >> flow.sink(sinks.text("counts.txt"), name="counts")
    return flow.deploy(cluster), register


def begin(cluster):
    start(cluster)
    pause(cluster, 1)
    assert lines("calls.txt") and not lines("debounced.jsonl")


def debounced():
    return sum((Counter({letter: seen}) for letter, seen in rows("debounced.jsonl")), Counter())


def finish(cluster):
    job, register = start(cluster)
    wait_until(cluster, lambda: debounced().total() >= len(LETTERS))
    job.stop(PATIENCE)
    assert debounced() == Counter(LETTERS)
    assert wait(register.all()) == LETTERS
    check_lines("calls.txt", range(1, len(LETTERS) + 1), ordered=True)
    counts = [(letter, LETTERS[: n + 1].count(letter)) for n, letter in enumerate(LETTERS)]
    check_lines("counts.txt", counts)
