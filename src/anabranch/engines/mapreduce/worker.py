"""What runs in a task's Python process.

It reads its description and its inputs' frames, each after the number of its input. It writes one
file: each output's frames, then a pickle of its report and their offsets, then that one's length.
"""

import pickle
import struct
from collections.abc import Iterator
from typing import IO

from anabranch.engines.remote.blocks import SortedInputs, run_task
from anabranch.streams.tasks.program import Program

TRAILER = struct.Struct(">q")
_COUNT = struct.Struct(">i")

STUB = """
import os, pickle, sys, types, zlib
if sys.version_info[:2] != VERSION:
    sys.exit("No Python of that version: %s is %s" % (sys.executable, sys.version.split()[0]))
incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
bootstrap = sys.modules["_anabranch_bootstrap"] = types.ModuleType("_anabranch_bootstrap")
read = lambda: incoming.read(int.from_bytes(incoming.read(4), "big"))
while True:
    kit, program = read(), read()
    if not program:
        break
    (source, modules), (job, setting, program) = pickle.loads(kit), pickle.loads(program)
    if not hasattr(bootstrap, "call"):
        exec(compile(source, "<anabranch bootstrap>", "exec"), vars(bootstrap))
    data = pickle.dumps(("hadoop", modules, setting, program))
    bootstrap.call(job, data, "anabranch.engines.mapreduce.worker:task", incoming, outgoing)
"""
"""Runs on machines that may have nothing but Python."""


def read_count(file: IO[bytes]) -> int:
    if len(data := file.read(4)) < 4:
        raise EOFError
    return int(_COUNT.unpack(data)[0])


def read_framed(file: IO[bytes]) -> bytes:
    if len(data := file.read(size := read_count(file))) < size:
        raise EOFError
    return data


def _received(incoming: IO[bytes]) -> Iterator[tuple[int, bytes]]:
    while (number := read_count(incoming)) >= 0:
        yield number, read_framed(incoming)


def task(program: Program, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
    inputs = SortedInputs(_received(incoming))
    [(work, count, outputs)] = inputs[0]
    report, blocks = run_task(program, work, outputs, [inputs[n + 1] for n in range(count)])
    inputs.skip_rest()  # Java reads the answer only once it has written all of the input
    ends = [0]
    for frames in blocks:
        ends.append(ends[-1])
        for frame in frames:
            ends[-1] += _send(outgoing, _COUNT.pack(len(frame))) + _send(outgoing, frame)
    _send(outgoing, TRAILER.pack(_send(outgoing, pickle.dumps((report, ends), 5))))
    _send(outgoing, b"")
    outgoing.flush()


def _send(outgoing: IO[bytes], data: bytes) -> int:
    outgoing.write(_COUNT.pack(len(data)))
    return outgoing.write(data)
