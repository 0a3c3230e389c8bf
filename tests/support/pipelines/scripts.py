"""Write a case as a script, which uses only the public API and needs no other file."""

import ast
import inspect
import pprint
import textwrap

from pipelines import driver, functions
from pipelines.cases import BATCH_ENGINES
from pipelines.edits import MAY_BE_REFUSED, edited
from pipelines.pipeline import build

IMPORTS = """\
import asyncio, json, os, random, signal, tempfile, time, zlib
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import anabranch as ab
from anabranch import collectors as c, engines, operations as ops, sinks, sources, strategies as s
from anabranch.testing import Collected, Simulator
"""


def standalone(case):
    text = body(case)
    if not case.is_live:
        text = f"engine = {BATCH_ENGINES[case.target]}\n{text}"
    text = f'os.environ["ANABRANCH_COLUMNS"] = "{case.columns}"\n{text}'
    text = f"folder = tempfile.TemporaryDirectory()\nos.chdir(folder.name)\n{text}"
    title = f'"""A random pipeline, from seed {case.seed} of the target "{case.target}"."""'
    return "\n\n".join([title, IMPORTS, *_definitions(text), text])


def body(case):
    """Give the script without its imports, its helpers and the batch `engine`."""
    pipeline = build(case)
    final = pipeline.expected()
    expected = {name: (order, final[name]) for name, order in pipeline.parts.outputs.items()}
    lines = _live(pipeline) if case.is_live else _batch(pipeline)
    return "\n".join([f"expected = {_literal(expected)}", *lines, ""])


def _batch(pipeline):
    source, *steps, terminal = pipeline.steps
    yield from _feeding(pipeline, 0)
    yield f"stream = {source.code}.with_engine(engine)"
    yield from (f"stream = stream{step.code}" for step in steps)
    yield f"check_all(expected, result={terminal.code})"


def _live(pipeline):
    case, versions = pipeline.case, {}

    def version(edits):
        code = edited(_function(pipeline), edits, pipeline.parts.notes)
        return versions.setdefault(code, f"version_{len(versions)}")

    def start(stage, follow):
        return f"run.start({version(_edits_after(case, stage))}, {follow=})"

    lines = []
    for number, stage in enumerate(case.stages):
        lines += _feeding(pipeline, number)
        if number == 0 and case.gains_follow:
            lines += [start(-1, follow=False), "run.finish()", "run.stop()"]
        if number == 0:
            lines.append(start(-1, follow=True))
        lines += [f"run.rescale({seed})" for seed in stage.rescales]
        if stage.pause:
            lines.append(f"run.advance({stage.pause})")
        if stage.interruption:
            hosts = stage.hosts if stage.interruption in ("scale", "restart") else ""
            lines.append(f"run.{stage.interruption}({hosts})")
        if stage.interruption in ("stop", "restart"):
            if tried := [edit for edit in stage.edits if edit.name in MAY_BE_REFUSED]:
                lines.append(f"run.try_start({version(_edits_after(case, number) + tried)})")
            lines.append(start(number, follow=True))
        due = {name: records for name, records in pipeline.expected(number).items() if records}
        lines += [f"run.expect({_literal(due)})"] if due else ["run.advance(0.3)", "run.expect({})"]
    lines += ["run.stop()", start(len(case.stages), follow=False)]
    lines += ["run.finish()", "run.check_all()"]

    for code, name in versions.items():
        yield "\n" + code.replace("def version(", f"def {name}(") + "\n"
    options = f"expected, hosts={case.hosts}, readers={case.readers}, memory={case.memory}"
    if case.target == "processes":
        yield f"with OnProcesses({options}) as run:"
    else:
        options += f", seed={case.seed}, faults={case.faults}"
        options += ", shares=True" * ("records share parts" in pipeline.parts.notes)
        yield f"with Simulated({options}) as run:"
    yield textwrap.indent("\n".join(lines), "    ")


def _function(pipeline):
    source, *steps, terminal = pipeline.steps
    middle = [f"stream = stream{step.code}" for step in steps]
    if pipeline.case.target == "workflow":
        first = f'stream = flow.source({source.code}, name="in0", readers=run.readers)'
        lines = ['flow = ab.Workflow("job")', first, *middle, terminal.code]
        lines.append("return flow.deploy(run.cluster)")
    else:
        lines = ["live = run.engine()", f"stream = {source.code}.with_engine(live)", *middle]
        lines.append(f"return {terminal.code}")
    if "clerk." in pipeline.code:
        lines.insert(0, 'clerk = run.cluster.spawn(Clerk, name="clerk")')
    return "def version(run, follow):\n" + textwrap.indent("\n".join(lines), "    ")


def _edits_after(case, last):
    return [
        edit
        for number, stage in enumerate(case.stages)
        for edit in stage.edits
        if (number <= last) != edit.undone and edit.name not in MAY_BE_REFUSED
    ]


def _feeding(pipeline, stage):
    for name, fed in pipeline.parts.inputs.items():
        if any(partitions := fed(stage)) or stage == 0:
            yield f'feed("{name}", {_literal(partitions)})'


def _literal(value):
    text = repr(value)
    return text if len(text) > 1000 else pprint.pformat(value, compact=True, width=96)


def _definitions(text):
    """Give the source of the helpers that the text uses, and of those that they use."""
    sources = {}
    for module in (functions, driver):
        source = inspect.getsource(module)
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                sources[node.name] = ast.get_source_segment(source, node) + "\n"
    used, texts = set(), [text]
    for each in texts:
        names = {node.id for node in ast.walk(ast.parse(each)) if isinstance(node, ast.Name)}
        texts += [sources[name] for name in names & sources.keys() - used]
        used |= names
    return [source for name, source in sources.items() if name in used]
