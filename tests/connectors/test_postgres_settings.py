"""Results do not depend on the server's settings, or on a pooler in front of it."""

import contextlib
import datetime
import os
import time

import psycopg
import pytest
from live_jobs import Feed, written
from pgbouncer import PgBouncer
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch.vats.store.postgres_schema import Schema

COLUMNS = "id int, f float8, at timestamptz, span interval, b bytea, tags text[], s text"
ROWS = [
    {
        "id": n,
        "f": 0.1 + 0.2 + n,
        "at": datetime.datetime(2026, 1, 2 + n, 3, tzinfo=datetime.UTC),
        "span": datetime.timedelta(days=-1, seconds=n + 1),
        "b": b"\0\\\xff",
        "tags": [None, "NULL"],
        "s": "é",
    }
    for n in range(4)
]
ODD_OUTPUT = [
    "DateStyle = 'SQL, DMY'",
    "IntervalStyle = iso_8601",
    "TimeZone = 'Asia/Kolkata'",
    "extra_float_digits = -3",
    "bytea_output = escape",
    "array_nulls = off",
    "client_encoding = KOI8R",
    "standard_conforming_strings = off",
    "default_transaction_isolation = serializable",
]


def database(postgres, *settings, encoding="UTF8"):
    name = f"d{os.urandom(4).hex()}"
    url = postgres.url.removesuffix("postgres") + name
    postgres.run(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING '{encoding}'")
    with psycopg.connect(url) as connection:
        connection.execute(f"CREATE TABLE t ({COLUMNS}); CREATE TABLE copy ({COLUMNS})")
    for setting in settings:
        postgres.run(f"ALTER DATABASE {name} SET {setting}")
    return url


def short_timeouts(postgres):
    """All that this version of the server has."""
    pattern = "^(statement|transaction|lock|idle_.*session)_timeout$"
    found = postgres.run("SELECT name FROM pg_settings WHERE name ~ %s", [pattern])
    return [f"{name} = 300" for (name,) in found]


def copy_in_every_way(url, table, copy):
    ab.stream(ROWS).with_engine("inline").write(sinks.postgres(url, table))
    for by in ("f", "at", "span"):
        rows = ab.read_postgres(url, table, by=by, partitions=3)
        assert rows.with_engine("inline").to_list() == ROWS
    rows.with_engine(engines.Live(hosts=0)).write(sinks.postgres(url, copy))
    assert ab.read_postgres(url, copy).with_engine("inline").to_list() == ROWS


@pytest.mark.parametrize(
    ("settings", "encoding"), [(ODD_OUTPUT, "UTF8"), ([], "SQL_ASCII"), ([], "LATIN1")]
)
def test_values_do_not_depend_on_settings(postgres, settings, encoding):
    copy_in_every_way(database(postgres, *settings, encoding=encoding), "t", "copy")


def test_text_that_the_encoding_lacks_is_a_bad_record(postgres):
    url = database(postgres, encoding="LATIN1")
    for options in ("", "?client_encoding=LATIN1"):
        with pytest.raises(ab.BadRecordError, match=r"(?i)latin"):
            ab.stream([{"s": "€"}]).with_engine("inline").write(sinks.postgres(url + options, "t"))


@pytest.mark.slow
def test_timeouts_do_not_end_a_slow_job(postgres):
    url = database(postgres, *short_timeouts(postgres))
    query = "SELECT generate_series(1, 6000) AS id FROM pg_sleep(0.4)"

    def slowly(row):
        time.sleep(0.4 * (row["id"] % 3000 == 1))
        return row

    rows = ab.read_postgres(url, query=query).with_engine("inline")
    rows.map(slowly).write(sinks.postgres(url, "t"))
    assert ab.read_postgres(url, "t").with_engine("inline").count() == 6000
    appender = sinks.postgres(url, "copy").appender()
    with contextlib.closing(appender):
        piece, _ = appender.encode([{"id": 1}], None)
        position = appender.append(0, 0, [piece], None)
        time.sleep(0.4)
        appender.append(0, 1, [piece], position)
    assert ab.read_postgres(url, "copy").with_engine("inline").count() == 2
    with pytest.raises(ab.Error, match="statement timeout"):
        ab.read_postgres(f"{url}?options=-cstatement_timeout%3D200", query=query).count()


@pytest.mark.slow
def test_a_store_keeps_its_sessions_whatever_the_timeouts(postgres):
    url = database(postgres, *short_timeouts(postgres))
    with Schema(url).connect("test") as link:
        time.sleep(0.4)
        with link.transaction():
            time.sleep(0.4)
            link.execute("SELECT pg_sleep(0.4)")


@pytest.fixture(params=[0, 1], ids=["last-used", "round-robin"])
def pooler(postgres, request):
    with PgBouncer(postgres, server_round_robin=request.param) as server:
        with contextlib.ExitStack() as stack:  # so that the pool has sessions to choose from
            for _ in range(3):
                stack.enter_context(psycopg.connect(server.url("transaction"))).execute("SELECT 1")
        yield server


def settings_in_the_pool(url):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(psycopg.connect(url)) for _ in range(8)]
        own = """SELECT name FROM pg_settings WHERE source = 'session'
            UNION SELECT name FROM pg_prepared_statements"""
        found = {name for client in clients for (name,) in client.execute(own)}
    return found - {"application_name", "client_encoding", "DateStyle"}  # PgBouncer's own


@pytest.mark.slow
def test_source_and_sink_work_through_transaction_pooling(postgres, pooler, tmp_path):
    url, table, copy = pooler.url("transaction"), postgres.table(COLUMNS), postgres.table(COLUMNS)
    copy_in_every_way(url, table, copy)
    table, copy = postgres.table("id serial PRIMARY KEY"), postgres.table("id int")
    rows = ab.read_postgres(url, table, by="id", follow=True, every=0.01)
    with rows.with_engine(engines.Live(tmp_path, hosts=0)).start(sinks.postgres(url, copy)) as job:
        for n in range(1, 13):
            postgres.run(f"INSERT INTO {table} DEFAULT VALUES")
            eventually(lambda n=n: postgres.run(f"SELECT count(*) FROM {copy}") == [(n,)])
        assert job.status().state == "running"
    assert ab.read_postgres(url, copy, partitions=2).with_engine("local").count() == 12
    assert not settings_in_the_pool(url)


def test_statement_pooling_is_refused_by_name(postgres, pooler):
    url, table = pooler.url("statement"), postgres.table("id int")
    with pytest.raises(ab.ReadError, match="PgBouncer's pool_mode"):
        ab.read_postgres(url, table).count()
    with pytest.raises(ab.WriteError, match="PgBouncer's pool_mode"):
        ab.stream([]).with_engine(engines.Live(hosts=0)).start(sinks.postgres(url, table))


@pytest.mark.slow
def test_a_store_needs_a_pool_of_sessions(pooler, tmp_path):
    schema = f"?schema=s{os.urandom(4).hex()}"
    for mode in ("transaction", "statement"):
        with pytest.raises(ab.StoreError, match="PgBouncer in transaction mode"):
            ab.Cluster(pooler.url(mode) + schema, hosts=0)
    assert not settings_in_the_pool(pooler.url("transaction"))
    records, out = [], tmp_path / "out.jsonl"
    for n in range(2):
        records.append(n)
        with ab.Cluster(pooler.url("session") + schema, hosts=0) as cluster:
            live = ab.read(Feed(records)).with_engine(engines.Live(cluster=cluster))
            with live.start(sinks.jsonl(out)):
                eventually(lambda: written(out) == records)
