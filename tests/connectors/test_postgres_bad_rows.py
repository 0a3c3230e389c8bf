"""Rows that a table cannot hold as they are: refused, mended by a step, or diverted."""

import datetime
import decimal
import random
import time

import pandas
import pytest
from live_jobs import kill_a_host, written
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch.base import stored

NOON = datetime.datetime(2026, 1, 2, 12)
UNFIT = [
    ("text", "a\0b"),
    ("text", b"bytes"),
    ("text", ["a"]),
    ("text", object),
    ("text[]", ["a\0b"]),
    ("text[]", ["a", 1]),
    ("varchar(2)", "ab  "),
    ("jsonb", {"a": "x\0y"}),
    ("jsonb", {"a": float("nan")}),
    ("jsonb", {"a": "\ud83d"}),
    ("jsonb", {"a": {1}}),
    ("int", 1.5),
    ("int", decimal.Decimal("0.1")),
    ("int", 2**31),
    ("int[]", [[1.5]]),
    ("float8", 2**53 + 1),
    ("date", NOON),
    ("date", "2026-01-02T00:30"),
    ("timestamp", "2026-01-02T12:00:00+05:30"),
    ("timestamp[]", ["2026-01-02 12:00:00.5 -00:30"]),
    ("time", "2026-01-02 12:00"),
    ("time", NOON),
    ("time", datetime.timedelta(hours=25)),
    ("time", datetime.time(1, tzinfo=datetime.UTC)),
]
FAR_EAST = datetime.timezone(datetime.timedelta(hours=14))
KEPT = [
    ("numeric", 0.1 + 0.2, decimal.Decimal("0.30000000000000004")),
    ("int", 2.0, 2),
    ("int", -(2**31), -(2**31)),
    ("float8", 2**60, 2.0**60),
    ("date", datetime.datetime(2026, 1, 2, tzinfo=FAR_EAST), datetime.date(2026, 1, 2)),
    ("json", {"a": "x\0y"}, {"a": "x\0y"}),
    ("jsonb", {"a": "\\u0000"}, {"a": "\\u0000"}),
    ("jsonb[]", [{"a": 1}, None], [{"a": 1}, None]),
    ("int[]", [[1], [None]], [[1], [None]]),
    ("text[]", [], []),
    ("text", 7, "7"),
    ("date", "2026-01-02T00:00:00.000+05:00", NOON.date()),
    ("timestamp", "2026-01-02T12:00:00+00:00", NOON),
    ("timestamp", pandas.NaT, None),
    ("timestamp[]", [NOON, pandas.NaT], [NOON, None]),
    ("int", pandas.NA, None),
    ("jsonb", {"a": pandas.NaT}, {"a": None}),
]
TABLE = """id int PRIMARY KEY, n int CHECK (n >= 0), s varchar(3), day date, j jsonb, q tsquery,
    parent int REFERENCES parents DEFERRABLE INITIALLY DEFERRED,
    twice int GENERATED ALWAYS AS (2 * id) STORED"""
BAD = [
    {"id": 0},
    {"id": None},
    {"n": -1},
    {"n": -1, "j": {"a": [1]}},
    {"n": "x"},
    {"n": 1.5},
    {"n": 13},
    {"n": 14},
    {"s": "long"},
    {"day": 5},
    {"q": "a &"},
    {"parent": 9},
    {"twice": 1},
    {"absent": 1},
    {"": 1},
]


@pytest.fixture(scope="module")
def strict_table(postgres):
    postgres.run("""
        CREATE TABLE parents (id int PRIMARY KEY);
        CREATE FUNCTION picky() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF NEW.n = 13 THEN RAISE 'unlucky'; END IF;
            IF NEW.n = 14 THEN RAISE 'own code' USING ERRCODE = 'U0001'; END IF;
            IF NEW.n = 15 THEN PERFORM missing FROM parents; END IF;
            RETURN NEW;
        END $$""")

    def make():
        table = postgres.table(TABLE)
        postgres.run(
            f"CREATE TRIGGER t BEFORE INSERT ON {table} FOR EACH ROW EXECUTE FUNCTION picky()"
        )
        return table

    return make


def engine_for(name, folder):
    return engines.Live(folder / "state", hosts=0) if name == "live" else name


def ids(postgres, table):
    return [n for (n,) in postgres.run(f"SELECT id FROM {table} ORDER BY id")]


def diverted(path):
    return sorted((entry["record"] for entry in written(path)), key=repr)


@pytest.mark.parametrize(("kind", "value"), UNFIT, ids=ascii)
def test_what_would_be_changed_or_refused_fails_before_it_is_sent(postgres, kind, value):
    sink = sinks.postgres(postgres.url, postgres.table(f"id int, v {kind}"))
    records = [{"id": 1, "v": None}, {"id": 2, "v": value}]
    with pytest.raises(ab.BadRecordError, match=r"field 'v' of the record \{'id': 2"):
        ab.stream(records).with_engine("inline").write(sink)
    (appender := sink.appender()).start(first=True)
    with pytest.raises(ab.BadRecordError, match=r"field 'v' of the record \{'id': 2"):
        appender.encode(records, None)


@pytest.mark.parametrize("engine", ["inline", "live"])
def test_what_fits_is_kept_exactly(postgres, tmp_path, engine):
    table = postgres.table(", ".join(f"c{n} {kind}" for n, (kind, _, _) in enumerate(KEPT)))
    record = {f"c{n}": value for n, (_, value, _) in enumerate(KEPT)}
    rows = ab.stream([record]).with_engine(engine_for(engine, tmp_path))
    rows.write(sinks.postgres(postgres.url, table))
    assert postgres.run(f"SELECT * FROM {table}") == [tuple(kept for _, _, kept in KEPT)]


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [0, 1])
def test_a_cleaning_step_mends_a_live_job(postgres, tmp_path, hosts):
    def write(clean):
        live = ab.stream([{"id": 1.5}]).with_engine(engines.Live(tmp_path, hosts=hosts))
        live.map(clean).write(sinks.postgres(postgres.url, table))

    table = postgres.table("id int")
    with pytest.raises(ab.WriteError, match="would be rounded"):
        write(lambda row: row)
    write(lambda row: {"id": int(row["id"])})
    assert ids(postgres, table) == [1]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["inline", "local", "live"])
def test_every_bad_row_is_diverted(postgres, strict_table, tmp_path, engine):
    table, good = strict_table(), [{"id": n, "j": [n]} for n in range(3 * len(BAD))]
    bad = [{"id": 100 + n} | fields for n, fields in enumerate(BAD)]
    records = [row for n in range(len(bad)) for row in (*good[3 * n : 3 * n + 3], bad[n])]
    sink = sinks.postgres(postgres.url, table, on_error=ab.divert(sinks.jsonl(tmp_path / "bad")))
    ab.stream(records, partitions=1).with_engine(engine_for(engine, tmp_path)).write(sink)
    assert ids(postgres, table) == list(range(len(good)))
    assert diverted(tmp_path / "bad") == sorted(bad, key=repr)


@pytest.mark.parametrize("engine", ["inline", "live"])
def test_what_is_not_a_rows_fault_is_not_diverted(postgres, strict_table, tmp_path, engine):
    table, on_error = strict_table(), ab.divert(sinks.jsonl(tmp_path / "bad"))
    rows = ab.stream([{"id": 1, "n": 15}]).with_engine(engine_for(engine, tmp_path))
    for key, why in [(None, '"missing" does not exist'), ("n", "no unique or exclusion")]:
        with pytest.raises(ab.WriteError, match=why):
            rows.write(sinks.postgres(postgres.url, table, key=key, on_error=on_error))
    assert not written(tmp_path / "bad")


def test_a_policy_refuses_a_row_but_a_missing_grant_is_no_rows_fault(postgres):
    table = postgres.table("id int")
    postgres.run(
        f"CREATE ROLE clerk; ALTER TABLE {table} ENABLE ROW LEVEL SECURITY;"
        f"CREATE POLICY small ON {table} USING (id < 5)"
    )
    rows = ab.stream([{"id": 9}]).with_engine("inline")
    sink = sinks.postgres(f"{postgres.url}?options=-crole%3Dclerk", table)
    with pytest.raises(ab.WriteError, match="permission denied") as caught:
        rows.write(sink)
    assert not isinstance(caught.value, ab.BadRecordError)
    postgres.run(f"GRANT INSERT ON {table} TO clerk")
    with pytest.raises(ab.BadRecordError, match="row-level security"):
        rows.write(sink)


@pytest.mark.parametrize("as_format_1", [False, True])
def test_on_error_frees_a_paused_job(postgres, strict_table, tmp_path, monkeypatch, as_format_1):
    def unchecked(self, records, memo):
        return stored.dumps(("old", [(tuple(r), tuple(r.values())) for r in records])), "old"

    table, bad = strict_table(), [{"id": 2, "n": -1}]
    rows = [{"id": 1, "j": "text"}, *bad, {"id": 3}]
    with monkeypatch.context() as patch:
        if as_format_1:
            patch.setattr("anabranch.connectors.numbered.NumberedAppender.encode", unchecked)
            bad.append({"id": 4, "j": {"a": "\0"}})
            rows.append(bad[-1])
        live = ab.stream(rows).with_engine(engine_for("live", tmp_path))
        with pytest.raises(ab.WriteError, match="on_error"):
            live.write(sinks.postgres(postgres.url, table))
    on_error = ab.divert(sinks.jsonl(tmp_path / "bad"))
    live.write(sinks.postgres(postgres.url, table, on_error=on_error))
    assert postgres.run(f"SELECT id, j FROM {table} ORDER BY id") == [(1, "text"), (3, None)]
    assert diverted(tmp_path / "bad") == bad


@pytest.mark.slow
def test_each_row_is_written_or_diverted_once_under_kills(postgres, tmp_path):
    table, chance = postgres.table("id int, n int CHECK (n > 0)"), random.Random(1)
    records = [{"id": n, "n": chance.randrange(25)} for n in range(1000)]
    bad = [row for row in records if not row["n"]]
    sink = sinks.postgres(postgres.url, table, on_error=ab.divert(sinks.jsonl(tmp_path / "bad")))
    live = ab.stream(records, partitions=2).with_engine(engines.Live(tmp_path / "state", hosts=2))
    with live.start(sink) as job:
        for kill in range(4):
            eventually(lambda n=kill: len(written(tmp_path / "bad")) > 6 * n, 60)
            kill_a_host(job, kill % 2)
        job.wait(120)
    assert ids(postgres, table) == [row["id"] for row in records if row["n"]]
    assert diverted(tmp_path / "bad") == sorted(bad, key=repr)


def test_a_live_writer_follows_an_altered_table(postgres, monkeypatch):
    monkeypatch.setattr("anabranch.connectors.postgres.writing._LOOK_EVERY", 0)
    table = postgres.table("id int")
    appender, memo, position = sinks.postgres(postgres.url, table).appender(), None, None
    for number, record in enumerate([{"id": 1}, {"id": 2, "j": "new"}, {"id": 2.5}]):
        piece, memo = appender.encode([record], memo)
        position = appender.append(0, number, [piece], position)
        if number == 0:
            postgres.run(f"ALTER TABLE {table} ALTER id TYPE float8, ADD j jsonb")
    appender.close()
    assert postgres.run(f"SELECT * FROM {table}") == [(1, None), (2, "new"), (2.5, None)]


@pytest.mark.slow
def test_a_column_may_be_widened_under_a_running_job(postgres, tmp_path):
    table, path = postgres.table("id int, s varchar(2)"), tmp_path / "in.jsonl"
    path.write_text('{"id": 1, "s": "ab"}\n{"id": 2, "s": "abc"}\n')
    sink = sinks.postgres(postgres.url, table, on_error=ab.divert(sinks.jsonl(tmp_path / "bad")))
    with ab.read_jsonl(path, follow=True).with_engine(engine_for("live", tmp_path)).start(sink):
        eventually(lambda: ids(postgres, table) == [1] and written(tmp_path / "bad"))
        postgres.run(f"ALTER TABLE {table} ALTER s TYPE varchar(3)")
        time.sleep(1.1)
        with path.open("a") as file:
            file.write('{"id": 3, "s": "abc"}\n')
        eventually(lambda: ids(postgres, table) == [1, 3])
    assert diverted(tmp_path / "bad") == [{"id": 2, "s": "abc"}]


@pytest.mark.parametrize("diverts", [False, True])
def test_the_sinks_of_a_batch_job_share_a_transaction(postgres, tmp_path, diverts):
    def sink(table):
        bad = ab.divert(sinks.jsonl(tmp_path / "bad", overwrite=True)) if diverts else None
        url = f"{postgres.url}?options=-clock_timeout%3D5s"
        return sinks.postgres(url, table, key="id", on_error=bad)

    parents = postgres.table("id int PRIMARY KEY")
    children = postgres.table(f"id int PRIMARY KEY REFERENCES {parents}")
    rows = ab.stream([{"id": 1}, {"id": 2}]).with_engine("inline")
    rows.tee(sink(parents), sink(parents)).write(sink(children))
    assert ids(postgres, parents) == ids(postgres, children) == [1, 2]


def test_a_failed_commit_names_the_outputs_that_were_committed(postgres, tmp_path):
    table = postgres.table("id int UNIQUE DEFERRABLE INITIALLY DEFERRED")
    rows = ab.stream([{"id": 1}] * 2).with_engine("inline").tee(sinks.jsonl(tmp_path / "o.jsonl"))
    with pytest.raises(ab.WriteError) as caught:
        rows.write(sinks.postgres(postgres.url, table))
    assert f"already committed: {tmp_path / 'o.jsonl'}." in caught.value.__notes__[-1]
    assert (written(tmp_path / "o.jsonl"), ids(postgres, table)) == ([{"id": 1}] * 2, [])
