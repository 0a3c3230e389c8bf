"""A real PostgreSQL server, as a source and as a sink."""

import datetime
import decimal
import gc
import time
import traceback

import psycopg
import pytest
from data_servers import PASSWORD
from live_jobs import holds, kill_a_host, written
from manual import blocks
from servers import ROOT, eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch.connectors.postgres import rounds


def numbers(postgres, count, columns="id int, note text DEFAULT repeat('x', 100)"):
    table = postgres.table(columns)
    postgres.run(f"INSERT INTO {table} SELECT generate_series(1, {count})")
    return table


def follow(postgres, table, folder, **options):
    rows = ab.read_postgres(postgres.url, table, follow=True, every=0.02, **options)
    live = rows.with_engine(engines.Live(folder / "state", hosts=0))
    return live.map(lambda row: row["id"]).start(sinks.jsonl(folder / "out.jsonl"))


@pytest.mark.parametrize("by", [None, "id"])
def test_workers_read_ranges_of_one_snapshot(postgres, by):
    table = numbers(postgres, 5000)
    postgres.run(f"INSERT INTO {table} VALUES (NULL)")
    source = ab.sources.postgres(postgres.url, table, by=by, partitions=6, columns=["id"])
    ranges = source.partitions()
    postgres.run(f"UPDATE {table} SET id = -id")
    parts = [[row["id"] for row in source.read(part)] for part in ranges]
    assert sum(len(part) > 500 for part in parts) == 6
    assert [n for part in parts for n in part] == [*range(1, 5001), None]
    del ranges
    assert ab.read(source).with_engine("local").count() == 5001
    assert (
        ab.read(source).with_engine(engines.Live(hosts=0)).filter(lambda r: r["id"]).count() == 5000
    )
    gc.collect()
    eventually(
        lambda: (
            not postgres.run("SELECT 1 FROM pg_stat_activity WHERE application_name = 'anabranch'")
        )
    )


def test_a_query_binds_its_parameters(postgres):
    table = numbers(postgres, 10)
    query = f"SELECT id FROM {table} WHERE id > %s AND note <> %s; "
    rows = ab.read_postgres(postgres.url, query=query, params=[7, "'; --"], by="id", partitions=2)
    assert rows.to_list() == [{"id": n} for n in (8, 9, 10)]
    assert ab.read_postgres(postgres.url, query="SELECT 7 % 4 AS n -- odd").to_list() == [{"n": 3}]
    with pytest.raises(ab.ReadError, match="two columns 'a'"):
        ab.read_postgres(postgres.url, query="SELECT 1 a, 2 a").count()
    with pytest.raises(ab.ReadError, match='"absent" does not exist'):
        ab.read_postgres(postgres.url, "absent").count()


@pytest.mark.parametrize("key", [None, 'i"d %s'])
@pytest.mark.parametrize("engine", ["local", "live"])
def test_names_and_values_stay_text(postgres, tmp_path, engine, key):
    name = f'x"; DROP {engine} %s {key and 1}.y'
    postgres.run(
        'CREATE TABLE "{}" ("i""d %s" int PRIMARY KEY, "Select" text, j jsonb, a int[], '
        "d date, n numeric, b bytea)".format(name.replace('"', '""'))
    )
    blank = dict.fromkeys(['i"d %s', "Select", "j", "a", "d", "n", "b"])
    rows = [
        {
            'i"d %s': 1,
            "Select": "'); DROP TABLE x; --\t\\N\n\\.\n%s €",
            "j": {"a": [1]},
            "a": [1, 2],
        },
        {'i"d %s': 2, "j": "text", "d": datetime.date(2026, 1, 2), "n": decimal.Decimal("1.10")},
        {'i"d %s': 3, "j": [1], "b": b"\0\xff"},
    ]
    where = engines.Live(tmp_path, hosts=0) if engine == "live" else engine
    ab.stream(rows).with_engine(where).write(
        sinks.postgres(postgres.url, ("public", name), key=key)
    )
    found = ab.read_postgres(postgres.url, ("public", name), by='i"d %s').with_engine(
        engines.Live(hosts=0)
    )
    assert found.to_list() == [blank | row for row in rows]
    assert ab.read_postgres(postgres.url, ("public", name)).count() == 3


def test_an_upsert_keeps_the_last_and_a_failed_batch_job_writes_nothing(postgres):
    table = postgres.table("k text PRIMARY KEY, v int CHECK (v < 9)")
    sink = sinks.postgres(postgres.url, table, key="k", columns=["k", "v"])
    ab.stream([("a", 1), ("b", 2), ("a", 3)]).write(sink)
    for bad, why in [
        (("c", 9), "check constraint"),
        (("\0", 1), "NUL"),
        ({"v": 1}, "without its key"),
    ]:
        with pytest.raises(ab.WriteError, match=why):
            ab.stream([("b", 5), bad]).write(sink)
    assert postgres.run(f"SELECT * FROM {table} ORDER BY k") == [("a", 3), ("b", 2)]
    with pytest.raises(ab.WriteError, match='no table "Absent"'):
        ab.stream([]).with_engine(engines.Live(hosts=0)).start(
            sinks.postgres(postgres.url, "Absent")
        )


def test_a_batch_that_was_taken_is_not_written_again_and_an_older_store_is_refused(postgres):
    table = postgres.table("n int")
    appender = sinks.postgres(postgres.url, table).appender()
    piece, _ = appender.encode([{"n": 1}], None)
    for number in (0, 0, 1, 1):
        appender.append(0, number, [piece], None)
    for number, pieces in ((0, [piece]), (1, [piece, piece])):
        with pytest.raises(ab.WriteError, match="older copy"):
            appender.append(0, number, pieces, None)
    appender.close()
    assert postgres.run(f"SELECT * FROM {table}") == [(1,), (1,)]


@pytest.mark.parametrize("kept", [0, 1])
def test_a_server_that_lost_commits_is_refused_until_the_loss_is_accepted(postgres, tmp_path, kept):
    def write(n):
        with open(tmp_path / "in.jsonl", "a") as file:
            file.write(f'{{"n": {n}}}\n')
        rows = ab.read_jsonl(tmp_path / "in.jsonl")
        live = rows.with_engine(engines.Live(tmp_path / "state", hosts=0))
        live.write(sinks.postgres(url, "t"))

    def run(statement):
        with psycopg.connect(url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    name = f"restored{kept}"
    url = postgres.url.removesuffix("postgres") + name
    postgres.run(f"CREATE DATABASE {name}")
    run("CREATE TABLE t (n int)")
    for n in range(2):
        if n == kept:
            postgres.run(f"CREATE DATABASE backup TEMPLATE {name}")
        write(n)
    postgres.run(f"DROP DATABASE {name} WITH (FORCE)")
    postgres.run(f"ALTER DATABASE backup RENAME TO {name}")
    with pytest.raises(ab.WriteError, match=f"lost commits: it has {kept} of the 2") as caught:
        write(2)
    assert run("SELECT n FROM t") == [(0,)][:kept]
    run(str(caught.value).splitlines()[-1])
    write(3)
    assert run("SELECT n FROM t") == [*[(0,)][:kept], (2,), (3,)]


def test_a_job_may_move_on_to_another_database(postgres):
    postgres.run("CREATE DATABASE other")
    memo = position = None
    for number, url in enumerate([postgres.url, postgres.url.removesuffix("postgres") + "other"]):
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute("CREATE TABLE moved (n int)")
            appender = sinks.postgres(url, "moved").appender()
            piece, memo = appender.encode([{"n": number}], memo)
            position = appender.append(0, number, [piece], position)
            appender.close()
            assert connection.execute("SELECT n FROM moved").fetchall() == [(number,)]


def test_the_manuals_example_runs(postgres, scripts):
    postgres.run(
        "CREATE TABLE orders (id int PRIMARY KEY, item text, amount int CHECK (amount > 0))"
    )
    page, env = ROOT / "docs/postgres.md", {"POSTGRES_URL": postgres.url}
    assert scripts.run("\n".join(blocks(page, "python")), env=env) == "".join(blocks(page, "text"))


def test_polling_waits_for_a_transaction_that_commits_late(postgres, tmp_path):
    table = postgres.table("id serial")
    insert = f"INSERT INTO {table} DEFAULT VALUES"
    with follow(postgres, table, tmp_path, by="id"), postgres.connect() as slow:
        postgres.run(insert)
        eventually(lambda: written(tmp_path / "out.jsonl") == [1])
        slow.execute(insert)
        postgres.run(insert)
        time.sleep(0.5)
        slow.commit()
        eventually(lambda: len(written(tmp_path / "out.jsonl")) == 3)
    assert written(tmp_path / "out.jsonl") == [1, 2, 3]


@pytest.mark.parametrize("first", [5, 3000])
def test_polling_takes_each_row_of_equal_value_once(postgres, tmp_path, first):
    table = numbers(postgres, first, "id int, at timestamptz DEFAULT '2026-01-01'")
    expected = list(range(1, first + 1))
    more = ["(-1, '2026-01-01'), (1, '2026-01-01')"] * (first < rounds._REMEMBERED)
    for values in [*more, "(-2, '2026-01-02'), (-2, '2026-01-02')", "(-3, '2026-01-02')", None]:
        with follow(postgres, table, tmp_path, by="at"):
            eventually(lambda all=expected: len(written(tmp_path / "out.jsonl")) >= len(all))
        if values:
            expected += [
                n for (n,) in postgres.run(f"INSERT INTO {table} VALUES {values} RETURNING id")
            ]
    assert sorted(written(tmp_path / "out.jsonl")) == sorted(expected)


def test_a_position_is_not_carried_to_another_table(postgres, tmp_path):
    follow(postgres, numbers(postgres, 1), tmp_path, by="id").close()
    with pytest.raises(ab.UsageError, match="has the state of read_postgres"):
        follow(postgres, numbers(postgres, 1), tmp_path, by="id")


def test_a_job_waits_for_the_server_and_repeats_nothing(postgres, tmp_path):
    def total():
        return postgres.run(f"SELECT count(*), count(DISTINCT id) FROM {copy}")[0]

    table, copy = numbers(postgres, 60_000), postgres.table("id int, note text")
    rows = ab.read_postgres(postgres.url, table, by="id", follow=True)
    with postgres.down():
        job = rows.with_engine(engines.Live(tmp_path, hosts=2)).start(
            sinks.postgres(postgres.url, copy)
        )
        eventually(lambda: "PostgreSQL does not answer" in (job.status().error or ""), 20)
    with job:
        eventually(lambda: total()[0], 20)
        kill_a_host(job, 0)
        eventually(lambda: total()[0] > 20_000, 30)
        with postgres.down():
            eventually(lambda: job.status().state == "waiting", 20)
        eventually(lambda: total()[0] >= 60_000 and job.status().state == "running", 60)
    assert total() == (60_000, 60_000)
    assert not holds(tmp_path, PASSWORD)


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://tester:{0}x@127.0.0.1:{1}/postgres",
        "postgresql://tester:{0}%zz@127.0.0.1:{1}/postgres",
        "postgresql://tester:x@{0}@127.0.0.1:{1}/postgres",
        "postgresql://tester:{0}/x@127.0.0.1:{1}/postgres",
        "postgresql+psycopg://tester:{0}@127.0.0.1:{1}/postgres",
        "host=127.0.0.1 port={1} password=x {0}",
    ],
)
def test_an_error_never_shows_the_password(postgres, url):
    with pytest.raises(ab.Error) as caught:
        ab.read_postgres(url.format(PASSWORD, postgres.port), "t").count()
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))


def test_a_change_to_a_key_that_does_not_fit_is_a_bad_record(postgres):
    table = postgres.table("id int PRIMARY KEY, note text")
    change = ab.Change("update", table, (2**40,), {"id": 1}, {"id": 2**40, "note": "moved"})
    with pytest.raises(ab.BadRecordError, match=str(2**40)):
        ab.stream([change]).with_engine("inline").write(
            sinks.postgres(postgres.url, table, key="id")
        )
