"""What only Iceberg has: columns by id, hidden partitions, catalogs and delete files."""

import datetime
import uuid

import pyarrow as pa
import pytest
from lakes import Iceberg, by_id
from live_jobs import on
from pyiceberg import transforms
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record

import anabranch as ab
from anabranch import engines, sinks
from anabranch.testing import Collected, Simulator

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Iceberg(tmp_path)


def test_a_renamed_column_keeps_its_values_and_one_made_anew_does_not(table):
    table.append([{"id": 1, "a": "kept", "b": "dropped"}])
    first = table.version()
    with table.open().update_schema() as update:
        update.rename_column("a", "c").delete_column("b")
    ab.stream([{"id": 2, "b": 5}]).write(table.sink())
    assert table.read().to_list() == [
        {"id": 1, "c": "kept", "b": None},
        {"id": 2, "c": None, "b": 5},
    ]
    assert table.at(first).to_list() == [{"id": 1, "a": "kept", "b": "dropped"}]


def test_a_tables_own_partitions_are_followed(table):
    start = datetime.datetime(2026, 1, 1)
    given = [{"id": n, "at": start + datetime.timedelta(hours=n)} for n in range(48)]
    ab.stream([]).write(table.sink(schema=pa.Table.from_pylist(given).schema))
    with table.open().update_spec() as spec:
        spec.add_field("at", transforms.DayTransform()).add_field(
            "id", transforms.BucketTransform(2)
        )
    ab.stream(given, partitions=5).write(table.sink())
    assert by_id(table.rows()) == given and len(table.files()) == 4


def test_a_uuid_cannot_name_a_partition(table):
    with pytest.raises(ab.BadRecordError, match="Convert it to text"):
        ab.stream([{"id": 1, "p": uuid.UUID(int=1)}]).write(table.sink(partition_by="p"))


def test_a_catalog_object_a_name_and_relative_paths(table, monkeypatch):
    relative = {"uri": "sqlite:///catalog.db", "warehouse": "lake"}
    ab.stream([{"id": 1}]).with_engine("local").write(sinks.iceberg(table.name, catalog=relative))
    assert table.files()[0].startswith(table.path)
    assert ab.read_iceberg(table.name, catalog=table.catalog).with_engine("local").count() == 1
    with pytest.raises(ab.ReadError, match="catalog 'other' has no table"):
        ab.read_iceberg(table.name, catalog=relative | {"name": "other"}).count()
    with pytest.raises(ab.UsageError, match="namespace.table"):
        ab.read_iceberg("orders", catalog=relative)


def test_equality_deletes_are_refused_by_name(table):
    table.append([{"id": 1}])
    deletes = DataFile.from_args(
        content=DataFileContent.EQUALITY_DELETES,
        file_path=f"{table.path}/data/deletes.parquet",
        file_format=FileFormat.PARQUET,
        partition=Record(),
        record_count=1,
        file_size_in_bytes=1,
        equality_ids=[1],
    )
    with table.open().transaction() as change, change.update_snapshot().fast_append() as addition:
        addition.append_data_file(deletes)
    with pytest.raises(ab.ReadError, match="equality deletes"):
        table.read().to_list()


def expire_old_snapshots(table):
    later = datetime.datetime.now(datetime.UTC) + datetime.timedelta(1)
    table.open().maintenance.expire_snapshots().older_than(later).commit()


def test_a_follower_starts_on_an_empty_table_and_notices_a_rollback(table):
    ab.stream([]).write(table.sink(schema=pa.schema({"id": pa.int64()})))
    with Simulator(0, faults=False) as cluster:
        job = on(cluster, table.read(follow=True)).start(found := Collected())
        versions = []
        for n in range(2):
            cluster.advance(2)
            table.append([{"id": n}])
            versions.append(table.version())
        cluster.advance(2)
        assert found.records == [{"id": 0}, {"id": 1}]
        table.open().manage_snapshots().rollback_to_snapshot(versions[0]).commit()
        with pytest.raises(ab.ReadError, match="rolled back"):
            job.wait(10)


def test_expiry_is_no_gap_unless_it_takes_unread_snapshots(table):
    def run():
        table.read().with_engine(engines.Live("state", hosts=0)).write(sinks.jsonl("out.jsonl"))
        return [row["id"] for row in ab.read_jsonl("out.jsonl")]

    ab.stream([]).write(table.sink(schema=pa.schema({"id": pa.int64()})))
    assert run() == []
    for n in range(2):
        table.append([{"id": n}])
    expire_old_snapshots(table)
    assert sorted(run()) == [0, 1]
    table.append([{"id": 2}])
    expire_old_snapshots(table)
    assert run()[2:] == [2]
    for n in (3, 4):
        table.append([{"id": n}])
    expire_old_snapshots(table)
    with pytest.raises(ab.ReadError, match="expire"):
        run()


def test_the_batch_number_outlives_its_snapshot(table):
    appender = table.sink().appender()
    held = appender.append(0, 0, [appender.encode([{"id": 1}], None)[0]], None)
    appender.publish(0, held)
    table.append([{"id": 2}])
    expire_old_snapshots(table)
    appender.publish(0, held)
    assert by_id(table.rows()) == [{"id": 1}, {"id": 2}]
