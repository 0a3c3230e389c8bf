"""Write a Delta table. A live job's batch number is the commit's `txn` action."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import unquote

from anabranch.base.errors import WriteError
from anabranch.base.system.locations import Location, PathLike
from anabranch.connectors.arrow import conformed
from anabranch.connectors.arrow.library import pa, pc
from anabranch.connectors.lake.change_rows import ACTION, Action, with_actions
from anabranch.connectors.lake.delta import adding, merging
from anabranch.connectors.lake.delta.table import (
    DeltaAddress,
    NewestTable,
    arrow_schema,
    deltalake,
    exceptions,
    has_deletion_vectors,
)
from anabranch.connectors.lake.destination import (
    BatchMark,
    ConflictError,
    Destination,
    TableLayout,
    Writing,
    despite_conflicts,
)
from anabranch.connectors.lake.schemas import usual_type
from anabranch.connectors.lake.sink import TableSink
from anabranch.connectors.lake.upserts import outcome_of
from anabranch.connectors.lake.writer import TableWriter
from anabranch.connectors.sink import Divert
from anabranch.connectors.staging.rolling import Rolling


class DeltaSink(TableSink):
    """Appends to a Delta Lake table, which is created if need be. `overwrite` replaces its rows.

    With `key`, a record replaces the row that has its key, and an `ab.Change` is applied.
    """

    def __init__(
        self,
        path: PathLike,
        *,
        key: str | Sequence[str] | None = None,
        partition_by: str | Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        overwrite: bool = False,
        roll_size: int | str | None = None,
        roll_seconds: float | timedelta | None = None,
        storage_options: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        table = _DeltaDestination(DeltaAddress(path, storage_options), key is not None or overwrite)
        rolling = Rolling.of(roll_size, roll_seconds)
        writer = TableWriter(
            table, rolling, key=key, partition_by=partition_by, columns=columns, schema=schema
        )
        super().__init__(writer, overwrite, on_error)


class _DeltaDestination(Destination):
    def __init__(self, address: DeltaAddress, removes_rows: bool) -> None:
        self._address, self._removes_rows = address, removes_rows
        self._newest = NewestTable(address)
        self.name, self.secrets = f"delta({address.location})", address.secrets

    def layout(self) -> TableLayout | None:
        table = self._newest.get()
        if table is None:
            self._check_folder()
            return None
        return self._layout_of(table)

    def _layout_of(self, table: Any) -> TableLayout:
        self._address.check(table, WriteError, writing=True)
        metadata, features = table.metadata(), table.protocol().reader_features or ()
        if "deletionVectors" in features and has_deletion_vectors(
            pa.table(table.get_add_actions())
        ):
            raise self._address.refusal("deletion vectors", WriteError)
        if self._removes_rows and metadata.configuration.get("delta.appendOnly") == "true":
            raise WriteError(
                f"{self.name} has delta.appendOnly, so it takes no key= or overwrite=."
            )
        return TableLayout(arrow_schema(table), metadata.partition_columns)

    def _check_folder(self) -> None:
        """VACUUM would delete whatever else is in a table's folder."""
        folder = self._address.location
        others = [name for name in folder.children() if not name.startswith((".", "_"))]
        if (others or (folder.exists() and not folder.is_folder())) and not self._address.open():
            raise WriteError(
                f"{folder} is no Delta table, and is not an empty folder either.\nChoose another "
                "path. deltalake.convert_to_deltalake makes a table of Parquet files."
            )

    def create(self, layout: TableLayout) -> None:
        address = self._address
        address.location.make_folder()
        try:
            deltalake.DeltaTable.create(
                address.location.path,
                layout.schema,
                partition_by=layout.partition_by,
                storage_options=address.options,
                commit_properties=deltalake.CommitProperties(max_commit_retries=0),
            )
        except exceptions.DeltaError as error:
            if address.open() is None:
                raise
            raise ConflictError(error) from None

    def grow(self, schema: Any) -> None:
        table = self._open()
        known = list(arrow_schema(table))
        new = deltalake.Schema.from_arrow(pa.schema([f for f in schema if f not in known]))
        with self._committing(table):
            table.alter.add_columns(new.fields, commit_properties=_properties(None, retries=0))

    def stored_type(self, kind: Any) -> Any:
        return pa.string() if kind == pa.uuid() else usual_type(kind)

    def partition_text(self, value: Any) -> str:
        return adding.partition_text(value)

    def folder(self) -> Location:
        return self._address.location

    def last_batch(self, writer: str) -> int | None:
        table = self._newest.get()
        return None if table is None else _last_batch(table, writer)

    def write(self, writing: Writing) -> int:
        layout = self._layout_of(self._open())
        files: list[Location] = []
        is_in_use = False
        try:
            rows = writing.read(layout.schema)
            actions = adding.write_files(self.folder(), layout, rows, writing.file_size, files)
            is_in_use = True  # after an error, the commit may have been made all the same
            is_in_use = despite_conflicts(self.name, partial(self._add, actions, layout, writing))
        finally:
            for file in () if is_in_use else files:
                file.remove()
        if not is_in_use and not self._is_noted(self._open(), writing.mark):
            raise ConflictError("the schema has changed")
        return sum(action.size for action in actions)

    def _add(self, actions: list[Any], layout: TableLayout, writing: Writing) -> bool:
        """Give False if the files are not wanted, because they are there or no longer fit."""
        table = self._open()
        if self._is_noted(table, writing.mark) or self._layout_of(table) != layout:
            return False
        with self._committing(table):
            table.create_write_transaction(
                actions,
                "overwrite" if writing.replaces else "append",
                table.schema(),
                layout.partition_by,
                commit_properties=_properties(writing.mark, retries=0),
            )
        return True

    def upsert(self, writing: Writing, key: list[str]) -> None:
        table = self._open()
        schema, mark = self._layout_of(table).schema, writing.mark
        if self._is_noted(table, mark):
            return
        changes = pa.concat_tables([with_actions(schema).empty_table(), *writing.read(schema)])
        is_new = writing.replaces or not table.file_uris()

        def look_up(keys: Any) -> Any:
            return changes[:0] if is_new else merging.rows_with_keys(table, schema, keys)

        rows, is_truncated = outcome_of(changes, key, look_up)
        if writing.replaces or is_truncated:
            rows = rows.filter(pc.not_equal(rows[ACTION], Action.DELETE.value)).drop_columns(ACTION)
            self.write(
                writing._replace(read=lambda now: iter([conformed(rows, now)]), replaces=True)
            )
            return
        with self._committing(table):
            merging.merge(table, rows, key, _properties(mark, retries=None))
        if mark and not self._is_noted(self._open(), mark):  # with no change, it commits nothing
            self.write(writing._replace(read=lambda schema: iter(())))

    def _open(self) -> Any:
        if (table := self._newest.get()) is None:
            raise WriteError(f"{self.name} has been deleted while it was being written.")
        return table

    def _is_noted(self, table: Any, mark: BatchMark | None) -> bool:
        return mark is not None and mark.is_noted(_last_batch(table, mark.writer))

    @contextlib.contextmanager
    def _committing(self, table: Any) -> Iterator[None]:
        version = table.version()
        try:
            yield
        except exceptions.CommitFailedError as error:
            if self._open().version() == version:
                raise
            raise ConflictError(str(error).partition("\n")[0]) from None
        if self._address.location.is_local:
            for newer in range(version + 1, self._open().version() + 1):
                self._sync(self._address.commit_file(newer))

    def _sync(self, commit: Location) -> None:
        """deltalake does not make local files survive a power cut, as the store's commits do."""
        with commit.open() as file:
            added = [action["add"]["path"] for action in map(json.loads, file) if "add" in action]
        files = [*(self.folder() / unquote(path) for path in added), commit]
        for location in (*files, *{file.parent for file in files}):
            with contextlib.suppress(FileNotFoundError):  # another writer's, and elsewhere
                location.sync()


def _last_batch(table: Any, writer: str) -> int | None:
    number: int | None = table.transaction_version(f"anabranch-{writer}")
    return number


def _properties(mark: BatchMark | None, retries: int | None) -> Any:
    """None allows deltalake's own retries, which notice a commit by the same writer."""
    noted = [deltalake.Transaction(f"anabranch-{mark.writer}", mark.number)] if mark else None
    return deltalake.CommitProperties(app_transactions=noted, max_commit_retries=retries)
