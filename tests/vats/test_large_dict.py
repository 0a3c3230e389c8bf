"""A LargeDict behaves as a dict, wherever its entries are, and a host keeps within its budget."""

import contextlib
import copy
import math
import os
import random
import signal
import sqlite3
import subprocess
import sys
import textwrap
import time

import pytest
from large_classes import Archive, Profile, act
from seeding import scaled
from servers import SUPPORT, eventually, need_namespaces

import anabranch as ab
from anabranch.base.sizes import KB, MB
from anabranch.testing import Simulator
from anabranch.vats.core import budget

ACTIONS = [*["set"] * 12, *["pop", "poke", "poke default", "update", "look"] * 3, "poke all"]
KEYS = [*range(-2, 60), 1.0, True, None, "a", (1, "a"), frozenset([2]), b"b"]
"""-1 and -2 have one hash, and so one position."""


def count(cluster, table):
    with cluster.reading() as store:
        return store.database.query(f"SELECT COUNT(*) FROM {table}")[0][0]


def filled(cluster, keys, size=200, step=2000):
    archive = cluster.spawn(Archive, name="archive")
    for start in range(0, keys, step):
        ab.wait(archive.fill(start, min(keys, start + step), size))
    return archive


@pytest.mark.parametrize("seed", range(scaled(6)))
def test_it_equals_a_dict_through_faults_and_restarts(seed):
    luck, plain, had_pages = random.Random(seed), {}, False
    with Simulator(seed, hosts=1, memory=luck.choice((200, 3000, 10_000))) as sim:
        archive = sim.spawn(Archive)
        for _ in range(12):
            answers, expected = [], []
            for _ in range(25):
                rare = ["drop half", "clear"] * (luck.random() < 0.1)
                values = (7, "text" * 9, [], ([], 1), Profile([]), ab.List([2]), (ab.List(),))
                action = luck.choice(ACTIONS + rare), luck.choice(KEYS), luck.choice(values)
                if action[0] == "drop half" and 1 in plain:  # it may come back as 1.0 or True
                    continue
                answers.append(archive.act(*action))
                expected.append(act(plain, *copy.deepcopy(action)))
            assert ab.wait(ab.gather(answers)) == expected
            had_pages |= count(sim, "pages") > 0
            if luck.random() < 0.4:
                sim.restart()
            assert dict(ab.wait(archive.everything())) == plain
    assert had_pages


def test_outside_a_vat_it_is_a_mapping():
    large = ab.LargeDict({1: [], "a": 2}, b=3)
    large[math.nan] = 4
    assert large[float("nan")] == large.pop(math.nan) == 4
    assert large == large.copy() == copy.deepcopy(large) == {1: [], "a": 2, "b": 3}
    with pytest.raises(KeyError):
        del large["c"]
    with pytest.raises(ab.UnroutableKeyError, match="cannot be a key"):
        large[range(3)] = 1


def test_a_pass_over_many_turns_gives_each_lasting_key_once():
    with Simulator(1, hosts=1, memory=20 * KB) as sim:
        archive, seen, cursor, calls = filled(sim, 600, step=50), [], None, 0
        while cursor is not None or not calls:
            keys, cursor = ab.wait(archive.next_keys(cursor))
            seen, calls = seen + keys, calls + 1
            archive.fill(1000 + 3 * calls, 1003 + 3 * calls)
            archive.fill(calls, calls + 2)
    assert sorted(key for key in seen if key < 1000) == list(range(600))
    assert len(set(seen)) == len(seen)
    assert calls > 10


def test_a_turn_that_fails_leaves_no_trace_in_entries_that_were_on_disk():
    with Simulator(2, hosts=1, memory=500) as sim:
        archive = sim.spawn(Archive)
        ab.wait(ab.gather(archive.act("set", key, [key]) for key in range(30)))
        sim.drain()
        assert count(sim, "pages")
        with pytest.raises(ab.StateError, match="The call was undone"):
            ab.wait(archive.spoil(3))
        assert ab.wait(archive.everything()) == {key: [key] for key in range(30)}


def test_an_entry_that_holds_a_promise_stays_the_same_promise():
    with Simulator(3, hosts=1, memory=500) as sim:
        (archive := sim.spawn(Archive)).promise("p")
        ab.wait(archive.fill(0, 50))
        sim.drain()
        sim.restart()
        assert ab.wait(archive.keep_promise("p")) == "kept"


def test_entries_on_disk_are_migrated_when_they_are_read_or_merged(monkeypatch):
    with Simulator(4, hosts=1, memory=3000) as sim:
        archive = sim.spawn(Archive)
        ab.wait(ab.gather(archive.act("set", key, Profile([key])) for key in range(60)))
        sim.drain()
        monkeypatch.setattr(Profile, "state_version", 1, raising=False)
        monkeypatch.setattr(Profile, "migrate", lambda p, old: p.visits.append(old), raising=False)
        sim.restart()
        assert ab.wait(archive.get(5)) == [Profile([5, 0])]
        for start in range(100, 400, 20):
            ab.wait(archive.fill(start, start + 20))
        assert ab.wait(archive.get(*range(60))) == [Profile([key, 0]) for key in range(60)]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["remove", "clear", "replace", "destroy"])
def test_the_store_shrinks_when_state_is_dropped(tmp_path, how):
    with ab.Cluster(tmp_path, hosts=0, memory="2MB") as cluster:
        archive, file = filled(cluster, 20_000, 1000, 500), tmp_path / "store.sqlite"
        assert file.stat().st_size > 15 * MB
        if how == "remove":
            for start in range(0, 19_500, 500):
                ab.wait(archive.remove(start, start + 500))
        else:
            call = {"clear": lambda: archive.act("clear", 0, 0), "replace": archive.replace}
            ab.wait(call.get(how, lambda: ab.destroy(archive))())
        eventually(lambda: file.stat().st_size < 5 * MB)
        if how == "remove":
            assert ab.wait(archive.get(0, 19_999)) == [None, "19999".rjust(1000)]
        else:
            eventually(lambda: count(cluster, "pages") == count(cluster, "segments") == 0)


@pytest.mark.slow
def test_large_state_outlasts_kills_and_a_backup(new_store, tmp_path):
    with ab.Cluster(new_store, hosts=1, memory="1MB") as cluster:
        archive = cluster.spawn(Archive, name="archive")
        for start in range(0, 40_000, 1000):
            answer = archive.fill(start, start + 1000)
            if start % 13_000 == 12_000:
                os.kill(eventually(lambda: cluster.hosts()[0].pid), signal.SIGKILL)
            ab.wait(answer)
        ab.backup(new_store, tmp_path / "copy")
        assert count(cluster, "pages") > 1000
        ab.wait(archive.replace())
        eventually(lambda: count(cluster, "pages") == 0)
    with ab.Cluster(tmp_path / "copy", hosts=0) as cluster:
        found = ab.wait(cluster.find("archive").everything())
    assert found == {n: str(n).rjust(200) for n in range(40_000)}


@pytest.mark.slow
def test_idle_vats_leave_memory_for_the_budget(tmp_path):
    with ab.Cluster(tmp_path, hosts=0, memory="1MB") as cluster:
        vats = [cluster.spawn(Archive) for _ in range(300)]
        ab.wait(ab.gather(vat.fill(0, 20) for vat in vats))
        eventually(lambda: len(cluster.fleet._runner.host.loaded.vats) < 100)
        assert ab.wait(ab.gather(vat.get(7) for vat in vats)) == [["7".rjust(200)]] * 300


@pytest.mark.parametrize("memory", ["100KB", 1000, 0, "much", 1.5e9])
def test_a_budget_that_cannot_work_is_refused_before_a_store_is_made(tmp_path, memory):
    for make in (ab.Cluster, ab.engines.Live):
        with pytest.raises(ab.UsageError, match="memory"):
            make(tmp_path / "state", memory=memory)
    assert not (tmp_path / "state").exists()


def test_a_value_that_is_larger_than_the_budget_is_refused_by_its_key(tmp_path):
    with ab.Cluster(tmp_path, hosts=0, memory="1MB") as cluster:
        archive = filled(cluster, 10)
        with pytest.raises(ab.StateError, match=r"larger than memory=1 MB: .* key 3 takes 2 MB"):
            ab.wait(archive.fill(3, 4, 2 * MB))
        assert ab.wait(archive.get(3)) == ["3".rjust(200)]


def test_a_host_that_stalls_while_it_weighs_a_vat_keeps_its_budget(tmp_path, monkeypatch):
    stalls, total_weight = [0.2], budget._total_weight

    def stalling(containers):
        time.sleep(stalls.pop() if stalls else 0)
        return total_weight(containers)

    monkeypatch.setattr(budget, "_total_weight", stalling)
    with ab.Cluster(tmp_path, hosts=0, memory="1MB") as cluster:
        filled(cluster, 8000, step=500)
        assert not stalls and count(cluster, "pages") > 0


@pytest.mark.parametrize(
    "damage", ["DELETE FROM pages", "UPDATE pages SET data = CAST(data || 'x' AS BLOB)"]
)
def test_a_damaged_page_pauses_its_vat_and_never_reads_as_a_missing_key(tmp_path, damage):
    with ab.Cluster(tmp_path, hosts=0, memory="1MB") as cluster:
        filled(cluster, 8000)
    with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite")) as database, database:
        assert database.execute(damage).rowcount > 0
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        with pytest.raises(ab.StuckError, match="a page of its state.*Restore a backup"):
            ab.wait(cluster.find("archive").get(*range(100)))
        assert ab.wait(cluster.spawn(Archive).get(1)) == [None]


FULL_DISK = """
    import os, subprocess
    import anabranch as ab
    from large_classes import Archive
    from servers import eventually

    os.mkdir("disk")
    subprocess.run("mount -t tmpfs -o size=48m none disk".split(), check=True)
    with ab.Cluster("disk/state", hosts=1, memory="1MB") as cluster:
        archive = cluster.spawn(Archive)
        with open("disk/ballast", "wb") as file:
            file.write(bytes(32 << 20))
        try:
            for start in range(0, 200_000, 1000):
                ab.wait(archive.fill(start, start + 1000))
        except ab.StuckError as error:
            print("disk is full" in str(error), start > 20_000)
        os.remove("disk/ballast")
        eventually(lambda: not cluster.hosts()[0].trouble)  # until then a wait may still raise
        found = ab.wait(archive.everything(), timeout=30)
        print(found == {n: str(n).rjust(200) for n in range(start + 1000)})
"""


@pytest.mark.slow
def test_a_full_disk_pauses_and_loses_no_page(tmp_path):
    need_namespaces()
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-c"]
    environment = {**os.environ, "PYTHONPATH": str(SUPPORT)}
    done = subprocess.run(
        [*command, textwrap.dedent(FULL_DISK)],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.split() == ["True"] * 3, done.stderr
