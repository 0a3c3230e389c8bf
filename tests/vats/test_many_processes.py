"""Several processes on one store: attaching, standing by, and taking over."""

import os
import pickle
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import vat_classes
from servers import eventually
from shared_processes import LEDGER, Process

import anabranch as ab
from anabranch.testing import Simulator
from anabranch.vats.attaching import addresses, greeting
from anabranch.vats.attaching.greeting import Contact
from anabranch.vats.status import status_of
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import place_of

pytestmark = pytest.mark.slow
on_both_stores = pytest.mark.servers


@pytest.fixture
def start(tmp_path):
    started = []

    def start(source=LEDGER, folder="code"):
        started.append(Process(tmp_path / folder, source))
        return started[-1]

    yield start
    for process in started:
        process.kill()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def contact_of(store):
    with StoreConnection(place_of(store)).reading() as tables:
        return Contact(*tables.setting("contact"))


@on_both_stores
@pytest.mark.parametrize("hosts", [0, 2])
def test_an_attached_process_can_do_what_the_owner_does(start, new_store, hosts):
    owner, script = start(), start()
    assert owner.open(new_store, f"hosts={hosts}, shared=False") is True
    owner("bank = ab.compile(ledger.Bank).deploy(cluster, workers=3); 0")
    assert script(f"cluster = ab.attach({str(new_store)!r}); cluster.is_owner") is False
    assert script("vat = cluster.find('ledger'); ab.wait(vat.add('a'))") == "a"
    assert script("new = cluster.spawn(ledger.Ledger, name='new'); ab.wait(new.add(1))") == 1
    assert owner("dict(ab.wait(cluster.spawn(ledger.Ledger, name='new').counts()))") == {1: 1}
    assert script("ab.wait(cluster.spawn(ledger.Ledger).version())") == 1
    assert "holds a ledger.Ledger" in script("cluster.spawn(ledger.Bank, name='new')")
    assert script("p, resolver = ab.promise(); vat.answer(resolver); ab.wait(p)") == 1
    script("exec('async def add(): return await vat.add(2)'); import asyncio; 0")
    assert script("asyncio.run(add())") == 2
    assert script("bank = ab.Deployment(cluster, 'Bank'); ab.wait(bank.service.move(1, 2))") == 1
    script("bank.rescale(workers=2); moves = sinks.calls(bank.service.move, star=True); 0")
    script("ab.stream([(1, 3)] * 5).write(moves); 0")
    assert owner("ab.wait(bank.audit())") == {1: -6, 2: 1, 3: 5}
    assert script("status = cluster.status(); status.owner, status.services[0].workers") == (
        owner.pid,
        2,
    )
    assert "ab.attach" in script(f"cluster.close(); ab.Cluster({str(new_store)!r})")
    with StoreConnection(place_of(new_store)).reading() as tables:
        assert tables.clients() == set()
        eventually(
            lambda: (
                len(tables.database.query("SELECT DISTINCT peer FROM lanes WHERE peer < 0")) <= 1
            ),
            20,
        )


@on_both_stores
def test_calls_under_way_are_applied_once_and_answered_when_owners_die(start, new_store):
    processes = [start() for _ in range(4)]
    assert [p.open(new_store, f"hosts={n % 3 + 1}") for n, p in enumerate(processes[:3])] == [
        True,
        False,
        False,
    ]
    caller = processes.pop()
    caller(f"cluster = ab.attach({str(new_store)!r}); vat = cluster.find('ledger'); 0")
    caller("approval = vat.approve(); finish = load(vat.add, 'caller'); 0")
    for _ in range(2):
        eventually(lambda: status_of(new_store).owner in [p.pid for p in processes], 30)
        [owner] = [p for p in processes if p.pid == status_of(new_store).owner]
        assert caller("ab.wait(vat.version())") == 1
        processes.remove(owner)
        owner.kill()
    assert caller("cluster.scale(4)") is None
    assert processes[0]("len(cluster.hosts())") == 4
    assert processes[0]("vat.grant(); cluster.is_owner") is True
    assert caller("ab.wait(approval)") == "granted"
    answered = caller("finish()")
    assert caller("dict(ab.wait(vat.counts()))") == {1: answered}


def test_workers_that_start_together_make_one_store_and_one_vat_of_a_name(start, store):
    workers = [start() for _ in range(4)]
    for worker in workers:
        worker.start(
            f"cluster = ab.Cluster({str(store)!r}, hosts=1, shared=True, take_over=True);"
            "bank = ab.compile(ledger.Bank).deploy(cluster); ab.wait(bank.move(1, 2));"
            "[repr(cluster.spawn(ledger.Ledger, name=str(n))) for n in range(20)]"
        )
    first, *others = (worker.result() for worker in workers)
    assert others == [first] * 3 and len(set(first)) == 20
    assert workers[0]("ab.wait(bank.audit())") == {1: -4, 2: 4}


def test_a_standby_deploys_the_jobs_and_services_of_the_owner_that_it_replaces(
    start, store, tmp_path
):
    (lines := tmp_path / "lines.txt").write_text("a\n")
    first, second = start(), start()
    for process in (first, second):
        process.open(store)
        assert (
            process(
                f"lines = ab.read_text({str(lines)!r}, follow=True);"
                "lines = lines.with_engine(engines.Live(cluster=cluster));"
                "job = lines.start(sinks.calls(vat.add));"
                "bank = ab.compile(ledger.Bank).deploy(cluster);"
                "job.status().state"
            )
            == "running"
        )
    assert second("job.close(); finish = load(lambda _: bank.move(1, 2), ''); 0") == 0
    assert first("job.status().state") == "running"
    first.kill()
    lines.open("a").write("b\n")
    moved = second("finish()")
    assert second("ab.wait(bank.audit())") == {1: -moved, 2: moved}
    eventually(lambda: second("dict(ab.wait(vat.counts()))") == {1: 2}, 30)


@on_both_stores
def test_a_frozen_owner_is_replaced_and_wakes_up_as_a_client(start, new_store):
    frozen, standby = start(), start()
    for process in (frozen, standby):
        process("from anabranch.vats.store import ownership; ownership.FROZEN_SECONDS = 3; 0")
        process.open(new_store)
        process("finish = load(vat.add, os.getpid()); 0")
    os.kill(frozen.pid, signal.SIGSTOP)
    eventually(lambda: standby("cluster.is_owner"), 60)
    os.kill(frozen.pid, signal.SIGCONT)
    eventually(lambda: not frozen("cluster.is_owner"), 60)
    answered = frozen("finish()") + standby("finish()")
    assert frozen("dict(ab.wait(vat.counts()))") == {1: answered}
    assert status_of(new_store).owner == standby.pid


@on_both_stores
def test_new_code_takes_over_under_load_and_stays_preferred(start, new_store):
    old = start()
    edited = LEDGER.replace("VERSION = 1", "VERSION = 2").replace("] += 1\n", "] -= -1\n")
    news = [start(edited, "new"), start(edited, "new")]
    deploy = "bank = ab.compile(ledger.Bank).deploy(cluster, workers=3); ab.wait(vat.version())"
    assert (old.open(new_store), old(deploy)) == (True, 1)
    old("finish = load(vat.add, 'old'); finish_moves = load(lambda _: bank.move(1, 2), ''); 0")
    for new, is_owner in zip(news, [True, False], strict=True):
        assert (new.open(new_store, "hosts=3, take_over=True"), new(deploy)) == (is_owner, 2)
    assert old("cluster.is_owner, ab.wait(vat.version())") == (False, 2)
    news[0].kill()
    assert old("ab.wait(vat.version())") == 2
    answered, moved = old("finish(), finish_moves()")
    assert news[1]("dict(ab.wait(vat.counts())), ab.wait(bank.audit())") == (
        {1: answered},
        {1: -moved, 2: moved},
    )


def test_new_code_takes_over_although_the_owner_steps_down_before_it_answers(start, store):
    old, new = start(), start(LEDGER.replace("VERSION = 1", "VERSION = 2"), "new")
    assert old.open(store) is True
    old("standby, times = cluster.standby, []; hand_over = standby.hand_over; 0")
    late = "lambda code: (times.append(1), hand_over(code), time.sleep(1))"
    old(f"standby.hand_over = {late}; 0")
    assert (new.open(store, "take_over=True"), old("times")) == (True, [1])


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        (
            ("class Ledger:", "Ledger = dict\nclass Other:\n    pass\ndel Ledger\nclass Renamed:"),
            "ledger.Ledger cannot be found",
        ),
        (("class Ledger:", "class Ledger:\n    state_version = 2\n"), "Add migrate"),
        (("return await approval", "return 1"), "approve waits at approval"),
    ],
)
def test_code_that_cannot_run_the_state_leaves_the_owner_alone(start, store, edit, why):
    old, new = start(), start(LEDGER.replace(*edit), "new")
    old.open(store)
    hosts = old("vat.approve(); ab.wait(vat.add(1)); [host.pid for host in cluster.hosts()]")
    refusal = new.open(store, "take_over=True")
    assert "its owner goes on" in refusal and why in refusal
    assert old("cluster.is_owner, [host.pid for host in cluster.hosts()]") == (True, hosts)


def test_a_deployment_that_is_refused_hands_the_store_back(start, store):
    old, new = start(), start(LEDGER.replace("partitioned(Counter)", "partitioned(dict)"), "new")
    deploy = "bank = ab.compile(ledger.Bank).deploy(cluster); ab.wait(bank.move(1, 2))"
    assert (old.open(store), old(deploy)) == (True, 1)
    assert new.open(store, "take_over=True") is True
    assert "is stored as a partitioned Counter" in new(deploy)
    assert old("ab.wait(bank.move(1, 2)), cluster.is_owner") == (1, True)


@pytest.mark.parametrize("files", ["edited", "gone"])
def test_a_standby_runs_the_code_that_it_was_opened_with(start, store, tmp_path, files):
    owner, standby = start(), start()
    assert (owner.open(store), standby.open(store)) == (True, False)
    (tmp_path / "code/ledger.py").write_text(LEDGER.replace("VERSION = 1", "VERSION = 2"))
    if files == "gone":
        (tmp_path / "code/ledger.py").unlink()
    owner.kill()
    assert standby("ab.wait(vat.version()), cluster.is_owner") == (1, True)


def test_an_owner_that_is_not_shared_does_not_hand_over(start, store):
    old, new = start(), start(LEDGER + "\n", "new")
    old.open(store, "shared=False")
    assert "without shared=True" in new.open(store, "take_over=True")
    assert new.open(store) is False
    assert "one owner" in start().open(store, "shared=False")
    old("cluster.close()")
    assert new("ab.wait(vat.version()), cluster.is_owner") == (1, True)


def test_a_forked_child_gets_a_client_of_its_own(start, store):
    parent = start()
    parent.open(store)
    parent("import multiprocessing; exec('def add(n): return ab.wait(vat.add(n))'); 0")
    assert (
        parent("pool = multiprocessing.get_context('fork').Pool(2); sum(pool.map(add, range(50)))")
        == 1225
    )
    assert parent("pool.terminate(); dict(ab.wait(vat.counts()))") == {1: 50}


def test_attaching_to_a_store_without_an_owner_waits_and_then_says_so(start, store):
    with pytest.raises(ab.StoreError, match="There is no store"):
        ab.attach(store, timeout=0.1)
    ab.Cluster(store, hosts=0).close()
    with pytest.raises(ab.StoreError, match="no process has it open"):
        ab.attach(store, timeout=0.2)
    owner = start()
    threading.Timer(0.3, owner.open, [store]).start()
    with ab.attach(store, timeout=30) as cluster:
        cluster._attached.link._patience = 0.3
        eventually(lambda: cluster.find("ledger"), 30)
        owner.kill()
        answer = cluster.find("ledger").add(1)
        with pytest.raises(ab.StuckError, match="may yet run"):
            ab.wait(answer)
        start().open(store)
        eventually(lambda: cluster._attached.link.is_connected, 30)
        assert ab.wait(answer) == 1


def test_a_client_of_another_version_is_refused_by_name(start, store, monkeypatch):
    start().open(store)
    owners = ab.__version__
    monkeypatch.setattr(ab, "__version__", "99.0")
    with pytest.raises(
        ab.StoreVersionError, match=f"runs anabranch {owners} .* runs anabranch 99.0"
    ):
        ab.attach(store)


class Explosive:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_junk_and_wrong_secrets_reach_no_pickle(start, store, tmp_path):
    owner = start()
    owner.open(store)
    contact, place, payload = (
        contact_of(store),
        place_of(store),
        pickle.dumps(Explosive(tmp_path / "hit")),
    )
    with StoreConnection(place).reading() as tables:
        [client] = tables.clients()
        digest = tables.client_digest(client)
    for secret in ("wrong", digest, contact.secret):  # the last two are what a reader can see
        with (
            addresses.connect_locally(place, contact.path, 5) as connection,
            pytest.raises(greeting.Refused),
        ):
            greeting.greet(connection, contact, client, secret)
    hello = b"anabranch\n" + bytes(16)
    framed = len(payload).to_bytes(4, "little") + payload
    silent = [addresses.connect_locally(place, contact.path, 5) for _ in range(100)]
    for junk in (
        payload,
        framed,
        hello + framed,
        hello + b"\xff" * 9,
        random.Random(1).randbytes(9999),
    ):
        with addresses.connect_locally(place, contact.path, 5) as connection:
            connection.sendall(junk)
            connection.shutdown(socket.SHUT_WR)
            try:
                while connection.recv(999):
                    pass
            except ConnectionResetError:
                continue
    with ab.attach(store) as cluster:
        assert ab.wait(cluster.find("ledger").add(1)) == 1
    assert not (tmp_path / "hit").exists()
    assert psutil.Process(owner.pid).num_threads() < len(silent)
    assert psutil.Process(owner.pid).net_connections("inet") == []


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_another_user_cannot_attach_even_if_the_store_can_be_read(start, tmp_path_factory):
    store = tmp_path_factory.mktemp("open") / "store"
    start().open(store)
    path = contact_of(store).path
    for file in [store, *store.glob("store.sqlite*")]:
        file.chmod(0o755 if file.is_dir() else 0o644)
    script = f"""
import os, socket, anabranch as ab
from anabranch.vats import cluster
from anabranch.vats.store import place
os.chdir({str(store)!r})
place.Folder.__init__ = lambda self, path: setattr(self, "home", "/proc/self/cwd")
os.setgid(65534), os.setuid(65534)
connect = lambda: socket.socket(socket.AF_UNIX).connect({path!r})
for attempt in (connect, lambda: ab.attach(".", timeout=1)):
    try:
        attempt()
    except (PermissionError, ab.StoreError) as error:
        print(type(error).__name__)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == ["PermissionError", "StoreError"]


@on_both_stores
def test_a_process_on_another_machine_attaches_over_tls(start, schema):
    owner, far = start(), start()
    far("import platform; platform.node = lambda: 'elsewhere'; 0")
    attach = f"cluster = ab.attach({schema!r}, timeout=2);"
    attach += "vat = cluster.find('ledger'); len(ab.wait(vat.large()))"
    owner.open(schema)
    assert 'listen="ADDRESS:PORT"' in far(attach)
    owner("cluster.close()")
    owner.open(schema, "listen='127.0.0.1:0'")
    assert far(attach) == 1_000_000
    assert far("len(ab.wait(vat.add(bytes(20_000_000))))") == 20_000_000
    with socket.create_connection(tuple(contact_of(schema).address), 5) as plain:
        plain.sendall(b"anabranch\n" + bytes(16))
        with pytest.raises(ConnectionError):
            greeting.hear(plain)


def test_a_slow_or_dead_client_costs_the_hosts_little_memory(start, store):
    owner, slow = start(), start()
    owner("from anabranch.vats.attaching import listener; listener.FORGET_SECONDS = 0; 0")
    owner.open(store, "hosts=1, shared=False")
    host = psutil.Process(owner("ab.wait(vat.version()); cluster.hosts()[0].pid"))
    slow(
        f"cluster = ab.attach({str(store)!r}); vat = cluster.find('ledger'); ab.wait(vat.version())"
    )
    before = host.memory_info().rss
    slow.start(
        "import signal; cluster._client.lock.acquire();"
        "kept = [vat.large() for _ in range(400)];"
        "vat.add('last'); cluster._client.flush(); os.kill(os.getpid(), signal.SIGSTOP)"
    )
    eventually(lambda: owner("dict(ab.wait(vat.counts()))") == {1: 1}, 60)
    peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{host.pid}/status").read_text())[1]
    assert int(peak) * 1024 - before < 200_000_000
    slow.kill()
    with StoreConnection(place_of(store)).reading() as tables:
        eventually(lambda: tables.database.query("SELECT COUNT(*) FROM batches")[0][0] < 5, 60)


def test_a_client_that_was_forgotten_says_so_and_goes_on(start, store):
    start().open(store)
    with ab.attach(store) as cluster:
        vat = cluster.find("ledger")
        approval = vat.approve()
        ab.wait(vat.add(1))
        with cluster.reading() as tables:
            tables.remove_client(cluster._client.address)
        cluster._attached.link.leave_to_parent()
        with pytest.raises(ab.UnavailableError, match="may have run, or not"):
            ab.wait(approval)
        assert ab.wait(vat.add(2)) == 2


@pytest.mark.parametrize("seed", range(20))
def test_promises_outlast_the_owner_in_the_simulator(seed):
    luck = random.Random(seed)
    with Simulator(seed) as sim:
        counters, answers = [sim.spawn(vat_classes.Counter) for _ in range(4)], []
        for n in range(60):
            answers.append(counters[n % 4].add(1))
            sim.advance(luck.choice([0, 0, 0.002, 0.02]))
            if luck.random() < 0.15:
                sim.fail_over(luck.choice([None, 1, 2, 4]))
        assert ab.wait(ab.gather(answers)) == [n // 4 + 1 for n in range(60)]


def test_a_host_that_is_replaced_runs_the_code_that_the_cluster_started_with(
    start, store, tmp_path
):
    owner = start(
        LEDGER.replace(
            "return VERSION\n\n    def answer",
            "import late\n        return VERSION, late.VALUE\n\n    def answer",
        )
    )
    (late := tmp_path / "code/late.py").write_text("VALUE = 'old'")
    owner.open(store, "hosts=1, shared=False")
    assert owner("ab.wait(vat.version())") == (1, "old")
    (tmp_path / "code/ledger.py").write_text("raise SystemExit")
    late.unlink()
    assert owner("os.kill(cluster.hosts()[0].pid, 9); ab.wait(vat.version())") == (1, "old")
