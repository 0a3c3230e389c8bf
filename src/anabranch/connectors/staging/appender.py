"""Stage a live job's batches, and publish them together, exactly once.

Each batch becomes a hidden file beside the output. Publishing shows a run of them, notes the number
of the last one in the output, and then removes the files. A repeat after a crash finds that number.
"""

import contextlib
import os
import pickle
import time
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from anabranch.base import stored
from anabranch.base.errors import WriteError
from anabranch.base.system.locations import Location
from anabranch.connectors.blaming import pickled_records, writing_committed_records
from anabranch.connectors.holding import Held, HoldingAppender
from anabranch.connectors.staging.attempts import Staged
from anabranch.connectors.staging.rolling import Rolling

_LARGEST_PARTITIONS = 100
"""The position keeps the sizes of this many."""
_FULL = 0.9
"""Publishing at this share of `roll_size` leaves no small remainder for a second file."""
_AT_ONCE = 8
"""An object store answers slowly, so this many files are read or removed together."""


class StagedBatches(NamedTuple):
    """What a writer has staged."""

    writer: int
    name: str
    """Random, and so different in every store."""
    published: int | None = None
    """The number of the last batch that it has published."""
    shrinking: float = 1.0
    """The bytes written for each byte staged, when it last published."""
    took: float = 0.0
    """The seconds that it took to publish, the last time."""
    numbers: range = range(0)
    """The batches that are staged and not yet published."""
    size: int = 0
    """Their bytes."""
    largest: tuple[tuple[str, int], ...] = ()
    """Their largest partitions, each with its bytes."""
    summary: Any = None
    """The `Staged.summary` of the last of them."""


class StagingAppender(HoldingAppender):
    """A subclass says how records are checked, staged and shown."""

    def __init__(self, shown: str, rolling: Rolling) -> None:
        self._shown, self._rolling = shown, rolling
        self._checked: set[str] = set()
        """The writers for which this process has compared the output with the store."""

    @abstractmethod
    def prepare(self, records: Sequence[Any], memo: Any) -> tuple[Any, Any]:
        """In the turn: check the records. Give what the store keeps of them, and the next memo."""

    @abstractmethod
    def each_record(self, prepared: Any) -> Iterator[tuple[Any, Any]]:
        """Give, for each record, what `prepare` gives for it alone, and the record to divert."""

    @abstractmethod
    def stage(self, writer: int, prepared: list[Any], summary: Any) -> Staged:
        """Encode a batch. Raise `BadRecordError` now for whatever the output would refuse later.

        Empty `data` means that the output does not exist yet, and these records do not create it.
        """

    @abstractmethod
    def staging_folder(self) -> Location: ...

    @abstractmethod
    def last_published(self, batches: StagedBatches) -> int | None:
        """Give the number that `show` last noted in the output for this writer."""

    @abstractmethod
    def show(self, batches: StagedBatches, read: Callable[[], Iterator[bytes]]) -> int:
        """Publish what `read` gives, and note the last batch's number. Give the bytes written."""

    @abstractmethod
    def naming_errors(self) -> contextlib.AbstractContextManager[None]: ...

    def encode(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        name, own = memo or (os.urandom(12).hex(), None)
        prepared, own = self.prepare(records, own)
        return pickled_records((name, prepared), self._shown), (name, own)

    def split(self, piece: bytes) -> list[tuple[bytes, Any]]:
        name, prepared = pickle.loads(piece)
        return [(stored.dumps((name, one)), record) for one, record in self.each_record(prepared)]

    def append(self, writer: int, number: int, pieces: list[bytes], position: Held | None) -> Held:
        names, prepared = zip(*map(pickle.loads, pieces), strict=True)
        name = names[0]
        batches: StagedBatches = position.details if position else StagedBatches(writer, name)
        first = batches.numbers.start if batches.numbers else number
        batches = batches._replace(numbers=range(first, number + 1))
        with self.naming_errors():
            if name not in self._checked:
                self._check_output(batches, self.last_published(batches))
                self._checked.add(name)
            with writing_committed_records():
                data, sizes, summary = self.stage(writer, list(prepared), batches.summary)
            if not data:
                return position or Held(None, StagedBatches(writer, name))
            put(self.staging_folder() / f"{name}-{number}", data)
        largest = (Counter(dict(batches.largest)) + Counter(sizes)).most_common(_LARGEST_PARTITIONS)
        size = batches.size + sum(sizes.values())
        is_full = largest and largest[0][1] * batches.shrinking >= _FULL * self._rolling.size
        seconds = 0.0 if is_full else self._rolling.seconds_to_wait(batches.took)
        return Held(seconds, batches._replace(size=size, largest=tuple(largest), summary=summary))

    def publish(self, writer: int, position: Held) -> Held:
        batches: StagedBatches = position.details
        last, shrinking, start = batches.numbers[-1], batches.shrinking, time.monotonic()
        with self.naming_errors():
            if not self.is_published(batches, self.last_published(batches)):
                written = self.show(batches, lambda: self._read(batches))
                shrinking = written / batches.size if written and batches.size else shrinking
            self._remove(batches)
        took = time.monotonic() - start
        return Held(None, StagedBatches(writer, batches.name, last, shrinking, took))

    def is_published(self, batches: StagedBatches, noted: int | None) -> bool:
        """Does the output have these batches already? `noted` is what `last_published` gave.

        A host may have published them just before it crashed, or after it was replaced.
        """
        if noted == batches.numbers[-1]:
            return True
        self._check_output(batches, noted)
        return False

    def _check_output(self, batches: StagedBatches, noted: int | None) -> None:
        if noted is not None and noted >= batches.numbers.start:
            raise WriteError(
                f"{self._shown} has taken more from this job than the store knows of, at batch "
                f"{noted:,}. Nothing was written.\nThe store is an older copy. Put back the newer "
                "one, or give the sink a new name and accept the repeats."
            )
        if batches.published is not None and noted != batches.published:
            raise WriteError(
                f"{self._shown} has lost commits: it does not know of this job's batch "
                f"{batches.published:,}. Nothing more was written.\nIt may have been deleted, or "
                "restored from a backup. Put back its newer data, or give the sink a new name to "
                "go on without the lost records."
            )

    def _read(self, batches: StagedBatches) -> Iterator[bytes]:
        folder, waiting = self.staging_folder(), deque[Future[bytes]]()
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            for number in batches.numbers:
                waiting.append(pool.submit(self._get, folder / f"{batches.name}-{number}"))
                if len(waiting) >= (1 if folder.is_local else _AT_ONCE):
                    yield waiting.popleft().result()
            yield from (future.result() for future in waiting)

    def _get(self, file: Location) -> bytes:
        try:
            with file.open() as opened:
                return opened.read()
        except FileNotFoundError:
            raise WriteError(
                f"{file} is gone. It held records that this job had yet to publish.\nPut it back, "
                "or give the sink a new name to go on without them."
            ) from None

    def _remove(self, batches: StagedBatches) -> None:
        """This includes what a crash, or a host that was replaced, left of earlier batches."""
        folder, files = self.staging_folder(), []
        for name in folder.children():
            owner, _, number = name.partition(".")[0].partition("-")
            if owner == batches.name and int(number) < batches.numbers.stop:
                files.append(folder / name)
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            list(pool.map(Location.remove, files))


def put(file: Location, data: bytes) -> None:
    """Write a small file durably, so that it appears whole."""
    if not file.is_local:
        system, path = file.filesystem()
        file.parent.make_folder()
        system.pipe_file(path, data)
        return
    if not file.parent.exists():
        file.parent.make_folder()
        file.parent.parent.sync()
    draft = file.parent / f"{file.name}.{os.urandom(4).hex()}"
    with draft.open("wb") as opened:
        opened.write(data)
    draft.sync()
    draft.move_to(file)
    file.parent.sync()
