"""The store: its owner, its damage, its growth, its status and its copies."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import textwrap

import pytest
from servers import ROOT, SUPPORT, eventually, need_namespaces
from vat_classes import (
    Account,
    Churn,
    Counter,
    Fragile,
    Script,
    Table,
    Teller,
    attempt,
    check_books,
)

import anabranch as ab
from anabranch.testing import Simulator
from anabranch.vats.store.place import place_of
from anabranch.vats.store.schema import FORMAT


def sql(store, statement, *values):
    with contextlib.closing(place_of(store).open()) as database:
        if statement.startswith("SELECT"):
            return database.query(statement, *values)
        with database.transaction() as cursor:
            return cursor.execute(statement, values)


def cli(*arguments):
    command = [sys.executable, "-m", "anabranch", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def filled(store):
    with ab.Cluster(store, hosts=0) as cluster:
        cluster.spawn(Table, 5000, name="table")
        cluster.spawn(Counter, 7, name="counter")
    return store


@pytest.fixture
def store(tmp_path):
    return filled(tmp_path / "store")


@pytest.fixture
def either(new_store):
    return filled(new_store)


def test_commits_are_synced_in_wal_mode(store):
    with ab.Cluster(store, hosts=0) as cluster:
        query = cluster.fleet._store.database.query
        assert query("PRAGMA journal_mode") + query("PRAGMA synchronous") == [("wal",), (2,)]


@pytest.mark.slow
def test_a_second_owner_is_refused_and_harms_nothing(either, scripts):
    with ab.Cluster(store := either, hosts=1) as cluster:
        if isinstance(store, str):
            link = store.replace("127.0.0.1", "localhost")
        else:
            (link := store.parent / "link").symlink_to(store)
        with pytest.raises(ab.StoreInUseError, match="one owner"):
            ab.Cluster(link)
        other = scripts.start(f"import anabranch as ab; ab.Cluster({str(store)!r})")
        assert f"in use by process {cluster.status().owner}" in other.communicate()[1]
        assert ab.wait(cluster.find("counter").add()) == 8
        assert cluster.hosts()[0].restarts == 0


def test_a_newer_format_is_refused_untouched(store):
    sql(store, f"PRAGMA user_version = {FORMAT + 1}")
    before = (store / "store.sqlite").read_bytes()
    with pytest.raises(ab.StoreVersionError, match=f"format {FORMAT + 1}.*Upgrade"):
        ab.Cluster(store)
    assert "Upgrade" in cli("status", store).stderr
    assert (store / "store.sqlite").read_bytes() == before


DAMAGE = {
    "empty": lambda data: b"",
    "cut off": lambda data: data[: len(data) // 2],
    "text": lambda data: b"not a database\n" * 500,
    "zeroed pages": lambda data: data[:8192] + bytes(20480) + data[8192 + 20480 :],
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_untouched(store, damage):
    file = store / "store.sqlite"
    whole = file.read_bytes()
    file.write_bytes(DAMAGE[damage](whole))
    with pytest.raises(ab.DamagedStoreError, match="Restore a backup"):
        ab.Cluster(store)
    assert file.read_bytes() == DAMAGE[damage](whole)
    file.write_bytes(whole)
    with ab.Cluster(store, hosts=0) as cluster:
        assert ab.wait(cluster.find("counter").get()) == 7


@pytest.mark.parametrize("hosts", [0, 1])
def test_a_flipped_bit_stops_only_its_own_vat(either, hosts):
    store = either
    [(good,)] = sql(store, "SELECT data FROM changes")
    sql(store, "UPDATE changes SET data = ?", good[:999] + bytes([good[999] ^ 1]) + good[1000:])
    with ab.Cluster(store, hosts=hosts) as cluster:
        with pytest.raises(ab.StuckError, match="'table' .* is asleep: .*checksum"):
            ab.wait(cluster.find("table").put("kept", 1))
        assert ab.wait(cluster.find("counter").add()) == 8
    sql(store, "UPDATE changes SET data = ?", good)
    with ab.Cluster(store, hosts=hosts) as cluster:
        assert ab.wait(cluster.find("table").get("kept")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("lost", [0, 2, 3])
def test_a_lost_row_of_changes_is_noticed(either, lost):
    store = either
    with ab.Cluster(store, hosts=0) as cluster:
        for n in range(3):
            ab.wait(cluster.find("table").put(n, "new"))
    sql(store, "DELETE FROM changes WHERE number = ?", lost)
    with ab.Cluster(store, hosts=0) as cluster, pytest.raises(ab.StuckError, match="3 rows, not 4"):
        ab.wait(cluster.find("table").get(1))


def test_what_is_not_a_folder_is_refused(store):
    for place, text in [
        (store / "store.sqlite", "Give its folder"),
        (store / "store.sqlite" / "inside", "cannot be a store's folder"),
        ("", "A store is a folder"),
        ("mysql://ann:secret@localhost/db", "not a mysql:// URL"),
    ]:
        with pytest.raises(ab.Error, match=text) as caught:
            ab.Cluster(place)
        assert "secret" not in str(caught.value)
    odd = store.parent / "a b?c#d%41é"
    with ab.Cluster(odd, hosts=1) as cluster:
        assert ab.wait(cluster.spawn(Counter).add()) == 1
    assert (odd / "store.sqlite").exists()


FULL_DISK = """
    import os, subprocess, sys
    import anabranch as ab
    from vat_classes import Table

    os.mkdir("disk")
    subprocess.run("mount -t tmpfs -o size=8m none disk".split(), check=True)
    with ab.Cluster("disk/state", hosts=int(sys.argv[1])) as cluster:
        table = cluster.spawn(Table, name="table")
        with open("disk/ballast", "wb") as file:
            file.write(bytes(6 << 20))
        try:
            for n in range(1000):
                ab.wait(last := table.put(n, str(n) * 20_000))
        except ab.StuckError as error:
            print("disk is full" in str(error), "disk is full" in str(cluster.status()))
        later = table.put(n + 1, str(n + 1) * 20_000)
        os.remove("disk/ballast")
        ab.wait(later, timeout=30)
    with ab.Cluster("disk/state", hosts=0):
        print(ab.wait(table.everything()) == {k: str(k) * 20_000 for k in range(n + 2)})
"""


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [0, 1])
def test_a_full_disk_is_reported_and_loses_nothing(tmp_path, hosts):
    need_namespaces()
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-c"]
    done = subprocess.run(
        [*command, textwrap.dedent(FULL_DISK), str(hosts)],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(SUPPORT)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.stdout.split() == ["True"] * 3, done.stderr
    assert "cannot commit, and keeps trying" in done.stderr


@pytest.mark.slow
def test_a_store_under_steady_load_stops_growing(new_store):
    store = new_store
    tables = ("vats", "batches", "lanes", "promises", "timers", "effects", "once", "held")
    sizes = []
    for run in range(4):
        with ab.Cluster(store, hosts=2, keep_once=0.1) as cluster:
            churn, other = cluster.spawn(Churn, name="churn"), cluster.spawn(Counter, name="other")
            for n in range(0, 600, 10):
                ab.wait(ab.gather(ab.once((run, k), churn).go(k, other) for k in range(n, n + 10)))
            eventually(lambda: sql(store, "SELECT 1 FROM once UNION SELECT 1 FROM batches") == [])
        rows = {table: sql(store, f"SELECT COUNT(*) FROM {table}")[0][0] for table in tables}
        assert rows.pop("lanes") <= 6
        assert rows == dict.fromkeys(rows, 0) | {"vats": 2, "promises": 1}
        [(state,)] = sql(store, "SELECT SUM(LENGTH(state)) FROM vats")
        [(changes,)] = sql(store, "SELECT SUM(LENGTH(data)) FROM changes")
        assert state < 1000
        assert changes < 100_000
        if not isinstance(store, str):  # in PostgreSQL the room comes back with its next vacuum
            sizes.append((store / "store.sqlite").stat().st_size)
            assert sizes[-1] < 2 * sizes[0]


class Traced(Counter):
    alive = 0

    def __new__(cls, *args):
        Traced.alive += 1
        return super().__new__(cls)

    def __del__(self):
        Traced.alive -= 1


@pytest.mark.slow
def test_idle_vats_leave_memory_and_come_back(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        vats = [cluster.spawn(Traced, n) for n in range(7000)]
        for round in (1, 2):
            assert ab.wait(ab.gather(vat.add() for vat in vats)) == list(range(round, 7000 + round))
            gc.collect()
            assert Traced.alive <= 2000
    with Simulator(1, faults=False) as sim:
        gc.collect()
        before = Traced.alive
        ab.wait((vat := sim.spawn(Traced)).add())
        assert Traced.alive == before + 1
        sim.advance(200)
        gc.collect()
        assert Traced.alive == before
        assert ab.wait(vat.add()) == 2


def wait_for_things(self, path):
    ab.after(7200, self.note, 1)
    self.promise, self.resolver = ab.promise()
    ab.effect(attempt, path, 1000, retries=1000)


@pytest.mark.slow
def test_status_tells_what_waits_and_why_running_or_stopped(new_store, tmp_path):
    store = new_store
    with ab.Cluster(store, hosts=2) as cluster:
        cluster.spawn(Fragile, name="fragile\x1b[2J").add_if(tmp_path / "never", 1)
        cluster.spawn(Script, name="script").run(wait_for_things, tmp_path / "keys")
        eventually(lambda: all(x in str(cluster.status()) for x in ("paused", "try again")))
        running, pids = (
            json.loads(cli("status", store, "--json").stdout),
            [h.pid for h in cluster.hosts()],
        )
    assert running["running"]
    assert [host["pid"] for host in running["hosts"]] == pids
    assert {(item["name"], item["state"]) for item in running["waiting"]} == {
        ("fragile\x1b[2J", "paused"),
        *[("script", state) for state in ("effect", "timer", "promise")],
    }
    text = cli("status", store).stdout
    for part in (
        "stopped",
        "2 vats, 1 on hold",
        "paused, with 1 message kept: not yet: FileNotFoundError",
        "1 timer, the first due in 1:59:",
        "1 effect of attempt",
        "ConnectionError: try again",
    ):
        assert part in text
    assert "\x1b" not in text


@pytest.mark.slow
def test_status_names_a_host_whose_turn_runs_long(tmp_path):
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        promise = cluster.spawn(Fragile).sleep(6)
        eventually(lambda: "a turn is running long" in cli("status", tmp_path).stdout, 8)
        ab.wait(promise)


@pytest.mark.slow
def test_the_commands_refuse_what_is_not_a_store_and_replace_nothing(store, tmp_path):
    for arguments in (["status", tmp_path / "none"], ["backup", tmp_path / "none", tmp_path / "b"]):
        done = cli(*arguments)
        assert (done.returncode, done.stderr.startswith("error: There is no store")) == (1, True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["store"]
    assert "not empty" in cli("backup", store, store).stderr


@pytest.mark.slow
def test_a_backup_of_a_running_store_is_one_moment_of_it(new_store, tmp_path):
    with ab.Cluster(new_store, hosts=2) as cluster:
        accounts = [cluster.spawn(Account, n, 1000, name=str(n)) for n in range(5)]
        teller = cluster.spawn(Teller, accounts, 10**9, name="teller")
        eventually(lambda: ab.wait(teller.progress()) > 200)
        assert cli("backup", new_store, tmp_path / "copy").returncode == 0
    assert "queued: the cluster is stopped" in cli("status", tmp_path / "copy").stdout
    with ab.Cluster(tmp_path / "copy", hosts=1) as cluster:
        ab.wait(ab.destroy(cluster.find("teller")))
        eventually(lambda: not cluster.status().messages)
        accounts = [cluster.find(str(n)) for n in range(5)]
        books = ab.wait(ab.gather(account.books() for account in accounts))
    check_books(accounts, books, 5000)
    assert sum(len(book["orders"]) for book in books) > 200


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "ending"),
    [
        (["bank", "--transfers", 2000], "total 10000"),
        (["spawn-gather", "--below", 10_000], "1229"),
        (["ring"], str(sum(range(100)) + 100 * 80)),
    ],
)
def test_the_examples_give_the_right_answers(arguments, ending):
    done = cli("example", *arguments)
    assert (done.stdout.endswith(ending + "\n"), done.stderr) == (True, "")


@pytest.mark.parametrize(("name", "papers"), [("spawn_gather", 14), ("ring", 16)])
def test_the_papers_patterns_are_no_longer_than_its_own(name, papers):
    lines = (ROOT / "src/anabranch/examples" / f"{name}.py").read_text().splitlines()
    assert sum(bool(line.strip()) and '"""' not in line for line in lines) <= papers
