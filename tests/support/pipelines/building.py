"""What an entry of a table takes and gives.

An entry is a function of a `Draw`. It looks at `draw.shape`, which says what is known of its input,
and gives None if it cannot stand there. Otherwise it gives a `Step`: its code, its meaning in plain
Python, and the shape that it leaves. Only pipelines with one right answer may be built.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pipelines.cases import Case


@dataclass(frozen=True)
class Shape:
    order: str | None
    """"all" if the order of all records is promised, "key" if that within `key(record)`."""
    records: str
    """"tuples" can be keys and be written as JSON, "lists" only written, and "any" neither."""
    endless: bool
    live: bool
    """Whether the next step runs on the live engine."""
    time: str | None
    """"exact" if each partition arrives in its order, so that it is known which records are late;
    "bounded" if a record is only known to be at most `DISORDER` behind its partition."""
    timed: frozenset = frozenset()
    """The units of the steps before this one that went by event time."""
    carries: str | None = None
    """The unit of the time that `with_time` has given its records, if they have one."""
    had_time: bool = False
    """Whether there is a `with_time` before this point."""
    ends_by_chance: bool = False
    """Whether it is chance how far its time has come when its input ends."""
    in_branch: bool = False

    def but(self, **changes):
        return replace(self, **changes)

    def has_order_for(self, key):
        """Do the records of each value of this key function come in a promised order?"""
        return self.order == "all" or (self.order == "key" and key == "key")

    def moved(self, **changes):
        """The shape after a hop to other workers."""
        return self.but(**{"time": self.time and "bounded", **changes})

    def shuffled_by(self, key, **changes):
        order = "key" if self.order and key == "key" else None
        return self.moved(**{"order": order, **changes})

    def results(self, **changes):
        """The shape of new records, such as a collector's, of which nothing is known."""
        return self.but(
            **{"order": None, "records": "any", "time": None, "carries": None, **changes}
        )

    def beside(self, other, **changes):
        """Add what is known of the time of a second stream."""
        return self.but(
            timed=self.timed | other.timed,
            had_time=self.had_time or other.had_time,
            ends_by_chance=self.ends_by_chance or other.ends_by_chance,
            **changes,
        )


class Step(NamedTuple):
    code: str
    """What follows the stream, such as ".map(f)"."""
    meaning: Callable
    """From the `oracle.Flow` before it to that after. An input's takes the `oracle.World`."""
    shape: Shape


class Table(dict):
    """Entries by name. `@table.entry(weight)` adds one."""

    def __init__(self):
        self.weights = {}

    def entry(self, weight=1):
        def add(function):
            name = function.__name__.rstrip("_")
            self[name], self.weights[name] = function, weight
            return function

        return add

    def pick(self, luck):
        names = sorted(self)
        return luck.choices(names, [self.weights[name] for name in names])[0]


STEPS, INPUTS, TERMINALS, NODES = Table(), Table(), Table(), Table()


@dataclass
class Parts:
    """What a pipeline has besides its steps."""

    inputs: dict = field(default_factory=dict)
    """For each input's name, a function from a stage to the new records of each partition."""
    outputs: dict = field(default_factory=dict)
    """For each output's name, its order."""
    notes: set = field(default_factory=set)
    """Facts for `known_faults` and for the edits."""

    def copy(self):
        return Parts(dict(self.inputs), dict(self.outputs), set(self.notes))


class Draw:
    """An entry's source of chance, and of names, outputs and other streams."""

    def __init__(self, case: Case, parts: Parts, shape, seed, number, label=None):
        self.case, self.parts, self.shape, self.number = case, parts, shape, number
        self.label = label or str(number)
        self.luck = random.Random(seed)

    @property
    def is_nested(self):
        return self.label != str(self.number)

    def pick(self, *options):
        return self.luck.choice(options)

    def chance(self, share):
        return self.luck.random() < share

    def note(self, fact):
        self.parts.notes.add(fact)

    def key(self):
        return self.pick("key", "key", "key", "mixed_key")

    def name(self):
        return f', name="step{self.label}"' if self.case.is_live else ""

    @property
    def may_write(self):
        """A batch stage before a live job runs again after a restart, and would write again."""
        return self.shape.live or not self.case.is_live

    def output(self, kind, order=None):
        """Give the name of a new output, and the code of its sink."""
        if self.chance(0.1):
            self.parts.outputs[name := f"{kind}{self.label}/"] = None
            options = self.pick('partition_by={"part": part_of}', "roll_size=200, roll_seconds=0.5")
            return name, f'sinks.jsonl("{name}", {options})'
        if self.chance(0.3):
            name = f"{kind}{self.label}/"
            order = None if self.case.is_live else order  # each worker has a file of its own
        else:
            name = f"{kind}{self.label}.jsonl"
        self.parts.outputs[name] = order
        return name, f'sinks.jsonl("{name}")'

    def divert(self, function):
        """Sometimes make the function fail. Give it, the option `on_error`, and the output."""
        if not (self.chance(0.25) and self.may_write):
            return function, "", None
        name, sink = self.output("diverted")
        limit = self.pick("", "", ", limit=100_000")
        return f"picky({function})", f", on_error=ab.divert({sink}{limit})", name

    def nested(self, table, shape, label, entry=None):
        """Draw an entry that stands inside this one. Give None if it does not fit."""
        seed = self.luck.randrange(1000)
        inner = Draw(self.case, self.parts, shape, seed, self.number, self.label + label)
        return inner.attempt(table[entry or table.pick(self.luck)])

    def followed(self, first, count, label):
        """Add up to `count` steps to a step or an input."""
        for index in range(count):
            if step := self.nested(STEPS, first.shape, f"{label}{index}"):
                first = joined(first, step)
        return first

    def attempt(self, entry):
        before = self.parts.copy()
        if (step := entry(self)) is None:
            vars(self.parts).update(vars(before))
        elif step.shape.records == "any" and ("sliding(" in step.code or "join(" in step.code):
            self.note("records share parts")
        return step


def joined(first, then):
    return Step(first.code + then.code, lambda x: then.meaning(first.meaning(x)), then.shape)
