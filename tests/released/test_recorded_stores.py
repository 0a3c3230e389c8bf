"""A store that a release left in mid-flight is finished by this code, with the right answers.

Never edit a recording, nor replace it with one that later code made. See support/record_stores.py.
"""

import importlib
import os
from pathlib import Path

import pytest
import recorded
import recordings
from servers import unavailable

import anabranch as ab

FOLDER = Path(os.environ.get("RECORDED_STORES", recordings.RELEASED))
RECORDINGS = sorted(FOLDER.glob("format-*/*/*.sql"))
ON_HOSTS = (
    "workflows/records-in-flight",
    "programs/between-tasks",
    "objects/halfway",
    "mixed/halfway",
)
IN_POSTGRESQL = ("mixed/halfway",)
CENTURIES = 1e10
"""A recording's `once` keys must not have expired."""


def name_of(path):
    return str(path.relative_to(FOLDER).with_suffix(""))


@pytest.fixture
def restored(path, tmp_path, monkeypatch):
    """Give the recording's program and its store, and go to the folder of its files."""
    if not os.path.exists(recorded.HERE):
        unavailable(f"the recorded paths need {recorded.HERE}")
    recordings.restore(path, tmp_path / "recorded", tmp_path / "files")
    monkeypatch.chdir(tmp_path / "files")
    monkeypatch.setenv("ANABRANCH_SECRET", recorded.SECRET)
    Path(recorded.SECOND_HALF).touch()
    program = importlib.import_module(f"recorded.{path.parent.name}")
    with recorded.surroundings_of(program):
        yield program, tmp_path / "recorded"


def cases(endings=""):
    paths = [path for path in RECORDINGS if name_of(path).endswith(endings)]
    return [pytest.param(path, id=name_of(path), marks=marks_of(path)) for path in paths]


def marks_of(path):
    if path.parent.name == "postgres":
        return [pytest.mark.servers]
    return [] if path.stem == "halfway" else [pytest.mark.slow]


def finish(program, store, hosts):
    with ab.Cluster(store, hosts=hosts, keep_once=CENTURIES) as cluster:
        program.finish(cluster)
        assert not cluster.status().held_vats


@pytest.mark.parametrize("path", cases())
def test_a_recorded_store_is_finished(restored):
    finish(*restored, hosts=0)


@pytest.mark.slow
@pytest.mark.parametrize("path", cases(ON_HOSTS))
def test_a_recorded_store_is_finished_by_host_processes(restored):
    """The simulator recorded with three hosts."""
    finish(*restored, hosts=2)


@pytest.mark.servers
@pytest.mark.parametrize("path", cases(IN_POSTGRESQL))
def test_a_recorded_store_is_finished_in_postgresql(restored, schema):
    program, store = restored
    ab.backup(store, schema)
    finish(program, schema, hosts=3)
