"""read_postgres_changes, against a real server."""

import contextlib
import datetime
import gc
import os
import random
import shutil
import signal
import threading
import time
import uuid
import warnings
from dataclasses import dataclass
from decimal import Decimal

import pytest
from changing_tables import COLUMNS, apply, being_changed, make_table, random_transaction
from data_servers import Postgres
from lakes import Delta, by_id
from live_jobs import on
from manual import blocks
from servers import ROOT, patiently

import anabranch as ab
from anabranch import engines, sinks
from anabranch.connectors.following import Share
from anabranch.connectors.postgres.capture import follower as following
from anabranch.connectors.source import parsed
from anabranch.testing import Collected, Simulator

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(scope="module")
def logical():
    with Postgres(wal_level="logical") as server:
        yield server


@pytest.fixture
def postgres(logical, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield logical
    logical.run("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
    patiently(lambda: not logical.run("SELECT 1 FROM pg_replication_slots WHERE active"))
    logical.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


class Reader:
    """Drives a follower as a job does. `reopen` is a crash."""

    def __init__(self, server, *tables, **options):
        self.server, self.token, self.positions = server, os.urandom(4).hex(), {}
        self.follower, self.notes = None, []
        self.use(*tables, **options)

    def use(self, *tables, **options):
        self.source = ab.sources.postgres_changes(self.server.url, list(tables), **options)
        self.reopen()

    def close(self):
        if self.follower:
            self.follower.close()

    def reopen(self):
        self.close()
        self.follower = self.source.follower(Share("job", 0, 1, self.token), self.positions)

    def poll(self, count=1000):
        self.follower.committed()
        polled = self.follower.poll(count, 0.02)
        self.notes += [*polled.gaps, *polled.warnings]
        changes = []
        for piece in polled.pieces:
            self.positions = {piece.track: piece.position}
            changes += [c for batch in parsed(self.source, piece.batches) for c in batch.records]
        self.is_behind = bool(polled.behind)
        return changes

    def catch_up(self):
        self.reopen()
        changes, deadline = self.poll(), time.monotonic() + 30
        while self.is_behind:
            assert time.monotonic() < deadline
            changes += self.poll()
        return changes


@pytest.fixture
def reader(postgres):
    with contextlib.ExitStack() as stack:

        def make(*tables, **options):
            made = Reader(postgres, *tables, **options)
            stack.callback(made.close)
            return made

        yield make


def present(server, table, key="id"):
    changes = ab.read_postgres_changes(server.url, [table]).to_list()
    assert len(changes) == server.run(f"SELECT count(*) FROM {table}")[0][0]
    return {change.after[key]: change.after for change in changes}


def brief(changes):
    return [(change.op, change.key, change.before, change.after) for change in changes]


def test_rows_then_changes_in_the_order_of_commits(postgres, reader):
    table, other = (postgres.table("id int PRIMARY KEY, n int") for _ in range(2))
    postgres.run(f"INSERT INTO {table} VALUES (2, 0), (1, 0)")
    capture = reader(table)
    assert capture.catch_up() == [
        ab.Change("insert", table, (n,), None, {"id": n, "n": 0}) for n in (1, 2)
    ]
    with postgres.connect() as slow:
        slow.execute(f"UPDATE {table} SET n = 1 WHERE id = 1")
        postgres.run(f"UPDATE {table} SET id = 3 WHERE id = 2; INSERT INTO {other} VALUES (1)")
    postgres.run(f"DELETE FROM {table} WHERE id = 3; TRUNCATE {other}, {table}")
    assert brief(capture.catch_up()) == [
        ("update", (3,), {"id": 2}, {"id": 3, "n": 0}),
        ("update", (1,), None, {"id": 1, "n": 1}),
        ("delete", (3,), {"id": 3}, None),
        ("truncate", None, None, None),
    ]


@pytest.mark.parametrize("seed", range(6))
def test_crashes_during_the_copy_leave_no_gap_and_no_overlap(postgres, reader, seed):
    tables, luck = [make_table(postgres, rows=150) for _ in range(2)], random.Random(seed)
    if seed % 2:
        postgres.run("; ".join(f"ALTER TABLE {name} REPLICA IDENTITY FULL" for name in tables))
    capture, changes = reader(*tables), []
    with postgres.connect(autocommit=True) as connection:
        for _ in range(60):
            before = capture.positions
            polled = capture.poll(luck.choice([1, 20]))
            if luck.random() < 0.2:  # the answer was not committed
                capture.positions, polled = before, []
                capture.reopen()
            elif luck.random() < 0.2:
                capture.reopen()
            changes += polled
            for table in tables:
                random_transaction(connection, luck, table, 160)
    changes += capture.catch_up()
    assert apply({}, changes) == {table: present(postgres, table) for table in tables}
    assert not (seed % 2 and any(change.op == "truncate" for change in changes))


def test_a_copy_goes_on_in_the_servers_order_of_keys(postgres, reader):
    table = postgres.table('a text COLLATE "en-x-icu", n numeric, PRIMARY KEY (n, a)')
    postgres.run(f"INSERT INTO {table} VALUES ('a', 9), ('B', 9), ('c%', 9), ('a', 10)")
    capture, changes = reader(table), []
    while len(changes) < 2:
        changes += capture.poll(1)
    postgres.run(f"INSERT INTO {table} VALUES ('b', 9), ('C', 9); DELETE FROM {table} WHERE n = 10")
    keys = [change.key for change in changes + capture.catch_up()]
    assert keys == [(9, "a"), (9, "B"), (9, "b"), (9, "C"), (9, "c%")]


def test_a_table_without_a_key_is_copied_again_after_a_truncate(postgres, reader):
    table = postgres.table("n int")
    postgres.run(f"INSERT INTO {table} VALUES (1), (1), (2)")
    with pytest.raises(ab.ReadError, match="REPLICA IDENTITY FULL"):
        reader(table).poll()
    postgres.run(f"UPDATE {table} SET n = n")  # a publication would have made this fail
    postgres.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
    capture = reader(table)
    while not capture.poll(1):
        pass
    assert [change.op for change in capture.catch_up()] == ["truncate", *["insert"] * 3]
    postgres.run(f"UPDATE {table} SET n = 3 WHERE n = 2")
    assert brief(capture.catch_up()) == [("update", None, {"n": 2}, {"n": 3})]


def test_a_large_transaction_comes_in_parts_and_survives_crashes(postgres, reader):
    table = postgres.table("id int PRIMARY KEY")
    (capture := reader(table)).catch_up()
    postgres.run(f"INSERT INTO {table} SELECT generate_series(1, 20000); TRUNCATE {table}")
    changes = []
    while len(changes) < 15_000:
        changes += (part := capture.poll(3000))
        assert len(part) <= 3016
        if part:
            capture.reopen()
    keys = [change.key for change in changes + capture.catch_up()]
    assert keys == [*((n,) for n in range(1, 20_001)), None]


def test_an_unchanged_large_value_is_left_out_unless_old_rows_are_sent(postgres, reader):
    table = make_table(postgres, rows=10)
    (capture := reader(table)).catch_up()
    postgres.run(f"UPDATE {table} SET amount = 0 WHERE id = 10")
    postgres.run(f"ALTER TABLE {table} REPLICA IDENTITY FULL")
    postgres.run(f"UPDATE {table} SET amount = 1 WHERE id = 10")
    first, second = capture.catch_up()
    assert "big" not in first.after and first.before is None
    assert second.after["big"] == second.before["big"] == "x" * 3000 and second.key == (10,)


UTC = datetime.UTC
VALUES = [
    ("int8", "-9223372036854775808", -(2**63)),
    ("float8", "0.30000000000000004", 0.1 + 0.2),
    ("real", "Infinity", float("inf")),
    ("numeric", "1.000000000000000001", Decimal("1.000000000000000001")),
    ("bool", "f", False),
    ("text", "é\t\n\r\\N\\\b", "é\t\n\r\\N\\\b"),
    ("text", "\\N", "\\N"),
    ("bytea", "\\x00ff", b"\0\xff"),
    ("uuid", str(uuid.UUID(int=1)), uuid.UUID(int=1)),
    ("date", "0001-01-01", datetime.date(1, 1, 1)),
    (
        "timestamptz",
        "2026-01-01 02:00:00.5+02",
        datetime.datetime(2026, 1, 1, 0, 0, 0, 500000, UTC),
    ),
    ("timestamp", "2026-01-01", datetime.datetime(2026, 1, 1)),
    ("time", "12:00:01", datetime.time(12, 0, 1)),
    ("interval", "-1 day +25:00:00.25", datetime.timedelta(hours=1, seconds=0.25)),
    ("jsonb", '{"a": [1.5, null]}', {"a": [1.5, None]}),
    ("jsonb", '"text"', "text"),
    ("int[]", "{1,NULL}", [1, None]),
    ("text[]", '{"a,b","\\"","NULL"}', ["a,b", '"', "NULL"]),
    ("positive", "5", 5),
    ("mood", "glad", "glad"),
    ("inet", "10.0.0.1", "10.0.0.1"),
    ("jsonb", "null", "null"),
    ("jsonb", "[0.12345678901234567890]", "[0.12345678901234567890]"),
    ("interval", "1 year", "1 year"),
    ("time", "24:00:00", "24:00:00"),
]
BEYOND_DELTA = [
    ("date", "infinity", "infinity"),
    ("timestamp", "0044-03-15 BC", "0044-03-15 00:00:00 BC"),
    ("int[]", "[0:1]={1,2}", "[0:1]={1,2}"),
    ("int[]", "{{1},{2}}", [[1], [2]]),
]


def test_values_are_exact_in_the_copy_in_the_log_and_in_the_sinks(postgres, reader, tmp_path):
    values = VALUES + BEYOND_DELTA
    postgres.run(
        "CREATE DOMAIN positive AS int CHECK (VALUE > 0); CREATE TYPE mood AS ENUM ('glad')"
    )
    columns = "id int PRIMARY KEY, " + ", ".join(f"c{n} {v[0]}" for n, v in enumerate(values))
    table, copy = (
        postgres.table(f"{columns}, twice int GENERATED ALWAYS AS (id * 2) STORED") for _ in "ab"
    )
    insert = f"INSERT INTO {table} VALUES (%s{', %s' * len(values)})"
    postgres.run(insert, [1, *(text for _, text, _ in values)])
    postgres.run(
        "ALTER ROLE tester SET DateStyle = German; ALTER ROLE tester SET TimeZone = 'Asia/Tokyo'"
    )
    try:
        changes = (capture := reader(table)).catch_up()
        postgres.run(insert, [2, *(text for _, text, _ in values)])
        postgres.run(f"INSERT INTO {table} VALUES (3); UPDATE {table} SET id = 4 WHERE id = 2")
        changes += capture.catch_up()
    finally:
        postgres.run("ALTER ROLE tester RESET ALL")
    for change in changes[:2]:
        assert list(change.after.values())[1:] == [value for *_, value in values]
    ab.stream(changes).write(sinks.postgres(postgres.url, copy, key="id"))
    assert postgres.run(f"SELECT * FROM {table} EXCEPT SELECT * FROM {copy}") == []
    for change in changes:
        for n in range(len(VALUES), len(values)):
            del change.after[f"c{n}"]
    ab.stream(changes).write((delta := Delta(tmp_path)).sink(key="id"))
    as_text = {8: str(uuid.UUID(int=1)), 12: "12:00:01", 13: "0 days 1:00:00.250000"}
    as_text |= {14: '{"a": [1.5, null]}', 15: '"text"'}
    first, empty, _ = by_id(delta.rows())
    assert list(first.values())[1:] == [as_text.get(n, v[2]) for n, v in enumerate(VALUES)]
    assert set(empty.values()) == {3, None}


def test_added_columns_come_along_and_a_default_is_reported(postgres, reader):
    table = postgres.table("id int PRIMARY KEY, old int")
    (capture := reader(table)).catch_up()
    postgres.run(f"ALTER TABLE {table} ADD a int, DROP old; INSERT INTO {table} VALUES (1, 2)")
    assert [c.after for c in capture.catch_up()] == [{"id": 1, "a": 2}] and not capture.notes
    postgres.run(f"ALTER TABLE {table} ADD b int DEFAULT 7; INSERT INTO {table} VALUES (2)")
    capture.catch_up()
    (note,) = capture.notes
    postgres.run(note.partition("run: ")[2])
    assert [change.after["b"] for change in capture.catch_up()] == [7, 7]
    postgres.run(f"ALTER TABLE {table} DROP a, ADD a int; INSERT INTO {table} VALUES (3)")
    capture.catch_up()
    assert "'a' of" in capture.notes[1] and len(capture.notes) == 2


def test_tables_are_added_left_out_and_made_anew(postgres, reader, monkeypatch):
    first, second = (make_table(postgres, rows=2) for _ in range(2))
    state = apply({}, (capture := reader(first)).catch_up())
    for tables in ([first, second], [second], [first, second]):
        capture.use(*tables)
        apply(state, capture.catch_up())
        postgres.run(f"UPDATE {first} SET id = id + 5; UPDATE {second} SET id = id + 5")
    postgres.run(f"DROP TABLE {second}; CREATE TABLE {second} ({COLUMNS})")
    make_table(postgres, second, rows=1)
    monkeypatch.setattr(following, "_CHECK_EVERY", 0)
    with pytest.raises(ab.UnavailableError, match="was replaced"):
        capture.poll()
    assert apply(state, capture.catch_up()) == {t: present(postgres, t) for t in (first, second)}
    assert "copied again" in capture.notes[-1]


def test_a_partitioned_table_with_an_odd_name(postgres, reader):
    postgres.run(
        """CREATE SCHEMA "a.b"; CREATE TABLE "a.b"."it's 5%" ("I%d" int PRIMARY KEY)
            PARTITION BY RANGE ("I%d");
        CREATE TABLE low PARTITION OF "a.b"."it's 5%" FOR VALUES FROM (0) TO (10);
        CREATE TABLE high PARTITION OF "a.b"."it's 5%" FOR VALUES FROM (10) TO (20);
        INSERT INTO low VALUES (1), (2)"""
    )
    capture, changes = reader(("a.b", "it's 5%")), []
    while not changes:
        changes += capture.poll(1)
    postgres.run("""UPDATE "a.b"."it's 5%" SET "I%d" = 11 WHERE "I%d" = 1""")
    state = apply({}, changes + capture.catch_up(), "I%d")
    assert {name: sorted(rows) for name, rows in state.items()} == {"a.b.it's 5%": [2, 11]}


def test_the_manuals_example(postgres, scripts):
    postgres.run("CREATE TABLE orders (id int PRIMARY KEY, item text)")
    page, env = ROOT / "docs/change-capture.md", {"POSTGRES_URL": postgres.url}
    assert scripts.run("\n".join(blocks(page, "python")), env=env) == "".join(blocks(page, "text"))
    assert slots(postgres) == 0


def start(server, tables, url=None, **options):
    stream = ab.read_postgres_changes(url or server.url, tables, **options)
    return stream.with_engine(engines.Live("state", hosts=0)).start(sinks.jsonl("out.jsonl"))


def test_a_wrong_wal_level_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Postgres() as plain, pytest.raises(ab.ReadError, match="SET wal_level = logical"):
        start(plain, [plain.table("id int PRIMARY KEY")])


def test_each_missing_right_says_what_to_run(postgres):
    table = make_table(postgres, rows=1)
    postgres.run("CREATE ROLE limited LOGIN PASSWORD 'pw'")
    url = f"postgresql://limited:pw@127.0.0.1:{postgres.port}/postgres"
    for _ in range(2):
        with pytest.raises(ab.ReadError, match="Run: (ALTER ROLE|GRANT)") as caught:
            start(postgres, [table], url)
        postgres.run(str(caught.value).partition("Run: ")[2])
    with start(postgres, [table], url) as job, pytest.raises(ab.ReadError, match="owner") as caught:
        job.wait(20)
    postgres.run(str(caught.value).partition("owner run ")[2].partition(", and pass")[0])
    with start(postgres, [table], url, publication="my_changes", follow=False) as job:
        job.wait(20)
    assert ab.read_jsonl("out.jsonl").first()["op"] == "insert"
    postgres.run("ALTER PUBLICATION my_changes SET (publish = 'insert')")
    with start(postgres, [table], url, publication="my_changes") as job:
        with pytest.raises(ab.ReadError, match="does not publish all"):
            job.wait(20)
        job.delete()
    assert slots(postgres) == 0


def test_a_lost_slot_and_an_older_store_say_what_to_do(postgres):
    table = make_table(postgres, rows=1)

    def run():
        postgres.run(f"UPDATE {table} SET amount = amount + 1")
        with start(postgres, [table], follow=False) as job:
            job.wait(20)

    run()
    shutil.copytree("state", "older")
    run()
    run()
    os.rename("state", "newer")
    os.rename("older", "state")
    with pytest.raises(ab.ReadError, match="older copy"):
        run()
    shutil.rmtree("state")
    os.rename("newer", "state")
    postgres.run("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")
    with pytest.raises(ab.ReadError, match=r"is lost(.|\n)*a new name"):
        run()


@pytest.mark.slow
def test_the_server_can_shut_down_while_the_job_does_not_read(postgres, reader):
    table = make_table(postgres, rows=1)
    capture = reader(table)
    without_timeout = f"{postgres.url}?options=-cwal_sender_timeout%3D0"
    capture.source = ab.sources.postgres_changes(without_timeout, [table])
    capture.catch_up()
    assert capture.poll() == []  # this opens the stream
    postgres.run(f"UPDATE {table} SET amount = 7")
    postgres.restart()
    with pytest.raises(ab.UnavailableError):
        capture.poll()
    assert [change.after["amount"] for change in capture.catch_up()] == [7]


def test_a_follower_that_is_dropped_frees_its_slot(postgres, reader):
    capture, active = (
        reader(make_table(postgres, rows=1)),
        "SELECT active FROM pg_replication_slots",
    )
    capture.catch_up()
    capture.poll()
    patiently(lambda: postgres.run(active) == [(True,)])
    watch = next(t for t in threading.enumerate() if t.name == "anabranch-capture")
    with warnings.catch_warnings(action="ignore", category=ResourceWarning):
        capture.follower = None
        patiently(lambda: gc.collect() >= 0 and postgres.run(active) == [(False,)])
    patiently(lambda: not watch.is_alive())


def slots(server):
    return server.run("SELECT count(*) FROM pg_replication_slots")[0][0]


def test_an_idle_job_lets_go_of_the_wal_and_status_shows_the_lag(postgres, monkeypatch):
    monkeypatch.setattr(following, "_IDLE_SECONDS", 0.2)
    table, other = make_table(postgres, rows=1), postgres.table("text text")
    fill = f"INSERT INTO {other} SELECT repeat('x', 1000) FROM generate_series(1, 5000)"
    kept = "SELECT pg_current_wal_lsn() - restart_lsn FROM pg_replication_slots"
    with start(postgres, [table]) as job:
        patiently(lambda: os.path.getsize("out.jsonl"))
        postgres.run(fill)
        patiently(lambda: postgres.run("CHECKPOINT") or postgres.run(kept)[0][0] < 100_000)
        patiently(lambda: job.status().nodes["source"].lag in range(100_000))
    postgres.run(fill)
    patiently(lambda: job.status().nodes["source"].lag > 5_000_000)
    assert "the slot's lag: 5" in str(job.status())
    publications = postgres.run("SELECT count(*) FROM pg_publication")[0][0]
    start(postgres, [table]).delete()
    assert slots(postgres) == 0
    assert postgres.run("SELECT count(*) FROM pg_publication") == [(publications - 1,)]


def test_a_job_without_a_store_and_a_dropped_source_leave_no_slot(postgres):
    changes = ab.read_postgres_changes(postgres.url, [make_table(postgres, rows=3)])
    with engines.Live(hosts=0) as temporary:
        assert len(changes.with_engine(temporary).limit(2).to_list()) == 2
        with changes.with_engine(temporary).start(sinks.discard()):
            patiently(lambda: slots(postgres))
    assert slots(postgres) == 0
    for name, drop in (("old", []), ("new", ["old"])):
        stream = changes.named(name).with_engine(engines.Live("state", hosts=0))
        with stream.start(sinks.discard(), drop=drop) as job:
            patiently(lambda: job.status().nodes[name].records_out)  # noqa: B023
        assert slots(postgres) == 1


@dataclass
class Order:
    id: int
    amount: Decimal | None


def test_typed_changes_reach_a_copy(postgres, tmp_path):
    table, delta = make_table(postgres, rows=10), Delta(tmp_path)
    stream = ab.read_postgres_changes(postgres.url, [table], follow=False, into=Order)
    for statement in (
        "SELECT 1",
        f"UPDATE {table} SET id = 11 WHERE id = 10; DELETE FROM {table} WHERE id < 9",
    ):
        postgres.run(statement)
        stream.with_engine(engines.Live("state", hosts=0)).write(delta.sink(key="id"))
    assert by_id(delta.rows()) == [{"id": 9, "amount": 9}, {"id": 11, "amount": 10}]
    assert str(delta.schema().field("amount").type) == "decimal128(12, 2)"


def test_a_sink_whose_key_is_not_the_tables_is_refused(postgres, reader, tmp_path):
    table = make_table(postgres, rows=1)
    (capture := reader(table)).catch_up()
    postgres.run(f"UPDATE {table} SET day = 'other'")
    with pytest.raises(ab.BadRecordError, match="REPLICA IDENTITY FULL"):
        ab.stream(capture.catch_up()).write(Delta(tmp_path).sink(key="day"))


@pytest.mark.parametrize("rule", ["", "UNIQUE DEFERRABLE", "UNIQUE"])
def test_keys_may_shift_only_if_no_two_rows_ever_share_one(postgres, reader, tmp_path, rule):
    table, delta = postgres.table(f"id int PRIMARY KEY, place int {rule}"), Delta(tmp_path)
    postgres.run(
        f"ALTER TABLE {table} REPLICA IDENTITY FULL; INSERT INTO {table} VALUES (1, 1), (2, 2)"
    )
    changes = (capture := reader(table)).catch_up()
    postgres.run(f"UPDATE {table} SET place = place + {-1 if rule == 'UNIQUE' else 1}")
    stream = ab.stream(changes + capture.catch_up())
    if rule == "UNIQUE":
        stream.write(delta.sink(key="place"))
        assert by_id(delta.rows()) == [{"id": 1, "place": 0}, {"id": 2, "place": 1}]
    else:
        with pytest.raises(ab.BadRecordError, match="may share for a moment"):
            stream.write(delta.sink(key="place"))


def test_a_uuid_finds_its_row_in_a_text_column(postgres):
    table, id = postgres.table("id text PRIMARY KEY, n int"), uuid.UUID(int=1)
    changes = [ab.Change("update", "t", (id,), None, {"id": id, "n": n}) for n in (1, 2)]
    ab.stream(changes).write(sinks.postgres(postgres.url, table, key="id"))
    assert postgres.run(f"SELECT * FROM {table}") == [(str(id), 2)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_under_simulated_faults(postgres, seed):
    table, luck = make_table(postgres, rows=300), random.Random(seed)
    with Simulator(seed, hosts=2) as cluster, postgres.connect(autocommit=True) as connection:
        job = on(cluster, ab.read_postgres_changes(postgres.url, [table])).start(
            found := Collected()
        )
        for _ in range(30):
            cluster.advance(0.1)
            random_transaction(connection, luck, table, 300)
        cluster.faults, expected = False, {table: present(postgres, table)}
        patiently(lambda: cluster.advance(1) or apply({}, found.records) == expected)
        job.delete()


COPYING = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks

    url, table, copy, follow = sys.argv[1:]
    changes = ab.read_postgres_changes(url, [table], follow=follow == "follow")
    changes = changes.with_engine(engines.Live("state", hosts=2))
    changes = changes.tee(sinks.postgres(url, copy, key="id"), name="copy")
    job = changes.start(sinks.delta("lake", key="id", partition_by="day", roll_seconds=0.2))
    print(flush=True)
    job.wait()
"""


@pytest.mark.slow
def test_a_changing_table_equals_its_copies_after_kills_and_restarts(postgres, scripts):
    table, copy, luck = make_table(postgres, rows=30_000), postgres.table(COLUMNS), random.Random(0)
    with being_changed(postgres, random.Random(1), table, 30_500):
        for round in range(8):
            process = scripts.start(
                COPYING, postgres.url, table, copy, "follow", start_new_session=True
            )
            assert process.stdout.readline(), process.stderr.read()
            time.sleep(luck.uniform(0.5, 2.5))
            if round in (2, 6):
                postgres.restart()
                time.sleep(2)
            if round == 4:
                with postgres.down():
                    time.sleep(0.5)
                time.sleep(2)
            assert process.poll() is None, process.stderr.read()
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    scripts.run(COPYING, postgres.url, table, copy, "end")
    query = "SELECT id, day, amount, details::text, at, big FROM {} ORDER BY id"
    expected = postgres.run(query.format(table))
    assert postgres.run(query.format(copy)) == expected
    in_lake = by_id(Delta(scripts.folder, "lake").rows())
    names = ("id", "day", "amount", "details", "at", "big")
    assert [tuple(row[name] for name in names) for row in in_lake] == expected
