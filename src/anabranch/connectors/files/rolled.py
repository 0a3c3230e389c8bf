"""Turn staged records into the files of a folder, by partition and of a limited size."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from io import BytesIO
from itertools import chain, count
from typing import IO, Any, NamedTuple

import msgspec

from anabranch.base.chunks import cut_evenly
from anabranch.connectors.files.partitioning import Partitioning
from anabranch.connectors.files.parts import FileOutput, Part
from anabranch.connectors.staging.attempts import Staged
from anabranch.connectors.staging.regrouping import Piece, regrouped
from anabranch.connectors.staging.rolling import Rolling

_PIECES_IN_A_FILE = 16
"""A file ends at the edge of a piece, so it may be this fraction larger than `roll_size`."""


class NextFile(NamedTuple):
    folder: str
    """Below the output. It is empty without partitions."""
    folder_number: int
    number: int
    """Within its folder."""
    write: Callable[[IO[bytes]], object]
    """It must be called before the next file is asked for."""


class RolledFormat(ABC):
    def __init__(self, partitioning: Partitioning | None, rolling: Rolling) -> None:
        self.partitioning, self.rolling = partitioning, rolling

    def folders(self, records: Sequence[Any]) -> list[str] | None:
        return self.partitioning.folders(records) if self.partitioning else None

    def stage_records(self, records: Sequence[Any], summary: Any) -> Staged:
        return self.stage(records, self.folders(records), summary)

    @abstractmethod
    def stage(self, records: Sequence[Any], folders: list[str] | None, summary: Any) -> Staged: ...

    @abstractmethod
    def shape(self, summaries: list[Any]) -> Any:
        """Give what all the files will have in common, such as their columns."""

    @abstractmethod
    def files(self, staged: Iterable[bytes], shape: Any) -> Iterator[NextFile]:
        """The same data and shape always give the same files."""


def files_of(
    partitions: Iterable[tuple[str, Iterator[Any]]],
    write: Callable[[Iterator[Any], IO[bytes]], Any],
) -> Iterator[NextFile]:
    """`write` takes as many of a partition's pieces as fit in one file, and leaves the others."""
    for folder_number, (folder, pieces) in enumerate(partitions):
        for number, first in zip(count(), pieces):
            yield NextFile(folder, folder_number, number, partial(write, chain([first], pieces)))


class _InMemory(NamedTuple):
    data: bytes

    def open(self) -> IO[bytes]:
        return BytesIO(self.data)


class RolledLines(RolledFormat):
    """For text, JSON Lines and CSV. A staged piece is a small file of the format."""

    def __init__(
        self, sink: FileOutput[Any], partitioning: Partitioning | None, rolling: Rolling
    ) -> None:
        super().__init__(partitioning, rolling)
        self._sink = sink

    def stage(self, records: Sequence[Any], folders: list[str] | None, summary: Any) -> Staged:
        by_folder: dict[str, list[Any]] = defaultdict(list)
        for folder, record in zip(folders or [""] * len(records), records, strict=True):
            by_folder[folder].append(self._as_written(record))
        pieces = [(f, *piece) for f, own in by_folder.items() for piece in self._encoded(own)]
        sizes = dict.fromkeys(by_folder, 0)
        for folder, data, _ in pieces:
            sizes[folder] += len(data)
        shapes = self._sink.distinct_shapes([*(summary or ()), *(shape for *_, shape in pieces)])
        return Staged(msgspec.msgpack.encode(pieces), sizes, shapes)

    def _as_written(self, record: Any) -> Any:
        if self.partitioning and self._sink.writes_fields:
            return self.partitioning.without_fields(record)
        return record

    def _encoded(self, records: list[Any]) -> Iterator[Piece]:
        writer = self._sink.part_writer(file := BytesIO())
        writer.write(records)
        shape = writer.finish()
        parts = min(len(records), -(-file.tell() * _PIECES_IN_A_FILE // self.rolling.size))
        if parts < 2:
            yield file.getvalue(), tuple(shape) if isinstance(shape, tuple) else shape
            return
        for run in cut_evenly(len(records), parts):
            yield from self._encoded(records[run.start : run.stop])

    def shape(self, summaries: list[Any]) -> Any:
        return self._sink.common_shape(list(map(self._sink.shape_from, chain(*summaries))))

    def files(self, staged: Iterable[bytes], shape: Any) -> Iterator[NextFile]:
        pieces = (piece for data in staged for piece in msgspec.msgpack.decode(data))
        partitions = regrouped((folder, (data, own)) for folder, data, own in pieces)
        return files_of(partitions, partial(self._write, shape))

    def _write(self, shape: Any, pieces: Iterator[Piece], file: IO[bytes]) -> None:
        def parts() -> Iterator[Part]:
            for data, own in pieces:
                yield Part(_InMemory(data), self._sink.shape_from(own))
                if file.tell() >= self.rolling.size:
                    return

        self._sink.join(parts(), shape, file)
