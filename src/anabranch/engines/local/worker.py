"""A worker process of the local engine. It serves one job at a time, and stays for the next."""

import contextlib
import gc
from typing import Any, NamedTuple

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


def serve(incoming: str, outgoing: str) -> None:
    """Answer each request with (report, offsets of each output), or with an OSError."""
    channel = MessagePipe(int(incoming), int(outgoing))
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
            channel.send(_run(program, request))


def _run(program: Program, request: Request) -> object:
    writer = BlockWriter(request.path, request.outputs)
    try:
        with contextlib.closing(writer):
            report = program.run(request.work, [b.frames() for b in request.inputs], writer.emit)
    except OSError as error:
        return error
    return report, writer.offsets
