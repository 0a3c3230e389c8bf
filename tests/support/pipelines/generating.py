"""Make a case from a seed."""

import contextlib
import random
from dataclasses import replace

from pipelines import known_faults
from pipelines.building import INPUTS, TERMINALS
from pipelines.cases import DISORDER, KEYS, LIVE_TARGETS, Case, Choice, Edit, Row, Stage
from pipelines.edits import EDITS, ONE_WAY
from pipelines.pipeline import TooLargeError, build, table_of_steps

FEWEST_STEPS, MOST_STEPS = 2, 6


class _NothingFitsError(Exception):
    pass


def generate(target, seed):
    return next(filter(is_fair, drafts(target, seed)))


def generate_with(target, seed, text):
    """Give a short case that has this text in its code, and results that show what it does."""

    def is_wanted(case):
        if len(case.steps) > FEWEST_STEPS or text not in (pipeline := build(case)).code:
            return False
        return is_fair(case) and max(map(len, pipeline.expected().values())) >= 10

    return next(filter(is_wanted, drafts(target, seed)))


def drafts(target, seed):
    """Give cases whose steps fit together. The oracle has yet to see them."""
    luck = random.Random(f"{target} {seed}")
    for _ in range(10_000):
        with contextlib.suppress(_NothingFitsError):
            yield _case(target, seed, luck)
    raise AssertionError("The rules in known_faults.py leave next to no pipeline.")


def is_fair(case):
    """Has the case one right answer, which the library should give today?"""
    if (pipeline := build(case)) is None:
        return False
    if case.gains_follow and "acts at the end" in pipeline.parts.notes:
        return False
    try:
        for stage in [None, *range(len(case.stages))] if case.is_live else [None]:
            pipeline.expected(stage)
    except TooLargeError:
        return False
    return not known_faults.meets_one(pipeline)


def _case(target, seed, luck):
    live = target in LIVE_TARGETS
    count = luck.randint(FEWEST_STEPS, MOST_STEPS)
    stages = [_stage(luck) for _ in range(luck.choice((1, 2, 3, 3, 4)))] if live else [Stage()]
    case = Case(target, seed, None, (), None, (), 3, tuple(stages))
    if live:
        hosts, readers = luck.choice((1, 2, 2, 3)), luck.choice((None, None, 1, 2))
        case = replace(case, faults=luck.random() < 0.8, hosts=hosts, readers=readers)
        budgets = (None, 1 << 20) if target == "processes" else (None, None, 300, 3000, 30_000)
        case = replace(case, memory=luck.choice(budgets))
    case = _extended(luck, INPUTS, 0, lambda choice: replace(case, source=choice))
    for number in range(1, count + 1):
        case = _extended(
            luck,
            table_of_steps(target),
            number,
            lambda choice, case=case: replace(case, steps=(*case.steps, choice)),
        )
    case = _extended(luck, TERMINALS, 9, lambda choice: replace(case, terminal=choice))
    if live and "acts at the end" not in build(case).parts.notes:
        case = replace(case, gains_follow=luck.random() < 0.4)
    rows = [row for number in range(count + 1) for row in _rows(luck, number, len(stages))]
    return replace(case, rows=tuple(rows))


def _extended(luck, table, number, with_choice):
    """Draw entries until one fits, and is not known to fail."""
    for _ in range(30):
        case = with_choice(Choice(table.pick(luck), luck.randrange(10**6), number))
        if (pipeline := build(case)) and not known_faults.meets_one(pipeline):
            return case
    raise _NothingFitsError


def _rows(luck, number, stages):
    count = luck.choice((0, 3, *[20] * 5, *[40] * 13) if number == 0 else (0, 4, 8, 8, 16, 16))
    rows = []
    for index in range(count):
        behind = luck.choice((0, luck.randint(0, DISORDER)))
        event = luck.choice("aa" + KEYS), DISORDER + 48 * index // count - behind, index
        rows.append(Row(number, index * stages // count, luck.randrange(6), event))
        rows += rows[-1:] * (luck.random() < 0.1)
    return rows


def _stage(luck):
    interruption = luck.choice((None, None, "crash", "scale", "stop", "stop", "restart", "restart"))
    edits = []
    for _ in range(luck.choice((0, 1, 2, 3)) if interruption in ("stop", "restart") else 0):
        name = EDITS.pick(luck)
        edits.append(Edit(name, luck.randrange(1000), name not in ONE_WAY and luck.random() < 0.4))
    pause = luck.choice((0, 0.01, 0.05, 0.2, 0.3, 0.6))
    rescales = tuple(luck.randrange(1000) for _ in range(luck.choice((0, 0, 1, 1, 2))))
    return Stage(pause, interruption, luck.randint(1, 3), tuple(edits), rescales)
