"""Run a wave of tasks as one Hadoop job. `java/Stage.java` has the other half.

Each task commits one file. They are taken as they appear, so that an error ends the job at once.
"""

import base64
import contextlib
import io
import itertools
import os
import pickle
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

from anabranch.base.errors import EngineError, WorkerLostError
from anabranch.base.sizes import KB, MB
from anabranch.engines.mapreduce.submitter import Submitter, framed, pairs
from anabranch.engines.mapreduce.worker import STUB, TRAILER, read_framed
from anabranch.streams.engine import Done, Session, Task

_LARGEST_IN_CONFIGURATION = 32 * KB
"""A program up to this size travels in the job's configuration, and a larger one as a file."""
_MAPREDUCE = "org.apache.hadoop.mapreduce"
BlockSpan = tuple[int, int, int, int, str]
"""(task, input, start, stop, path)"""


class HadoopBlock(NamedTuple):
    path: str
    start: int
    stop: int


class Split(NamedTuple):
    """A block that is a part of an InputFormat's input, as `Formats.read` takes it."""

    description: bytes


class Jobs:
    """The jobs of one query, with a folder of their own in Hadoop's file system."""

    def __init__(self, hadoop: Submitter, parent: str, settings: Mapping[str, Any]) -> None:
        self._hadoop, self._settings = hadoop, dict(settings)
        self.folder = f"{parent}/{os.urandom(8).hex()}"
        self._numbers = itertools.count(1)
        self._running: list[str] = []
        hadoop.ask("folder", self.folder)

    def new_folder(self) -> str:
        return f"{self.folder}/{next(self._numbers)}"

    def submit(
        self, folder: str, lines: Iterable[list[BlockSpan]], settings: Mapping[str, Any]
    ) -> str:
        """`lines` has the spans of each map task."""
        plan = ["\n".join("\t".join(map(str, span)) for span in spans) for spans in lines]
        self._hadoop.ask("put", f"{folder}/plan", framed(plan))
        ours = {
            "mapreduce.job.jar": self._hadoop.jar,
            "mapreduce.job.inputformat.class": "anabranch.Stage$Plan",
            "mapreduce.job.reduces": 0,
            "anabranch.plan": f"{folder}/plan",
            "anabranch.failures": f"{folder}/failures",
        }
        (job,) = self._hadoop.texts("submit", *pairs(self._settings | ours | dict(settings)))
        self._running.append(job)
        return job

    def is_over(self, job: str, folder: str) -> bool:
        """Raises if it has failed."""
        if job not in self._running:
            return True
        if (outcome := self._hadoop.outcome(job)) is None:
            return False
        self._running.remove(job)
        if outcome[0] == "SUCCEEDED":
            return True
        notes = sorted(self._hadoop.sizes(f"{folder}/failures").items())[-1:]
        reasons = [
            self._hadoop.get(f"{folder}/failures/{n}", 0, size).decode() for n, size in notes
        ]
        raise _failure(job, outcome[0], reasons[0] if reasons else outcome[1])

    def kill(self, job: str) -> None:
        with contextlib.suppress(EngineError):
            while job in self._running:
                self._hadoop.ask("kill", job)
                if self._hadoop.outcome(job):
                    self._running.remove(job)

    def close(self, *, interrupted: bool) -> None:
        """A job whose tasks are all done is left to finish, so that its history is true."""
        with contextlib.suppress(EngineError):
            for job in list(self._running):
                if interrupted:
                    self.kill(job)
                while job in self._running and not self._hadoop.outcome(job):
                    pass
            self._hadoop.ask("delete", self.folder)


class HadoopSession(Session):
    def __init__(
        self, hadoop: Submitter, jobs: Jobs, kit: str, program: bytes, pythons: list[str]
    ) -> None:
        self._hadoop, self._jobs = hadoop, jobs
        cached = {"kit": kit}
        self._settings: dict[str, Any] = {
            "anabranch.python": "\n".join(pythons),
            "anabranch.stub": STUB.replace("VERSION", repr(sys.version_info[:2])),
            "mapreduce.job.outputformat.class": f"{_MAPREDUCE}.lib.output.LazyOutputFormat",
            "mapreduce.output.lazyoutputformat.outputformat": (
                f"{_MAPREDUCE}.lib.output.TextOutputFormat"
            ),
            "mapreduce.fileoutputcommitter.algorithm.version": 2,
            "mapreduce.fileoutputcommitter.marksuccessfuljobs": False,
        }
        if len(program) <= _LARGEST_IN_CONFIGURATION:
            self._settings["anabranch.program"] = base64.b64encode(program)
        else:
            hadoop.ask("put", cached.setdefault("program", f"{jobs.folder}/program"), program)
        uris = {name: quote(path, safe=":/") for name, path in cached.items()}
        if hadoop.is_local:  # its cache links files into the working folder, which is the user's
            self._settings |= {f"anabranch.local.{name}": uri for name, uri in uris.items()}
        else:
            links = (f"{uri}#anabranch-{name}" for name, uri in uris.items())
            self._settings["anabranch.cached"] = ",".join(links)

    def run(self, tasks: Sequence[Task]) -> Generator[Done, None, None]:
        folder = self._jobs.new_folder()
        files: dict[int, tuple[str, int]] = {}  # the path and size of each finished task's output
        given = 0
        job = self._submit(folder, tasks)
        try:
            while given < len(tasks):
                over = self._jobs.is_over(job, folder)
                for name, size in self._hadoop.sizes(f"{folder}/out").items():
                    if name.startswith("attempt_"):
                        files.setdefault(int(name.split("_")[-2]), (f"{folder}/out/{name}", size))
                if over and len(files) < len(tasks):
                    raise EngineError(f"The Hadoop job {job} ended without all of its output.")
                while given in files:
                    given += 1
                    yield self._done(*files[given - 1])
        finally:
            if len(files) < len(tasks):
                self._jobs.kill(job)

    def read(self, block: HadoopBlock) -> Iterator[Any]:
        path, start, stop = block
        while start < stop:
            length = 4 + int.from_bytes(self._hadoop.get(path, start, start + 4))
            data = self._hadoop.get(path, start, min(stop, start + max(length, 4 * MB)))
            file, used = io.BytesIO(data), 0
            with contextlib.suppress(EOFError):
                while True:
                    frame, used = read_framed(file), file.tell()
                    yield pickle.loads(frame)
            start += used

    def close(self, *, interrupted: bool) -> None:
        self._jobs.close(interrupted=interrupted)

    def _submit(self, folder: str, tasks: Sequence[Task]) -> str:
        own, data = f"{folder}/tasks", bytearray()
        by_task: list[list[BlockSpan]] = [[] for _ in tasks]
        by_file: dict[str, list[BlockSpan]] = {}
        for index, task in enumerate(tasks):
            described = pickle.dumps((task.work, len(task.inputs), task.outputs), 5)
            # The description travels as input 0. Like a split, it is written to our own file.
            for number, block in enumerate([Split(described), *task.inputs]):
                if isinstance(block, Split):
                    start = len(data)
                    data += framed(block)[4:]
                    by_task[index].append((index, number, start, len(data), own))
                else:
                    span = index, number, block.start, block.stop, block.path
                    by_file.setdefault(block.path, []).append(span)
        self._hadoop.ask("put", own, bytes(data))
        settings = self._settings | {"mapreduce.output.fileoutputformat.outputdir": f"{folder}/out"}
        if not by_file:
            settings["mapreduce.job.map.class"] = "anabranch.Stage$Running"
            return self._jobs.submit(folder, by_task, settings)
        first, *others = by_file.values()
        settings |= {
            "mapreduce.job.map.class": "anabranch.Stage$Routing",
            "mapreduce.job.partitioner.class": "anabranch.Stage$ByTask",
            "mapreduce.job.reduce.class": "anabranch.Stage$Reducing",
            "mapreduce.job.reduces": len(tasks),
            "mapreduce.map.output.key.class": "org.apache.hadoop.io.BytesWritable",
            "mapreduce.map.output.value.class": "org.apache.hadoop.io.BytesWritable",
        }
        return self._jobs.submit(folder, [[*itertools.chain(*by_task), *first], *others], settings)

    def _done(self, path: str, size: int) -> Done:
        end = size - TRAILER.size
        (length,) = TRAILER.unpack(self._hadoop.get(path, end, size))
        report, ends = pickle.loads(self._hadoop.get(path, end - length, end))
        return Done(report, [HadoopBlock(path, *span) for span in itertools.pairwise(ends)])


def _failure(job: str, state: str, reason: str) -> EngineError:
    if "No Python" in reason:
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        return EngineError(
            f"A task's machine has no Python {version}: {reason.strip().splitlines()[-1]}\n"
            "Install it on every machine, or name it: engines.MapReduce(python=...)."
        )
    if reason.startswith("Python ended"):
        return WorkerLostError(
            f"A task of {job} died on every attempt that Hadoop allows. {reason.strip()}\n"
            "Look for os._exit, a crash in native code or a lack of memory."
        )
    logs = f"\nSee `yarn logs -applicationId {job.replace('job', 'application')}`."
    return EngineError(
        f"The Hadoop job {job} {state.lower()}: {reason.strip()[:2000]}"
        + logs * ("local" not in job)
    )
