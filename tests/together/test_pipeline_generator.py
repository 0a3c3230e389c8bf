"""The generator of random pipelines uses every feature, and its reports can be trusted."""

import ast
import functools
import inspect
import itertools
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from pipelines import scripts as script_text
from pipelines.building import STEPS
from pipelines.cases import Choice, Stage
from pipelines.generating import drafts, generate, is_fair
from pipelines.pipeline import build
from pipelines.running import Runner
from pipelines.shrinking import shrink
from servers import ROOT

import anabranch as ab
from anabranch import collectors, strategies

NOT_GENERATED = {
    "s.Splitting": "a base class",
    "Stream.persist(name=)": "it outlives the run",
    "Stream.persist(overwrite=)": "it is for named collections",
    "Stream.start(drop=)": "losing state changes the results",
}


@functools.cache
def generated_calls():
    """Give the calls in the code of some hundreds of pipelines."""
    calls = []
    for target, count in (("inline", 700), ("simulator", 500), ("workflow", 20)):
        for case in itertools.islice(drafts(target, 0), count):
            for step in build(case).steps:
                code = "stream" * step.code.startswith((".", " ")) + step.code
                calls += [node for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Call)]
    return [call for call in calls if isinstance(call.func, ast.Attribute)]


def owner_of(call):
    receiver = call.func.value
    if isinstance(receiver, ast.Name) and receiver.id not in ("stream", "branch"):
        return receiver.id
    follows = getattr(receiver.func, "attr", None) if isinstance(receiver, ast.Call) else None
    return "WindowedStream" if follows == "window" else "Stream"


def public_features():
    reference = (ROOT / "docs" / "api.md").read_text()
    for cls in (ab.Stream, ab.WindowedStream):
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            if f"`{cls.__name__}.{name}(" in reference:
                yield cls.__name__, name, list(inspect.signature(method).parameters.values())[1:]
    for name in collectors.__all__:
        yield "c", name, inspect.signature(getattr(collectors, name)).parameters.values()
    yield from (("s", name, []) for name in strategies.__all__)
    yield from (("ab", name, []) for name in ("tumbling", "sliding", "session"))


@pytest.mark.slow
def test_every_step_collector_and_strategy_is_generated_with_every_argument():
    unused = set()
    for owner, name, parameters in public_features():
        calls = [c for c in generated_calls() if (owner_of(c), c.func.attr) == (owner, name)]
        keywords = {keyword.arg for call in calls for keyword in call.keywords}
        most_arguments = max((len(call.args) for call in calls), default=0)
        unused |= set() if calls else {f"{owner}.{name}"}
        for index, parameter in enumerate(parameters):
            passed = index < most_arguments or parameter.name in keywords
            if not passed and parameter.kind is not parameter.VAR_KEYWORD:
                unused.add(f"{owner}.{name}({parameter.name}=)")
    assert unused == set(NOT_GENERATED), "add an entry to a table in tests/support/pipelines"


def test_the_oracle_never_imports_the_library():
    code = "import sys, pipelines.generating; sys.exit('anabranch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests" / "support", check=True)


def test_a_seed_gives_the_same_script_in_every_process():
    code = "from pipelines import generating as g, scripts as s\n"
    code += "print(s.standalone(g.generate('simulator', 3)), end='')"
    options = {"cwd": ROOT / "tests" / "support", "text": True}
    found = subprocess.check_output([sys.executable, "-c", code], **options)
    assert found == script_text.standalone(generate("simulator", 3))


def first_case(target, is_wanted):
    return next(case for case in drafts(target, 0) if is_wanted(case) and is_fair(case))


def has_step(case, entry):
    return any(step.entry == entry for step in case.steps)


def test_shrinking_leaves_only_what_the_failure_needs():
    def fails(case):
        stops = any(stage.interruption == "stop" for stage in case.stages)
        return has_step(case, "filter") and stops and any(row.event[2] == 7 for row in case.rows)

    large = first_case("simulator", lambda x: fails(x) and len(x.steps) > 2 < len(x.stages))
    small = shrink(large, fails)
    assert [step.entry for step in small.steps] == ["filter"]
    assert (len(small.rows), len(small.stages), small.partitions) == (1, 1, 1)
    assert (small.faults, small.edits) == (False, [])


@pytest.fixture
def wrong_filter(monkeypatch):
    """Stands for a fault of the library: the code of `filter` drops what its meaning keeps."""

    def entry(draw):
        step = honest(draw)
        return step._replace(code=step.code + ".filter(lambda record: key(record) != 'b')")

    honest = STEPS["filter"]
    monkeypatch.setitem(STEPS, "filter", entry)


@pytest.mark.slow
@pytest.mark.usefixtures("wrong_filter")
@pytest.mark.parametrize(
    ("target", "error"), [("inline", "WrongOutputError"), ("simulator", "NoProgressError")]
)
def test_a_failure_is_reported_as_a_small_script_that_fails_alone(
    scripts, monkeypatch, target, error
):
    monkeypatch.setattr("pipelines.driver.Simulated.patience", 2)

    steps = Choice("map", 0, 1), Choice("filter", 0, 2), Choice("peek", 0, 3)
    case = first_case(target, lambda case: sum(row.input == 0 for row in case.rows) > 15)
    case = replace(case, steps=steps, stages=(Stage(),) * len(case.stages), faults=False)
    terminal = Choice("start" if case.is_live else "all_records", 0, 9)
    case = replace(case, source=Choice("files", 1), terminal=terminal)
    with Runner() as runner:
        report = runner.report(case, runner.error_of(case))
    script = report[report.index('"""') : report.rindex("pipelines.driver.")]
    assert script.count("stream = stream.") == 1
    assert len(re.findall(r"\('[a-d]', \d+, \d+\)", script)) <= 2
    imported = set(re.findall(r"(?m)^(?:from|import) ((?:anabranch|pipelines)\S*)", script))
    assert imported == {"anabranch", "anabranch.testing"}
    process = scripts.start(script.replace("= 60, 600,", "= 2, 600,"))
    assert error in process.communicate(timeout=100)[1]


def test_the_script_of_a_case_that_passes_runs_alone(scripts):
    scripts.run(script_text.standalone(first_case("simulator", lambda case: case.edits)))
