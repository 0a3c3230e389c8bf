"""The contract of a batch engine: it runs tasks and moves opaque blocks, and nothing else.

An engine needs `parallelism` and `open`; its session needs `run`, `read` and `close`. On a worker,
a task is one call:

    report = program.run(task.work, inputs, emit)

`inputs` has an iterable of frames for each block in `task.inputs`; they are read in that order,
once. `emit(output, frame)` adds a frame to one of the task's `task.outputs` blocks. Frames, reports
and `task.work` are picklable, and mean nothing to the engine. An error of user code is part of the
report, so `program.run` raises only where a retry might help.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self

from anabranch.base import plugins
from anabranch.base.sizes import MB, parse_size
from anabranch.base.system.locations import Location, PathLike, Reach
from anabranch.streams.plan import EngineChoice
from anabranch.streams.tasks.program import Program

if TYPE_CHECKING:
    # For return types only. A collection gives streams, and streams run on engines.
    from anabranch.streams.collection import Catalog, Collection

Block = Any
"""An engine's handle on one output of one task. It is needed for as long as it is referenced."""


class Task(NamedTuple):
    work: Any
    inputs: Sequence[Block]
    outputs: int


class Done(NamedTuple):
    """The one attempt of a task that counts. Blocks of other attempts must never be seen."""

    report: Any
    blocks: Sequence[Block]


class Offer(NamedTuple):
    """What an engine could do now, roughly, for `engines.Auto` to compare."""

    free_workers: float
    seconds_to_start: float = 0.0
    seconds_per_stage: float = 0.01


class Session(ABC):
    """One job's use of an engine. It is called from one thread."""

    @abstractmethod
    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        """Run the tasks in parallel, and give their results in the order of `tasks`.

        Retry a task whose worker died, a bounded number of times, then raise
        `ab.WorkerLostError`. Closing the generator cancels what is unfinished.
        """

    @abstractmethod
    def read(self, block: Block) -> Iterable[Any]:
        """Bring a block's frames to the client, in the order they were emitted."""

    @abstractmethod
    def close(self, *, interrupted: bool) -> None:
        """Stop all tasks and free all blocks. `interrupted` is true after Ctrl-C."""


class Engine(EngineChoice, ABC):
    """Where stages run.

    `memory` is what a task may hold for grouping, sorting and joining before it spills to disk.
    `storage` is a folder or URL that the workers can reach, for collections and for data on its
    way to another engine.
    """

    name: ClassVar[str]
    capabilities: ClassVar[frozenset[str]] = frozenset()
    """What the conformance suite may demand beyond results: see `anabranch.testing`."""
    in_process: ClassVar[bool] = False
    """Do tasks run in the caller's process? Then nothing is pickled and nothing spills."""
    tasks_per_worker: ClassVar[int] = 4
    """More tasks even out the load; fewer suit an engine that is slow to start one."""

    memory = 256 * MB
    storage: Location | None = None

    def __init__(
        self,
        *,
        memory: int | str | None = None,
        storage: PathLike | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if memory is not None:
            self.memory = parse_size("memory", memory)
        if storage is not None:
            self.storage = Location.of(storage, storage_options)

    @abstractmethod
    def parallelism(self) -> int:
        """Say how many tasks can run at once."""

    @abstractmethod
    def open(self, program: Program) -> Session:
        """Start a job. `program` is picklable and may be large: send it once to each worker."""

    def shares_disk(self) -> bool:
        """Do the workers see the client's files, under the same paths?"""
        return True

    def offer(self) -> Offer:
        """Say what is free, without starting anything."""
        return Offer(self.parallelism())

    def close(self) -> None:
        """Stop what this engine started. It may be used again afterwards."""

    def reaches(self, scope: Reach) -> bool:
        if scope == "process":
            return self.in_process
        return scope == "anywhere" or self.shares_disk()

    def catalog(self, *, named: bool) -> "Catalog":
        """Give the place where this engine keeps such collections. By default they are files."""
        catalog: Catalog = plugins.catalogs.load("files")(self)
        return catalog

    def collection(self, name: str) -> "Collection[Any]":
        """Find a collection that `persist(name)` made, in this process or an earlier one."""
        return self.catalog(named=True).find(name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __str__(self) -> str:
        return self.name


class Situation(NamedTuple):
    """A stage that is about to be placed."""

    size: int
    """A rough figure for its input's bytes; 0 if unknown."""
    route: Callable[[Engine], Literal["none", "storage", "client"]]
    """By what way its input would have to move, to get to an engine."""


class Chooser(EngineChoice, ABC):
    """Given to `with_engine` in place of an engine, it picks one for each stage."""

    @abstractmethod
    def choose(self, situation: Situation) -> tuple[Engine, str]:
        """Give the engine, and the reason for `explain()`."""
