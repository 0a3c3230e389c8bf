"""The engine that runs in the calling thread. It is also the smallest example of an engine."""

from collections.abc import Generator, Sequence
from typing import Any

from anabranch.streams.engine import Done, Engine, Offer, Session, Task
from anabranch.streams.tasks.program import Program


class Inline(Engine):
    """Runs one task at a time in the calling thread and pickles nothing. For tiny jobs and pdb."""

    name = "inline"
    in_process = True

    def parallelism(self) -> int:
        return 1

    def offer(self) -> Offer:
        return Offer(1, 0, 0)

    def open(self, program: Program) -> Session:
        return _InlineSession(program)


class _InlineSession(Session):
    def __init__(self, program: Program) -> None:
        self._program = program

    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        for task in tasks:
            yield self._run(task)

    def _run(self, task: Task) -> Done:
        blocks: list[list[Any]] = [[] for _ in range(task.outputs)]
        report = self._program.run(
            task.work, task.inputs, lambda to, frame: blocks[to].append(frame)
        )
        return Done(report, blocks)

    def read(self, block: list[Any]) -> list[Any]:
        return block

    def close(self, *, interrupted: bool) -> None:
        """Nothing runs between calls, and the blocks are plain lists."""
