"""Run cases, and report a failure as a small script."""

import contextlib
import os
import re
import tempfile
import traceback
from unittest import mock

from anabranch import engines
from pipelines import scripts
from pipelines.cases import BATCH_ENGINES
from pipelines.generating import generate
from pipelines.shrinking import shrink

_HELPERS = "from pipelines.functions import *\nfrom pipelines.driver import *\n"


def seeds(usual, share=1.0):
    """`PIPELINES=2000` asks for more seeds, of which a slow target takes its `share`."""
    first, asked = int(os.environ.get("PIPELINES_FIRST", "0")), os.environ.get("PIPELINES")
    return range(first, first + (max(1, round(int(asked) * share)) if asked else usual))


class Runner(contextlib.ExitStack):
    """It keeps each batch engine that it has started, until it is closed."""

    def __init__(self):
        super().__init__()
        self._engines = {}

    def check(self, target, seeds):
        for seed in seeds:
            self.check_case(generate(target, seed))

    def check_case(self, case):
        if (error := self.error_of(case)) is not None:
            raise AssertionError(self.report(case, error)) from error

    def error_of(self, case):
        code = compile(scripts.IMPORTS + _HELPERS + scripts.body(case), "<pipeline>", "exec")
        names = {"__name__": "__main__", "engine": self._engine(case.target)}
        setting = mock.patch.dict(os.environ, ANABRANCH_COLUMNS=case.columns)
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), setting:
            try:
                exec(code, names)
            except Exception as error:
                return error
        return None

    def shrunk(self, case, error):
        """Give a smaller case that fails in the same way, and its error."""
        errors = {case: error}

        def fails(other):
            if other not in errors:
                errors[other] = self.error_of(other)
            return errors[other] is not None and kind_of(errors[other]) == kind_of(error)

        small = shrink(case, fails)
        return small, errors[small]

    def report(self, case, error):
        small, error = self.shrunk(case, error)
        return (
            f"Seed {case.seed} fails on {case.target}. To run it alone, set PIPELINES=1 "
            f"PIPELINES_FIRST={case.seed}. This smaller script fails too:\n\n"
            f"{scripts.standalone(small)}\n{''.join(traceback.format_exception_only(error))}"
        )

    def _engine(self, target):
        if target in BATCH_ENGINES and target not in self._engines:
            engine = eval(BATCH_ENGINES[target], {"engines": engines})
            self._engines[target] = self.enter_context(engine)
        return self._engines.get(target)


def kind_of(error):
    """What two failures with one cause have in common: the type, and the first plain words."""
    words = re.findall(r"(?<!\S)[A-Za-z]+(?!\S)", str(error).partition("\n")[0].partition("[")[0])
    return " ".join([type(error).__name__, *words[:3]])
