"""The suite as one class to inherit from."""

from collections.abc import Iterator

import pytest

from anabranch.engines import Engine
from anabranch.testing.engine.collecting import CollectorTests
from anabranch.testing.engine.errors import ErrorTests
from anabranch.testing.engine.event_time import EventTimeTests
from anabranch.testing.engine.faults import FaultTests
from anabranch.testing.engine.pipelines import RandomPipelineTests
from anabranch.testing.engine.steps import StepTests
from anabranch.testing.engine.storage import StorageTests


class EngineSuite(
    StepTests,
    CollectorTests,
    EventTimeTests,
    StorageTests,
    ErrorTests,
    RandomPipelineTests,
    FaultTests,
):
    """Every engine must pass the result tests. Others apply to the `capabilities` it declares:

    processes   user functions run outside the client's process
    retries     a task is run again when its worker dies
    spills      grouping, sorting and joining keep to `memory`
    cancels     a job that has its answer, or has failed, stops its running tasks

    The workers must share the client's disk, where the tests keep their files.
    """

    def make_engine(self) -> Engine:
        raise NotImplementedError("Define make_engine(self) in your subclass of EngineSuite.")

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls) -> Iterator[Engine]:
        with cls().make_engine() as engine:
            yield engine
