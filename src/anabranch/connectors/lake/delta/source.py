"""Read a Delta table. deltalake lists a version's files, and later commits are read as JSON."""

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any
from urllib.parse import unquote

from anabranch.base.checks import require_count
from anabranch.base.errors import ReadError, UsageError
from anabranch.base.system.locations import Location, PathLike, Reach
from anabranch.columns.functions.skipping import Between, Exactly
from anabranch.connectors.arrow.library import conversion_errors, pa
from anabranch.connectors.lake.delta.files import DeltaFile
from anabranch.connectors.lake.delta.table import (
    DeltaAddress,
    NewestTable,
    arrow_schema,
    has_deletion_vectors,
)
from anabranch.connectors.lake.history import Commit, DataFile, History
from anabranch.connectors.lake.source import TableSource

_WHOLE_TEXT = 32
"""Writers cut a greatest text at this many bytes or more, after which it may be too small."""
_LOOKS_FOR_EACH_CHECK = 20
"""A missing commit may mean that the table is gone, which takes more work to find out."""


class DeltaSource(TableSource):
    """The rows of a Delta Lake table. See `ab.read_delta` for the options."""

    shape = "a Delta table"

    def __init__(
        self,
        path: PathLike,
        *,
        version: int | datetime.datetime | None = None,
        follow: bool = False,
        skip_changes: bool = False,
        columns: Sequence[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(columns, follow, skip_changes)
        if isinstance(version, datetime.datetime):
            if version.tzinfo is None:
                raise UsageError("A datetime for version= needs a time zone.")
        elif version is not None:
            require_count("version", version, 0)
        self._address, self._version = DeltaAddress(path, storage_options), version
        self.secrets, self.is_pinned = self._address.secrets, version is not None

    def __str__(self) -> str:
        return f"read_delta({self._address.location})"

    @property
    def scope(self) -> Reach:
        return self._address.location.scope

    def open(self) -> History:
        return _DeltaHistory(self._address, self._version)


class _DeltaHistory(History):
    def __init__(self, address: DeltaAddress, version: int | datetime.datetime | None) -> None:
        self._address, self._newest, self._looks = address, NewestTable(address), 0
        table = self._open(None)
        if isinstance(version, int) and version > table.version():
            raise ReadError(
                f"{address.location} has no version {version}, only up to {table.version()}."
            )
        if isinstance(version, datetime.datetime):
            table.load_as_version(version)
            if (oldest := self._time_of(table.version())) > version:
                raise ReadError(f"{address.location} has no version from before {oldest}.")
        elif version is not None:
            table = self._open(version)
        address.check(table, ReadError, writing=False)
        self.identity, self.version = table.metadata().id, table.version()
        self._use(table)
        self._opened = table
        """Kept for `files_at`, since opening a large table takes long."""
        self._latest: tuple[int, list[dict[str, Any]]] = -1, []
        """The commit that was last read, with its actions."""

    def _open(self, version: int | None) -> Any:
        if (table := self._address.open(version)) is None:
            raise ReadError(
                "There is no Delta table here: it would have a folder _delta_log.",
                file=str(self._address.location),
            )
        return table

    def _use(self, table: Any) -> None:
        self.schema, self._schema_version = arrow_schema(table), table.version()

    def _time_of(self, version: int) -> datetime.datetime:
        system, path = self._address.commit_file(version).filesystem()
        modified: datetime.datetime = system.modified(path)
        return modified.replace(microsecond=modified.microsecond // 1000 * 1000)

    def files_at(self, version: int) -> list[DataFile]:
        table, self._opened = self._opened, None
        if table is None or table.version() != version:
            table = self._open(version)
        self._address.check(table, ReadError, writing=False)
        self._use(table)
        actions = pa.table(table.get_add_actions())
        if has_deletion_vectors(actions):
            raise self._address.refusal("deletion vectors", ReadError)
        if not len(actions):
            return []
        wanted = [
            name for name in ("path", "size_bytes", "partition") if name in actions.column_names
        ]
        by_age = actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])
        bounds = _bounds(by_age, self.schema)
        files: list[DataFile] = []
        for action, facts in zip(by_age.select(wanted).to_pylist(), bounds, strict=True):
            partition = action.get("partition") or {}
            known = facts | {name: Exactly(value) for name, value in partition.items()}
            location = self._location(action["path"])
            files.append(DeltaFile(location, action["size_bytes"], self.schema, partition, known))
        return files

    def version_after(self, version: int) -> int | None:
        if self._address.commit_file(version + 1).exists():
            return version + 1
        self._looks += 1
        if self._looks % _LOOKS_FOR_EACH_CHECK != 1:
            return None
        table, self._opened = self._newest.get() or self._open(None), None
        if table.metadata().id != self.identity or table.version() < version:
            raise ReadError(
                f"{self._address.location} was made anew or restored, after this job had read its "
                f"version {version}.\nTo read it from its start, give the source a new name."
            )
        if table.version() > version and not self._address.commit_file(version + 1).exists():
            raise ReadError(
                f"{self._address.location} no longer has the log of version {version + 1}, which "
                "this job has yet to read. The job was stopped for longer than "
                "delta.logRetentionDuration.\nTo read the table as it is now, give the source a "
                "new name."
            )
        return None

    def commit(self, version: int) -> Commit:
        if self._latest[0] != version:
            with self._address.commit_file(version).open() as file:
                self._latest = version, [json.loads(line) for line in file if line.strip()]
        actions = self._latest[1]
        is_altered = any("metaData" in action or "protocol" in action for action in actions)
        if self._schema_version != version and (is_altered or self._schema_version != version - 1):
            table = self._open(version)
            self._address.check(table, ReadError, writing=False)
            if table.metadata().id != self.identity:
                raise ReadError(
                    f"{self._address.location} was replaced by another table at version {version}."
                    "\nTo read it from its start, give the source a new name."
                )
            self._use(table)
        self._schema_version = version
        adds = [a["add"] for a in actions if "add" in a and a["add"]["dataChange"]]
        removes = any("remove" in a and a["remove"]["dataChange"] for a in actions)
        if not removes and any(add.get("deletionVector") for add in adds):
            raise self._address.refusal("deletion vectors", ReadError)
        return Commit(f"version {version}", list(map(self._added_file, adds)), removes)

    def _added_file(self, add: dict[str, Any]) -> DataFile:
        partition = {
            name: _partition_value(text, self.schema.field(name).type)
            for name, text in add["partitionValues"].items()
        }
        return DeltaFile(self._location(add["path"]), add["size"], self.schema, partition, {})

    def _location(self, path: str) -> Location:
        """The log holds URLs, which are absolute only in a clone."""
        if re.match(r"[a-z0-9]+:/", path):
            return self._address.location_of(unquote(path))
        return self._address.location / unquote(path)


def _partition_value(text: str | None, kind: Any) -> Any:
    if not text:
        return None
    if pa.types.is_timestamp(kind):
        time = datetime.datetime.fromisoformat(text)
        return time.replace(tzinfo=datetime.UTC) if kind.tz and not time.tzinfo else time
    return Decimal(text) if pa.types.is_decimal(kind) else pa.scalar(text).cast(kind).as_py()


def _bounds(actions: Any, schema: Any) -> list[dict[str, Between | Exactly]]:
    """The log rounds floats and decimals, and cuts timestamps to milliseconds."""
    bounds: list[dict[str, Between | Exactly]] = [{} for _ in range(len(actions))]
    if not {"min", "max", "null_count"} <= set(actions.column_names):
        return bounds
    flat, types = actions.select(["min", "max", "null_count"]).flatten(), pa.types
    for field in schema:
        kind, names = field.type, [f"{part}.{field.name}" for part in ("min", "max", "null_count")]
        is_exact = types.is_integer(kind) or types.is_date(kind) or types.is_string(kind)
        if not (is_exact or types.is_timestamp(kind)) or not set(names) <= set(flat.column_names):
            continue
        try:
            least, greatest, nulls = (flat[name].to_pylist() for name in names)
            if types.is_timestamp(kind):
                greatest = [time and time + datetime.timedelta(milliseconds=1) for time in greatest]
        except conversion_errors():
            continue
        for own, low, high, count in zip(bounds, least, greatest, nulls, strict=True):
            is_cut = isinstance(high, str) and len(high.encode()) >= _WHOLE_TEXT - 3
            if low is not None and high is not None and not is_cut:
                own[field.name] = Between(low, high, count != 0)
    return bounds
