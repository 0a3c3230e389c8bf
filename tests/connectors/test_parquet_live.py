"""A live job's folder has one schema, whatever the batches, writers and crashes."""

import errno
import itertools
import os
import random
import threading
from decimal import Decimal

import duckdb
import fsspec
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from arrow_values import cut, mixed_records, without_nulls
from live_jobs import kill_a_host
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch import operations as ops
from anabranch import strategies as s
from anabranch.base.system.locations import Location
from anabranch.connectors.blaming import is_temporary
from anabranch.connectors.diverting import write_good_records

GROWING = [
    {"n": 0, "price": 1, "note": None, "to": {"city": "Oslo"}, "tags": []},
    {"n": 1, "price": 1.5, "note": "x", "late": Decimal("7.5")},
    {"n": 2, "to": {"zip": 150}, "tags": ["a"], "late": Decimal("100.25")},
]


class Writer:
    """Drives an appender as a worker does."""

    def __init__(self, path, index=0, *, first=True, **options):
        self.appender = sinks.parquet(path, **options).appender()
        self.appender.start(first)
        self.index, self.number, self.memo, self.refused = index, 0, None, []

    def encode(self, records):
        piece, self.memo = self.appender.encode(records, self.memo)
        return piece

    def append(self, *pieces):
        self.appender.append(self.index, self.number, list(pieces), None)
        self.number += 1

    def write(self, records):
        self.append(self.encode(records))

    def write_or_divert(self, records):
        pieces = []
        write_good_records(
            lambda batch: pieces.append(self.encode(batch)),
            records,
            lambda record, error: self.refused.append(record["n"]),
        )
        if pieces:
            self.append(*pieces)


def by_number(rows):
    return sorted(without_nulls(list(rows)), key=lambda row: row["n"])


def by_duckdb(folder):
    found = duckdb.sql(f"select * from '{folder}/*.parquet'")
    return [dict(zip(found.columns, row, strict=True)) for row in found.fetchall()]


def check_all_tools(folder, records):
    expected = by_number(records)
    assert by_number(ab.read_parquet(folder).with_engine("inline")) == expected
    assert by_number(pq.read_table(folder).to_pylist()) == expected
    assert by_number(by_duckdb(folder)) == expected
    frame = pd.read_parquet(folder, dtype_backend="pyarrow")
    assert by_number(pa.Table.from_pandas(frame).to_pylist()) == expected


def live(tmp_path, records):
    return ab.stream(records).with_engine(engines.Live(tmp_path / "store", hosts=0))


@pytest.mark.slow
def test_other_tools_read_a_folder_that_grew_over_restarts(tmp_path):
    for count in (1, 2, 3):
        live(tmp_path, GROWING[:count]).write(sinks.parquet(tmp_path / "out"))
        check_all_tools(tmp_path / "out", GROWING[:count])


@pytest.mark.slow
def test_what_is_written_and_diverted_does_not_depend_on_batches(tmp_path):
    refusals = 0
    for seed in range(int(os.environ.get("PARQUET_SEEDS", "10"))):
        rng = random.Random(seed)
        records, results = mixed_records(rng, 8), []
        for number, batches in enumerate([[records], [[r] for r in records], cut(rng, records)]):
            writer = Writer(folder := tmp_path / f"{seed}-{number}")
            for batch in batches:
                writer.write_or_divert(batch)
            results.append((pq.read_table(folder), writer.refused))
        assert results[0] == results[1] == results[2], records
        table, refused = results[0]
        assert by_number(table.to_pylist()) == by_number(
            r for r in records if r["n"] not in refused
        )
        refusals += len(refused)
    assert refusals > 5


@pytest.mark.slow
@pytest.mark.parametrize("bad", [{}, "text", 0.5, object], ids=str)
def test_a_bad_record_fails_in_its_own_turn(tmp_path, bad):
    records = [{"n": 0, "v": 2**60}, {"n": 1, "w" if bad == {} else "v": bad}, {"n": 2}]
    with pytest.raises(ab.Error, match="The record: {'n': 1"):
        live(tmp_path, records).map(dict).write(sinks.parquet(tmp_path / "out"))
    cleaned = live(tmp_path, records).map(lambda r: {"n": 1} if r["n"] == 1 else r)
    cleaned.write(sinks.parquet(tmp_path / "out"))
    check_all_tools(tmp_path / "out", [records[0], {"n": 1}, {"n": 2}])


@pytest.mark.slow
def test_a_committed_batch_that_cannot_be_written_is_diverted(tmp_path, monkeypatch):
    records = [{"n": 0}, {"n": 1, "m": {}}, {"n": 2}]
    with monkeypatch.context() as patch:  # the first release let such a record through
        appender = "anabranch.connectors.files.parquet.appender.ParquetAppender"
        patch.setattr(f"{appender}.check", lambda self, records, memo: memo)
        with pytest.raises(ab.Error, match="(?s)column 'm'.*on_error"):
            live(tmp_path, records).write(sinks.parquet(tmp_path / "out"))
    divert = ab.divert(sinks.jsonl(tmp_path / "bad.jsonl"))
    live(tmp_path, records).write(sinks.parquet(tmp_path / "out", on_error=divert))
    check_all_tools(tmp_path / "out", [{"n": 0}, {"n": 2}])
    assert [entry["record"] for entry in ab.read_jsonl(tmp_path / "bad.jsonl")] == [records[1]]


@pytest.mark.parametrize(("mine", "theirs"), [("text", 1), (0.5, 2**60), (2**60, 0.5)])
def test_a_conflict_between_writers_changes_nothing(tmp_path, mine, theirs):
    one, other = Writer(tmp_path / "out"), Writer(tmp_path / "out", 1, first=False)
    piece = one.encode([{"n": 0, "v": mine}])
    other.write([{"n": 1, "v": theirs}])
    with pytest.raises(ab.BadRecordError, match="column 'v'.*\nThe record: {'n': 0"):
        one.append(piece)
    one.write([{"n": 2, "v": theirs}])
    check_all_tools(tmp_path / "out", [{"n": 1, "v": theirs}, {"n": 2, "v": theirs}])


def test_a_record_that_cannot_be_stored_is_a_bad_record(tmp_path):
    (writer := Writer(tmp_path / "out")).write_or_divert([{"n": 0, "v": memoryview(b"")}, {"n": 1}])
    assert writer.refused == [0]
    assert pq.read_table(tmp_path / "out").to_pylist() == [{"n": 1}]


def test_a_writer_knows_in_its_turn_what_others_have_written(tmp_path):
    Writer(tmp_path / "out").write([{"v": 1}])
    with pytest.raises(ab.BadRecordError, match="The record: {'v': 'a'}"):
        Writer(tmp_path / "out", 1, first=False).encode([{"v": "a"}])


class Crash(BaseException):
    pass


@pytest.mark.slow
def test_no_tool_misreads_after_a_crash_at_any_point(tmp_path, monkeypatch):
    move = Location.move_to
    for crash_at in itertools.count():
        one = Writer(folder := tmp_path / str(crash_at), 1)
        records = [GROWING[0] | {"n": n} for n in (-2, -1)]
        one.write(records[:1])
        one.write(records[1:])
        other, moves = Writer(folder, 0, first=False), iter(range(crash_at))
        piece = other.encode(GROWING)

        def move_or_crash(draft, file, moves=moves):
            if next(moves, None) is None:
                raise Crash
            move(draft, file)

        with monkeypatch.context() as patch:
            patch.setattr(Location, "move_to", move_or_crash)
            try:
                other.append(piece)
                break
            except Crash:
                pass
        assert by_number(pq.read_table(folder).to_pylist()) == by_number(records)
        try:
            assert by_number(by_duckdb(folder)) == by_number(records)
        except duckdb.Error as error:
            assert "schema mismatch" in str(error)
        one.write([{"n": 9, "extra": True}])
        check_all_tools(folder, [*records, {"n": 9, "extra": True}])
        other.append(piece)
        check_all_tools(folder, [*records, *GROWING, {"n": 9, "extra": True}])
    assert crash_at == 5


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["local", "memory"])
def test_writers_that_widen_at_once_end_with_one_schema(tmp_path, storage):
    path = f"memory:/{tmp_path}/out" if storage == "memory" else f"{tmp_path}/out"
    writers = [Writer(path, index, first=not index) for index in range(3)]
    records = [{"n": n, f"c{n}": n, "v": n if n < 6 else n / 4} for n in range(12)]

    def work(writer):
        for record in records[writer.index :: 3]:
            writer.write([record])

    threads = [threading.Thread(target=work, args=[writer]) for writer in writers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    system, folder = fsspec.url_to_fs(path)
    schemas = [pq.read_schema(pa.py_buffer(system.cat(name))) for name in system.find(folder)]
    assert schemas == schemas[:1] * 13
    assert by_number(ab.read_parquet(path).with_engine("inline")) == records


@pytest.mark.slow
def test_a_growing_folder_survives_kills(tmp_path):
    records = [{"n": n, f"c{n // 30}": n, "v": n if n < 45 else n / 4} for n in range(90)]
    flow = ab.Workflow("growing")
    source = flow.source(ab.sources.items(records), batch_size=5)
    spread = flow.node(ops.Map(dict), strategy=s.Shuffle(2))
    source >> spread >> flow.sink(sinks.parquet(folder := tmp_path / "out"))
    with ab.Cluster(tmp_path / "store", hosts=2) as cluster:
        job = flow.deploy(cluster)
        eventually(lambda: list(folder.glob("part-*")))
        kill_a_host(job, 0)
        kill_a_host(job, 1)
        job.wait(120)
    check_all_tools(folder, records)


def test_a_killed_writer_keeps_the_lock_until_it_is_back(tmp_path, monkeypatch):
    monkeypatch.setattr("anabranch.connectors.files.parquet.lock._PATIENCE", 0)
    one, killed = Writer(tmp_path / "out"), Writer(tmp_path / "out", 1, first=False)
    one.write(GROWING[:1])
    (tmp_path / ".out.lock-1").touch()
    piece = one.encode(GROWING[1:])
    with pytest.raises(ab.UnavailableError, match=r"\.out\.lock-1"):
        one.append(piece)
    killed.write([{"n": 3}])
    one.append(piece)
    check_all_tools(tmp_path / "out", [*GROWING, {"n": 3}])
    assert os.listdir(tmp_path) == ["out"]


def test_a_narrow_file_does_not_slip_in_after_a_widening(tmp_path, monkeypatch):
    slow, other = Writer(tmp_path / "out"), Writer(tmp_path / "out", 1, first=False)
    other.write([{"n": 0, "v": 1}])
    move = Location.move_to

    def widen_and_move(draft, file):
        monkeypatch.undo()
        other.write([{"n": 1, "v": 1.5}])
        move(draft, file)

    monkeypatch.setattr(Location, "move_to", widen_and_move)
    slow.write([{"n": 2, "v": 2}])
    check_all_tools(tmp_path / "out", [{"n": n, "v": v} for n, v in enumerate([1, 1.5, 2])])


def test_files_with_schemas_of_their_own_are_given_one(tmp_path):
    (folder := tmp_path / "out").mkdir()
    for number, record in enumerate(GROWING[:2]):
        pq.write_table(pa.Table.from_pylist([record]), folder / f"part-{number:015}.parquet")
    pq.write_table(pa.table({"price": ["free"]}), odd := folder / f"part-{2:015}.parquet")
    writer = Writer(folder, 1, first=False)
    piece = writer.encode(GROWING[2:])
    with pytest.raises(ab.WriteError, match=f"{odd.name} cannot have one schema") as caught:
        writer.append(piece)
    assert not isinstance(caught.value, ab.BadRecordError)
    odd.unlink()
    writer.append(piece)
    check_all_tools(folder, GROWING)


def test_schema_may_be_edited_to_grow(tmp_path):
    folder, narrow = tmp_path / "out", pa.schema({"n": "int8", "at": pa.timestamp("s")})
    Writer(folder, schema=narrow)
    writer = Writer(folder, schema=narrow)  # as after a first deployment that failed
    assert pq.read_table(folder).column_names == ["n", "at"]
    assert ab.read_parquet(folder).with_engine("inline").to_list() == []
    writer.write([{"n": 0}])
    wide = pa.schema({"n": "int64", "v": "string"})
    Writer(folder, 1, first=False, schema=wide).write([{"n": 300, "v": "a"}])
    check_all_tools(folder, [{"n": 0}, {"n": 300, "v": "a"}])
    with pytest.raises(ab.WriteError, match="schema= does not go with") as caught:
        Writer(folder, 2, first=False, schema=pa.schema({"v": "int8"})).write([{"v": 1}])
    assert not isinstance(caught.value, ab.BadRecordError)
    with pytest.raises(ab.OutputExistsError):
        Writer(folder)


def test_a_job_without_records_leaves_an_empty_folder(tmp_path):
    live(tmp_path, []).write(sinks.parquet(tmp_path / "out"))
    assert ab.read_parquet(tmp_path / "out").with_engine("inline").to_list() == []


@pytest.mark.parametrize("syncs", range(7))
def test_a_full_disk_leaves_no_draft(tmp_path, monkeypatch, syncs):
    writer, sync, allowed = Writer(tmp_path / "out"), Location.sync, iter(range(syncs))
    writer.write(GROWING[:1])
    piece = writer.encode(GROWING[1:])

    def sync_or_fail(location):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        sync(location)

    with monkeypatch.context() as patch, pytest.raises(ab.WriteError) as caught:
        patch.setattr(Location, "sync", sync_or_fail)
        writer.append(piece)
    assert is_temporary(caught.value)
    assert os.listdir(tmp_path) == ["out"]
    writer.append(piece)
    check_all_tools(tmp_path / "out", GROWING)
