"""Make a failing case as small as it will go."""

import time
from dataclasses import replace

from pipelines.generating import is_fair
from pipelines.pipeline import build


def shrink(case, fails, seconds=120):
    """Give the smallest case that was found for which `fails(case)` is still true."""
    deadline, before = time.monotonic() + seconds, None
    while case != before:
        before = case
        for smaller_ones in (_settings, _steps, _stages, _rows, _simpler_steps):
            tried = 0
            # After a success, go on from the same place in the new case's list.
            while tried < len(candidates := list(smaller_ones(case))):
                if time.monotonic() > deadline:
                    return case
                candidate = candidates[tried]
                if candidate != case and is_fair(candidate) and fails(candidate):
                    case = candidate
                else:
                    tried += 1
    return case


def _without(items, start, count=1):
    return items[:start] + items[start + count :]


def _with(items, index, item):
    return (*items[:index], item, *items[index + 1 :])


def _settings(case):
    yield replace(case, faults=False)
    yield replace(case, gains_follow=False)
    yield replace(case, memory=None)
    yield replace(case, readers=None)
    yield replace(case, hosts=1)
    yield replace(case, partitions=1)
    yield replace(case, partitions=min(case.partitions, 2))
    if case.target == "processes":
        yield replace(case, target="simulator")
    elif not case.is_live:
        yield replace(case, target="inline")


def _steps(case):
    for count in (2, 1):
        for index in reversed(range(len(case.steps))):
            yield replace(case, steps=_without(case.steps, index, count))


def _stages(case):
    for index, stage in enumerate(case.stages):
        if len(case.stages) > 1:
            merged = max(index, 1)
            rows = tuple(row._replace(stage=row.stage - (row.stage >= merged)) for row in case.rows)
            yield replace(case, stages=_without(case.stages, index), rows=rows)
        simpler = [replace(stage, interruption=None, edits=()), replace(stage, pause=0)]
        simpler += [replace(stage, edits=_without(stage.edits, n)) for n in range(len(stage.edits))]
        simpler += [replace(stage, rescales=stage.rescales[:n]) for n in range(len(stage.rescales))]
        if stage.interruption == "restart":
            simpler.append(replace(stage, interruption="stop"))
        for other in simpler:
            yield replace(case, stages=_with(case.stages, index, other))


def _rows(case):
    used = {0, *(step.number for step in case.steps)}
    yield replace(case, rows=tuple(row for row in case.rows if row.input in used))
    count = len(case.rows)
    while count:
        for start in range(0, len(case.rows), count):
            yield replace(case, rows=_without(case.rows, start, count))
        count //= 2


def _simpler_steps(case):
    """Draw each entry again, and offer the few with the shortest code."""

    def length(other):
        pipeline = build(other)
        return len(pipeline.code) if pipeline else float("inf")

    def shortest(others):
        ranked = sorted(others, key=length)
        return [other for other in ranked[:8] if length(other) < length(case)]

    for index, step in enumerate(case.steps):
        redrawn = (step._replace(seed=seed) for seed in range(30))
        yield from shortest(replace(case, steps=_with(case.steps, index, x)) for x in redrawn)
    entry = case.terminal.entry if case.is_live else "all_records"
    endings = (case.terminal._replace(entry=entry, seed=seed) for seed in range(4))
    yield from shortest(replace(case, terminal=ending) for ending in endings)
