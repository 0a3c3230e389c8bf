"""Search for an order of tasks that explains what the callers saw in one round.

The orders are those that docs/programs.md allows:

- A task is atomic, and other calls may run between two tasks of a call.
- An access to all workers visits each key or replica once, in any order, and is not atomic.
- A call keeps one local replica, which may be any.
- One caller's calls start in order for each first key.
- A call that was sent after the answer to another starts after that one's last write.
- A call runs once, in one version. A client's call that a restart interrupted may not run at all.
- The number of workers changes while no call is between two tasks, and merges any replicas.

The state is a dict of cells. A cell is named by (field, key) or (field, number of the replica).
"""

import functools
import itertools
import pickle
from collections import Counter, deque
from typing import NamedTuple

from random_programs.running import Resize
from random_programs.scenario import KEYS
from random_programs.tasks import EVERYWHERE, LOCAL, PARTIAL, Access

MOST_STATES = 20_000
WAITING, DONE = "waiting", "done"


class TooManyOrdersError(Exception):
    """The search gave up, so the round is neither explained nor shown to be wrong."""


class Running(NamedTuple):
    """A call between two tasks."""

    version: int
    answers: tuple = ()
    replica: int | None = None
    visited: frozenset = frozenset()
    """In an access to all workers: (key, contents) of the cells that it has been to."""


def frozen(value):
    """Give the contents of a number, a container or a list of items, sorted and hashable."""
    if isinstance(value, int):
        return value
    if isinstance(value, set):
        value = dict.fromkeys(value, True)
    items = value if isinstance(value, list) else value.items()
    return tuple(sorted((key, tuple(v) if isinstance(v, list) else v) for key, v in items))


def cells_of(dump):
    cells = {}
    for name, contents in dump.items():
        if name in PARTIAL:
            cells |= {(name, n): frozen(replica) for n, replica in enumerate(contents)}
            continue
        cells |= {(name, key): () for key in KEYS}
        for index, value in frozen(contents):
            key = index[0] if isinstance(index, tuple) else index
            cells[name, key] = (*cells.get((name, key), ()), (index, value))
    return cells


def replicas_in(cells):
    count = sum(name == "p" for name, _ in cells)
    return [(cells["p", n], cells["q", n]) for n in range(count)]


def merged(replicas):
    counts = Counter()
    for _, q in replicas:
        counts.update(dict(q))
    return sum(p for p, _ in replicas), frozen(counts)


def resized(cells, workers):
    """Give each state that a change to this number of workers may leave."""
    old = replicas_in(cells)
    if workers >= len(old):
        choices = [old + [merged([])] * (workers - len(old))]
    else:
        choices = set()
        for owners in itertools.product(range(workers), repeat=len(old)):
            pairs = list(zip(owners, old, strict=True))
            groups = [[replica for owner, replica in pairs if owner == n] for n in range(workers)]
            if all(groups):
                choices.add(tuple(sorted(map(merged, groups))))
    for replicas in sorted(choices):
        new = {cell: contents for cell, contents in cells.items() if cell[0] not in PARTIAL}
        for n, (p, q) in enumerate(replicas):
            new["p", n], new["q", n] = p, q
        yield new


class Fields:
    """Does accesses on the plain class's own containers."""

    def __init__(self, plain):
        self.plain = plain
        self.apply = functools.cache(self.apply)

    def thawed(self, name, contents):
        if isinstance(contents, int):
            return contents
        container = getattr(self.plain(), name)
        container.clear()
        for index, value in contents:
            if isinstance(container, set):
                container.add(index)
            else:
                container[index] = list(value) if isinstance(value, tuple) else value
        return container

    def apply(self, name, contents, operation, arguments):
        """Give a cell's new contents, and the pickled result or exception."""
        value, arguments, result = self.thawed(name, contents), pickle.loads(arguments), None
        try:
            if operation == "read":
                result = value
            elif operation == "assign":
                (value,) = arguments
            elif operation == "append":
                value[arguments[0]].append(arguments[1])
            else:
                result = getattr(value, operation)(*arguments)
        except LookupError as error:
            result = error
        return frozen(value), pickle.dumps(result)

    def gathered(self, access, visited):
        """Give the pickled result of an access to all workers."""
        parts = [contents for _, contents in sorted(visited)]
        if access.operation != "read":
            return pickle.dumps(None)
        if access.field in PARTIAL:
            return pickle.dumps([self.thawed(access.field, part) for part in parts])
        return pickle.dumps(self.thawed(access.field, sum(parts, ())))


class Search:
    """`events` are calls and resizes. They must lead from the cells `before` to those `after`."""

    def __init__(self, programs, events, before, after):
        self.programs, self.fields = programs, Fields(programs[0].plain)
        self.events = sorted(events, key=lambda event: (event.answered, event.sent))
        table = cells_of({"table": programs[0].plain().table})
        self.before, self.after = before | table, after | table
        self.must_end = [self.numbers(self.is_answered_before, event) for event in self.events]
        self.must_start = [self.numbers(self.starts_before, event) for event in self.events]

    def numbers(self, precedes, later):
        return [n for n, event in enumerate(self.events) if precedes(event, later)]

    @staticmethod
    def is_answered_before(event, later):
        return event.answered < later.sent

    def starts_before(self, event, later):
        if isinstance(event, Resize) or isinstance(later, Resize):
            return False
        if event.caller != later.caller or event.sent >= later.sent:
            return False
        first_key = self.first_key(event)
        return first_key is not None and first_key == self.first_key(later)

    def first_key(self, call):
        steps = [self.programs[version].next_step(call, ()) for version in call.versions]
        if all(isinstance(step, Access) and step.opens for step in steps):
            keys = {step.key for step in steps}
            return keys.pop() if len(keys) == 1 else None
        return None

    def succeeds(self):
        """Orders that switch between calls least often are tried first, as they are likeliest."""
        seen, pending = set(), deque([(self.before, (WAITING,) * len(self.events), None)])
        while pending:
            cells, progress, last = pending.popleft()
            if (summary := (tuple(cells.values()), progress)) in seen:
                continue
            seen.add(summary)
            if len(seen) > MOST_STATES:
                raise TooManyOrdersError
            if all(each == DONE for each in progress) and self.is_final(cells):
                return True
            moves = list(self.next_states(cells, progress))
            could_go_on = any(n == last for _, _, n in moves)
            pending.extendleft(m for m in reversed(moves) if not could_go_on or m[2] == last)
            pending.extend(m for m in moves if could_go_on and m[2] != last)
        return False

    def is_final(self, cells):
        partitioned = [cell for cell in self.after if cell[0] not in PARTIAL]
        same_replicas = sorted(replicas_in(cells)) == sorted(replicas_in(self.after))
        return same_replicas and all(cells.get(cell) == self.after[cell] for cell in partitioned)

    def is_independent(self, n, progress):
        """Is call `n` between two tasks, with a next one that commutes with all that may follow?"""
        if not isinstance(running := progress[n], Running):
            return False
        call = self.events[n]
        field = self.next_step(call, running).field
        changes = field in self.programs[running.version].fields_changed[call.method]
        for other, state in zip(self.events, progress, strict=True):
            if other is call or state == DONE or isinstance(other, Resize):
                continue
            for program in (self.programs[version] for version in other.versions):
                conflicts = program.fields_used if changes else program.fields_changed
                if field in conflicts[other.method]:
                    return False
        return True

    def next_states(self, cells, progress):
        """Give each (cells, progress, number of the event that moved) that may come next."""
        everyone = range(len(self.events))
        independent = next((n for n in everyone if self.is_independent(n, progress)), None)
        for n in everyone if independent is None else [independent]:
            event = self.events[n]
            if isinstance(progress[n], Running):
                moves = self.run_task(event, progress[n], cells)
            elif progress[n] == WAITING and self.may_start(n, progress):
                moves = self.start(event, cells)
            else:
                continue
            if independent is not None and self.next_step(event, progress[n]).key == EVERYWHERE:
                moves = itertools.islice(moves, 1)  # the order of its visits makes no difference
            for new_cells, new in moves:
                yield new_cells, (*progress[:n], new, *progress[n + 1 :]), n

    def may_start(self, n, progress):
        if isinstance(self.events[n], Resize) and any(isinstance(p, Running) for p in progress):
            return False
        ended = all(progress[other] == DONE for other in self.must_end[n])
        return ended and all(progress[other] != WAITING for other in self.must_start[n])

    def start(self, event, cells):
        if isinstance(event, Resize):
            yield from ((new, DONE) for new in resized(cells, event.workers))
            return
        for version in sorted(event.versions):
            running = Running(version)
            if isinstance(self.next_step(event, running), Access):
                yield from self.run_task(event, running, cells)
            else:
                yield from self.after_access(event, running, cells)
        if event.may_be_lost:
            yield cells, DONE

    def next_step(self, call, running):
        return self.programs[running.version].next_step(call, running.answers)

    def run_task(self, call, running, cells):
        """Give each (cells, progress of the call) that its next task may lead to."""
        access = self.next_step(call, running)
        keys = [key for name, key in cells if name == access.field]
        if access.key == EVERYWHERE:
            for key in sorted(set(keys) - {key for key, _ in running.visited}):
                yield from self.visit(call, running, cells, key, len(keys))
        elif access.key == LOCAL and running.replica is None:
            for key in keys:
                yield from self.run_task(call, running._replace(replica=key), cells)
        else:
            key = running.replica if access.key == LOCAL else access.key
            cells, answer = self.apply(access, key, cells)
            running = running._replace(answers=(*running.answers, answer))
            yield from self.after_access(call, running, cells)

    def visit(self, call, running, cells, key, count):
        access = self.next_step(call, running)
        contents = cells[access.field, key] if access.operation == "read" else ()
        visited = running.visited | {(key, contents)}
        cells, _ = self.apply(access, key, cells)
        if len(visited) < count:
            yield cells, running._replace(visited=visited)
        else:
            answers = (*running.answers, self.fields.gathered(access, visited))
            running = running._replace(answers=answers, visited=frozenset())
            yield from self.after_access(call, running, cells)

    def apply(self, access, key, cells):
        cell = access.field, key
        contents, answer = self.fields.apply(
            access.field, cells[cell], access.operation, access.arguments
        )
        return cells | {cell: contents}, answer

    def after_access(self, call, running, cells):
        step = self.next_step(call, running)
        if not isinstance(step, Access):
            if call.outcome == step:
                yield cells, DONE
        elif step.continues:
            yield from self.run_task(call, running, cells)
        else:
            yield cells, running


def cells_touched(programs, call):
    """Give the cells that a call may touch, or None if one of its versions has several keys."""
    cells = set()
    for version in call.versions:
        if call.method not in programs[version].one_key_methods:
            return None
        if isinstance(step := programs[version].next_step(call, ()), Access):
            cells.add((step.field, step.key))
    return cells


def independent_parts(programs, history):
    """Give (events, names of cells) that can be searched apart: one for each key, if every call
    has one key, and otherwise the whole round."""
    names = cells_of(history.before).keys() | cells_of(history.after).keys()
    touched = [(call, cells_touched(programs, call)) for call in history.calls]
    if any(cells is None or len({key for _, key in cells}) > 1 for _, cells in touched):
        return [([*history.calls, *history.resizes], names)]
    stateless = [call for call, cells in touched if not cells]
    parts = [([*stateless, *history.resizes], {name for name in names if name[0] in PARTIAL})]
    for key in sorted({key for name, key in names if name not in PARTIAL}):
        calls = [call for call, cells in touched if any(key == own for _, own in cells)]
        parts.append((calls, {name for name in names if name[0] not in PARTIAL and name[1] == key}))
    return parts


def unexplained(programs, history):
    """Give the events that no allowed order explains, or None."""
    before, after = cells_of(history.before), cells_of(history.after)
    for events, names in independent_parts(programs, history):
        start, end = ({n: c for n, c in cells.items() if n in names} for cells in (before, after))
        if not Search(programs, events, start, end).succeeds():
            return events
    return None
