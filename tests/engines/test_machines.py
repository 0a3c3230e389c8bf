"""The store in PostgreSQL, hosts on Ray, scaling, metrics, and the loss of machines."""

import contextlib
import json
import random
import socket
import subprocess
import sys
import textwrap
import threading
import urllib.error
import urllib.request

import pytest
from data_servers import PASSWORD
from machines import isolated
from prometheus_client.parser import text_string_to_metric_families
from servers import SUPPORT, eventually
from vat_classes import Account, Counter, Fragile, Table, Teller, check_books

import anabranch as ab
from anabranch import sinks, sources
from anabranch.testing import Simulator
from anabranch.vats.core.messages import Placement
from anabranch.vats.core.records import Commit
from anabranch.vats.store.place import place_of
from anabranch.vats.store.tables import Replaced, Store


def pay_around(cluster, accounts, between, rounds=4, each=300):
    luck, answers, orders = random.Random(1), [], {account: [] for account in accounts}
    for round in range(rounds):
        for _ in range(each):
            payer, payee, *hops = luck.choices(accounts, k=4)
            orders[payer].append(len(answers))
            answers.append(payer.pay(len(answers), payee, 3, hops))
        ab.wait(answers[-each])
        between(round)
    assert set(ab.wait(ab.gather(answers))) == {3}
    books = ab.wait(ab.gather(account.books() for account in accounts))
    check_books(accounts, books, 0)
    assert [book["orders"] for book in books] == list(orders.values())


def test_the_store_makes_a_commit_once_and_only_for_the_present_life(new_store):
    place = place_of(new_store)
    with contextlib.ExitStack() as stack:
        stack.callback(place.own().release)
        place.create()
        tables = Store(stack.enter_context(contextlib.closing(place.open())))
        client = -tables.begin_run(Placement(1))
        epoch = tables.claim(0, client, 0)[0]
        for _ in range(2):
            tables.commit(Commit(0, epoch, 1, changes=[(5, 0, 0, b"first")]))
        with pytest.raises(ab.StoreError):
            tables.commit(Commit(0, epoch, 2, lanes=[(1, 1, 1)], changes=[(5, 0, 0, b"twice")]))
        tables.claim(0, client, 0)
        with pytest.raises(Replaced):
            tables.commit(Commit(0, epoch, 2, changes=[(5, 0, 1, b"late")]))
        assert (list(tables.changes(5, 0)), tables.lanes(0)) == ([(0, 0, b"first")], [])
        assert tables.refusals() == 1
        tables.begin_run(Placement(1))
        with pytest.raises(ab.StoreInUseError, match="Another program"):
            tables.claim(0, client, 0)


@pytest.mark.slow
def test_long_names_and_keys_and_large_values(new_store):
    name = "".join(map(chr, random.Random(1).choices(range(0x10000, 0x20000), k=1000)))
    key, large = random.Random(1).randbytes(490).hex(), random.Random(1).randbytes(20_000_000)
    for _ in range(2):
        with ab.Cluster(new_store, hosts=1) as cluster:
            assert ab.wait(ab.once(key, cluster.spawn(Counter, name=name)).add()) == 1
            table = cluster.spawn(Table, name="table")
            assert ab.wait(table.get("large")) in (None, large)
            table.put("large", large)


def test_postgres_refusals_name_the_cause_and_never_the_password(postgres, schema):
    postgres.run("CREATE SCHEMA taken; CREATE TABLE taken.vats (mine int)")
    with ab.Cluster(schema, hosts=0) as cluster:
        assert PASSWORD not in f"{cluster!r} {cluster.status()}"
    postgres.run(f"UPDATE {schema.rpartition('=')[2]}.anabranch_format SET version = 99")
    for wrong, why in [
        (schema, "format 99"),
        (f"{postgres.url}?schema=taken", "not empty"),
        (f'{postgres.url}?schema=a"b', "small letters"),
        (f"host=127.0.0.1 password={PASSWORD}", "Give PostgreSQL as"),
        (schema.replace("tester", "nobody"), "authentication failed"),
        (schema.replace(str(postgres.port), "1"), "does not answer"),
    ]:
        with pytest.raises(ab.Error, match=why) as caught:
            ab.Cluster(wrong)
        assert PASSWORD not in str(caught.value)


@contextlib.contextmanager
def dropping(port):
    """A proxy. Put a way in its list, and it cuts a connection as a commit passes that way."""
    listener, orders = socket.create_server(("127.0.0.1", 0)), []

    def pump(source, sink, way, mark):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                if mark in data and orders == [way]:
                    orders.clear()
                    if way == "back":
                        break
                    sink.sendall(data[:-5])  # the server is left waiting, with its locks
                    return source.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
        return None

    def accept():
        with contextlib.suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection(("127.0.0.1", port))
                for end in (near, far):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                for ends in (
                    (near, far, "there", b"\0anabranch0\0"),
                    (far, near, "back", b"INSERT"),
                ):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    with listener:
        yield listener.getsockname()[1], orders


def test_a_connection_that_drops_in_a_commit_loses_and_repeats_nothing(postgres, schema):
    with (
        dropping(postgres.port) as (port, orders),
        ab.Cluster(schema.replace(str(postgres.port), str(port)), hosts=2) as cluster,
    ):
        counter = cluster.spawn(Counter)
        for n, way in enumerate(["there", "back"] * 4):
            ab.wait(counter.get())
            orders.append(way)
            assert (ab.wait(counter.add(), 20), orders) == (n + 1, [])
        assert [host.restarts for host in cluster.hosts()] == [0, 0]


def test_waits_outlast_a_restart_of_postgres_and_health_tells_of_it(postgres, schema):
    def outage(round):
        postgres.kill()
        assert fetch(monitor, "health")[0] == 503
        assert metrics(monitor)["anabranch_store_up",] == 0
        threading.Timer(1, postgres.start).start()

    with ab.Cluster(schema, hosts=2) as cluster, ab.monitor(cluster) as monitor:
        pay_around(cluster, [cluster.spawn(Account, n, 0) for n in range(5)], outage, rounds=1)
        ab.wait(cluster.spawn(Counter).add())
        eventually(lambda: fetch(monitor, "health")[0] == 200)
        eventually(place_of(schema).owner_info)
        with pytest.raises(ab.StoreInUseError):
            ab.Cluster(schema)


def test_a_frozen_server_does_not_hang_the_owner(postgres, schema):
    with ab.Cluster(schema, hosts=1) as cluster:
        for process in (frozen := postgres.processes()):
            process.suspend()
        try:
            with pytest.raises(ab.StoreError, match="does not answer"):
                cluster.find("any")
        finally:
            for process in frozen:
                process.resume()
        assert ab.wait(cluster.spawn(Counter, name="any").add()) == 1


def test_an_owner_whose_store_was_taken_over_ends(new_store):
    with ab.Cluster(new_store, hosts=1) as cluster:
        ab.wait((counter := cluster.spawn(Counter)).add())
        with contextlib.closing(place_of(new_store).open()) as database:
            Store(database).begin_run(Placement(1))
        with pytest.raises(ab.StoreInUseError):
            ab.wait(counter.add())
        with pytest.raises(ab.StoreInUseError):
            cluster.run()


def test_a_copy_that_was_cut_off_is_no_store(tmp_path):
    (tmp_path / "store.sqlite.copy").touch()
    with pytest.raises(ab.DamagedStoreError, match="not finished"):
        ab.Cluster(tmp_path)


def test_a_store_moves_to_postgres_and_back(tmp_path, schema):
    def books_after(store, more):
        with ab.Cluster(store, hosts=more // 100) as cluster:
            before = ab.wait((teller := cluster.find("teller")).progress())
            eventually(lambda: ab.wait(teller.progress()) > before + more)

    with ab.Cluster(tmp_path / "laptop", hosts=2) as cluster:
        accounts = [cluster.spawn(Account, n, 1000, name=str(n)) for n in range(5)]
        cluster.spawn(Teller, accounts, 10**9, name="teller")
    books_after(tmp_path / "laptop", 100)
    command = [sys.executable, "-m", "anabranch", "restore", tmp_path / "laptop", schema]
    assert PASSWORD.encode() not in subprocess.check_output(command)
    assert b"not empty" in subprocess.run(command, capture_output=True, check=False).stderr
    books_after(schema, 300)
    ab.backup(schema, tmp_path / "back")
    with ab.Cluster(tmp_path / "back", hosts=1) as cluster:
        ab.wait(ab.destroy(cluster.find("teller")))
        eventually(lambda: not cluster.status().messages)
        accounts = [cluster.find(str(n)) for n in range(5)]
        books = ab.wait(ab.gather(account.books() for account in accounts))
    check_books(accounts, books, 5000)
    assert sum(len(book["orders"]) for book in books) > 400


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 60, 20))
def test_scaling_under_faults_keeps_calls_in_order(first):
    for seed in range(first, first + 20):
        with Simulator(seed) as sim:
            accounts = [sim.spawn(Account, n, 0) for n in range(5)]
            pay_around(sim, accounts, lambda n, seed=seed: sim.scale((n + seed) % 4 + 1), each=12)


@pytest.mark.slow
def test_scaling_moves_vats_while_they_are_called(new_store):
    with ab.Cluster(new_store, hosts=1) as cluster:
        accounts = [cluster.spawn(Account, n, 0) for n in range(6)]
        pay_around(cluster, accounts, lambda round: cluster.scale([4, 2, 3][round]), rounds=3)
        probes = [cluster.spawn(Fragile) for _ in range(6)]
        for hosts in (2, 3):
            caller = threading.Thread(target=lambda: [ab.wait(probes[0].add()) for _ in range(300)])
            caller.start()
            cluster.scale(hosts)
            caller.join()
            pids = sorted(ab.wait(probe.pid())[0] for probe in probes)
            assert pids == sorted([host.pid for host in cluster.hosts()] * (6 // hosts))
        assert ab.wait(probes[0].get()) == 600


def fetch(monitor, path):
    try:
        response = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            monitor.url + path
        )
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.read().decode()


def metrics(monitor):
    families = text_string_to_metric_families(fetch(monitor, "metrics")[1])
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_prometheus_reads_the_metrics(tmp_path):
    flow, odd = ab.Workflow("job"), 'a "b" \\ c'
    flow.source(sources.items(range(50)), name=odd) >> flow.sink(sinks.discard())
    with ab.Cluster(tmp_path, hosts=1) as cluster, ab.monitor(cluster) as monitor:
        flow.deploy(cluster).wait()
        eventually(lambda: metrics(monitor)["anabranch_commit_bytes_total", "host-0"])
        found = metrics(monitor)
        assert found["anabranch_records_out_total", "job", odd] == 50
        assert found["anabranch_job_state", "job", "finished"] == 1
        assert json.loads(fetch(monitor, "health")[1]) == {"healthy": True, "problems": []}
        assert fetch(monitor, "other")[0] == 404


ON_A_PRIVATE_RAY = """
    import os, signal
    import anabranch as ab

    class Counter:
        count = 0

        def add(self, other=None):
            self.count += 1
            return other.add() if other else self.count

    class Bank:
        balance = ab.partitioned(lambda: dict.fromkeys("abc", 700))

        @ab.atomic
        def transfer(self, source, target):
            if self.balance[source] > 0:
                self.balance[source] -= 1
                self.balance[target] += 1
            return sorted(self.balance.values())

    with ab.Cluster("state", on="ray", hosts=2) as cluster:
        one, two = cluster.spawn(Counter), cluster.spawn(Counter)
        bank = ab.compile(Bank).deploy(cluster)
        transfers = [bank.transfer(source, "c") for source in "ab" * 1000]
        answers = [one.add(two) for _ in range(2000)]
        ab.wait(answers[0])
        os.kill(cluster.hosts()[1].pid, signal.SIGKILL)
        print(ab.wait(ab.gather(answers)) == list(range(1, 2001)), ab.wait(two.add()))
        assert ab.wait(ab.gather(transfers))[-1] == [0, 0, 2100]
        restarts = [host.restarts for host in cluster.hosts()]
        cluster.scale(3)
        print(restarts, ab.wait(one.add(two)), cluster._store.reading().__enter__().refusals())
"""


@pytest.mark.servers
def test_one_machine_of_ray_may_use_a_folder(scripts):
    (scripts.folder / "job.py").write_text(textwrap.dedent(ON_A_PRIVATE_RAY))
    output = subprocess.check_output(isolated(sys.executable, "job.py"), cwd=scripts.folder)
    assert output.endswith(b"True 2001\n[0, 1] 2002 0\n")


WITH_A_TABLE_THAT_CANNOT_BE_READ = """
    import json, os, signal, sqlite3, time
    import anabranch as ab

    class Echo:
        def say(self, word):
            return word

    with ab.Cluster("state", on="ray", hosts=1) as cluster:
        ab.wait((echo := cluster.spawn(Echo)).say("first"))
        database = sqlite3.connect("state/store.sqlite", timeout=30)
        database.executescript(
            "BEGIN IMMEDIATE; ALTER TABLE changes RENAME TO away; CREATE VIEW changes AS "
            "SELECT vat, generation, 0 number, abs(-1 << 63) data FROM vats; COMMIT"  # overflows
        )
        os.kill(cluster.hosts()[0].pid, signal.SIGKILL)
        while cluster.hosts()[0].restarts < 1:
            time.sleep(0.05)
        answer = echo.say("second")
        while cluster.hosts()[0].restarts < 4:
            time.sleep(0.05)
        [(attempts,)] = database.execute("SELECT attempts FROM hosts")
        database.executescript(
            "BEGIN IMMEDIATE; DROP VIEW changes; ALTER TABLE away RENAME TO changes; COMMIT"
        )
        while not cluster.hosts()[0].pid or cluster.hosts()[0].trouble:
            time.sleep(0.05)
        print(json.loads(attempts or "[0, {}]")[1], ab.wait(answer))
"""


@pytest.mark.servers
def test_on_ray_no_call_is_blamed_for_the_stores_trouble(scripts):
    (scripts.folder / "job.py").write_text(textwrap.dedent(WITH_A_TABLE_THAT_CANNOT_BE_READ))
    output = subprocess.check_output(isolated(sys.executable, "job.py"), cwd=scripts.folder)
    assert output.endswith(b"{} second\n")


@pytest.mark.timeout(600)
@pytest.mark.servers
def test_four_programs_come_through_the_loss_of_machines_the_store_and_the_driver():
    command = isolated(sys.executable, SUPPORT / "failover.py")
    output = subprocess.check_output(command, text=True)
    assert "the store has refused the replaced host" in output and "came through" in output
