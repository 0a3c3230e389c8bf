"""Open a Delta table, and refuse the features that we cannot honour."""

import json
import os
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from anabranch.base.errors import Error, UsageError
from anabranch.base.extras import LazyModule, import_extra
from anabranch.base.system.locations import Location, PathLike
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.lake.schemas import with_single_types
from anabranch.connectors.lake.storage import location_of, s3_options, secrets_in

deltalake: Any = LazyModule("deltalake", "delta")
exceptions: Any = LazyModule("deltalake.exceptions", "delta")

_READABLE = {"columnMapping", "deletionVectors", "timestampNtz", "v2Checkpoint"}
_READABLE |= {"vacuumProtocolCheck", "variantType"}
_WRITABLE = _READABLE | {"appendOnly", "changeDataFeed", "checkConstraints", "generatedColumns"}
_WRITABLE |= {"invariants"}
"""A table may have these in its protocol. Whether it uses some of them is checked apart."""
_COLUMN_RULES = {
    "delta.invariants": "invariants",
    "delta.generationExpression": "generated columns",
    "delta.identity.start": "identity columns",
}
_FSSPEC_ONLY = ("key", "secret", "token", "anon", "endpoint_url", "region_name", "client_kwargs")


class DeltaAddress:
    def __init__(self, path: PathLike, storage_options: Mapping[str, Any] | None) -> None:
        import_extra("deltalake", "delta")
        import_extra("pyarrow.parquet", "delta")
        self._given = dict(storage_options or {})
        self.secrets = secrets_in(self._given)
        self.location = self.location_of(Location.of(path).path.rstrip("/"))
        if set(self.location.path) & set("#?[]%\\^|"):
            raise UsageError(
                f"deltalake cannot open {self.location}, because of a character in its path.\n"
                "Choose a path without any of # ? [ ] % \\ ^ |."
            )

    def location_of(self, path: str) -> Location:
        return location_of(path, self._given)

    @property
    def options(self) -> dict[str, str]:
        """In deltalake's spelling."""
        if not self.location.path.startswith(("s3://", "s3a://")):
            return {name: str(value) for name, value in self._given.items()}
        options = {n.lower(): str(v) for n, v in self._given.items() if n not in _FSSPEC_ONLY}
        options |= {option.delta: str(v) for option, v in s3_options(self._given).items()}
        if options.get("aws_endpoint_url", os.environ.get("AWS_ENDPOINT_URL", "")).startswith(
            "http:"
        ):
            options.setdefault("aws_allow_http", "true")
        return options

    def open(self, version: int | None = None) -> Any:
        """Give None if there is no table."""
        try:
            return deltalake.DeltaTable(self.location.path, version, self.options)
        except exceptions.TableNotFoundError:
            return None

    def commit_file(self, version: int) -> Location:
        return self.location / f"_delta_log/{version:020}.json"

    def check(self, table: Any, kind: type[Error], *, writing: bool) -> None:
        for feature in _refused_features(table, writing):
            raise self.refusal(feature, kind)

    def refusal(self, feature: str, kind: type[Error]) -> Error:
        advice = {
            "deletion vectors": "In Spark, set delta.enableDeletionVectors to false, and run "
            "REORG TABLE ... APPLY (PURGE)."
        }
        return kind(
            f"The Delta table {self.location} uses {feature}, which anabranch cannot honour.\n"
            + advice.get(feature, "Use a table without that.")
        )


class NewestTable:
    """Opening a large table takes long, so each thread keeps one and brings it up to date."""

    def __init__(self, address: DeltaAddress) -> None:
        self._address, self._own = address, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return NewestTable, (self._address,)

    def get(self) -> Any:
        """Give None if there is no table. The next call changes the table that this one gave."""
        table, version, start = getattr(self._own, "kept", (None, 0, None))
        if table and start and start == self._start_of(version):  # it is still the same table
            table.update_incremental()
        elif (table := self._address.open()) is None:
            return None
        self._own.kept = table, table.version(), self._start_of(table.version())
        return table

    def _start_of(self, version: int) -> bytes | None:
        """Give a commit file's first bytes. They hold its time, which differs in a new table."""
        try:
            with self._address.commit_file(version).open() as file:
                return file.read(4096)
        except FileNotFoundError:
            return None


def arrow_schema(table: Any) -> Any:
    found = pa.schema(table.schema().to_arrow())
    return pa.schema(with_single_types(pa.struct(found), lambda kind: kind))


def _refused_features(table: Any, writing: bool) -> Iterator[str]:
    protocol, settings = table.protocol(), table.metadata().configuration
    features = set(protocol.reader_features or ())
    if settings.get("delta.columnMapping.mode", "none") != "none":
        yield "column mapping"
    if writing:
        features |= set(protocol.writer_features or ())
        if any(name.startswith("delta.constraints.") for name in settings):
            yield "CHECK constraints"
    for node in _nodes(json.loads(table.schema().to_json())):
        if "variant" in (node.get("type"), node.get("elementType"), node.get("valueType")):
            yield "the type variant"
        if writing:
            yield from (
                rule for key, rule in _COLUMN_RULES.items() if key in node.get("metadata", ())
            )
    unknown = features - (_WRITABLE if writing else _READABLE)
    yield from (f"the table feature {name}" for name in sorted(unknown))


def has_deletion_vectors(actions: Any) -> bool:
    """`actions` are the table's add actions, in Arrow."""
    if "deletion_vector" not in actions.column_names:
        return False
    return bool(actions["deletion_vector"].null_count < len(actions))


def _nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Give the fields and the nested types of a schema in Delta's JSON."""
    if isinstance(node, dict):
        yield node
        inside = [node.get(name) for name in ("type", "elementType", "keyType", "valueType")]
        for inner in (*node.get("fields", ()), *inside):
            yield from _nodes(inner)
