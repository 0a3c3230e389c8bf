"""What a table format provides, so that its tables can be written."""

import random
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from anabranch.base import retrying
from anabranch.base.errors import UnavailableError
from anabranch.base.system.locations import Location

R = TypeVar("R")
_PATIENCE, _LEAST_ATTEMPTS = 60.0, 5


class TableLayout(NamedTuple):
    schema: Any
    partition_by: list[str]
    """The columns from which partitions are derived."""


class BatchMark(NamedTuple):
    """For a live job: what the commit notes, and how to tell that it is there already."""

    writer: str
    number: int
    is_noted: Callable[[int | None], bool]
    """Takes the number that the table has for this writer. It raises if that is a wrong one."""


class Writing(NamedTuple):
    """One commit."""

    read: Callable[[Any], Iterator[Any]]
    """Gives the rows, as tables of the schema that it is given. It can be called again."""
    file_size: int
    mark: BatchMark | None = None
    replaces: bool = False


class ConflictError(Exception):
    """Another writer has committed first. Nothing was changed, so it can be tried again."""


def despite_conflicts(table: str, attempt: Callable[[], R]) -> R:
    give_up_at, failures = time.monotonic() + _PATIENCE, 0
    while True:
        try:
            return attempt()
        except ConflictError as conflict:
            failures += 1
            if failures >= _LEAST_ATTEMPTS and time.monotonic() > give_up_at:
                raise UnavailableError(
                    f"Other writers of {table} have committed first, {failures} times in a row "
                    f"({conflict}). Nothing was written."
                ) from None
        time.sleep(random.SystemRandom().uniform(0, retrying.COMMIT.pause(failures)))


class Destination(ABC):
    """A table, which need not exist yet. Each method sees it as it is at that moment."""

    name: str
    """The same for two sinks that write to one table. It has no secrets."""
    secrets: Sequence[str] = ()

    @abstractmethod
    def layout(self) -> TableLayout | None:
        """Give None if there is no table. Refuse one that has a feature that we cannot honour."""

    @abstractmethod
    def create(self, layout: TableLayout) -> None: ...

    @abstractmethod
    def grow(self, schema: Any) -> None:
        """Add the columns and nested fields of this schema that the table lacks."""

    @abstractmethod
    def stored_type(self, kind: Any) -> Any:
        """Give the type of a column for such single values, or None if the format has none."""

    @abstractmethod
    def partition_text(self, value: Any) -> str:
        """Give different texts for different values. Raise `ValueError` for one that is refused."""

    @abstractmethod
    def folder(self) -> Location: ...

    @abstractmethod
    def last_batch(self, writer: str) -> int | None: ...

    @abstractmethod
    def write(self, writing: Writing) -> int:
        """Add the rows, or replace all rows by them. Give the bytes written."""

    def upsert(self, writing: Writing, key: list[str]) -> None:
        """Apply rows that have the columns of `change_rows`."""
        raise NotImplementedError
