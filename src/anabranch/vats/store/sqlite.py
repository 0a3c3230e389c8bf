"""A store in a folder: one SQLite file in WAL mode, synced at every commit."""

import contextlib
import fcntl
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from anabranch.base.errors import DamagedStoreError, StoreError
from anabranch.base.sizes import MB
from anabranch.base.system.locations import Location
from anabranch.vats.store.database import Cursor, Fill
from anabranch.vats.store.schema import ADDED_IN, FORMAT, require_readable, tables

FILE, COPY = "store.sqlite", ".copy"
_APPLICATION = int.from_bytes(b"anab")
_DURABLE = "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA checkpoint_fullfsync = ON"
"""The last two matter on macOS, where a plain fsync leaves the data in the drive's cache."""
_SHRINKABLE = "PRAGMA auto_vacuum = INCREMENTAL"
_SHRUNK_AT_ONCE = 4 * MB
_CHECKED_UP_TO = 256 * MB
"""Checking the structure reads the whole file. In a larger one, damage is found when it is met."""


class SQLite:
    """Implements `Database`, in a folder or, for the simulator, in memory."""

    format: int

    def __init__(self, folder: str | None) -> None:
        self._folder = folder
        self._writers: int | None = None
        address = Path(folder, FILE).as_uri() + "?mode=rw" if folder else ":memory:"
        if folder and not os.path.exists(os.path.join(folder, FILE)):
            raise StoreError(f"There is no store in {folder}: it has no {FILE}.")
        with self._explaining():
            self._connection = sqlite3.connect(
                address, uri=True, isolation_level=None, check_same_thread=False, timeout=30
            )
        try:
            with self._explaining():
                self._cursor = self._connection.cursor()
                if folder is None:
                    _lay_out(self._connection, FORMAT)
                self._check_format()
                self._connection.executescript(
                    f"{_DURABLE}; PRAGMA secure_delete = OFF; "
                    f"PRAGMA journal_size_limit = {16 * MB}; PRAGMA cache_size = -16000"
                )
        except BaseException:
            self.close()
            raise

    @classmethod
    def create(cls, folder: str, fill: Fill | None = None, format: int = FORMAT) -> None:
        """Make the file if there is none. It appears whole, so an empty one is damaged."""
        if os.path.exists(path := os.path.join(folder, FILE)):
            return
        if os.path.exists(path + "-wal"):
            raise DamagedStoreError(f"{path} is missing, but its log is there. Restore a backup.")
        if not fill and os.path.exists(path + COPY):
            raise DamagedStoreError(f"{folder} holds a copy that was not finished. Make it again.")
        with _new_file(folder, COPY if fill else ".new") as connection:
            _lay_out(connection, format)
            if fill:
                fill(connection.execute("BEGIN"))
                connection.commit()

    def raise_format(self, sql: Cursor, format: int) -> None:
        for statement in ADDED_IN[format].split(";"):
            sql.execute(statement)
        sql.execute(f"PRAGMA user_version = {format}")

    def allow_shrinking(self) -> None:
        if self.query("PRAGMA auto_vacuum") == [(0,)]:  # as format 1 made it
            with contextlib.suppress(sqlite3.Error):  # without room for a copy, try next time
                self._connection.executescript(f"{_SHRINKABLE}; VACUUM")

    def shrink(self, least: int) -> bool:
        [(free, pages, size, mode)] = self.query(
            "SELECT * FROM pragma_freelist_count, pragma_page_count, pragma_page_size, "
            "pragma_auto_vacuum"
        )
        if not mode or free * size < least or 4 * free < pages:
            return False
        with self as sql:
            for _ in range(_SHRUNK_AT_ONCE // size):  # Python runs only the pragma's first step
                sql.execute("PRAGMA incremental_vacuum(1)")
        self.query("PRAGMA wal_checkpoint(PASSIVE)")
        return True

    def query(self, sql: str, *values: Any) -> list[Any]:
        try:
            return self._connection.execute(sql, values).fetchall()
        except sqlite3.Error as error:
            raise _explain(error, self._folder) from error

    def scan(self, sql: str, *values: Any) -> Iterator[Any]:
        with self._explaining():
            yield from self._connection.execute(sql, values)

    def transaction(self) -> "SQLite":
        return self

    def write(self, guard: str, values: Sequence[Any], fill: Fill) -> bool:
        with self as sql:
            if admitted := bool(sql.execute(guard, values).rowcount):
                fill(sql)
        return admitted

    def evict(self, user: str) -> None:
        """Locks end with their processes, and those are killed."""

    def __enter__(self) -> sqlite3.Cursor:
        try:
            if self._folder:
                # SQLite's own lock polls with growing sleeps. This one wakes the next at once.
                if self._writers is None:
                    self._writers = os.open(self._folder, os.O_RDONLY)
                fcntl.flock(self._writers, fcntl.LOCK_EX)
            return self._cursor.execute("BEGIN IMMEDIATE")
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if error is None:
                self._cursor.execute("COMMIT")
        except sqlite3.Error as failure:
            error = failure
        finally:
            if self._connection.in_transaction:
                with contextlib.suppress(sqlite3.Error):
                    self._connection.rollback()
            if self._writers is not None:
                fcntl.flock(self._writers, fcntl.LOCK_UN)
        if isinstance(error, sqlite3.Error | OSError):
            raise _explain(error, self._folder) from error

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[None]:
        self.query("BEGIN")
        try:
            yield
        finally:
            self._connection.rollback()

    def check(self) -> None:
        """Refuse a file whose structure is damaged, since writing to it would do more harm."""
        [(pages,)], [(size,)] = self.query("PRAGMA page_count"), self.query("PRAGMA page_size")
        if pages * size <= _CHECKED_UP_TO:
            [(verdict,)] = self.query("PRAGMA integrity_check(1)")
            if verdict != "ok":
                raise _damaged(self._folder, verdict.splitlines()[-1])

    def close(self) -> None:
        self._connection.close()
        if self._writers is not None:
            os.close(self._writers)
            self._writers = None

    def _check_format(self) -> None:
        if self.query("PRAGMA application_id") != [(_APPLICATION,)]:
            raise _damaged(self._folder, f"{FILE} is empty, or another program's database")
        [(self.format,)] = self.query("PRAGMA user_version")
        require_readable(self.format, self._folder)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise _explain(error, self._folder) from error


def _lay_out(connection: sqlite3.Connection, format: int) -> None:
    connection.executescript(
        f"{_SHRINKABLE}; BEGIN; PRAGMA application_id = {_APPLICATION}; "
        f"PRAGMA user_version = {format}; {tables(format)} COMMIT"
    )


@contextlib.contextmanager
def _new_file(folder: str, suffix: str) -> Iterator[sqlite3.Connection]:
    draft = Path(folder, FILE + suffix)
    try:
        for leftover in Path(folder).glob(draft.name + "*"):
            leftover.unlink()
        draft.touch(0o600)
        with contextlib.closing(sqlite3.connect(draft, isolation_level=None)) as connection:
            connection.executescript(_DURABLE)
            yield connection
            if connection.execute("PRAGMA journal_mode = WAL").fetchone() != ("wal",):
                raise StoreError(f"{folder} cannot hold a store: use a local disk.")
        draft.rename(Path(folder, FILE))
        for parent in (folder, os.path.dirname(folder)):
            with contextlib.suppress(PermissionError):
                Location(parent).sync()
    except (sqlite3.Error, OSError) as error:
        raise _explain(error, folder) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _explain(error: Exception, folder: str | None) -> StoreError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or "no such " in str(error):
        return _damaged(folder, str(error))
    advice = " Check that the disk has room." * (
        code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)
    )
    return StoreError(f"The store in {folder} cannot be used: {error}.{advice}")


def _damaged(folder: str | None, why: str) -> DamagedStoreError:
    return DamagedStoreError(f"The store in {folder} is damaged: {why}. Restore a backup.")
