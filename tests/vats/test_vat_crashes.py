"""Real processes, really killed."""

import contextlib
import os
import random
import signal
import time

import psutil
import pytest
from servers import SUPPORT, eventually, is_alive
from vat_classes import Account, Counter, Fragile, Table, check_books, die_at_first

import anabranch as ab

TESTS = {"PYTHONPATH": str(SUPPORT)}


def strike(cluster, host, number):
    """Signal a host, and wait for its successor."""
    pid = eventually(lambda: cluster.hosts()[host].pid)
    os.kill(pid, number)
    eventually(lambda: cluster.hosts()[host].pid not in (pid, None), 20)


@pytest.mark.slow
@pytest.mark.parametrize(("number", "strikes"), [(signal.SIGKILL, 5), (signal.SIGSTOP, 2)])
def test_hosts_struck_under_load_lose_and_repeat_nothing(new_store, number, strikes):
    luck, answers = random.Random(1), []
    with ab.Cluster(new_store, hosts=3) as cluster:
        accounts = [cluster.spawn(Account, n, 1000) for n in range(9)]
        orders = {account: [] for account in accounts}
        for _ in range(strikes):
            ab.wait(ab.gather(answers))
            for _ in range(1500):
                payer, payee, *hops = luck.choices(accounts, k=5)
                orders[payer].append(len(answers))
                answers.append(payer.pay(len(answers), payee, 3, hops))
            time.sleep(luck.random() / 50)
            strike(cluster, luck.randrange(3), number)
        assert set(ab.wait(ab.gather(answers))) == {3}
        assert sum(host.restarts for host in cluster.hosts()) == strikes
    with ab.Cluster(new_store, hosts=2):
        books = ab.wait(ab.gather(account.books() for account in accounts))
    check_books(accounts, books, 9000)
    assert [book["orders"] for book in books] == list(orders.values())


def test_increments_survive_a_kill_before_the_first_commit_and_midway(tmp_path):
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        os.kill(cluster.hosts()[0].pid, signal.SIGSTOP)
        counter = cluster.spawn(Counter)
        answers = [counter.add() for _ in range(500)]
        assert cluster.status().vats == 0
        strike(cluster, 0, signal.SIGKILL)
        ab.wait(answers[100])
        answers += [counter.add() for _ in range(500)]
        strike(cluster, 0, signal.SIGKILL)
        assert ab.wait(ab.gather(answers)) == list(range(1, 1001))


TELLER = """
    import sys, time
    import anabranch as ab
    from vat_classes import Account, Counter, Teller

    with ab.Cluster("state", hosts=int(sys.argv[1])) as cluster:
        accounts = [cluster.spawn(Account, n, 1000, name=f"account {n}") for n in range(7)]
        teller = cluster.spawn(Teller, accounts, 20_000, name="teller")
        counter = cluster.spawn(Counter, name="counter")
        while True:
            print(ab.wait(counter.add()), ab.wait(teller.progress()), flush=True)
"""


@pytest.mark.slow
def test_killing_the_whole_tree_under_load_loses_and_repeats_nothing(scripts):
    luck, acknowledged, progress = random.Random(2), 0, 0
    for hosts in (2, 2, 3, 0, 2, 1):
        process = scripts.start(TELLER, hosts, env=TESTS)
        first = int(process.stdout.readline().split()[0])
        assert first in (acknowledged + 1, acknowledged + 2)  # one call's outcome was unknown
        lines, goal = [f"{first} {progress}"], progress + luck.randrange(300, 1500)
        while int(lines[-1].split()[1]) < goal:
            lines.append(process.stdout.readline())
        tree = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for child in tree if hosts != 3 else ():  # with 3, the hosts must end by themselves
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        lines += process.stdout.readlines()
        acknowledged, progress = map(int, [x for x in lines if x.endswith("\n")][-1].split())
        eventually(lambda tree=tree: not any(map(is_alive, tree)))
    assert progress < 20_000
    with ab.Cluster(scripts.folder / "state", hosts=2) as cluster:
        eventually(lambda: ab.wait(cluster.find("teller").progress()) == 20_000, 60)
        accounts = [cluster.find(f"account {n}") for n in range(7)]
        books = ab.wait(ab.gather(account.books() for account in accounts))
    check_books(accounts, books, 7000)
    assert [book["orders"] for book in books] == [list(range(n, 20_000, 7)) for n in range(7)]


def test_a_kill_during_compaction_loses_nothing(tmp_path):
    model = {n: n for n in range(200_000)}
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        table = cluster.spawn(Table, len(model))
        generations = "SELECT MAX(changes.generation) > vats.generation FROM changes, vats"
        for n in range(100_000):
            model[n % 50] = f"{n:20000}"
            ab.wait(table.put(n % 50, model[n % 50]))
            with cluster.reading() as store:
                if store.database.query(generations) == [(1,)]:
                    break
        strike(cluster, 0, signal.SIGKILL)
        assert n < 99_999
        assert list(ab.wait(table.everything()).items()) == list(model.items())


@pytest.mark.slow
@pytest.mark.parametrize(
    "call", [("exit",), ("kill",), ("kill", signal.SIGSEGV), ("spin",)], ids=str
)
def test_a_poison_message_is_given_up_and_the_rest_go_on(tmp_path, call):
    with ab.Cluster(tmp_path, hosts=1, turn_timeout=1 if call == ("spin",) else 30) as cluster:
        vat, neighbour = cluster.spawn(Fragile), cluster.spawn(Counter)
        before = [vat.add(), neighbour.add()]
        poison = getattr(vat, call[0])(*call[1:])
        after = [vat.add(), neighbour.add()]
        with pytest.raises(ab.PoisonError, match=rf"{call[0]}\(\) on vat \w+ \(Fragile\)"):
            ab.wait(poison)
        assert ab.wait(ab.gather(before + after)) == [1, 1, 2, 2]


class Cursed:
    def __init__(self, at_birth):
        self.some = "state"
        if at_birth:
            os._exit(1)

    def __setstate__(self, state):
        os._exit(1)

    def get(self):
        return self.some


@pytest.mark.slow
def test_a_vat_that_kills_its_host_by_loading_is_kept_asleep(tmp_path):
    with ab.Cluster(tmp_path, hosts=1) as cluster:
        vat, neighbour = cluster.spawn(Cursed, False), cluster.spawn(Counter)
        ab.wait(vat.get())
        with pytest.raises(ab.NoSuchVatError, match="its host died"):
            ab.wait(cluster.spawn(Cursed, True).get())
        with pytest.raises(ab.StuckError, match="is asleep.* Loading"):
            ab.wait(vat.get())
        assert ab.wait(neighbour.add()) == 1
        assert cluster.status().vats == 2


@pytest.mark.slow
def test_an_effect_keeps_its_key_across_crashes_and_is_given_up_if_it_causes_them(tmp_path):
    with ab.Cluster(tmp_path / "store", hosts=1) as cluster:
        vat = cluster.spawn(Fragile)
        assert ab.wait(vat.call_out(die_at_first, tmp_path / "a", 1)) == "sent"
        first, second = (tmp_path / "a").read_text().split()
        assert first == second
        with pytest.raises(ab.PoisonError, match="die_at_first"):
            ab.wait(vat.call_out(die_at_first, tmp_path / "b", 100))
        assert ab.wait(vat.add()) == 1


SERVE = """
    import anabranch as ab
    from vat_classes import Counter

    cluster = ab.Cluster("state", hosts=2)
    counter = cluster.spawn(Counter, name="counter")
    print(ab.wait(counter.add()), flush=True)
    cluster.run()
    print("stopped")
"""


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_is_a_clean_stop(scripts, number):
    for count in (1, 2):
        process = scripts.start(SERVE, env=TESTS)
        assert process.stdout.readline() == f"{count}\n"
        time.sleep(0.2)
        family = psutil.Process(process.pid).children() if count == 2 else []
        for member in [process, *(child for child in family if child.name() != "sh")]:
            member.send_signal(number)
        assert process.communicate(timeout=30) == ("stopped\n", "")
        assert process.returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [0, 2])
def test_a_cluster_works_on_after_ctrl_c(scripts, hosts):
    source = """
        import signal, sys
        import anabranch as ab
        from vat_classes import Fragile

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with ab.Cluster("state", hosts=int(sys.argv[1])) as cluster:
            vat = cluster.spawn(Fragile)
            for _ in range(3):
                answers = [vat.add(), vat.sleep(0.3), vat.add()]
                signal.setitimer(signal.ITIMER_REAL, 0.1)
                try:
                    ab.wait(answers[-1])
                    signal.pause()
                except KeyboardInterrupt:
                    print(ab.wait(answers[-1]))
    """
    assert scripts.run(source, hosts, env=TESTS).split() == ["2", "4", "6"]


@pytest.mark.slow
def test_a_program_that_forgets_to_close_still_waits_for_its_calls(scripts):
    source = """
        import anabranch as ab
        from vat_classes import Counter

        counter = ab.Cluster("state", hosts=1).spawn(Counter, name="counter")
        print(ab.wait(counter.get()))
        for _ in range(5000):
            counter.add()
    """
    assert [scripts.run(source, env=TESTS) for _ in range(2)] == ["0\n", "5000\n"]
