"""What the store needs from a database, and the checksum that ends each of its blobs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from xxhash import xxh3_64_digest

from anabranch.base.errors import DamagedStoreError

_CHECKSUM = 8


class Cursor(Protocol):
    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Any: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


Fill = Callable[[Cursor], None]
"""Writes a transaction's statements."""


class Database(Protocol):
    """One connection, for one thread at a time. Every failure is a `StoreError`."""

    format: int
    """The store's format when this connection was made."""

    def raise_format(self, sql: Cursor, format: int) -> None:
        """In a transaction: add what this format has and the one before had not."""

    def allow_shrinking(self) -> None:
        """For the owner, before any host starts. It may rewrite the store, once."""

    def shrink(self, least: int) -> bool:
        """Give some free room back to the disk, if there are this many bytes. Say if it did."""

    def query(self, sql: str, *values: Any) -> list[Any]: ...

    def scan(self, sql: str, *values: Any) -> Iterator[Any]:
        """Like `query`, for more rows than memory takes. Use it in a snapshot."""

    def transaction(self) -> AbstractContextManager[Cursor]:
        """Write all or nothing. It is on disk when the block ends."""

    def write(self, guard: str, values: Sequence[Any], fill: Fill) -> bool:
        """A transaction that reads nothing. If the guard's UPDATE changes no row, it writes
        nothing and gives False. After an error it may have been written."""

    def evict(self, user: str) -> None:
        """Free the locks of the connections whose user's name starts so."""

    def check(self) -> None:
        """Raise if it is known to be damaged."""

    def snapshot(self) -> AbstractContextManager[object]:
        """Have the queries in the block see one moment."""

    def close(self) -> None: ...


def seal(data: bytes) -> bytes:
    return data + xxh3_64_digest(data)


def unseal(blob: bytes, what: str) -> bytes:
    data = blob[:-_CHECKSUM] if isinstance(blob, bytes) else None
    if data is None or xxh3_64_digest(data) != blob[-_CHECKSUM:]:
        raise DamagedStoreError(
            f"The store is damaged: {what} does not match its checksum. Restore a backup."
        )
    return data
