"""What Delta Lake and Iceberg have in common. Each format's own library is the other party."""

import datetime
import json
import os
import random
import shutil
import signal
import threading
import time
import uuid
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest
from lakes import Delta, Iceberg, by_id
from live_jobs import Feed, on, written
from servers import patiently

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.testing import Collected, Simulator

pytestmark = pytest.mark.usefixtures("inline")
NOON = datetime.datetime(2026, 1, 2, 12, 0, 0, 123456, tzinfo=datetime.UTC)


@pytest.fixture(params=[Delta, Iceberg])
def table(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param(tmp_path)


@pytest.fixture
def cluster():
    with Simulator(0, faults=False) as simulator:
        yield simulator


def rows(*numbers):
    return [{"id": n, "day": f"d{n % 3}"} for n in numbers]


def write(how, records, sink):
    if how == "batch":
        return ab.stream(records).write(sink)
    with Simulator(0, faults=False) as cluster:
        return on(cluster, ab.stream(records)).start(sink).wait()


both_ways = pytest.mark.parametrize("how", ["batch", "live"])


@both_ways
def test_every_type_is_kept(table, how):
    full = {
        "id": 2**62,
        "flag": True,
        "weight": 0.1,
        "text": "é\0",
        "data": b"\xff",
        "price": Decimal("-12345678901234567.25"),
        "day": datetime.date(1, 1, 1),
        "instant": NOON.astimezone(datetime.timezone(datetime.timedelta(hours=2))),
        "local": NOON.replace(year=9999, tzinfo=None),
        "list": [[1, None], []],
        "struct": {"a": {"b": "c"}},
        'odd "name" `x`': 1,
    }
    given = [dict.fromkeys(full) | {"id": 1}, full]
    write(how, given, table.sink())
    assert by_id(table.rows()) == given
    assert by_id(table.read().to_list()) == given
    assert by_id(table.read().to_arrow().to_pylist()) == given


@pytest.mark.parametrize("engine", ["local", "live"])
def test_append_overwrite_and_versions(table, engine):
    engine = engines.Live(hosts=0) if engine == "live" else engine
    ab.stream(rows(*range(3000)), partitions=5).with_engine(engine).write(table.sink())
    first = table.version()
    ab.stream(rows(3000)).write(table.sink())
    assert table.read().with_engine(engine).count() == 3001
    ab.stream(rows(7)).write(table.sink(overwrite=True))
    assert table.rows() == rows(7) == table.read().with_engine(engine).to_list()
    assert table.at(first).with_engine(engine).to_list() == rows(*range(3000))
    ab.stream([]).write(table.sink(overwrite=True))
    assert table.rows() == [] == table.read().to_list()
    with pytest.raises(ab.ReadError, match="no (version|snapshot) 99"):
        table.at(99).to_list()


def test_a_live_job_overwrites_only_at_its_first_start(table, cluster):
    table.append(rows(1))
    feed = Feed([])
    for number in (2, 3):
        job = on(cluster, feed).start(table.sink(overwrite=True))
        feed.lists[0] += rows(number)
        cluster.advance(1)
        job.stop()
    assert by_id(table.rows()) == rows(2, 3)


def test_a_failed_batch_job_leaves_no_trace(table):
    with pytest.raises(ZeroDivisionError):
        ab.stream([1, 0], partitions=2).map(lambda n: {"id": 1 // n}).write(table.sink())
    with pytest.raises(ab.ReadError, match="no (Delta )?table"):
        table.read().to_list()


def test_read_parquet_refuses_and_names_the_reader(table):
    ab.stream(rows(1, 2)).write(table.sink(partition_by="day"))
    folder = os.path.dirname(file := table.files()[0])
    for path in (table.path, f"{table.path}/**/*.parquet", folder, os.path.dirname(table.path)):
        with pytest.raises(ab.ReadError, match=f"ab.read_{type(table).__name__.lower()}"):
            ab.read_parquet(path).to_list()
    assert ab.read_parquet(file).count() == 1


@both_ways
def test_partition_values_stay_values_inside_the_table(table, how, tmp_path):
    texts = [
        "..",
        "../../up",
        "a/b",
        "/",
        "a=b",
        "%2F",
        "*?#[x]",
        "é 世界",
        " ",
        "a+b",
        "x\n",
        None,
    ]
    given = [{"id": n, "a b": text} for n, text in enumerate(texts)]
    write(how, given, table.sink(partition_by="a b"))
    assert by_id(table.rows()) == given == by_id(table.read().to_list())
    files = {str(path) for path in tmp_path.rglob("*.parquet")}
    assert len(files) == len(texts) and all(name.startswith(f"{table.path}/") for name in files)
    with pytest.raises(ab.BadRecordError, match="'a b' cannot name a partition"):
        write(how, [{"id": 0, "a b": "x" * 300}], table.sink())
    with pytest.raises(ab.BadRecordError, match="'a b' is missing"):
        write(how, [{"id": 0}], table.sink())
    with pytest.raises(ab.UsageError, match=r"partitioned by \['a b'\]"):
        write(how, given, table.sink(partition_by="id"))


@pytest.mark.parametrize(
    "value", [-5, True, NOON.date(), NOON, NOON.replace(tzinfo=None), Decimal("1.5")], ids=repr
)
def test_partitions_keep_their_types_also_when_followed(table, cluster, value):
    ab.stream([{"id": 0, "p": value}]).write(table.sink(partition_by="p"))
    on(cluster, table.read(follow=True)).start(found := Collected())
    cluster.advance(1)
    ab.stream([{"id": 1, "p": value}]).write(table.sink())
    cluster.advance(2)
    assert found.records == [{"id": n, "p": value} for n in (0, 1)] == by_id(table.rows())


@both_ways
def test_the_schema_grows_and_older_rows_get_nulls(table, how):
    write(how, [{"id": 1, "to": {"city": "Oslo"}, "later": None}], table.sink())
    assert table.schema().names == ["id", "to"]
    write(how, [{"id": 2, "to": {"zip": 5}, "later": [{"a": 1}]}], table.sink())
    write(how, [{"id": 3, "later": [{"b": 2}]}], table.sink())
    expected = [
        {"id": 1, "to": {"city": "Oslo", "zip": None}, "later": None},
        {"id": 2, "to": {"city": None, "zip": 5}, "later": [{"a": 1, "b": None}]},
        {"id": 3, "to": None, "later": [{"a": None, "b": 2}]},
    ]
    assert by_id(table.rows()) == expected == by_id(table.read().to_list())


def test_a_batch_jobs_new_columns_hold_all_its_values(table):
    given = [{"id": 1, "n": 1, "d": Decimal(1)}, {"id": 2, "n": 2.5, "d": Decimal("100.125")}]
    ab.stream(given, partitions=2).write(table.sink())
    assert by_id(table.rows()) == given


@both_ways
def test_a_record_that_does_not_fit_names_the_field_or_is_diverted(table, how):
    schema = pa.schema([pa.field("id", pa.int64(), False), ("n", pa.int32())])
    ab.stream([]).write(table.sink(schema=schema))
    bad = {
        "'n' cannot hold": {"id": 1, "n": 1.5},
        "'n' cannot hold a value as int32": {"id": 1, "n": 2**40},
        "'id' is not nullable": {"n": 1},
        "'span' would be of the type duration": {"id": 1, "span": datetime.timedelta(1)},
        "'N' differs only in case": {"id": 1, "N": 1},
        r"'tags\[\]' has had no item": {"id": 1, "tags": []},
    }
    for message, record in bad.items():
        with pytest.raises(ab.BadRecordError, match=message):
            write(how, [{"id": 0}, record], table.sink())
    with pytest.raises(ab.BadRecordError, match="'more' is not among"):
        write(how, [{"id": 0, "more": 1}], table.sink(schema=schema))
    on_error = ab.divert(sinks.jsonl("bad.jsonl"))
    write(how, [*list(bad.values())[:5], {"id": 9}], table.sink(on_error=on_error, overwrite=True))
    assert table.read().to_arrow().schema == schema
    assert table.rows() == [{"id": 9, "n": None}] and len(written("bad.jsonl")) == 5


@dataclass
class Order:
    id: int
    token: uuid.UUID
    price: float
    note: str | None
    tags: list[int]
    counts: dict[str, int]


@both_ways
def test_a_class_gives_the_columns_their_types(table, how):
    first = Order(1, uuid.UUID(int=1), 2, None, [], {})
    second = Order(2, uuid.UUID(int=2), 2.5, "x", [1], {"a": 1})
    write(how, [first], table.sink())
    assert table.schema().names == list(vars(first))
    write(how, [second], table.sink())
    assert table.read(into=Order).sorted(lambda order: order.id).to_list() == [first, second]


@pytest.mark.parametrize("columns", ["0", "always"])
def test_files_that_cannot_match_are_not_opened(table, monkeypatch, columns):
    monkeypatch.setenv("ANABRANCH_COLUMNS", columns)
    for start in (0, 100, 200):
        given = [
            row | {"at": NOON.replace(year=2000 + start)} for row in rows(*range(start, start + 9))
        ]
        ab.stream(given).write(table.sink(partition_by="day"))
    everything = table.rows()
    late = NOON.replace(year=2200)
    tests = [
        lambda r: r["id"] >= 200 and r["day"] == "d1",
        lambda r: r["at"] >= late and r["day"] == "d1",
    ]
    if columns == "always":
        for file in table.files():
            if "day=d1" not in file or ab.read_parquet(file).first()["id"] < 200:
                os.remove(file)
    for test in tests:
        total = table.read().filter(test).collect(c.sum(lambda r: r["id"]))
        assert total == sum(row["id"] for row in filter(test, everything)) > 0
    if columns == "always":
        with pytest.raises(ab.ReadError, match="is gone"):
            table.read().to_list()


def test_chosen_columns(table):
    table.append(rows(1))
    assert table.read(columns=["day"]).to_list() == [{"day": "d1"}]
    with pytest.raises(ab.ReadError, match="no column 'typo'"):
        table.read(columns=["typo"]).to_list()


@pytest.mark.parametrize("seed", range(3))
def test_a_follower_gets_each_row_once_under_faults(table, seed):
    table.append(rows(*range(50)))
    table.append(rows(*range(50, 90)))
    with Simulator(seed, hosts=2) as cluster:
        on(cluster, table.read(follow=True)).start(found := Collected())
        for start in range(90, 150, 20):
            cluster.advance(1)
            table.append(rows(*range(start, start + 20)))
        table.append([{"id": 150, "day": "d0", "more": 1}])
        cluster.faults = False
        cluster.advance(30)
    *older, newest = by_id(found.records)
    assert [row["id"] for row in older] == list(range(150)) and newest["more"] == 1


def test_a_live_jobs_first_read_keeps_the_order_of_commits_and_of_rolled_files(table, cluster):
    for n in range(6):
        table.append(rows(n))
    ab.stream(rows(*range(6, 3000))).write(table.sink(roll_size="4KB"))
    on(cluster, table.read()).start(found := Collected()).wait()
    assert found.records == rows(*range(3000)) == table.read().to_list()
    assert len(table.files()) > 8


def test_no_row_is_late_because_another_partition_was_read_first(table, cluster):
    def commit(start):
        ab.stream(rows(*range(start, start + 300))).write(table.sink(partition_by="day"))
        cluster.advance(3)

    commit(0)
    stream = on(cluster, table.read(follow=True)).with_time(lambda row: row["id"])
    counts = stream.window(ab.tumbling(seconds=100)).collect_to_stream(c.count())
    job = counts.start(found := Collected())
    cluster.advance(3)
    commit(300)
    assert [count for _, count in found.records] == [100] * 5
    assert not any(node.late for node in job.status().nodes.values())


def test_a_follower_refuses_a_delete_or_counts_it_as_a_gap(table, cluster):
    table.append(rows(1, 2))
    job = on(cluster, table.read(follow=True)).start(found := Collected())
    cluster.advance(1)
    table.delete("id = 1")
    table.append(rows(3))
    with pytest.raises(ab.ReadError, match="changed or deleted rows"):
        job.wait(10)
    job = on(cluster, table.read(follow=True, skip_changes=True)).start(found)
    cluster.advance(2)
    assert found.records == rows(1, 2, 3) and job.status().nodes["source"].gaps == 1


def test_without_follow_each_run_reads_what_is_new_and_a_new_table_is_noticed(table):
    def run():
        table.read().with_engine(engines.Live("state", hosts=0)).write(sinks.jsonl("out.jsonl"))

    for number in (1, 2):
        table.append(rows(number))
        run()
    assert written("out.jsonl") == rows(1, 2)
    shutil.rmtree(table.path)
    if isinstance(table, Iceberg):
        table.catalog.drop_table(table.name)
    table.append(rows(3))
    with pytest.raises(ab.ReadError, match="made anew"):
        run()


@pytest.mark.parametrize("seed", range(3))
def test_each_record_is_written_once_under_faults(table, seed):
    given = rows(*range(200))
    with Simulator(seed, hosts=2) as cluster:
        stream = on(cluster, ab.stream(given))
        stream = stream.stateful_map(lambda r: r["id"] % 5, lambda s, r: (s, r), initial=int)
        job = stream.start(table.sink(partition_by="day", roll_seconds=0.5))
        cluster.advance(4)
        cluster.faults = False
        job.wait()
    assert by_id(table.rows()) == given


def test_a_column_that_another_writer_has_just_typed_is_found_when_staging(table, cluster):
    table.append([{"id": 0}])
    feed, on_error = Feed([]), ab.divert(sinks.jsonl("bad.jsonl"))
    job = on(cluster, feed).start(table.sink(on_error=on_error))
    table.append([{"id": 1, "n": 1}])
    feed.lists[0] += [{"id": 2, "n": 2.0}, {"id": 3, "n": 3.5}, {"id": 4, "n": None}]
    cluster.advance(3)
    job.stop()
    assert [row["n"] for row in by_id(table.rows())] == [None, 1, 2, None]
    assert [entry["record"] for entry in written("bad.jsonl")] == [{"id": 3, "n": 3.5}]


def staged(table, **options):
    """Give two appenders that both hold the same batch, as a host and its replacement do."""
    old, new = (table.sink(**options).appender() for _ in range(2))
    piece, _ = old.encode(rows(1, 2), None)
    return old, new, old.append(0, 0, [piece], None)


def test_a_replaced_host_that_commits_late_adds_nothing(table, monkeypatch):
    old, new, held = staged(table)
    destination = old._writer.table
    add = destination._add

    def overtaken(*arguments):
        new.publish(0, held)
        return add(*arguments)

    monkeypatch.setattr(destination, "_add", overtaken)
    old.publish(0, held)
    assert by_id(table.rows()) == rows(1, 2)
    assert len(list(Path(table.path).rglob("*.parquet"))) == 1


def test_a_commit_between_the_check_and_the_commit_is_noticed(table, monkeypatch):
    old, new, held = staged(table)
    answers = iter([False, False])

    def is_published(batches, noted):
        if (answer := next(answers, None)) is None:
            return noted == 0
        if not answers.__length_hint__():
            new.publish(0, held)
        return answer

    monkeypatch.setattr(old, "is_published", is_published)
    old.publish(0, held)
    assert by_id(table.rows()) == rows(1, 2)


@pytest.mark.slow
def test_an_older_store_and_a_lost_table_are_refused(table):
    def run(count):
        Path("in.jsonl").write_text("".join(json.dumps(r) + "\n" for r in rows(*range(count))))
        ab.read_jsonl("in.jsonl").with_engine(engines.Live("state", hosts=0)).write(table.sink())

    run(2)
    shutil.copytree("state", "older")
    run(4)
    os.rename("state", "newer")
    os.rename("older", "state")
    with pytest.raises(ab.WriteError, match="older copy"):
        run(6)
    shutil.rmtree("state")
    os.rename("newer", "state")
    shutil.rmtree(table.path)
    if isinstance(table, Iceberg):
        table.catalog.drop_table(table.name)
    with pytest.raises(ab.WriteError, match="lost commits"):
        run(6)


KILLED = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks

    stream = ab.read_jsonl("in.jsonl", follow=sys.argv[1] == "follow")
    stream = stream.with_engine(engines.Live("state", hosts=2))
    stream = stream.stateful_map(lambda r: r["id"] % 7, lambda s, r: (s, r), initial=int)
    job = stream.start(sinks.{}({}, partition_by="day", roll_seconds=0.1))
    print(flush=True)
    job.wait()
"""


def write_through_kills(scripts, table):
    """Meanwhile another writer appends, and compacts a Delta table."""
    source, luck = KILLED.format(type(table).__name__.lower(), table.arguments), random.Random(0)
    ab.stream(rows(-1)).write(table.sink(partition_by="day"))
    theirs, stop = [-1], threading.Event()

    def other_writer():
        while not stop.wait(0.3):
            table.append(rows(theirs[-1] - 1))
            theirs.append(theirs[-1] - 1)
            if isinstance(table, Delta) and len(theirs) % 4 == 0:
                table.open().optimize.compact()

    (other := threading.Thread(target=other_writer)).start()
    try:
        for start in range(0, 3000, 1000):
            with open(scripts.folder / "in.jsonl", "a") as file:
                file.writelines(json.dumps(row) + "\n" for row in rows(*range(start, start + 1000)))
            process = scripts.start(source, "follow", start_new_session=True)
            assert process.stdout.readline(), process.stderr.read()
            if start == 1000:
                patiently(lambda: len(table.rows()) > 1000)
            time.sleep(luck.uniform(0.2, 2))
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        scripts.run(source, "end")
        assert other.is_alive()
    finally:
        stop.set()
        other.join()
    assert by_id(table.rows()) == rows(*range(min(theirs), 3000)) == by_id(table.read().to_list())


@pytest.mark.slow
def test_kills_and_other_writers(scripts, table):
    write_through_kills(scripts, table)


@pytest.mark.parametrize("kind", [Delta, Iceberg])
def test_on_s3(s3, scripts, kind, cluster):
    root = f"s3://data/{os.urandom(4).hex()}"
    table = Delta(root) if kind is Delta else Iceberg(scripts.folder, warehouse=root)
    write_through_kills(scripts, table)
    on(cluster, table.read(follow=True).filter(lambda r: r["id"] > 2998)).start(
        found := Collected()
    )
    cluster.advance(2)
    table.append(rows(3000))
    cluster.advance(2)
    assert found.records == rows(2999, 3000)
    with pytest.raises(ab.ReadError, match=f"ab.read_{kind.__name__.lower()}"):
        ab.read_parquet(root).to_list()
