"""The mapreduce engine on Hadoop's local job runner, and all that needs servers in a namespace."""

import os
import subprocess
import sys

import hadoop
import pytest
from machines import isolated
from servers import ROOT

import anabranch as ab
from anabranch import engines

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def engine():
    with hadoop.installed(), engines.MapReduce(workers=2) as engine:
        yield engine


@pytest.mark.parametrize(
    ("value", "values"),
    [
        ("Text", ["", "é\n\t\0😀"]),
        ("BytesWritable", [b"", b"\xff" * 70_000]),
        ("LongWritable", [-(2**63), 5]),
        ("DoubleWritable", [0.1, float("-inf"), 1e300]),
        ("BooleanWritable", [True, False]),
        ("NullWritable", [None]),
        ("Text", []),
    ],
)
def test_sequence_files_are_written_and_read(engine, tmp_path, value, values):
    pairs, path = list(enumerate(values * 3)), tmp_path / "a, b"
    ab.stream(pairs, partitions=2).write(engine.sink(path, key="IntWritable", value=value))
    assert (path / "_SUCCESS").exists() and (path / "part-m-00000").read_bytes()[:3] == b"SEQ"
    assert sorted(engine.entry_stream(path).to_list()) == pairs


def test_other_formats_and_their_errors(engine, tmp_path):
    pairs = ab.stream([("a", "1"), ("b", "2")], partitions=1).with_engine(engine)
    separator = {"mapreduce.output.textoutputformat.separator": "="}
    pairs.write(sink := engine.sink(tmp_path / "out", "TextOutputFormat", separator))
    assert engine.value_stream(tmp_path / "out", "TextInputFormat").to_list() == ["a=1", "b=2"]
    assert engine.key_stream(tmp_path / "out", "TextInputFormat").count() == 2
    with pytest.raises(ab.OutputExistsError):
        pairs.write(sink)
    with pytest.raises(ab.WriteError, match="'1' is no LongWritable"):
        pairs.write(engine.sink(tmp_path / "other", value="LongWritable"))
    assert not (tmp_path / "other").exists()
    with pytest.raises(ab.EngineError, match="not a SequenceFile"):
        engine.entry_stream(tmp_path / "out").count()
    (tmp_path / "latin").write_bytes(b"caf\xe9 noir\n")
    with pytest.raises(ab.EngineError, match="latin.* not UTF-8"):
        engine.entry_stream(tmp_path / "latin", "TextInputFormat").count()
    with pytest.raises(ab.EngineError, match="does not exist"):
        engine.entry_stream(tmp_path / "none").count()


def test_what_is_missing_or_dies_is_named(engine, monkeypatch):
    numbers = ab.stream([1]).map(str)
    with pytest.raises(ab.WorkerLostError, match="code 7"):
        ab.stream([7]).with_engine(engine).map(os._exit).count()
    with (
        engines.MapReduce(python="/no/python") as other,
        pytest.raises(ab.EngineError, match="python="),
    ):
        ab.stream([1]).with_engine(other).map(str).count()
    for name, value, why in [
        ("JAVA_HOME", "/no", "Install a JDK"),
        ("HADOOP_HOME", "/no", "no bin/hadoop"),
    ]:
        monkeypatch.setenv(name, value)
        with pytest.raises(ab.EngineError, match=why):
            numbers.with_engine(engines.MapReduce()).map(str).count()


@pytest.mark.timeout(600)
def test_on_real_hdfs_yarn_and_coherence():
    hadoop.fetch()
    tests = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        ROOT / "tests/engines/with_hadoop.py",
    ]
    assert "10 passed" in subprocess.check_output(isolated(*tests), text=True)
