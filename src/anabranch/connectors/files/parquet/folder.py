"""Keep one schema in all the files of a folder that several writers add to.

pyarrow, pandas and DuckDB take the first file's schema for the whole folder: they leave out a
column that it lacks, and DuckDB rounds 1.5 if it says integer. So before a file that needs a wider
schema appears, the earlier files are rewritten with it, first to last. Each is replaced whole and
keeps its rows, so after a crash at any point the first file still has the widest schema.

The file `_SCHEMA` has no rows, and the schema of all the others. It has no columns while that is
not certain, and then the next writer looks at every file.

A local folder is locked. Other storage has no lock, so a writer looks again after it has written.
"""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.errors import BadRecordError, UnavailableError, WriteError
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow import ColumnTypes, common_types, conformed
from anabranch.connectors.arrow.library import pa, pq
from anabranch.connectors.files.appending import draft_of
from anabranch.connectors.files.parquet.schemas import as_stored
from anabranch.connectors.files.parts import SCHEMA_FILE

_PART = re.compile(r"part-\d+\.parquet")
_EMPTY_PART = "part-00000.parquet"
"""Has no rows. It gives other tools the columns of `schema=` before there are records."""
_LOCK_SECONDS = 10


class ParquetFolder:
    def __init__(self, folder: Location) -> None:
        self._folder = folder

    def begin(self, schema: Any) -> None:
        """Make a new folder readable as an empty table."""
        if schema is not None:
            self._replace(_EMPTY_PART, schema, [], 0)
        self._replace(SCHEMA_FILE, schema or pa.schema([]), [], 0)
        self._folder.sync()

    def clear_if_unused(self) -> None:
        """Undo `begin`, if nothing else has happened."""
        names = self._folder.children()
        if set(names) <= {SCHEMA_FILE, _EMPTY_PART}:
            with contextlib.suppress(WriteError):
                if not any(map(self._row_count, names)):
                    for name in names:
                        (self._folder / name).remove()

    def schema(self) -> Any:
        """Give the schema of all the files, or None if it is not certain."""
        try:
            return self._schema_of(SCHEMA_FILE) or None
        except (FileNotFoundError, WriteError):
            return None

    def add(self, file: Location, table: Any, writer: int) -> None:
        """Write the table as this file. Raises `BadRecordError` if the folder cannot take it."""
        while True:
            schema = self.schema()
            if not self._can_take(schema, table) or self._was_interrupted(writer):
                with self._locked():
                    schema = self._widen(table, writer)
            with draft_of(file) as draft:
                _write(draft, schema, [table])
                with self._locked():
                    if self.schema() != schema:
                        continue
                    draft.move_to(file)
            self._folder.sync()
            if self.schema() == schema:
                return

    def _can_take(self, schema: Any, table: Any) -> bool:
        if schema is None:
            return False
        return bool(schema == table.schema or schema == _wider(ColumnTypes(schema), table))

    def _widen(self, table: Any, writer: int) -> Any:
        """Give every file a schema that also holds the table."""
        if self._folder.is_local and self._can_take(schema := self.schema(), table):
            return schema  # another writer did it while this one waited
        self._mark(writer, True)
        while True:
            noted = self.schema()
            names = filter(_PART.fullmatch, self._folder.children())
            schemas = {name: self._schema_of(name) for name in names}
            types = self._common((name, ColumnTypes(schema)) for name, schema in schemas.items())
            wanted = _wider(types, table, noted)
            stale = [name for name, schema in schemas.items() if schema != wanted]
            if not stale and noted == wanted:
                self._mark(writer, False)
                return wanted
            if stale:
                # Values can rule a type out, and that must be known before any file changes.
                found = ((name, ColumnTypes.of(t)) for name in schemas for t in self._tables(name))
                _wider(common_types([types, self._common(found)]), table, noted)
                self._replace(SCHEMA_FILE, pa.schema([]), [], writer)
                self._folder.sync()
            for name in stale:
                self._replace(name, wanted, self._tables(name), writer)
                self._folder.sync()
            self._replace(SCHEMA_FILE, wanted, [], writer)

    def _common(self, found: Iterable[tuple[str, ColumnTypes]]) -> ColumnTypes:
        types = common_types([])
        for name, own in found:
            try:
                types = common_types([types, own])
            except WriteError as error:
                raise WriteError(
                    f"{self._folder / name} cannot have one schema with the files before it. "
                    f"{str(error).splitlines()[0]}\nMove it out of the folder, and deploy the job "
                    "again."
                ) from None
        return types

    def _marker(self, writer: int) -> Location:
        return self._folder.parent / f".{self._folder.name}.widening.{writer}"

    def _mark(self, writer: int, widening: bool) -> None:
        """Without a lock, a writer may undo another's work, and be killed before it sees that."""
        if self._folder.is_local:
            return
        if widening:
            self._marker(writer).open("wb").close()
        else:
            self._marker(writer).remove()

    def _was_interrupted(self, writer: int) -> bool:
        return not self._folder.is_local and self._marker(writer).exists()

    def _replace(self, name: str, schema: Any, tables: Iterable[Any], writer: int) -> None:
        # Under the lock all writers use one name, so the next one replaces what a crash has left.
        ending = "2" if self._folder.is_local else f"2.{writer}"
        with draft_of(self._folder / name, ending) as draft:
            _write(draft, schema, tables)
            draft.move_to(self._folder / name)

    def _schema_of(self, name: str) -> Any:
        with self._opened(name) as reader:
            return reader.schema_arrow

    def _row_count(self, name: str) -> int:
        with self._opened(name) as reader:
            return int(reader.metadata.num_rows)

    def _tables(self, name: str) -> Iterator[Any]:
        with self._opened(name) as reader:
            yield from map(reader.read_row_group, range(reader.num_row_groups))

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with (self._folder / name).open() as file:
                yield pq.ParquetFile(file)
        except pa.ArrowException as error:
            raise WriteError(
                f"{self._folder / name} is damaged, so it cannot be given a wider schema "
                f"({error}).\nMove it out of the folder, and deploy the job again."
            ) from error

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        if not self._folder.is_local:
            yield
            return
        descriptor = os.open(self._folder.path, os.O_RDONLY)
        try:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(descriptor):
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"Another writer is giving the files in {self._folder} a wider schema."
                    )
                time.sleep(0.002)
            yield
        finally:
            os.close(descriptor)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # NFS cannot lock a folder; `_widen` still looks again after it has written
        pass
    return True


def _wider(types: ColumnTypes, table: Any, noted: Any = None) -> Any:
    earlier = [types] if noted is None else [types, ColumnTypes(noted)]
    try:
        return as_stored(common_types([*earlier, ColumnTypes.of(table)]).schema)
    except WriteError as error:
        raise BadRecordError(str(error)) from None


def _write(file: Location, schema: Any, tables: Iterable[Any]) -> None:
    with file.open("wb") as opened, pq.ParquetWriter(opened, schema) as writer:
        for table in tables:
            writer.write_table(conformed(table, schema))
    file.sync()
