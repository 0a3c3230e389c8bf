"""File sinks with partition_by=, roll_size= and roll_seconds=."""

import json
import os
import random
import shutil
import signal
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path

import duckdb
import pyarrow.dataset
import pytest
from live_jobs import Feed, on
from seeding import scaled

import anabranch as ab
from anabranch import engines, sinks
from anabranch.connectors.staging import regrouping
from anabranch.testing import Simulator

FORMATS = ["jsonl", "csv", "parquet"]
TEXTS = [
    "..",
    "../../up",
    "a/b",
    "a\\b",
    "/",
    ".",
    "a=b",
    "%2F",
    "100%",
    "*?[x]",
    "é 世界",
    " ",
    "",
]
TEXTS += ["__HIVE_DEFAULT_PARTITION__", "_x", "line\nend", "nul\0", 'it\'s "so"', None]

pytestmark = pytest.mark.usefixtures("inline")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def read(format, path="out"):
    types = {"types": {"n": int}} if format == "csv" else {}
    return sorted(getattr(ab, f"read_{format}")(path, **types), key=lambda record: record["n"])


def parts(path="out"):
    return sorted(Path(path).rglob("part-*"))


def records(count, days=3):
    return [{"n": n, "day": f"d{n % days}", "text": f"row {n}"} for n in range(count)]


def run_live(stream, sink, seed=0, faults=False):
    with Simulator(seed, faults=faults) as cluster:
        job = on(cluster, stream).start(sink)
        cluster.advance(3)
        cluster.faults = False
        job.wait()


def write(how, stream, sink):
    return stream.write(sink) if how == "batch" else run_live(stream, sink)


@pytest.mark.parametrize("how", ["batch", "live"])
@pytest.mark.parametrize("format", FORMATS)
def test_any_text_is_one_folder_and_comes_back(format, how, tmp_path):
    given = [{"n": n, "_a/b": text, "second": "x"} for n, text in enumerate(TEXTS)]
    write(how, ab.stream(given), getattr(sinks, format)("out", partition_by=["_a/b", "second"]))
    assert read(format) == given
    assert [len(file.parts) for file in parts()] == [4] * len(given)
    assert os.listdir(tmp_path) == ["here"] and os.listdir() == ["out"]


@pytest.mark.parametrize("engine", ["inline", "local"])
def test_other_tools_read_the_partitions(engine):
    given = [{"n": n, "day": date(2026, 1, n % 3 + 1), "kind": n % 2} for n in range(600)]
    stream = ab.stream(given, partitions=7).with_engine(engine)
    stream.write(sinks.parquet("out", partition_by=["day", "kind"]))
    assert len(parts()) == 6  # however many tasks there were
    query = "SELECT n, day, kind FROM read_parquet('out/**/*.parquet') ORDER BY n"
    assert duckdb.sql(query).fetchall() == [tuple(record.values()) for record in given]
    table = pyarrow.dataset.dataset("out", partitioning="hive").to_table()
    assert table.column_names == ["n", "day", "kind"] and len(table) == 600

    @dataclass
    class Row:
        n: int
        day: date
        kind: int

    found = ab.read_parquet("out", into=Row).sorted(lambda row: row.n).to_list()
    assert found == [Row(**record) for record in given]


def test_columns_give_the_same_folders_as_rows(monkeypatch):
    table = pyarrow.table({"n": range(50), "a": [n % 2 == 0 for n in range(50)], "b": [1.5] * 50})
    for setting in ("0", "always"):
        monkeypatch.setenv("ANABRANCH_COLUMNS", setting)
        ab.stream(table).write(sinks.parquet(setting, partition_by=["a", "b"]))
    assert read("parquet", "0") == read("parquet", "always")
    assert sorted(os.listdir("always")) == ["a=false", "a=true"]


def test_functions_partition_records_that_have_no_fields():
    ab.stream(["ant", "bee", "asp"]).write(sinks.text("out", partition_by={"l": lambda w: w[0]}))
    assert {file.parent.name: file.read_text() for file in parts()} == {
        "l=a": "ant\nasp\n",
        "l=b": "bee\n",
    }


def test_a_computed_partition_may_not_contradict_a_field():
    with pytest.raises(ab.BadRecordError, match="field 'day' of its own"):
        ab.stream(records(1)).write(sinks.jsonl("out", partition_by={"day": lambda r: r["n"]}))


def test_csv_files_share_one_header_and_tuples_have_names():
    given = [{"k": 1, "a": 1}, {"k": 2, "b": 2}]
    ab.stream(given, partitions=2).write(sinks.csv("out", partition_by="k"))
    assert [file.read_text() for file in parts()] == ["a,b\n1,\n", "a,b\n,2\n"]
    ab.stream([(1, "x")]).write(
        sinks.csv("out", columns=["k", "v"], partition_by="k", overwrite=True)
    )
    assert [(str(file), file.read_text()) for file in parts()] == [
        ("out/k=1/part-00000.csv", "v\nx\n")
    ]


@pytest.mark.parametrize("how", ["batch", "live"])
@pytest.mark.parametrize("format", FORMATS)
def test_files_end_at_about_the_size(format, how):
    luck = random.Random(0)
    given = [{"n": n, "text": luck.randbytes(50).hex()} for n in range(6000)]
    write(how, ab.stream(given), getattr(sinks, format)("out", roll_size="100KB"))
    sizes = [file.stat().st_size for file in parts()]
    assert read(format) == given
    assert max(sizes) < 160_000 and 4 <= len(sizes) <= 16


@pytest.mark.parametrize("how", ["batch", "live"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_record_that_cannot_be_partitioned_is_named_or_diverted(format, how):
    bad = [{"n": 1}, {"n": 2, "day": ["a"]}, {"n": 3, "day": "x" * 300}, {"n": 4, "day": "\ud800"}]
    given, sink = [*bad, {"n": 5, "day": "ok"}], getattr(sinks, format)
    with pytest.raises(ab.BadRecordError, match="has no field 'day'"):
        write(how, ab.stream(given), sink("failed", partition_by="day"))
    on_error = ab.divert(sinks.jsonl("bad.jsonl"))
    write(how, ab.stream(given), sink("out", partition_by="day", on_error=on_error))
    assert read(format) == given[-1:]
    assert [entry["record"] for entry in ab.read_jsonl("bad.jsonl")] == bad


def test_wrong_options_and_other_peoples_folders_are_refused():
    with pytest.raises(ab.UsageError, match="need a folder"):
        sinks.jsonl("out.jsonl", roll_seconds=1)
    for wrong in ([], ["a", "a"], 5, [""]):
        with pytest.raises(ab.UsageError, match="distinct names"):
            sinks.csv("out", partition_by=wrong)
    Path("out/day=1").mkdir(parents=True)
    Path("out/day=1/theirs.csv").write_text("kept")
    with pytest.raises(ab.OutputExistsError, match="theirs.csv"):
        ab.stream(records(3)).write(sinks.csv("out", partition_by="day", overwrite=True))


@pytest.mark.parametrize("format", FORMATS)
def test_partitions_that_do_not_fit_in_memory_keep_their_order(format, monkeypatch):
    monkeypatch.setattr(regrouping, "MOST_IN_MEMORY", 2000)
    monkeypatch.setattr("anabranch.connectors.staging.tables.MOST_IN_MEMORY", 2000)
    given = records(3000, days=40)
    ab.stream(given, partitions=5).write(getattr(sinks, format)("out", partition_by="day"))
    found = [int(record["n"]) for record in getattr(ab, f"read_{format}")("out/day=d7")]
    assert found == list(range(7, 3000, 40)) and len(parts()) == 40


@pytest.mark.slow
@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_memory_stays_bounded_with_thousands_of_partitions(scripts, format):
    source = f"""
        import os, resource, sys
        import anabranch as ab
        from anabranch import sinks

        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        rows = ab.stream(range(int(sys.argv[1]))).with_engine("inline")
        rows = rows.map(lambda n: {{"day": n % 3000, "text": os.urandom(500).hex()}})
        rows.write(sinks.{format}("out", partition_by="day", overwrite=True))
        print(len(os.listdir("out")), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    (folders, small), (_, large) = (scripts.run(source, n).split() for n in (60_000, 240_000))
    assert folders == "3000" and int(large) - int(small) < 60_000  # KB, for 180 MB more


@pytest.mark.parametrize("format", FORMATS)
def test_a_trickle_appears_after_roll_seconds_or_at_a_stop(format):
    feed, given = Feed([]), records(101, days=2)
    sink = getattr(sinks, format)("out", partition_by="day", roll_seconds=30)
    with Simulator(0, faults=False) as cluster:
        job = on(cluster, feed).start(sink, name="out")
        for record in given[:100]:
            feed.lists[0].append(record)
            cluster.advance(0.1)
        cluster.advance(1)
        assert not parts() and job.status().nodes["out"].backlog == 100
        cluster.restart()
        job = on(cluster, feed).start(sink, name="out")
        cluster.advance(31)
        assert read(format) == given[:100] and len(parts()) == 2
        feed.lists[0].append(given[100])
        cluster.advance(5)
        assert len(parts()) == 2
        job.stop()
        assert read(format) == given and job.status().nodes["out"].records_out == 101
    assert [name for name in os.listdir("out/_anabranch") if "published" not in name] == []


@pytest.mark.parametrize("seed", range(scaled(3)))
@pytest.mark.parametrize("format", FORMATS)
def test_each_record_is_written_once_under_faults(format, seed):
    given = records(300)
    sink = getattr(sinks, format)("out", partition_by="day", roll_size="1KB", roll_seconds=0.1)
    with Simulator(seed, hosts=2) as cluster:
        live = ab.stream(given).with_engine(engines.Live(cluster=cluster))
        stream = live.stateful_map(lambda r: r["n"] % 5, lambda s, r: (s, r), initial=int)
        job = stream.start(sink)
        cluster.advance(5)
        cluster.faults = False
        job.wait()
    assert read(format) == given


def test_a_parquet_column_that_comes_late_reaches_every_partition():
    feed = Feed([{"n": 0, "day": "a"}, {"n": 1, "day": "b"}])
    on_error = ab.divert(sinks.jsonl("bad.jsonl"))
    with Simulator(0, faults=False) as cluster:
        job = on(cluster, feed).start(sinks.parquet("out", partition_by="day", on_error=on_error))
        cluster.advance(3)
        feed.lists[0] += [{"n": 2.5, "day": "c", "more": "x"}, {"n": "three", "day": "c"}]
        cluster.advance(3)
        job.stop()
    found = duckdb.sql("SELECT n, more, day FROM 'out/*/*.parquet' ORDER BY n").fetchall()
    assert found == [(0, None, "a"), (1, None, "b"), (2.5, "x", "c")]
    assert ab.read_jsonl("bad.jsonl").first()["record"]["n"] == "three"


def test_a_job_gains_and_loses_rolling_but_not_partitions():
    feed, given = Feed([]), records(9)
    with Simulator(0, faults=False) as cluster:
        for step, options in enumerate([{}, {"roll_seconds": 60}, {}]):
            job = on(cluster, feed).start(sinks.parquet("out", **options), name="out")
            feed.lists[0] += given[3 * step : 3 * step + 3]
            cluster.advance(2)
            job.stop()
        assert read("parquet") == given
        with pytest.raises(ab.UsageError, match="partitioned by nothing"):
            on(cluster, feed).start(sinks.parquet("out", partition_by="day"), name="out")


def test_a_sink_that_changes_while_it_holds_records_loses_none():
    feed, rolled = Feed(records(3)), sinks.parquet("out", roll_seconds=60)
    with Simulator(0, faults=False) as cluster:
        on(cluster, feed).start(rolled, name="out")
        cluster.advance(2)
        cluster.restart()
        job = on(cluster, feed).start(sinks.parquet("out"), name="out")
        with pytest.raises(ab.UsageError, match="still has records to write"):
            job.wait(100)
        on(cluster, feed).start(rolled, name="out").stop()
    assert read("parquet") == records(3)


@pytest.mark.slow
def test_an_older_store_is_refused():
    def run(count):
        Path("in.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records(count)))
        stream = ab.read_jsonl("in.jsonl").with_engine(engines.Live("state", hosts=0))
        stream.write(sinks.jsonl("out", roll_seconds=60))

    run(2)
    shutil.copytree("state", "older")
    run(4)
    shutil.rmtree("state")
    os.rename("older", "state")
    with pytest.raises(ab.WriteError, match="older copy"):
        run(6)
    assert read("jsonl") == records(4)


KILLED = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks

    format, path, follow = sys.argv[1:]
    stream = ab.read_jsonl("in.jsonl", follow=follow == "follow")
    stream = stream.with_engine(engines.Live("state", hosts=2))
    stream = stream.stateful_map(lambda r: r["n"] % 7, lambda s, r: (s, r), initial=int)
    job = stream.start(getattr(sinks, format)(path, partition_by="day", roll_seconds=0.05))
    print(flush=True)
    job.wait()
"""


def write_through_kills(scripts, format, path):
    given, luck = records(3000, days=3), random.Random(0)
    for start in range(0, len(given), 1000):
        with open(scripts.folder / "in.jsonl", "a") as file:
            file.writelines(json.dumps(record) + "\n" for record in given[start : start + 1000])
        process = scripts.start(KILLED, format, path, "follow", start_new_session=True)
        assert process.stdout.readline(), process.stderr.read()
        time.sleep(luck.uniform(0.1, 1))
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    scripts.run(KILLED, format, path, "end")
    assert read(format, path) == given


@pytest.mark.slow
@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_each_record_is_written_once_through_kills(scripts, format):
    write_through_kills(scripts, format, os.path.abspath("out"))


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_on_s3(s3, scripts, format):
    root, sink = f"s3://data/{os.urandom(4).hex()}", getattr(sinks, format)
    given = [{"n": n, "day": text} for n, text in enumerate(TEXTS)]
    ab.stream(records(9)).write(sink(f"{root}/batch", partition_by="day"))
    ab.stream(given).write(sink(f"{root}/batch", partition_by="day", overwrite=True))
    assert read(format, f"{root}/batch") == given
    write_through_kills(scripts, format, f"{root}/live")
