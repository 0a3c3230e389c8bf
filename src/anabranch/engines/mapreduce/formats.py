"""A sink through a Hadoop OutputFormat. Tasks leave their pairs in files, and a job writes them."""

import os
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.base.errors import OutputExistsError, UsageError, WriteError
from anabranch.base.system.locations import Location, PathLike, Reach
from anabranch.connectors.sink import Sink, Writer
from anabranch.engines.mapreduce.session import Jobs
from anabranch.engines.mapreduce.submitter import Submitter

_BITS = {"IntWritable": 32, "LongWritable": 64}
_TYPES: dict[str, Any] = {
    "Text": str,
    "BytesWritable": bytes,
    "BooleanWritable": bool,
    "LongWritable": int,
    "DoubleWritable": float | int,
    "NullWritable": type(None),
    "IntWritable": int,
    "FloatWritable": float | int,
}


def class_name(name: str, package: str) -> str:
    return name if "." in name else f"org.apache.hadoop.mapreduce.lib.{package}.{name}"


def hadoop_path(path: PathLike) -> str:
    location = Location.of(path)
    return f"file:{location.path}" if location.is_local else location.path


class HadoopAccess(NamedTuple):
    """What the sink needs of its engine. Hadoop's client is started by the first call."""

    submitter: Callable[[], Submitter]
    scratch: Callable[[], str]
    new_jobs: Callable[[], Jobs]


class FormatSink(Sink[tuple[Any, Any]]):
    def __init__(
        self,
        hadoop: HadoopAccess,
        path: PathLike | None,
        format: str,
        classes: tuple[str, str],
        settings: Mapping[str, Any],
    ) -> None:
        if unknown := set(classes) - _TYPES.keys():
            raise UsageError(f"key and value are each one of {', '.join(_TYPES)}, not {unknown}.")
        self._hadoop, self._classes = hadoop, classes
        self._path = None if path is None else hadoop_path(path)
        self._settings = {
            "mapreduce.job.map.class": "anabranch.Formats$Writing",
            "mapreduce.job.outputformat.class": class_name(format, "output"),
            "mapreduce.job.output.key.class": f"org.apache.hadoop.io.{classes[0]}",
            "mapreduce.job.output.value.class": f"org.apache.hadoop.io.{classes[1]}",
            **({"mapreduce.output.fileoutputformat.outputdir": self._path} if path else {}),
            **settings,
        }
        self._jobs: dict[Location, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_classes": self._classes}

    def __str__(self) -> str:
        return "output_format"

    @property
    def scope(self) -> Reach:
        return "machine" if self._hadoop.scratch().startswith("file:") else "anywhere"

    def begin(self) -> Location:
        if self._path:
            parent, _, name = self._path.rstrip("/").rpartition("/")
            if name in self._hadoop.submitter().sizes(f"{parent}/"):
                raise OutputExistsError(f"{self._path} exists, and Hadoop replaces no output.")
        jobs = self._hadoop.new_jobs()
        self._jobs[ticket := Location(jobs.folder.removeprefix("file:"))] = jobs
        return ticket

    def writer(self, ticket: Location) -> Writer[tuple[Any, Any]]:
        return _Pairs(ticket / os.urandom(8).hex(), list(map(_encoder, self._classes)))

    def commit(self, ticket: Location, receipts: list[tuple[str, int]]) -> None:
        jobs = self._jobs[ticket]
        folder = jobs.new_folder()
        spans = [[(0, 0, 0, size, f"{jobs.folder}/{name}")] for name, size in receipts]
        job = jobs.submit(folder, spans or [[(0, 0, 0, 0, f"{folder}/plan")]], self._settings)
        try:
            while not jobs.is_over(job, folder):
                pass
        finally:
            jobs.kill(job)

    def end(self, ticket: Location) -> None:
        self._jobs.pop(ticket).close(interrupted=False)


class _Pairs(Writer[tuple[Any, Any]]):
    def __init__(self, location: Location, encoders: list[Callable[[Any], bytes]]) -> None:
        self._name, self._file, self._size = location.name, location.open("wb"), 0
        self._key, self._value = encoders

    def write(self, records: Sequence[tuple[Any, Any]]) -> None:
        for record in records:
            if not isinstance(record, tuple | list) or len(record) != 2:
                raise WriteError(f"An OutputFormat takes (key, value) pairs, not {record!r:.100}.")
        data = b"".join([self._key(key) + self._value(value) for key, value in records])
        self._file.write(data)
        self._size += len(data)

    def close(self) -> tuple[str, int]:
        self._file.close()
        return self._name, self._size

    def abandon(self) -> None:
        self._file.close()


def _encoder(name: str) -> Callable[[Any], bytes]:
    kind, bits = _TYPES[name], _BITS.get(name)

    def encode(value: Any) -> bytes:
        if not isinstance(value, kind) or (bits and not -(1 << bits - 1) <= value < 1 << bits - 1):
            raise WriteError(f"{value!r:.100} is no {name}. Convert it, or set key= and value=.")
        if kind == float | int:
            value = repr(float(value)).replace("inf", "Infinity").replace("nan", "NaN")
        data = value if kind is bytes else str(int(value) if bits else value).encode()
        return struct.pack(">i", len(data)) + data

    return encode
