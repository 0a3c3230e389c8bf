"""A case is plain data, so that it can be made smaller piece by piece."""

from dataclasses import dataclass
from typing import NamedTuple

DISORDER = 6
"""An input record is at most this far behind the newest before it."""
KEYS = "abcd"

BATCH_ENGINES = {
    "inline": "engines.Inline()",
    "local": 'engines.Local(workers=2, memory="1MB")',
    "dask": "engines.Dask(workers=2)",
    "ray": "engines.Ray(workers=2)",
    "spark": "engines.Spark(workers=2)",
    "mapreduce": "engines.MapReduce(workers=2)",
}
LIVE_TARGETS = ("simulator", "workflow", "processes")
"""A stream in the simulator, a workflow in the simulator, and a stream on real hosts."""


class Choice(NamedTuple):
    """An entry of a table, and the seed from which it draws its arguments."""

    entry: str
    seed: int
    number: int = 0
    """It names the step's node, input and outputs, and stays when other steps are removed."""


class Row(NamedTuple):
    input: int
    stage: int
    slot: int
    """It decides the partition, unless the key does."""
    event: tuple[str, int, int]


class Edit(NamedTuple):
    name: str
    seed: int
    undone: bool
    """If so, the job starts with the edit and loses it."""


@dataclass(frozen=True)
class Stage:
    """Records are fed, `pause` seconds pass, the job is interrupted, and what is due must come."""

    pause: float = 0
    interruption: str | None = None
    """"crash" or "scale"; or "stop" or "restart", after which the job starts with `edits`."""
    hosts: int = 1
    edits: tuple[Edit, ...] = ()
    rescales: tuple[int, ...] = ()
    """A seed for each step that is given other workers while the records are on their way."""


@dataclass(frozen=True)
class Case:
    target: str
    seed: int
    source: Choice
    steps: tuple[Choice, ...]
    terminal: Choice | None
    rows: tuple[Row, ...]
    partitions: int
    """The most that an input has."""
    stages: tuple[Stage, ...] = (Stage(),)
    faults: bool = False
    hosts: int = 1
    readers: int | None = None
    gains_follow: bool = False
    """Whether the job first runs to the end of the first stage, and only then follows its input."""
    memory: int | None = None

    @property
    def columns(self):
        """The value of ANABRANCH_COLUMNS."""
        return "always" if self.seed % 3 else "0"

    @property
    def is_live(self):
        return self.target in LIVE_TARGETS

    @property
    def edits(self):
        return [edit for stage in self.stages for edit in stage.edits]
