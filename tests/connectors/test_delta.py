"""What only Delta Lake has: upserts and deletes by key, and its table features."""

import datetime
import json
import os
import random
import threading
from decimal import Decimal
from pathlib import Path

import deltalake
import pyarrow as pa
import pytest
from lakes import Delta, by_id
from live_jobs import Feed, on, written

import anabranch as ab
from anabranch import sinks
from anabranch.testing import Collected, Simulator

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Delta(tmp_path)


def random_changes(luck, count, state):
    """Apply them to `state` too. Some updates change the key, and some leave a field out."""
    for _ in range(count):
        key, other, chance = luck.randrange(12), luck.randrange(12), luck.random()
        row = {"id": key, "day": luck.choice("ab"), "big": luck.choice([None, str(chance)])}
        if chance < 0.02:
            state.clear()
            yield ab.Change("truncate", "t", None, None, None)
        elif key not in state:
            state[key] = row
            yield ab.Change("insert", "t", (key,), None, row)
        elif chance < 0.25:
            del state[key]
            yield ab.Change("delete", "t", (key,), {"id": key}, None)
        else:
            row["id"] = new = key if other in state else other
            after = {name: row[name] for name in ("id", *luck.sample(["day", "big"], 1))}
            after = row if chance < 0.5 else after
            state[new] = state.pop(key) | after
            yield ab.Change("update", "t", (new,), None if new == key else {"id": key}, after)


SCHEMA = pa.schema({"id": pa.int64(), "day": pa.string(), "big": pa.string()})


@pytest.mark.parametrize("seed", range(6))
def test_random_changes_in_batch_jobs(table, seed):
    luck, state = random.Random(seed), {}
    for _ in range(5):
        changes = ab.stream(
            list(random_changes(luck, luck.choice([1, 5, 60]), state)), partitions=3
        )
        changes.write(table.sink(key="id", partition_by="day" if seed % 2 else None, schema=SCHEMA))
        assert by_id(table.rows()) == by_id(state.values())


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_in_a_live_job_under_faults(table, seed):
    luck, state, feed = random.Random(seed), {}, Feed([])
    with Simulator(seed, hosts=2) as cluster:
        job = on(cluster, feed).start(table.sink(key="id", roll_seconds=0.3, schema=SCHEMA))
        for _ in range(8):
            feed.lists[0] += random_changes(luck, 15, state)
            cluster.advance(0.5)
        cluster.faults = False
        cluster.advance(30)
        job.stop()
    assert by_id(table.rows()) == by_id(state.values())


def test_random_changes_in_postgres(postgres):
    name = postgres.table("id int PRIMARY KEY, day varchar(3) NOT NULL, big text")
    luck, state = random.Random(0), {}
    for _ in range(10):
        ab.stream(list(random_changes(luck, 60, state))).write(
            sinks.postgres(postgres.url, name, key="id")
        )
        assert ab.read_postgres(postgres.url, name, by="id").to_list() == by_id(state.values())


NOON = datetime.datetime(2026, 1, 2, 12, 0, 0, 123456, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    "key", ["it's", "x" * 100, NOON, NOON.date(), Decimal("1.123456789012345678"), b"\0", 2**60 + 1]
)
def test_keys_of_any_type_and_name_are_matched(table, key):
    name = 'k"; -- `a`.B'
    for value in range(4):
        given = [{name: key, "n": 1, "op": value}, {name: key, "n": 2, "op": 0}]
        ab.stream(given[: 1 if value else 2]).write(table.sink(key=[name, "n"]))
        assert sorted(table.rows(), key=lambda row: row["n"]) == given


def test_a_new_column_comes_last_and_brings_the_feature_that_it_needs(table):
    ab.stream([{"day": "a", "id": 1}]).write(table.sink(partition_by="day"))
    ab.stream([{"day": "a", "id": 2, "at": NOON.replace(tzinfo=None)}]).write(table.sink())
    assert table.schema().names == ["day", "id", "at"]
    assert "timestampNtz" in table.open().protocol().reader_features


def test_a_record_without_its_key_is_refused(table):
    bad = [{"n": 1}, {"id": None}, ab.Change("delete", "t", None, {"n": 1}, None)]
    for record in bad:
        with pytest.raises(ab.BadRecordError, match="'id'"):
            ab.stream([record]).write(table.sink(key="id"))
    ab.stream([*bad, {"id": 1}]).write(table.sink(key="id", on_error=ab.divert(sinks.jsonl("bad"))))
    assert table.rows() == [{"id": 1}] and len(written("bad")) == 3


def test_overwriting_by_key_keeps_the_last_of_each(table):
    table.append([{"id": 0, "n": 0}])
    given = [{"id": 1, "n": 1}, {"id": 1, "n": 2}]
    ab.stream(given).write(table.sink(key="id", overwrite=True))
    assert table.rows() == given[1:]
    with Simulator(0, faults=False) as cluster:
        on(cluster, Feed([{"id": 2, "n": 3}])).start(table.sink(key="id", overwrite=True))
        cluster.advance(3)
    assert table.rows() == [{"id": 2, "n": 3}]


def test_without_a_key_a_change_is_a_row(table):
    ab.stream([ab.Change("insert", "t", (1,), None, {"id": 1})]).write(table.sink())
    assert table.rows() == [{"op": "insert", "table": "t", "key": [1], "after": {"id": 1}}]


def test_a_delete_that_changes_nothing_is_noted_too(table):
    feed = Feed([ab.Change("truncate", "t", None, None, None)])
    with Simulator(0, faults=False) as cluster:
        job = on(cluster, feed).start(table.sink(key="id"))
        for record in ({"id": 1}, ab.Change("delete", "t", (5,), {"id": 5}, None), {"id": 2}):
            cluster.advance(3)
            feed.lists[0].append(record)
        cluster.advance(3)
        job.stop()
    assert by_id(table.rows()) == [{"id": 1}, {"id": 2}]


def test_a_replaced_hosts_late_merge_changes_nothing(table, monkeypatch):
    from anabranch.connectors.lake.delta import merging

    table.append([{"id": 0}])
    old, new = (table.sink(key="id").appender() for _ in range(2))
    held = old.append(0, 0, [old.encode([{"id": 1}], None)[0]], None)
    merge = merging.merge

    def overtaken(*arguments):
        monkeypatch.setattr(merging, "merge", merge)
        (thread := threading.Thread(target=new.publish, args=(0, held))).start()
        thread.join()
        merge(*arguments)

    monkeypatch.setattr(merging, "merge", overtaken)
    old.publish(0, held)
    assert by_id(table.rows()) == [{"id": 0}, {"id": 1}]


@pytest.mark.slow
def test_upserts_beside_another_writer_and_compaction(table):
    table.append([{"id": -1, "n": 0}])
    theirs, stop = [-1], threading.Event()

    def other_writer():
        while not stop.wait(0.05):
            table.append([{"id": theirs[-1] - 1, "n": 0}])
            theirs.append(theirs[-1] - 1)
            try:
                table.open().optimize.compact()
            except deltalake.exceptions.CommitFailedError:
                continue

    (other := threading.Thread(target=other_writer)).start()
    try:
        for n in range(15):
            ab.stream([{"id": id, "n": n} for id in range(5)]).write(table.sink(key="id"))
    finally:
        stop.set()
        other.join()
    assert by_id(table.rows()) == [{"id": id, "n": 14 * (id >= 0)} for id in range(min(theirs), 5)]


def test_a_follower_passes_over_compaction_and_misses_a_cleaned_log(table):
    for n in range(2):
        table.append([{"id": n}])
    with Simulator(0, faults=False) as cluster:
        job = on(cluster, table.at(0, follow=True)).start(found := Collected())
        table.open().optimize.compact()
        table.append([{"id": 2}])
        cluster.advance(3)
        assert found.records == [{"id": n} for n in range(3)]
        job.stop()
        table.append([{"id": 3}])
        table.append([{"id": 4}])
        table.open().create_checkpoint()
        for version in range(5):
            os.remove(f"{table.path}/_delta_log/{version:020}.json")
        with pytest.raises(ab.ReadError, match="no longer has the log of version 4"):
            on(cluster, table.read(follow=True)).start(found).wait(10)


def test_a_version_by_its_time(table):
    for n in range(2):
        table.append([{"id": n}])
        os.utime(f"{table.path}/_delta_log/{n:020}.json", (1e9 + 100 * n,) * 2)
    moment = datetime.datetime.fromtimestamp(1e9 + 50, datetime.UTC)
    assert table.at(moment).to_list() == [{"id": 0}]
    with pytest.raises(ab.ReadError, match="no version from before"):
        table.at(moment.replace(year=2000)).to_list()


def test_a_large_file_is_read_in_shares(table, monkeypatch):
    monkeypatch.setattr("anabranch.connectors.lake.source._SMALLEST_SHARE", 1000)
    properties = deltalake.WriterProperties(max_row_group_size=500)
    deltalake.write_deltalake(
        table.path, pa.table({"id": range(5000)}), writer_properties=properties
    )
    assert len(ab.sources.delta(table.path).partitions()) > 10
    for columns in ("0", "always"):
        monkeypatch.setenv("ANABRANCH_COLUMNS", columns)
        assert table.read().map(lambda row: row["id"]).to_list() == list(range(5000))
        with pytest.raises(ZeroDivisionError) as caught:
            table.read().filter(lambda r: r["id"] > 3000).map(
                lambda r: 1 // (r["id"] - 4321)
            ).count()
        assert "row 4322" in "".join(caught.value.__notes__)


@pytest.mark.parametrize("value", ["", "__HIVE_DEFAULT_PARTITION__"])
def test_a_partition_that_would_become_null_is_refused(table, value):
    with pytest.raises(ab.BadRecordError, match="back as null"):
        ab.stream([{"id": 1, "p": value}]).write(table.sink(partition_by="p"))


def test_rules_that_are_not_checked_are_refused_by_name(table):
    table.append([{"id": 1}])
    table.open().alter.add_constraint({"positive": "id > 0"})
    with pytest.raises(ab.WriteError, match="CHECK constraints"):
        ab.stream([{"id": -1}]).write(table.sink())
    table.open().alter.drop_constraint("positive")
    table.open().alter.set_table_properties({"delta.appendOnly": "true"})
    with pytest.raises(ab.WriteError, match="appendOnly"):
        ab.stream([{"id": 1}]).write(table.sink(key="id"))
    features = {"readerFeatures": ["fromTheFuture"], "writerFeatures": ["fromTheFuture"]}
    protocol = {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}}
    Path(f"{table.path}/_delta_log/{table.version() + 1:020}.json").write_text(json.dumps(protocol))
    with pytest.raises(ab.ReadError, match="fromTheFuture"):
        table.read().to_list()


def test_a_folder_with_other_files_does_not_become_a_table(table):
    ab.stream([{"id": 1}]).write(sinks.parquet(table.path))
    with pytest.raises(ab.WriteError, match="is no Delta table"):
        ab.stream([{"id": 1}]).write(table.sink())


def test_s3_options_in_either_spelling_and_a_wrong_secret(s3, monkeypatch):
    for name in s3:
        if name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    fsspec = {"key": "test", "secret": "test-secret", "endpoint_url": s3["AWS_ENDPOINT_URL"]}
    own = {
        name: s3[name]
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL")
    }
    ab.stream([{"id": 1}]).write(sinks.delta("s3://data/options", storage_options=fsspec))
    assert ab.read_delta("s3://data/options", storage_options=own).to_list() == [{"id": 1}]
    with pytest.raises(ab.ReadError) as caught:
        ab.read_delta("s3://data/options", storage_options=fsspec | {"secret": "hunter2"}).count()
    assert "hunter2" not in str(caught.value)
