"""Make a failing scenario smaller: fewer steps, faults, workers, methods and statements."""

import ast
import copy
import time
from dataclasses import replace

from random_programs.checking import check
from random_programs.scenario import Call, Deploy, Restart, Stream

OTHER_SEEDS = 2
"""Any edit changes the timing, so a smaller scenario may need another seed to fail."""


def failure_of(scenario, check=check):
    """Give the type and the first words of the scenario's error, or None if it passes."""
    try:
        check(scenario)
    except Exception as error:
        return type(error), str(error).split()[:3]
    return None


def shrink(scenario, check=check, seconds=120):
    """Give the smallest scenario that was found to fail in the same way."""
    failure, deadline = failure_of(scenario, check), time.monotonic() + seconds

    def failing(candidate):
        seeds = range(candidate.seed, candidate.seed + 1 + OTHER_SEEDS)
        runs = (replace(candidate, seed=seed) for seed in seeds)
        return next((run for run in runs if failure_of(run, check) == failure), None)

    previous = None
    while scenario != previous:
        previous = scenario
        for reduce in REDUCTIONS:
            position = 0  # the candidates before it have been tried
            while position < len(candidates := list(reduce(scenario))):
                if time.monotonic() > deadline:
                    return scenario
                if smaller := failing(candidates[position]):
                    scenario = smaller
                else:
                    position += 1
    return scenario


def shorter(items):
    """Give the list without each half, each quarter, and so on down to each item."""
    size = (len(items) + 1) // 2
    while size:
        yield from (items[:start] + items[start + size :] for start in range(0, len(items), size))
        size //= 2


def with_item(items, index, item):
    return [*items[:index], item, *items[index + 1 :]]


def fewer_rounds(scenario):
    if len(scenario.rounds) > 1:
        yield from (replace(scenario, rounds=[steps]) for steps in scenario.rounds)
        yield from (replace(scenario, rounds=rounds) for rounds in shorter(scenario.rounds))


def fewer_steps(scenario):
    for n, steps in enumerate(scenario.rounds):
        for rest in filter(None, shorter(steps)):
            yield replace(scenario, rounds=with_item(scenario.rounds, n, rest))


def simpler_cluster(scenario):
    if scenario.faults:
        yield replace(scenario, faults=False)
    yield from (replace(scenario, hosts=hosts) for hosts in range(1, scenario.hosts))
    yield from (replace(scenario, workers=workers) for workers in range(1, scenario.workers))


def simpler_steps(scenario):
    for n, steps in enumerate(scenario.rounds):
        for index, step in enumerate(steps):
            for simpler in simpler_than(step):
                edited = with_item(steps, index, simpler)
                yield replace(scenario, rounds=with_item(scenario.rounds, n, edited))


def simpler_than(step):
    match step:
        case Stream(method, calls):
            yield Call("ann", method, calls[0])
            yield from (replace(step, calls=rest) for rest in shorter(calls) if rest)
            if step.partitions > 1:
                yield replace(step, partitions=1)
        case Call(sender) if sender not in ("client", "once", "ann"):
            yield replace(step, sender="ann")
        case Call(delay=delay) if delay:
            yield replace(step, delay=0)
        case Restart():
            yield step.deploy
            yield from (replace(step, deploy=deploy) for deploy in simpler_than(step.deploy))
        case Deploy():
            if step.version:
                yield replace(step, version=0)
            if step.renames_table:
                yield replace(step, renames_table=False)


def less_code(scenario):
    steps = [getattr(step, "deploy", step) for steps in scenario.rounds for step in steps]
    called = {step.method for step in steps if isinstance(step, Call | Stream)}
    last_version = max((step.version for step in steps if isinstance(step, Deploy)), default=0)
    if last_version + 1 < len(scenario.versions):
        yield replace(scenario, versions=scenario.versions[: last_version + 1])
    for n, source in enumerate(scenario.versions):
        for smaller in smaller_sources(source, called):
            yield replace(scenario, versions=with_item(scenario.versions, n, smaller))


def smaller_sources(source, called):
    head, start, rest = source.partition("class Program")
    program = ast.parse(start + rest).body[0]
    for block in [program.body, *blocks_in(program.body)]:
        original = block[:]
        for index, statement in enumerate(original):
            for replacement in replacements(statement, program, called):
                block[:] = original[:index] + replacement + original[index + 1 :] or [ast.Pass()]
                text = ast.unparse(ast.fix_missing_locations(program))
                block[:] = original
                if is_valid(text):
                    yield f"{head}{text}\n"


def blocks_in(block):
    for statement in block:
        for part in (statement, *getattr(statement, "cases", ())):
            for inner in filter(None, (getattr(part, name, None) for name in ("body", "orelse"))):
                yield inner
                yield from blocks_in(inner)


def replacements(statement, program, called):
    """Give lists of statements that could take its place, and leave every variable a value."""
    match statement:
        case ast.FunctionDef(name):
            if name not in called and f"self.{name}(" not in ast.unparse(program):
                yield []
        case ast.If():
            yield from ([], statement.body, statement.orelse)
        case ast.For(target):
            yield from ([], [ast.Assign([target], ast.Constant(1)), *statement.body])
        case ast.Match():
            yield from ([], *(case.body for case in statement.cases))
        case ast.Pass():
            pass
        case _ if not is_needed(statement, program):
            yield []
            yield from with_simpler_value(statement)


def is_needed(statement, program):
    """Does it declare a field, give variables their first values, or count a loop's turns?"""
    if statement in program.body or any(
        isinstance(method, ast.FunctionDef) and method.body[0] is statement
        for method in program.body
    ):
        return True
    targets = getattr(statement, "targets", [getattr(statement, "target", None)])
    names = {target.id for target in targets if isinstance(target, ast.Name)} - set("xyzkj")
    uses = [node.id for node in ast.walk(program) if isinstance(node, ast.Name)]
    return any(uses.count(name) > 1 for name in names)


def with_simpler_value(statement):
    is_number = isinstance(getattr(statement, "value", None), ast.BinOp | ast.Call | ast.IfExp)
    if is_number and not isinstance(statement, ast.Expr):
        simpler = copy.copy(statement)
        simpler.value = ast.Constant(1)
        yield [simpler]


def is_valid(text):
    try:
        compile(text, "<smaller>", "exec")
    except SyntaxError:  # a break without its loop
        return False
    return True


REDUCTIONS = fewer_rounds, fewer_steps, simpler_cluster, simpler_steps, less_code
