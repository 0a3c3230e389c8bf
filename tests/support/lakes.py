"""A Delta or an Iceberg table, with the same ways to reach it: ours, and its own library's."""

import contextlib
import os
from pathlib import Path

import deltalake
import pyarrow as pa
from pyiceberg.catalog import load_catalog
from pyiceberg.exceptions import CommitFailedException

import anabranch as ab
from anabranch import sinks


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


class Delta:
    def __init__(self, folder, name="table"):
        self.path = f"{folder}/{name}"
        self.arguments = repr(self.path)
        self.options = {"aws_allow_http": "true"} if self.path.startswith("s3:") else None

    def sink(self, **options):
        return sinks.delta(self.path, **options)

    def read(self, **options):
        return ab.read_delta(self.path, **options)

    def at(self, version, **options):
        return self.read(version=version, **options)

    def open(self):
        return deltalake.DeltaTable(self.path, storage_options=self.options)

    def rows(self):
        if not deltalake.DeltaTable.is_deltatable(self.path, self.options):
            return []
        return pa.table(self.open().scan().read_all()).to_pylist()

    def schema(self):
        return pa.schema(self.open().schema().to_arrow())

    def version(self):
        return self.open().version()

    def append(self, rows):
        options = {"mode": "append", "schema_mode": "merge", "storage_options": self.options}
        while True:
            with contextlib.suppress(deltalake.exceptions.CommitFailedError):
                return deltalake.write_deltalake(self.path, pa.Table.from_pylist(rows), **options)

    def delete(self, condition):
        self.open().delete(condition)

    def files(self):
        return self.open().file_uris()


class Iceberg:
    def __init__(self, folder, name="table", warehouse=None):
        self.name = f"shop.{name}"
        self.properties = {"uri": f"sqlite:///{folder}/catalog.db"}
        self.properties["warehouse"] = warehouse or f"file://{folder}/lake"
        if warehouse:
            self.properties["s3.endpoint"] = os.environ["AWS_ENDPOINT_URL"]
            self.properties["s3.region"] = "us-east-1"
        self.arguments = f"{self.name!r}, catalog={self.properties!r}"
        self.catalog = load_catalog("default", **self.properties)
        self.path = str(Path(folder, "lake", "shop", name))

    def sink(self, **options):
        return sinks.iceberg(self.name, catalog=self.properties, **options)

    def read(self, **options):
        return ab.read_iceberg(self.name, catalog=self.properties, **options)

    def at(self, version, **options):
        return self.read(snapshot=version, **options)

    def open(self):
        return self.catalog.load_table(self.name)

    def rows(self):
        exists = self.catalog.table_exists(self.name)
        return self.open().scan().to_arrow().to_pylist() if exists else []

    def schema(self):
        return self.open().schema().as_arrow()

    def version(self):
        return self.open().current_snapshot().snapshot_id

    def append(self, rows):
        table = pa.Table.from_pylist(rows)
        self.catalog.create_namespace_if_not_exists("shop")
        self.catalog.create_table_if_not_exists(self.name, table.schema)
        if set(table.column_names) - set(self.schema().names):
            with self.open().update_schema() as update:
                update.union_by_name(table.schema)
        while True:
            with contextlib.suppress(CommitFailedException):
                return self.open().append(table)

    def delete(self, condition):
        self.open().delete(condition)

    def files(self):
        return [
            task.file.file_path.removeprefix("file://") for task in self.open().scan().plan_files()
        ]
