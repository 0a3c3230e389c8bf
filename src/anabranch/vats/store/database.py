"""What the store needs from a database, and the checksum that ends each of its blobs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from xxhash import xxh3_64_digest

from anabranch.base.errors import DamagedStoreError

_CHECKSUM = 8


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def execute(self, sql: str, values: Sequence[Any] = (), /) -> Any: ...
    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


class Database(Protocol):
    """One connection, for one thread at a time. Every failure is a `StoreError`."""

    def query(self, sql: str, *values: Any) -> list[Any]: ...

    def scan(self, sql: str, *values: Any) -> Iterator[Any]:
        """Like `query`, for a caller that may stop early."""

    def transaction(self) -> AbstractContextManager[Cursor]:
        """Write all or nothing, after earlier writers. It is on disk when the block ends."""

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
