"""Read an Iceberg table. pyiceberg matches columns by their ids, and applies position deletes."""

import contextlib
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.base.errors import ReadError, UsageError
from anabranch.base.extras import LazyModule
from anabranch.base.system.locations import Reach
from anabranch.columns.functions.skipping import Between
from anabranch.connectors.arrow.library import conversion_errors, pa
from anabranch.connectors.lake.history import Commit, DataFile, History, Request, Version
from anabranch.connectors.lake.iceberg.table import (
    CatalogSpec,
    IcebergAddress,
    arrow_io,
    arrow_schema,
    expressions,
)
from anabranch.connectors.lake.source import TableSource

conversions: Any = LazyModule("pyiceberg.conversions", "iceberg")
manifests: Any = LazyModule("pyiceberg.manifest", "iceberg")
tables: Any = LazyModule("pyiceberg.table", "iceberg")


class IcebergSource(TableSource):
    """The rows of an Iceberg table. See `ab.read_iceberg` for the options."""

    shape = "an Iceberg table"

    def __init__(
        self,
        table: str | tuple[str, ...],
        *,
        catalog: CatalogSpec = "default",
        snapshot: int | None = None,
        follow: bool = False,
        skip_changes: bool = False,
        columns: Sequence[str] | None = None,
    ) -> None:
        super().__init__(columns, follow, skip_changes)
        if snapshot is not None and type(snapshot) is not int:
            raise UsageError(f"snapshot must be a snapshot's id, not {snapshot!r:.60}.")
        self._address, self._snapshot = IcebergAddress(table, catalog), snapshot
        self.secrets, self.is_pinned = self._address.secrets, snapshot is not None

    def __str__(self) -> str:
        return f"read_iceberg({self._address.name})"

    @property
    def scope(self) -> Reach:
        return "machine" if self._address.is_local else "anywhere"

    def open(self) -> History:
        return _IcebergHistory(self._address, self._snapshot, keeps_schema=not self.endless)


class _Reading:
    """What all the files of one read share."""

    def __init__(self, table: Any, schema: Any) -> None:
        few: dict[str, Any] = {"snapshots": [], "snapshot_log": [], "metadata_log": []}
        self.metadata, self.io = table.metadata.model_copy(update=few), table.io
        self.schema, self.arrow_schema = schema, arrow_schema(schema)


class _IcebergFile(DataFile):
    def __init__(self, reading: _Reading, task: Any) -> None:
        self._reading, self._task = reading, task
        self.name, self.size = task.file.file_path, task.file.file_size_in_bytes
        self.partition_name = "/".join(
            str(task.file.partition[n]) for n in range(len(task.file.partition))
        )
        self.schema, self.facts = reading.arrow_schema, _bounds(task.file, reading)
        if task.file.file_format.name != "PARQUET":
            raise ReadError(
                f"It is in the format {task.file.file_format.name}, and anabranch reads only "
                "Iceberg tables of Parquet files.",
                file=self.name,
            )

    def read(self, request: Request) -> Iterator[tuple[int, int, Any]]:
        reading, first = self._reading, 0
        fields = [field for field in reading.schema.fields if request.wanted.has(field.name)]
        projected = type(reading.schema)(*(fields or reading.schema.fields[:1]))
        scan = arrow_io.ArrowScan(reading.metadata, reading.io, projected, expressions.AlwaysTrue())
        for batch in scan.to_record_batches([self._task]):
            yield 0, first, batch
            first += len(batch)


class _IcebergHistory(History):
    """A version is a snapshot's id and its sequence number."""

    def __init__(self, address: IcebergAddress, snapshot: int | None, keeps_schema: bool) -> None:
        """With `keeps_schema`, an older snapshot is read with the columns that it had."""
        self._address = address
        self._load()
        self.identity = str(self._table.metadata.table_uuid)
        first = self._table.current_snapshot() if snapshot is None else self._snapshot(snapshot)
        self.version = first and _version_of(first)
        if snapshot is not None and keeps_schema:
            schema_id = self._snapshot(snapshot).schema_id
            self._use(self._table.schemas().get(schema_id, self._table.schema()))

    def _load(self) -> None:
        if (table := self._address.open()) is None:
            raise ReadError(
                f"The catalog {self._address.catalog_name!r} has no table {self._address.name}.\n"
                'A SQL catalog keeps tables under its own name, which catalog= gives as "name".'
            )
        self._table = table
        self._later: dict[int | None, Version] = {}
        """For each ancestor of the current snapshot, by its id: the one after it."""
        snapshot = table.current_snapshot()
        by_id = {own.snapshot_id: own for own in table.snapshots()}
        while snapshot is not None:
            self._later[snapshot.parent_snapshot_id] = _version_of(snapshot)
            snapshot = by_id.get(snapshot.parent_snapshot_id)
        self._use(table.schema())

    def _use(self, schema: Any) -> None:
        self._reading = _Reading(self._table, schema)
        self.schema = self._reading.arrow_schema

    def _snapshot(self, id: int) -> Any:
        if (snapshot := self._table.snapshot_by_id(id)) is None:
            raise ReadError(
                f"{self._address.name} has no snapshot {id}. It may have expired.\nRead a "
                "newer one. In a live job, give the source a new name to start from the newest."
            )
        return snapshot

    def files_at(self, version: Version) -> list[DataFile]:
        ages: dict[str, tuple[int, int]] = {}
        for index, entry in enumerate(self._entries(self._snapshot(version[0]))):
            if entry.status.name != "DELETED":
                self._refuse_equality_deletes(entry.data_file)
                ages[entry.data_file.file_path] = entry.sequence_number or 0, index
        tasks = self._table.scan(snapshot_id=version[0]).plan_files()
        files: list[DataFile] = [_IcebergFile(self._reading, task) for task in tasks]
        return sorted(files, key=lambda file: ages[file.name])

    def version_after(self, version: Version) -> Version:
        if version is None or version[0] not in self._later:
            self._load()
        current, oldest = self._table.current_snapshot(), self._later.get(None)
        if str(self._table.metadata.table_uuid) != self.identity:
            problem = "was made anew"
        elif version is None:
            return current and _version_of(current)
        elif version[0] in self._later or (current and version[0] == current.snapshot_id):
            return self._later.get(version[0])
        elif oldest and oldest[1] == version[1] + 1:  # its parent has expired, and is forgotten
            return oldest
        else:
            problem = "was rolled back, or has let snapshots expire that this job has yet to read"
        raise ReadError(
            f"{self._address.name} {problem}.\nTo read it as it is now, give the source a new name."
        )

    def commit(self, version: Version) -> Commit:
        snapshot, name = self._snapshot(version[0]), f"snapshot {version[0]}"
        if snapshot.summary is not None and snapshot.summary.operation.value == "replace":
            return Commit(name, [], False)
        added, removes_rows = list[DataFile](), False
        for entry in self._entries(snapshot, own_only=True):
            if entry.snapshot_id != version[0] or entry.status.name == "EXISTING":
                continue
            is_data = entry.data_file.content == manifests.DataFileContent.DATA
            if entry.status.name == "ADDED" and is_data:
                added.append(_IcebergFile(self._reading, tables.FileScanTask(entry.data_file)))
            else:
                removes_rows = True
        return Commit(name, added, removes_rows)

    def _entries(self, snapshot: Any, *, own_only: bool = False) -> Iterator[Any]:
        """A snapshot lists its newest manifest first, and this gives it last."""
        for manifest in reversed(snapshot.manifests(self._table.io)):
            if not own_only or manifest.added_snapshot_id == snapshot.snapshot_id:
                yield from manifest.fetch_manifest_entry(self._table.io, discard_deleted=False)

    def _refuse_equality_deletes(self, file: Any) -> None:
        if file.content == manifests.DataFileContent.EQUALITY_DELETES:
            raise ReadError(
                f"The Iceberg table {self._address.name} uses equality deletes, which anabranch "
                "cannot honour.\nCompact it first, as with Spark's rewrite_data_files."
            )


def _version_of(snapshot: Any) -> Version:
    return snapshot.snapshot_id, snapshot.sequence_number or 0


def _bounds(file: Any, reading: _Reading) -> dict[str, Between]:
    bounds, types = {}, pa.types
    lower, upper = file.lower_bounds or {}, file.upper_bounds or {}
    for field, column in zip(reading.schema.fields, reading.arrow_schema, strict=True):
        kind, number = column.type, field.field_id
        is_exact = types.is_integer(kind) or types.is_string(kind) or types.is_decimal(kind)
        is_time = types.is_date(kind) or (types.is_timestamp(kind) and kind.unit == "us")
        if (is_exact or is_time) and number in lower and number in upper:
            with contextlib.suppress(*conversion_errors(), struct.error):  # the type was widened
                low, high = (
                    pa.scalar(conversions.from_bytes(field.field_type, own[number]), kind).as_py()
                    for own in (lower, upper)
                )
                has_none = (file.null_value_counts or {}).get(number) != 0
                bounds[field.name] = Between(low, high, has_none)
    return bounds
