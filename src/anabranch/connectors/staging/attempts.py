"""Stage a batch job's records. Each attempt of a task writes one file, which the commit reads."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from anabranch.base.system.locations import Location
from anabranch.base.system.scratch import Scratch
from anabranch.connectors.sink import Writer

NamingErrors = Callable[[], contextlib.AbstractContextManager[None]]
_scratches: dict[Location, Scratch] = {}
"""The scratch of each write in progress. It stays here because a sink is pickled to workers."""


class Staged(NamedTuple):
    """Some records, ready to be staged."""

    data: bytes
    sizes: dict[str, int]
    """The bytes of each partition."""
    summary: Any
    """What publishing must know before it starts, such as the types, of these and earlier ones."""


class Receipt(NamedTuple):
    file: Location
    summary: Any
    """None if all the attempt's records were diverted."""


def claim_folder(folder: Location) -> None:
    """Make a folder that is removed by `remove_folder`, or when this process dies."""
    scratch = _scratches[folder] = Scratch()
    scratch.claim(folder)
    try:
        folder.make_folder()
    except OSError:
        remove_folder(folder)
        raise


def remove_folder(folder: Location) -> None:
    _scratches.pop(folder).close()


class StagingWriter(Writer[Any]):
    def __init__(
        self,
        folder: Location,
        stage: Callable[[Sequence[Any], Any], Staged],
        naming_errors: NamingErrors,
    ) -> None:
        self._location = folder / f"attempt-{os.urandom(8).hex()}"
        self._stage, self._naming_errors = stage, naming_errors
        self._summary: Any = None
        with naming_errors():
            self._file = self._location.open("wb")

    def write(self, records: Sequence[Any]) -> None:
        data, _, self._summary = self._stage(records, self._summary)
        with self._naming_errors():
            self._file.write(len(data).to_bytes(8))
            self._file.write(data)

    def close(self) -> Receipt:
        with self._naming_errors():
            self._file.close()
        return Receipt(self._location, self._summary)

    def abandon(self) -> None:
        with contextlib.suppress(OSError):
            self._file.close()


def staged_data(receipts: Iterable[Receipt]) -> Iterator[bytes]:
    for receipt in receipts:
        with receipt.file.open() as file:
            while length := file.read(8):
                yield file.read(int.from_bytes(length))
