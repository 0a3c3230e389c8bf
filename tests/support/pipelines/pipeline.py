"""Turn a case into its pipeline: the code of each step, and what plain Python expects of it."""

from dataclasses import dataclass

from pipelines import inputs, nodes, steps, terminals, timed_steps  # noqa: F401 (they fill tables)
from pipelines.building import INPUTS, NODES, STEPS, TERMINALS, Draw, Parts, Step
from pipelines.cases import Case
from pipelines.oracle import World

MOST_RECORDS = 400
"""Joins in a row multiply their records, and a large case is only slow."""


class TooLargeError(Exception):
    pass


@dataclass
class Pipeline:
    case: Case
    steps: list[Step]
    """From the input to the terminal."""
    parts: Parts

    @property
    def code(self):
        return "\n".join(step.code for step in self.steps)

    def expected(self, stage=None):
        """Give each output's records that are due after that stage, or else at the end."""
        flow = world = World(stage)
        for step in self.steps:
            flow = step.meaning(flow)
            if flow is not None and len(flow.items) > MOST_RECORDS:
                raise TooLargeError
        self.parts.notes |= world.notes
        return {name: world.outputs[name] for name in self.parts.outputs}


def table_of_steps(target):
    return NODES if target == "workflow" else STEPS


def build(case):
    """Give the pipeline, or None if some step cannot stand where it does."""
    endless = case.is_live and case.source.seed % 4 != 0
    shape = inputs.wanted(endless=endless, live=case.is_live)
    choices = [(INPUTS, case.source), *((table_of_steps(case.target), x) for x in case.steps)]
    choices += [(TERMINALS, case.terminal)] if case.terminal else []
    pipeline = Pipeline(case, [], Parts(notes={case.target}))
    for table, choice in choices:
        draw = Draw(case, pipeline.parts, shape, choice.seed, choice.number)
        if (step := draw.attempt(table[choice.entry])) is None:
            return None
        pipeline.steps.append(step)
        shape = step.shape
    return pipeline
