"""What a table format provides, so that its tables can be read and followed."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from anabranch.columns.functions.skipping import Between, Exactly
from anabranch.connectors.column_reader import Wanted

Version = Any
"""Plain data that names a state of the table, or None for one that has had no commit."""


class Request(NamedTuple):
    """What to read of a file."""

    columns: list[str]
    """Those that a record has."""
    wanted: Wanted
    share: int
    shares: int
    for_kernels: bool
    """Whether the batches go on as columns, so that text may come as dictionaries."""


class DataFile(ABC):
    """One file of a version of the table. It is pickled to the worker that reads it."""

    name: str
    partition_name: str
    """Empty if the table has no partitions."""
    size: int
    schema: Any
    """The table's, in Arrow."""
    facts: Mapping[str, Between | Exactly]
    """What the table's log says of the values in the file."""
    can_be_shared = False
    """Whether `read` takes a share other than the whole."""

    @abstractmethod
    def read(self, request: Request) -> Iterator[tuple[int, int, Any]]:
        """Give record batches with at least the wanted columns.

        Each item is the index in the file of the share's first row, that of the batch's first
        row, and the batch.
        """


class Commit(NamedTuple):
    name: str
    """Such as "version 7"."""
    added: list[DataFile]
    """Without the files that only rearrange older rows."""
    removes_rows: bool


class History(ABC):
    """An open table."""

    identity: str
    """It differs between a table and one that is made anew in its place."""
    version: Version
    """The newest, or the one that the reader has asked for."""
    schema: Any

    @abstractmethod
    def files_at(self, version: Version) -> list[DataFile]:
        """Give the oldest first. A stored position counts on the same order each time."""

    @abstractmethod
    def version_after(self, version: Version) -> Version:
        """Look for the next commit, in the table as it is now. After None comes the newest."""

    @abstractmethod
    def commit(self, version: Version) -> Commit: ...
