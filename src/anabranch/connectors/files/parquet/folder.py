"""Keep one schema in all the files of a folder that several writers add to.

pyarrow, pandas and DuckDB take the first file's schema for the whole folder: they leave out a
column that it lacks, and DuckDB rounds 1.5 if it says integer. So before a file that needs a wider
schema appears, the earlier files are rewritten with it, first to last. Each is replaced whole and
keeps its rows, so after a crash at any point the first file still has the widest schema.

The file `_SCHEMA` has no rows, and the types of all the others. It has no columns while those are
not certain, and then the next writer looks at every file.

Only a writer that changes the types takes the lock. The others write a draft, check `_SCHEMA`, and
move the draft in. Since a change clears `_SCHEMA` and then removes the drafts, none slips past it.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base.errors import BadRecordError, WriteError
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow import ColumnTypes, common_types, conformed
from anabranch.connectors.arrow.library import pa, pq
from anabranch.connectors.files.appending import draft_of, remove_drafts
from anabranch.connectors.files.parquet.lock import FolderLock
from anabranch.connectors.files.parquet.schemas import as_stored
from anabranch.connectors.files.parts import SCHEMA_FILE

_PART = re.compile(r"([^/]+=[^/]*/)*part-[\d-]+\.parquet")
_EMPTY_PART = "part-00000.parquet"
"""Has no rows. It gives other tools the columns of `schema=` before there are records."""
_LIMITS = b"anabranch.limits"
_WAY_OUT = "Move it out of the folder, and deploy the job again."


class SchemaChangedError(Exception):
    """Another writer has changed the schema, so the file must be written again."""


class ParquetFolder:
    def __init__(self, folder: Location) -> None:
        self._folder, self._lock = folder, FolderLock(folder)

    def begin(self, schema: Any, *, is_partitioned: bool) -> None:
        """Make a new folder readable as an empty table, unless its files belong in subfolders."""
        self._lock.clear()
        if schema is not None and not is_partitioned:
            self._replace(_EMPTY_PART, schema, [])
        self._note(None if schema is None else ColumnTypes(schema))

    def clear_if_unused(self) -> None:
        """Undo `begin`, if nothing else has happened."""
        names = self._folder.children()
        if set(names) <= {SCHEMA_FILE, _EMPTY_PART}:
            with contextlib.suppress(WriteError):
                if not any(map(self._row_count, names)):
                    for name in names:
                        (self._folder / name).remove()

    def types(self) -> ColumnTypes | None:
        """Give the types of all the files, or None if they are not certain."""
        try:
            schema = self._schema_of(SCHEMA_FILE)
        except (FileNotFoundError, WriteError):
            return None
        metadata = dict(schema.metadata or {})
        pairs = json.loads(metadata.pop(_LIMITS, "[]"))
        limits = frozenset((tuple(path), limit) for path, limit in pairs)
        return ColumnTypes(schema.with_metadata(metadata), limits) if schema.names else None

    def add(self, file: Location, table: Any, own: ColumnTypes, writer: int) -> None:
        """Write the table as this file. Raises `BadRecordError` if the folder cannot take it."""
        while True:
            schema = self.admit(own, writer)
            with (
                contextlib.suppress(SchemaChangedError),
                draft_of(self._folder, file.name) as draft,
            ):
                with self.noticing_changes():
                    _write(draft, schema, [table])
                    self.move_in(draft, file, schema)
                self._folder.sync()
                return

    def admit(self, own: ColumnTypes, writer: int) -> Any:
        """Give the schema for new files, once it holds these types. Raises as `add` does."""
        self._lock.release(writer)  # which it still holds if it was killed
        types = self.types()
        if types is None or _wider(types, own) != types:
            with self._lock.held(writer):
                types = self._widen(own)
        return types.schema

    def move_in(self, draft: Location, file: Location, schema: Any) -> None:
        if not self._has_schema(schema):
            raise SchemaChangedError
        draft.move_to(file)
        # S3 moves a file by copying it, which may outlast the removal of the draft.
        if not (self._folder.is_local or self._has_schema(schema)):
            raise SchemaChangedError

    @contextlib.contextmanager
    def noticing_changes(self) -> Iterator[None]:
        """A writer that changes the schema removes the other writers' drafts."""
        try:
            yield
        except FileNotFoundError:
            if self._folder.exists():
                raise SchemaChangedError from None
            raise

    def _has_schema(self, schema: Any) -> bool:
        return (types := self.types()) is not None and bool(types.schema == schema)

    def _widen(self, own: ColumnTypes) -> ColumnTypes:
        if (known := self.types()) is None:
            remove_drafts(self._folder)
            if (known := self._scan()).schema.names:
                self._rewrite(known)
        wanted = _wider(known, own)
        if wanted.schema != known.schema:
            self._rewrite(wanted)
        elif wanted != known:
            self._note(wanted)
        return wanted

    def _scan(self) -> ColumnTypes:
        types = common_types([])
        for name in self._parts():
            found = [ColumnTypes(self._schema_of(name)), *map(ColumnTypes.of, self._tables(name))]
            try:
                types = common_types([types, *found])
            except WriteError as error:
                raise WriteError(
                    f"{self._folder / name} cannot have one schema with the files before it. "
                    f"{str(error).splitlines()[0]}\n{_WAY_OUT}"
                ) from None
        return types

    def _rewrite(self, types: ColumnTypes) -> None:
        self._note(None)
        remove_drafts(self._folder)
        for name in self._parts():
            if self._schema_of(name) != types.schema:
                self._replace(name, types.schema, self._tables(name))
        self._note(types)

    def _note(self, types: ColumnTypes | None) -> None:
        schema, limits = types or common_types([])
        metadata = {**(schema.metadata or {}), _LIMITS: json.dumps(sorted(limits))}
        self._replace(SCHEMA_FILE, schema.with_metadata(metadata), [])

    def _replace(self, name: str, schema: Any, tables: Iterable[Any]) -> None:
        with draft_of(self._folder, name, "2") as draft:
            _write(draft, schema, tables)
            draft.move_to(self._folder / name)
        (self._folder / name).parent.sync()

    def _parts(self) -> list[str]:
        return list(filter(_PART.fullmatch, self._folder.files_below()))

    def _schema_of(self, name: str) -> Any:
        with self._opened(name) as reader:
            return reader.schema_arrow

    def _row_count(self, name: str) -> int:
        with self._opened(name) as reader:
            return int(reader.metadata.num_rows)

    def _tables(self, name: str) -> Iterator[Any]:
        with self._opened(name) as reader:
            for index in range(reader.num_row_groups):
                yield reader.read_row_group(index, use_threads=False)

    @contextlib.contextmanager
    def _opened(self, name: str) -> Iterator[Any]:
        try:
            with (self._folder / name).open() as file:
                yield pq.ParquetFile(file)
        except pa.ArrowException as error:
            raise WriteError(f"{self._folder / name} is damaged ({error}).\n{_WAY_OUT}") from error


def _wider(known: ColumnTypes, own: ColumnTypes) -> ColumnTypes:
    try:
        schema, limits = common_types([known, own])
        unchanged = schema.names and schema == known.schema
        return ColumnTypes(known.schema if unchanged else as_stored(schema), limits)
    except WriteError as error:
        raise BadRecordError(str(error)) from None


def _write(file: Location, schema: Any, tables: Iterable[Any]) -> None:
    with file.open("wb") as opened, pq.ParquetWriter(opened, schema) as writer:
        for table in tables:
            writer.write_table(conformed(table, schema))
    file.sync()
