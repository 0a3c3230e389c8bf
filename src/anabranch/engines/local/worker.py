"""A worker process of the local engine. It serves one job at a time, and stays for the next."""

import contextlib
import gc
import threading
from collections import deque
from typing import Any, NamedTuple

from anabranch.base.system import logs
from anabranch.base.system.processes import MessagePipe, ProcessEnvironment
from anabranch.engines.local.blocks import BlockWriter, FileBlock
from anabranch.shipping import per_worker
from anabranch.streams.tasks.program import Program

LAST_REQUEST = "last"
"""Its answer says that the worker has finished closing what its last job made."""


class JobSetup(NamedTuple):
    program: Program
    environment: ProcessEnvironment


class Request(NamedTuple):
    setup: JobSetup | None
    """Given with the first task of each job."""
    work: Any
    inputs: list[FileBlock]
    outputs: int
    path: str


class _Answers:
    """The program listens only while it waits for an answer. Until then log lines are kept."""

    def __init__(self, channel: MessagePipe) -> None:
        self._channel, self._lock = channel, threading.RLock()
        self._early: deque[logs.LogLine] = deque(maxlen=1000)
        self._is_awaited = False

    def log(self, line: logs.LogLine) -> None:
        with self._lock:
            (self._channel.send if self._is_awaited else self._early.append)(line)

    def begin(self) -> None:
        with self._lock:
            self._is_awaited = True
            while self._early:
                self._channel.send(self._early.popleft())

    def end(self, answer: object) -> None:
        with self._lock:
            self._is_awaited = False
            self._channel.send(answer)


def serve(incoming: str, outgoing: str) -> None:
    """Answer each request with (report, offsets of each output), or with an OSError."""
    channel = MessagePipe(int(incoming), int(outgoing))
    answers = _Answers(channel)
    logs.forward_to(answers.log)
    gc.freeze()
    program = None
    with contextlib.suppress(EOFError):
        while True:
            request: Any = channel.receive()
            if request is None:  # the job is over: let go of what it captured
                program = None
                per_worker.close_all()
                continue
            if request == LAST_REQUEST:
                channel.send(None)
                continue
            if request.setup:
                request.setup.environment.adopt()
                program = request.setup.program
            assert program is not None
            answers.begin()
            answers.end(_run(program, request))


def _run(program: Program, request: Request) -> object:
    writer = BlockWriter(request.path, request.outputs)
    try:
        with contextlib.closing(writer):
            report = program.run(request.work, [b.frames() for b in request.inputs], writer.emit)
    except OSError as error:
        return error
    return report, writer.offsets
