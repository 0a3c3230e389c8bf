"""Run a scenario, and compare each round with the plain class."""

import itertools
from collections import Counter

from anabranch.testing import Simulator
from random_programs.interleavings import (
    Fields,
    TooManyOrdersError,
    cells_of,
    frozen,
    merged,
    replicas_in,
    unexplained,
)
from random_programs.running import BrokenPromiseError, Client, raised, returned
from random_programs.tasks import PARTIAL, SteppedProgram


def check(scenario):
    """Raise if the service breaks a promise. Give counts of what the run has covered."""
    programs, covered = [SteppedProgram(source) for source in scenario.versions], Counter()
    options = {"faults": False, "check_aliases": False, "max_steps": 200_000}
    options["memory"] = (None, 200, 2000)[scenario.seed % 3]
    with Simulator(scenario.seed, hosts=scenario.hosts, **options) as sim:
        client = Client(sim, scenario)
        check_start(programs[0].plain, client.state, scenario.workers)
        for steps in scenario.rounds:
            history = client.run_round(steps)
            covered.update(rounds=1, calls=len(history.calls))
            check_workers(history.after, client.deployed.workers)
            try:
                (check_commuting if scenario.commutes else check_order)(programs, history)
            except TooManyOrdersError:
                covered["undecided rounds"] += 1
        if (saved := client.dump_after_a_crash()) != client.state:
            raise BrokenPromiseError(f"The state survives a crash.\n{client.state}\n{saved}")
        return covered + sim.struck


def check_start(plain, dump, workers):
    empty = plain().dump()
    if dump != empty | {name: empty[name] * workers for name in PARTIAL}:
        raise BrokenPromiseError(f"A field starts with its factory's value.\n{dump}")


def check_workers(dump, workers):
    if any(len(dump[name]) != workers for name in PARTIAL):
        raise BrokenPromiseError(f"Each worker has one replica.\n{workers} workers have {dump}")


def check_order(programs, history):
    events = unexplained(programs, history)
    if events is not None:
        lines = [f"before: {history.before}", *map(repr, events), f"after: {history.after}"]
        raise BrokenPromiseError("\n".join(["Calls run in an order that is allowed.", *lines]))


def check_commuting(programs, history):
    plain = programs[0].plain
    for call in history.calls:
        if call.outcome != (expected := outcome_on(plain(), call)):
            raise BrokenPromiseError(
                f"A call gives the plain class's result.\n{call}\nexpected: {expected}"
            )
    doubtful = [call for call in history.calls if call.may_be_lost]
    certain = [call for call in history.calls if not call.may_be_lost]
    for kept in itertools.product([False, True], repeat=len(doubtful)):
        program = restored(plain, history.before)
        for call in (*certain, *itertools.compress(doubtful, kept)):
            outcome_on(program, call)
        if totals(program.dump()) == totals(history.after):
            return
    raise BrokenPromiseError(
        "Updates that commute each count once.\n"
        f"expected: {totals(program.dump())}\ngot:      {totals(history.after)}"
    )


def outcome_on(program, call):
    try:
        return returned(getattr(program, call.method)(*call.args, **call.kwargs))
    except Exception as error:
        return raised(error)


def totals(dump):
    """Give the state without what depends on order: lists are sorted, and replicas added up."""
    state = {name: frozen(contents) for name, contents in dump.items() if name not in PARTIAL}
    state["d"] = frozen([(key, sorted(items)) for key, items in dump["d"]])
    state["p"], state["q"] = merged(replicas_in(cells_of(dump)))
    return state


def restored(plain, dump):
    program, fields = plain(), Fields(plain)
    for name, contents in totals(dump).items():
        setattr(program, name, fields.thawed(name, contents))
    return program
