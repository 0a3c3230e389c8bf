"""A store that a release left in mid-flight is finished by this code, with the right answers.

Never edit a recording, nor replace it with one that later code made. See support/record_stores.py.
"""

import contextlib
import importlib
import os
import sqlite3
import subprocess
import sys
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
WITH_KEYS = tuple(f"{name}/halfway" for name in ("mixed", "windows", "event_time", "joins"))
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


def finish(program, store, hosts, **options):
    with ab.Cluster(store, hosts=hosts, keep_once=CENTURIES, **options) as cluster:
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


@pytest.mark.slow
@pytest.mark.parametrize("path", cases(WITH_KEYS))
def test_its_keys_go_to_pages_and_to_other_workers(restored, monkeypatch):
    """The keys would be lost if they were not in the groups that routing takes them to be in."""
    start = ab.Job.__init__

    def start_and_rescale(job, *arguments, **options):
        start(job, *arguments, **options)
        for name, node in job.status().nodes.items():
            if node.strategy.startswith("Keyed"):
                job.rescale(name, workers=len(node.workers) + 2)
                rescaled.append(name)

    rescaled = []
    monkeypatch.setattr(ab.Job, "__init__", start_and_rescale)
    monkeypatch.setattr("anabranch.vats.cluster._LEAST_MEMORY", 1)
    finish(*restored, hosts=0, memory=2000)
    assert rescaled


KILLED_UPGRADE = """
import os, sys, anabranch as ab
from anabranch.vats.store.sqlite import SQLite
method, step = getattr(SQLite, sys.argv[2]), sys.argv[3]
setattr(SQLite, sys.argv[2], lambda *a: (step == "after" and method(*a), os.kill(os.getpid(), 9)))
ab.Cluster(sys.argv[1], hosts=0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("path", cases(IN_POSTGRESQL))
def test_an_upgrade_that_is_killed_is_made_again(restored):
    for moment in (("raise_format", "after"), ("allow_shrinking", "before")):
        command = [sys.executable, "-c", KILLED_UPGRADE, restored[1], *moment]
        assert subprocess.call(command) == -9
    finish(*restored, hosts=0)
    with contextlib.closing(sqlite3.connect(restored[1] / "store.sqlite")) as database:
        assert database.execute("PRAGMA auto_vacuum").fetchall() == [(2,)]


@pytest.mark.servers
@pytest.mark.parametrize("path", cases(IN_POSTGRESQL))
def test_a_recorded_store_is_finished_in_postgresql(restored, schema):
    program, store = restored
    ab.backup(store, schema)
    finish(program, schema, hosts=3)
