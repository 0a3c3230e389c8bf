"""Record the programs of `recorded/` with the anabranch that Python finds, in its store format.

    python tests/support/record_stores.py [PROGRAM ...]

To record with a release, put its `src` on PYTHONPATH, use Python 3.11, and name the programs that
it can run.

A program that already has recordings in that format is left alone. Each other runs to its end, with
one turn in each commit, and a copy is taken after every commit. The copies that are kept are the
half-way point, those that the program picks, and as few more as hold every name that any holds.

With `--every N --to FOLDER` it keeps every Nth commit too. To run the tests on those, set
RECORDED_STORES=FOLDER.
"""

import argparse
import contextlib
import fcntl
import functools
import importlib
import inspect
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import recorded
from pickled_names import names_in
from recordings import RELEASED, Recording

import anabranch as ab
from anabranch.testing import Simulator

PROGRAMS = [
    "objects",
    "authority",
    "topics",
    "web",
    "pushed",
    "operations",
    "event_time",
    "programs",
    "inputs",
    "outputs",
    "workflows",
    "windows",
    "steps",
    "unnamed",
    "postgres",
    "handles",
    "query",
    "joins",
    "waiting",
    "transfers",
    "pages",
]
"""Those with small stores are first, since a name is kept from the first program that has it."""
NEUTRAL = Path("/tmp/anabranch-recording")
"""Stores hold tracebacks, so the code runs from a copy here, whoever records it."""
LONG_AGO = 1_700_000_000.0
"""When a recording starts, so that its timers are due when a test runs."""
_SET_THE_CLOCK = f"""
import time
real, shift = time.time, time.time() - {LONG_AGO}
time.time = lambda: real() - shift
"""


@contextlib.contextmanager
def small_commits(turns):
    """Only this uses anabranch's internals."""
    cluster = inspect.getmodule(ab.Cluster)
    world = inspect.getmodule(inspect.getmodule(Simulator).World)

    limits = functools.partial(
        cluster.Limits, group_turns=turns, group_seconds=1, log_bytes=2048, resend_seconds=0.05
    )
    with (
        mock.patch.object(cluster, "Limits", limits),
        mock.patch.object(world.World, "limits", lambda self, once: limits(once_seconds=once)),
        mock.patch.object(world, "START", LONG_AGO),
    ):
        yield


@contextlib.contextmanager
def copying_each_commit(folder):
    commits = []

    class Cursor(sqlite3.Cursor):
        def execute(self, statement, *values):
            super().execute(statement, *values)
            if statement == "COMMIT" and self.connection.is_watched:
                commits.append(Recording.take(self.connection, folder))
            return self

    class Connection(sqlite3.Connection):
        def __init__(self, address, *arguments, **options):
            super().__init__(address, *arguments, **options)
            self.is_watched = str(folder) not in str(address)

        def cursor(self):
            return super().cursor(Cursor)

    with mock.patch("sqlite3.connect", functools.partial(sqlite3.connect, factory=Connection)):
        yield commits


def run(program):
    """Give a recording of each commit, and the one at the half-way point."""
    folder = Path(tempfile.mkdtemp(dir=NEUTRAL))
    with (
        contextlib.chdir(folder),
        recorded.surroundings_of(program),
        small_commits(getattr(program, "TURNS_IN_A_COMMIT", 1)),
        copying_each_commit(folder) as commits,
    ):
        if getattr(program, "SIMULATED", True):
            options = {"memory": program.MEMORY} if hasattr(program, "MEMORY") else {}
            cluster = Simulator(seed=1, hosts=3, faults=False, check_aliases=False, **options)
        else:
            cluster = ab.Cluster(tempfile.mkdtemp(dir=NEUTRAL), hosts=0)
        with contextlib.closing(cluster):
            program.begin(cluster)
            halfway = commits[-1]
            Path(recorded.SECOND_HALF).touch()
            program.finish(cluster)
            return commits[:], halfway


def record(name, to, every):
    program = importlib.import_module(f"recorded.{name}")
    commits, halfway = run(program)
    for table in program.WAITING:
        assert halfway.tables[table], f"{name} has no rows in {table} at its half-way point"
    kept = {"halfway": halfway}
    if getattr(program, "ONLY_HALFWAY", False):
        commits = [halfway]
    if hasattr(program, "moments"):
        kept |= program.moments(commits, halfway)
    if every:
        kept |= {f"commit-{n:04}": commits[n] for n in range(0, len(commits), every)}

    held = {commit: names_in(commit.tables) for commit in [*commits, *kept.values()]}
    covered = names_recorded(to).union(*(held[commit] for commit in kept.values()))
    reasons = {}
    while new := max((names - covered for names in held.values()), key=len):
        number = next(n for n, commit in enumerate(commits) if held[commit] >= new)
        kept[moment := f"commit-{number:04}"] = commits[number]
        reasons[moment] = [f"Kept for {stored}" for stored in sorted(new)]
        covered |= new
    for moment, commit in kept.items():
        for path in (sys.prefix, sys.base_prefix):
            assert not any(commit.count(table, path.encode()) for table in commit.tables), path
        commit.save(to / name / f"{moment}.sql", reasons.get(moment, []))
    print(f"{name}: kept {len(kept)} of {len(commits)} commits")


def names_recorded(folder):
    return set().union(*map(names_of_recording, folder.glob("*/*.sql")))


def names_of_recording(path):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        database.executescript(path.read_text())
        return names_in(Recording.take(database, path).tables)


def current_format():
    with tempfile.TemporaryDirectory() as store:
        ab.Cluster(store, hosts=0).close()
        with contextlib.closing(sqlite3.connect(f"{store}/store.sqlite")) as database:
            return database.execute("PRAGMA user_version").fetchone()[0]


def run_from_a_copy(arguments):
    with open(f"{NEUTRAL}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(NEUTRAL, ignore_errors=True)
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(__file__).parent, NEUTRAL, ignore=ignore)
        shutil.copytree(Path(ab.__file__).parent, NEUTRAL / "anabranch", ignore=ignore)
        (NEUTRAL / "sitecustomize.py").write_text(_SET_THE_CLOCK)
        environment = os.environ | {
            "PYTHONPATH": str(NEUTRAL),
            "ANABRANCH_SECRET": recorded.SECRET,
            "ANABRANCH_HOME": str(NEUTRAL / "home"),
        }
        command = [sys.executable, NEUTRAL / Path(__file__).name, *arguments]
        try:
            return subprocess.run(command, env=environment, check=False).returncode
        finally:
            shutil.rmtree(NEUTRAL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("programs", nargs="*")
    parser.add_argument("--every", type=int, default=0)
    parser.add_argument("--to", type=Path, default=RELEASED)
    options = parser.parse_args()
    if Path(__file__).parent != NEUTRAL:
        print(f"Recording with {Path(ab.__file__).parent}", flush=True)
        sys.exit(run_from_a_copy([*sys.argv[1:], "--to", options.to.resolve()]))
    assert Path(ab.__file__).is_relative_to(NEUTRAL)
    folder = options.to / f"format-{current_format()}"
    for name in options.programs or PROGRAMS:
        if not (folder / name).exists():
            record(name, folder, options.every)


if __name__ == "__main__":
    main()
