"""The edits that a live job must take between two runs. None changes what the pipeline means.

An edit changes the syntax tree of the function that builds the pipeline, in place.
"""

import ast
import random

from pipelines import functions
from pipelines.building import Table

EDITS = Table()
ONE_WAY = {"split_keys"}
"""The edits that may not be undone."""
MAY_BE_REFUSED = {"all_of_reordered"}
"""These are only tried. The job then goes on without them, and must have lost nothing."""
_CHOOSING = ["PartialKey", "DChoices", "WChoices"]


def edited(code, edits, notes):
    tree = ast.parse(code)
    for edit in edits:
        EDITS[edit.name](tree.body[0], random.Random(edit.seed), notes)
    return ast.unparse(tree)


def _calls(tree, *names):
    calls = (node for node in ast.walk(tree) if isinstance(node, ast.Call))
    return [call for call in calls if not names or getattr(call.func, "attr", None) in names]


def _expression(code):
    return ast.parse(code, mode="eval").body


@EDITS.entry(weight=3)
def other_workers(tree, luck, notes):
    for call in _calls(tree, "Keyed", "Adaptive", "Shuffle", "RepartitionedOutput", *_CHOOSING):
        call.args[0] = ast.Constant((call.args[0].value + luck.choice((0, 1))) % 4 + 1)


@EDITS.entry()
def other_splitting(tree, luck, notes):
    for call in _calls(tree, *_CHOOSING):
        call.func.attr = luck.choice(_CHOOSING)


@EDITS.entry()
def split_keys(tree, luck, notes):
    for call in _calls(tree):
        options = {keyword.arg: keyword.value for keyword in call.keywords}
        name = getattr(options.get("name"), "value", None)
        if "strategy" in options and f"{name} can be split" in notes:
            options["strategy"].func.attr = luck.choice(_CHOOSING)


@EDITS.entry(weight=3)
def stateless_step(tree, luck, notes):
    places = [n for n, line in enumerate(tree.body) if ast.unparse(line).startswith("stream = ")]
    if "workflow" in notes:
        line = "stream = stream >> flow.node(ops.Map(same))"
    else:
        line = "stream = stream." + luck.choice(["map(same)", "filter(show)", "peek(same)"])
    tree.body.insert(luck.choice(places) + 1, ast.parse(line).body[0])


@EDITS.entry(weight=2)
def function_bodies(tree, luck, notes):
    def rewritten(node):
        name = getattr(node, "id", None)
        if name not in vars(functions) or luck.random() < 0.5:
            return node
        return _expression(f"lambda *given: {name}(*given)")

    for call in _calls(tree):
        if isinstance(call.func, ast.Attribute) and call.func.attr != "spawn":
            call.args = list(map(rewritten, call.args))
            for keyword in call.keywords:
                keyword.value = rewritten(keyword.value)


@EDITS.entry(weight=2)
def all_of_reordered(tree, luck, notes):
    for call in _calls(tree, "all_of"):
        call.keywords.reverse()


@EDITS.entry()
def equal_engines(tree, luck, notes):
    for call in _calls(tree, "with_engine"):
        if getattr(call.args[0], "id", None) == "live":
            call.args[0] = _expression("run.engine()")
