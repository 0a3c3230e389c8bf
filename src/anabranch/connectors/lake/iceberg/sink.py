"""Write an Iceberg table. A live job's batch number is a property of the table.

It is set in the commit that adds the rows. A snapshot's summary would not do: snapshots expire.
"""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any
from urllib.parse import quote_plus

from anabranch.base.errors import WriteError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import Location
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.lake.destination import (
    ConflictError,
    Destination,
    TableLayout,
    Writing,
    despite_conflicts,
)
from anabranch.connectors.lake.iceberg.table import (
    CatalogSpec,
    IcebergAddress,
    arrow_schema,
    exceptions,
    expressions,
)
from anabranch.connectors.lake.schemas import usual_type
from anabranch.connectors.lake.sink import TableSink
from anabranch.connectors.lake.storage import location_of
from anabranch.connectors.lake.writer import TableWriter
from anabranch.connectors.sink import Divert
from anabranch.connectors.staging import tables
from anabranch.connectors.staging.rolling import Rolling

_LONGEST_VALUE = 191
"""With the column's name, a partition's folder then stays within 255 bytes."""
_PROPERTIES = {
    "commit.manifest-merge.enabled": "true",
    "write.metadata.delete-after-commit.enabled": "true",
}
"""For a table that we create, so that frequent commits do not pile up files of metadata."""


class IcebergSink(TableSink):
    """Appends to an Iceberg table, which is created if need be. `overwrite` replaces its rows."""

    def __init__(
        self,
        table: str | tuple[str, ...],
        *,
        catalog: CatalogSpec = "default",
        partition_by: str | Sequence[str] | None = None,
        columns: Sequence[str] | None = None,
        schema: Any = None,
        overwrite: bool = False,
        roll_size: int | str | None = None,
        roll_seconds: float | timedelta | None = None,
        on_error: Divert | None = None,
    ) -> None:
        destination = _IcebergDestination(IcebergAddress(table, catalog))
        rolling = Rolling.of(roll_size, roll_seconds)
        writer = TableWriter(
            destination,
            rolling,
            key=None,
            partition_by=partition_by,
            columns=columns,
            schema=schema,
        )
        super().__init__(writer, overwrite, on_error)


class _IcebergDestination(Destination):
    def __init__(self, address: IcebergAddress) -> None:
        self._address, self.secrets = address, address.secrets
        catalog = "" if address.catalog_name == "default" else f" in {address.catalog_name}"
        self.name = f"iceberg({address.name}{catalog})"

    def layout(self) -> TableLayout | None:
        table = self._address.open()
        return None if table is None else self._layout_of(table)

    def _layout_of(self, table: Any) -> TableLayout:
        if table.format_version > 2:
            raise WriteError(
                f"{self.name} has format version {table.format_version}, with row lineage, which "
                "anabranch cannot honour.\nUse a table of format version 2."
            )
        schema, fields = table.schema(), table.spec().fields
        as_they_are = (field for field in fields if str(field.transform) == "identity")
        names = [schema.find_column_name(field.source_id) for field in as_they_are]
        columns = arrow_schema(schema)
        return TableLayout(columns, [name for name in names if name in columns.names])

    def create(self, layout: TableLayout) -> None:
        catalog, parts = self._address.catalog, self._address.parts
        try:
            catalog.create_namespace_if_not_exists(parts[:-1])
            with catalog.create_table_transaction(
                parts, layout.schema, properties=_PROPERTIES
            ) as creation:
                if layout.partition_by:
                    with creation.update_spec() as spec:
                        for name in layout.partition_by:
                            spec.add_identity(name)
        except (exceptions.TableAlreadyExistsError, exceptions.CommitFailedException) as error:
            raise ConflictError(error) from None

    def grow(self, schema: Any) -> None:
        with _noticing_conflicts(), self._open().update_schema() as update:
            update.union_by_name(schema)

    def stored_type(self, kind: Any) -> Any:
        if pa.types.is_time(kind):
            return pa.time64("us")
        return kind if kind == pa.uuid() else usual_type(kind)

    def partition_text(self, value: Any) -> str:
        if isinstance(value, bytes | list | dict):  # a UUID comes as bytes
            raise ValueError("it is a UUID, bytes or nested. Convert it to text")
        if len(quote_plus(str(value), safe="")) > _LONGEST_VALUE:
            raise ValueError("it is too long for a folder's name")
        return repr(value)

    def folder(self) -> Location:
        table = self._open()
        return location_of(table.location(), table.io.properties)

    def last_batch(self, writer: str) -> int | None:
        table = self._address.open()
        return None if table is None else _last_batch(table, writer)

    def write(self, writing: Writing) -> int:
        table, files = self._open(), list[Any]()
        schema, is_in_use = self._layout_of(table).schema, False
        try:
            for rows in _partitions(table, writing.read(schema)):
                for part in tables.in_sizes(rows, writing.file_size):
                    files += _write_files(table, part)
            for file in files:
                _sync(location_of(file.file_path, table.io.properties))
            is_in_use = True  # after an error, the commit may have been made all the same
            is_in_use = despite_conflicts(self.name, partial(self._add, files, table, writing))
        finally:
            for file in () if is_in_use else files:
                table.io.delete(file.file_path)
        if not is_in_use and not _is_noted(self._open(), writing):
            raise ConflictError("the table's partitions have changed")
        return sum(file.file_size_in_bytes for file in files)

    def _add(self, files: list[Any], written_for: Any, writing: Writing) -> bool:
        """Give False if the files are not wanted, because they are there or no longer fit."""
        table, mark = self._open(), writing.mark
        is_same = table.metadata.table_uuid == written_for.metadata.table_uuid
        if _is_noted(table, writing) or not is_same or table.spec() != written_for.spec():
            return False
        # Only in this copy. pyiceberg's own retries would not look at the batch number again.
        table.metadata.properties["commit.retry.num-retries"] = "0"
        noted = {_property(mark.writer): str(mark.number)} if mark else {}
        with _noticing_conflicts(), table.transaction() as transaction:
            if writing.replaces and table.current_snapshot() is not None:
                with transaction.update_snapshot().delete() as deletion:
                    deletion.delete_by_predicate(expressions.AlwaysTrue())
            with transaction.update_snapshot(noted).merge_append() as addition:
                for file in files:
                    addition.append_data_file(file)
            if noted:
                transaction.set_properties(noted)
        if location_of(table.location(), table.io.properties).is_local:
            _sync_commit(table)
        return True

    def _open(self) -> Any:
        if (table := self._address.open()) is None:
            raise WriteError(f"{self.name} has been dropped while it was being written.")
        return table


def _partitions(table: Any, rows: Iterator[Any]) -> Iterator[Iterator[Any]]:
    schema, fields = table.schema(), table.spec().fields
    if not fields:
        return iter([rows])

    def labelled(part: Any) -> Any:
        columns = []
        for field in fields:
            name, source = (
                schema.find_column_name(field.source_id),
                schema.find_field(field.source_id),
            )
            flat = part
            for _ in range(0 if name in part.column_names else name.count(".")):
                flat = flat.flatten()
            values = flat[name]
            columns.append(field.transform.pyarrow_transform(source.field_type)(values))
        return part.append_column("", tables.labels_of(columns, [repr] * len(columns)))

    return (own for _, own in tables.by_partition(map(labelled, rows)))


def _write_files(table: Any, rows: Any) -> list[Any]:
    """No public call of pyiceberg's writes files and leaves the commit to its caller."""
    write = import_extra("pyiceberg.io.pyarrow", "iceberg")._dataframe_to_data_files  # noqa: SLF001
    return list(write(table.metadata, rows, table.io))


def _sync_commit(table: Any) -> None:
    snapshot = table.current_snapshot()
    added = (m for m in snapshot.manifests(table.io) if m.added_snapshot_id == snapshot.snapshot_id)
    for path in (
        *(m.manifest_path for m in added),
        snapshot.manifest_list,
        table.metadata_location,
    ):
        _sync(location_of(path, {}))


def _sync(file: Location) -> None:
    """pyiceberg does not make local files survive a power cut, as the store's commits do."""
    file.sync()
    file.parent.sync()


def _property(writer: str) -> str:
    return f"anabranch.batch.{writer}"


def _last_batch(table: Any, writer: str) -> int | None:
    number = table.properties.get(_property(writer))
    return None if number is None else int(number)


def _is_noted(table: Any, writing: Writing) -> bool:
    mark = writing.mark
    return mark is not None and mark.is_noted(_last_batch(table, mark.writer))


@contextlib.contextmanager
def _noticing_conflicts() -> Iterator[None]:
    try:
        yield
    except (exceptions.CommitFailedException, exceptions.ValidationException) as error:
        raise ConflictError(error) from None
