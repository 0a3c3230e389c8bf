"""Atomic methods, against PostgreSQL at SERIALIZABLE and against unmarked methods."""

import logging
import multiprocessing
import random
import statistics
import time

import anabranch as ab
from anabranch.examples.private_postgres import private_postgres
from bench.measure import ratio
from bench.workflows import timed, warm_cluster

OPENING, TRANSFERS, SECONDS, ROUNDS = 1000, 100_000, 2.0, 3
CLIENTS = (1, 2, 4, 8, 16)
MOVE = """UPDATE accounts SET balance = balance + CASE id WHEN %(source)s THEN -1 ELSE 1 END
    * %(amount)s WHERE id IN (%(source)s, %(target)s)"""
FUNCTION = """CREATE FUNCTION transfer(source int, target int, amount int) RETURNS bool AS $$
BEGIN
    UPDATE accounts SET balance = balance - amount WHERE id = source AND balance >= amount;
    IF NOT FOUND THEN RETURN false; END IF;
    UPDATE accounts SET balance = balance + amount WHERE id = target;
    RETURN true;
END $$ LANGUAGE plpgsql"""


class UnmarkedBank:
    balance = ab.partitioned(dict)

    def open(self, account):
        self.balance[account] = OPENING

    @ab.atomic(False)
    def unmarked(self, source, target, amount):
        if self.balance[source] < amount:
            return False
        self.balance[source] -= amount
        self.balance[target] += amount
        return True

    def total(self):
        """Both classes need it: a dict that any method iterates keeps its order, at a cost."""
        return sum(self.balance.values())


class Bank(UnmarkedBank):
    @ab.atomic
    def transfer(self, source, target, amount):
        if self.balance[source] < amount:
            return False
        self.balance[source] -= amount
        self.balance[target] += amount
        return True

    @ab.atomic
    def total(self):
        return sum(self.balance.values())


def random_transfer(luck, accounts):
    source = luck.randrange(accounts)
    return source, (source + luck.randrange(1, accounts)) % accounts, luck.randint(1, 50)


def opened(cluster, cls, accounts):
    bank = ab.compile(cls).deploy(cluster)
    ab.wait(ab.gather(map(bank.open, range(accounts))))
    return bank


def ours(accounts):
    luck = random.Random(1)
    transfers = [random_transfer(luck, accounts) for _ in range(TRANSFERS)]
    with warm_cluster() as (cluster, _):
        bank = opened(cluster, Bank, accounts)
        seconds = timed(lambda: ab.wait(ab.gather([bank.transfer(*x) for x in transfers])))[1]
        if ab.wait(bank.total()) != accounts * OPENING:
            raise AssertionError("a wrong total")
    return TRANSFERS / seconds


def in_python(connection, source, target, amount):
    """Two round trips: BEGIN goes with the read, and COMMIT with the write."""
    with connection.pipeline():
        connection.execute("BEGIN")
        read = connection.execute("SELECT balance FROM accounts WHERE id = %s", [source])
        if read.fetchone()[0] >= amount:
            connection.execute(MOVE, {"source": source, "target": target, "amount": amount})
        connection.execute("COMMIT")


def in_the_server(connection, *transfer):
    connection.execute("SELECT transfer(%s, %s, %s)", transfer).fetchone()


def client(url, transfer, accounts, seed, start):
    import psycopg

    logging.disable()  # psycopg logs each pipeline that a conflict ends
    options = "-c default_transaction_isolation=serializable -c deadlock_timeout=5ms"
    luck, done = random.Random(seed), 0
    with psycopg.connect(url, autocommit=True, options=options, prepare_threshold=0) as connection:
        time.sleep(max(0, start - time.time()))
        wanted = random_transfer(luck, accounts)
        while time.time() < start + SECONDS:
            try:
                transfer(connection, *wanted)
            except (psycopg.errors.SerializationFailure, psycopg.errors.DeadlockDetected):
                connection.rollback()
            else:
                done, wanted = done + 1, random_transfer(luck, accounts)
    return done


def postgres(url, transfer, accounts, clients):
    with multiprocessing.get_context("fork").Pool(clients) as pool:
        start = time.time() + 0.3
        work = [(url, transfer, accounts, random.random(), start) for _ in range(clients)]
        return sum(pool.starmap(client, work, 1)) / SECONDS


def among(accounts):
    import psycopg

    with private_postgres() as url:
        with psycopg.connect(url, autocommit=True) as setup:
            if setup.execute("SHOW fsync").fetchone()[0] != "on":
                raise AssertionError("PostgreSQL is not durable")
            setup.execute(
                "CREATE TABLE accounts (id int PRIMARY KEY, balance int) WITH (fillfactor=70)"
            )
            setup.execute(
                "INSERT INTO accounts SELECT generate_series(0, %s), %s", [accounts - 1, OPENING]
            )
            setup.execute(FUNCTION)
            setup.execute("VACUUM ANALYZE accounts")
        contenders = {"anabranch": lambda: ours(accounts)}
        for name, transfer in {"in Python": in_python, "in PL/pgSQL": in_the_server}.items():
            best = max(CLIENTS, key=lambda n, way=transfer: postgres(url, way, accounts, n))
            contenders[f"PostgreSQL, {name}, {best} clients"] = lambda way=transfer, n=best: (
                postgres(url, way, accounts, n)
            )
        runs = zip(*([run() for run in contenders.values()] for _ in range(ROUNDS)), strict=True)
        rates = []
        for name, own in zip(contenders, runs, strict=True):
            rates.append(statistics.median(own))
            print(f"  {name:<44}{rates[-1]:8,.0f} /s  ({min(own):,.0f} to {max(own):,.0f})")
    ratio(f"{accounts:,} accounts / PostgreSQL", rates[0] / rates[1], at_least=5)
    ratio("the same, against PL/pgSQL", rates[0] / rates[2])


def many_accounts():
    """Transfers among 100,000 accounts"""
    among(100_000)


def few_accounts():
    """Transfers among 10 accounts"""
    among(10)


def one_at_a_time():
    """One transfer at a time among 100,000 accounts, with and without the mark"""
    luck, seconds = random.Random(1), {"transfer": 0.0, "unmarked": 0.0}
    with warm_cluster() as (cluster, _):
        bank = opened(cluster, Bank, 100_000)
        for name in [*seconds] * 5:
            for _ in range(500):
                transfer = random_transfer(luck, 100_000)
                seconds[name] += timed(lambda: ab.wait(getattr(bank, name)(*transfer)))[1]  # noqa: B023
    for name, total in seconds.items():  # a call takes one commit or three, so a median would jump
        print(f"  {name:<44}{total / 2.5:8.3f} ms on average")
    ratio("atomic / unmarked, in latency", seconds["transfer"] / seconds["unmarked"], at_most=3)


def unmarked():
    """An unmarked transfer, in a class that has transactions and in one that has none"""
    luck, times = random.Random(1), {Bank: [], UnmarkedBank: []}
    transfers = [random_transfer(luck, 1000) for _ in range(10_000)]
    with warm_cluster() as (cluster, _):
        banks = {cls: opened(cluster, cls, 1000) for cls in times}
        ab.wait(banks[Bank].total())
        for cls, bank in [*banks.items()] * 9:
            calls = (bank.unmarked(*transfer) for transfer in transfers)
            times[cls].append(timed(lambda calls=calls: ab.wait(ab.gather(calls)))[1])
    beside, alone = map(statistics.median, times.values())
    ratio("beside transactions / alone, in time", beside / alone, at_most=1.05)


BENCHMARKS = {
    "transfers": many_accounts,
    "hot-transfers": few_accounts,
    "one-transfer": one_at_a_time,
    "unmarked": unmarked,
}
