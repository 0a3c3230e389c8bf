"""A table that changes while it is read or polled."""

import contextlib
import random
import threading

import pytest
from servers import eventually

import anabranch as ab
from anabranch.connectors.following import Share
from anabranch.connectors.postgres.rounds import ColumnPosition


class Poller:
    """Each call opens a new follower at the last position, and gives the ids that it finds."""

    def __init__(self, url, *table, position=None, **options):
        self.source = ab.sources.postgres(url, *table, follow=True, every=0.001, **options)
        self.positions = {"rows": position} if position else {}

    def __call__(self, count=500, polls=200):
        ids = []
        with contextlib.closing(self.source.follower(Share("job", 0, 1), self.positions)) as own:
            for _ in range(polls):
                result = own.poll(count, 0)
                for piece in result.pieces:
                    self.positions = {piece.track: piece.position}
                    ids += [row["id"] for batch in piece.batches for row in batch.records]
                if not result.behind:
                    break
        return sorted(ids)


@pytest.mark.parametrize(
    ("kind", "values"),
    [("numeric", ["1.0", "1.00", "1"]), ("interval", ["1 day", "24:00", "1 day"])],
)
def test_equal_values_that_print_differently_come_once(postgres, kind, values):
    table = postgres.table(f"id int, v {kind}")
    poll = Poller(postgres.url, table, by="v")
    postgres.run(f"INSERT INTO {table} VALUES (0, %s), (1, %s)", values[:2])
    assert [poll(), poll()] == [[0, 1], []]
    postgres.run(f"INSERT INTO {table} VALUES (2, %s)", values[2:])
    assert [poll(), poll()] == [[2], []]


@pytest.mark.parametrize("how", ["key", "no key", "query"])
def test_editing_the_newest_row_does_not_bring_it_again(postgres, how):
    table = postgres.table(f"id int {'PRIMARY KEY' * (how == 'key')}, note text")
    where = {"query": f"SELECT * FROM {table}"} if how == "query" else {"table": table}
    poll = Poller(postgres.url, by="id", **where)
    postgres.run(f"INSERT INTO {table} VALUES (1), (2)")
    assert poll() == [1, 2]
    for change in (
        "UPDATE {} SET note = 'x'",
        "ALTER TABLE {} ADD n int",
        "ALTER TABLE {} DROP note",
    ):
        postgres.run(change.format(table))
        assert poll() == []
    postgres.run(f"UPDATE {table} SET n = 1; INSERT INTO {table} VALUES (3)")
    assert poll() == [3]


@pytest.mark.parametrize("key", ["", ", PRIMARY KEY (id, at)"])
def test_ties_are_known_after_a_new_column_and_in_another_time_zone(postgres, key):
    table = postgres.table(f"id int, at timestamptz DEFAULT '2026-01-01'{key}")
    postgres.run(f"INSERT INTO {table} VALUES (1), (2)")
    assert (first := Poller(postgres.url, table, by="at"))() == [1, 2]
    postgres.run(f"ALTER TABLE {table} ADD n int; INSERT INTO {table} VALUES (3)")
    url = f"{postgres.url}?options=-cTimeZone%3DAsia/Tokyo"
    assert Poller(url, table, by="at", position=first.positions["rows"])() == [3]


def test_without_a_key_a_row_may_replace_another_where_ties_occur(postgres):
    table = postgres.table("id int, v int")
    poll = Poller(postgres.url, table, by="v")
    postgres.run(f"INSERT INTO {table} VALUES (1, 1), (2, 1), (3, 2)")
    assert poll() == [1, 2, 3]
    postgres.run(f"UPDATE {table} SET v = 3 WHERE id = 3; INSERT INTO {table} VALUES (4, 2)")
    assert poll() == [3, 4]


@pytest.mark.parametrize("seed", range(3))
def test_with_a_key_each_insert_comes_once_whatever_else_happens(postgres, seed):
    chance, table = random.Random(seed), postgres.table("id int PRIMARY KEY, v numeric, n int")
    poll, found, value, kept = Poller(postgres.url, table, by="v"), [], 0, []
    with postgres.connect(autocommit=True) as connection:
        for step in range(12):
            for n in range(5 * step, 5 * step + chance.randrange(5)):
                value += chance.random() < 0.3
                text = f"{value:.{chance.randrange(3)}f}"
                connection.execute(f"INSERT INTO {table} VALUES (%s, %s)", [n, text])
                kept.append(n)
            connection.execute(f"UPDATE {table} SET n = {step} WHERE id % 3 = {step % 3}")
            found += poll(count=2, polls=1)
            found += poll(count=3)
            connection.execute(f"DELETE FROM {table} WHERE id % 4 = {chance.randrange(4)}")
    assert sorted(found) == kept


def test_late_rows_among_too_many_ties_are_not_missed_silently(postgres):
    table = postgres.table("id int PRIMARY KEY, day date DEFAULT '2026-01-01'")
    poll = Poller(postgres.url, table, by="day")
    postgres.run(f"INSERT INTO {table} SELECT generate_series(1, 3000)")
    assert sorted(poll(polls=3) + poll()) == list(range(1, 3001))
    postgres.run(f"UPDATE {table} SET day = day")
    assert poll() == []
    postgres.run(f"INSERT INTO {table} SELECT generate_series(3001, 3020)")
    with pytest.raises(ab.ReadError, match="more than 1,000 share it"):
        poll()


@pytest.mark.parametrize("key", ["", "PRIMARY KEY"])
def test_a_position_of_format_1_goes_on(postgres, key):
    url = f"{postgres.url}?options=-cbytea_output%3Descape"
    table = postgres.table(f"id int {key}, v int, b bytea DEFAULT 'x'")
    postgres.run(f"INSERT INTO {table} VALUES (1, 1), (2, 2), (3, 2)")
    digest = f"SELECT left(md5(ROW(t.*)::text), 16) AS d FROM {table} t WHERE v = 2 ORDER BY d"
    with postgres.connect(options="-cbytea_output=escape") as connection:
        digests = tuple(found for (found,) in connection.execute(digest))
    postgres.run(f"INSERT INTO {table} VALUES (4, 2)")
    poll = Poller(url, table, by="v", position=ColumnPosition("2", "", digests))
    assert [poll(), poll()] == [[4], []]
    postgres.run(f"UPDATE {table} SET b = 'y'")
    assert poll() == []
    postgres.run(f"INSERT INTO {table} VALUES (5, 2), (6, 3)")
    assert [poll(), poll()] == [[5, 6], []]


def test_polling_does_not_wait_for_vacuum(postgres):
    def vacuum():
        with contextlib.suppress(Exception):
            slow.execute(f"VACUUM {table}")

    table = postgres.table("id serial PRIMARY KEY, pad text DEFAULT repeat('x', 500)")
    postgres.run(f"ALTER TABLE {table} SET (autovacuum_enabled = false)")
    postgres.run(f"INSERT INTO {table} SELECT generate_series(1, 20000)")
    postgres.run(f"DELETE FROM {table} WHERE id > 1")
    locks = f"SELECT 1 FROM pg_locks WHERE relation = '{table}_pkey'::regclass"
    with postgres.connect(autocommit=True) as slow:
        slow.execute("SET vacuum_cost_delay = 100; SET vacuum_cost_limit = 1")
        (thread := threading.Thread(target=vacuum)).start()
        try:
            eventually(lambda: postgres.run(locks))
            assert Poller(postgres.url, table, by="id")(polls=1) == [1]
        finally:
            slow.cancel()
            thread.join()


def test_polling_waits_for_a_writer_of_one_partition(postgres):
    postgres.run(
        "CREATE TABLE whole (id int PRIMARY KEY) PARTITION BY RANGE (id);"
        "CREATE TABLE part PARTITION OF whole DEFAULT"
    )
    poll = Poller(postgres.url, "whole", by="id")
    with postgres.connect() as slow:
        slow.execute("INSERT INTO part VALUES (1)")
        postgres.run("INSERT INTO whole VALUES (2)")
        assert poll(polls=2) == []
    assert poll() == [1, 2]


REWRITES = [
    "VACUUM FULL {0}",
    "TRUNCATE {0}",
    "ALTER TABLE {0} ALTER id TYPE bigint",
    "ALTER TABLE {0} RENAME TO old_{0}; CREATE TABLE {0} (id int)",
]


def with_gaps(postgres):
    table = postgres.table("id int")
    postgres.run(f"INSERT INTO {table} SELECT generate_series(1, 4000)")
    postgres.run(f"DELETE FROM {table} WHERE id % 2 = 0")
    return table


def waits_for_a_lock(postgres):
    return postgres.run("SELECT 1 FROM pg_locks WHERE NOT granted")


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewrite_waits_for_a_read(postgres, rewrite):
    table = with_gaps(postgres)
    thread = threading.Thread(target=postgres.run, args=[rewrite.format(table)])

    def step(row):
        if row["id"] == 1:
            thread.start()
            eventually(lambda: waits_for_a_lock(postgres))
        return row["id"]

    rows = ab.read_postgres(postgres.url, table, partitions=4).with_engine("inline")
    assert rows.map(step).to_list() == list(range(1, 4000, 2))
    thread.join()


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewrite_that_gets_in_fails_the_read(postgres, rewrite):
    table = with_gaps(postgres)
    source = ab.sources.postgres(postgres.url, query=f"SELECT * FROM {table}")
    ranges = source.partitions()
    postgres.run(rewrite.format(table))
    with pytest.raises(ab.ReadError, match=f"{table} was rewritten or replaced"):
        list(source.read(ranges[0]))


def test_a_read_that_waits_for_a_reload_sees_the_new_rows(postgres):
    def commit():
        eventually(lambda: waits_for_a_lock(postgres))
        reload.commit()

    table = with_gaps(postgres)
    with postgres.connect() as reload:
        reload.execute(f"TRUNCATE {table}; INSERT INTO {table} VALUES (7)")
        (thread := threading.Thread(target=commit)).start()
        assert ab.read_postgres(postgres.url, table).with_engine("inline").to_list() == [{"id": 7}]
        thread.join()


def test_new_partitions_and_indexes_do_not_fail_a_read_but_a_detached_one_does(postgres):
    postgres.run(
        "CREATE TABLE days (id int) PARTITION BY LIST (id); CREATE INDEX ON days (id);"
        "CREATE TABLE day1 PARTITION OF days FOR VALUES IN (1); INSERT INTO days VALUES (1)"
    )
    source = ab.sources.postgres(postgres.url, "days")
    ranges, later = source.partitions(), source.partitions()
    postgres.run("CREATE TABLE day2 PARTITION OF days FOR VALUES IN (2); REINDEX TABLE day1")
    assert list(source.read(ranges[0])) == [{"id": 1}]
    postgres.run("ALTER TABLE days DETACH PARTITION day1")
    with pytest.raises(ab.ReadError, match="day1 was rewritten or replaced"):
        list(source.read(later[0]))
