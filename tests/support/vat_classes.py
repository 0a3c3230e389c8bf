"""The classes that the tests of vats spawn. Hosts import this, so it does without pytest."""

import functools
import os
import signal
import threading
import time
from pathlib import Path

import anabranch as ab


class Counter:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    def get(self):
        return self.count

    def add_then_fail(self, amount, other=None):
        self.count += amount
        if other is not None:
            other.add(amount)
        raise KeyError("planned")

    def _secret(self):
        return 42


class Script:
    """Runs a named function as its method, so that a test can keep its code beside it."""

    def __init__(self):
        self.seen = []

    def run(self, function, *args):
        return function(self, *args)

    def note(self, *values):
        self.seen.append(values[0] if len(values) == 1 else values)
        return len(self.seen)

    def get(self, name="seen"):
        return getattr(self, name)

    def set(self, name, value):
        setattr(self, name, value)


class Account:
    """Numbers its transfers, so that a loss, a repeat or an overtaking is seen by the receiver."""

    def __init__(self, name, balance):
        self.name, self.balance = name, balance
        self.sent = {}
        self.received = ab.Dict()
        self.orders = ab.List()
        self.receipts = 0

    def pay(self, order, other, amount, hops=()):
        self.orders.append(order)
        return self._transfer(other, amount, hops)

    def pay_later(self, order, other, amount):
        self.orders.append(order)
        return ab.after(0.01, self._transfer, other, amount, ())

    def pay_with_receipt(self, order, other, amount):
        self.orders.append(order)
        return ab.when(self._transfer(other, amount, ()), self._file_receipt)

    def deposit(self, sender, number, amount, hops):
        self.balance += amount
        self.received.setdefault(sender, []).append(number)
        return self._transfer(hops[0], amount, hops[1:]) if hops else amount

    def books(self):
        return vars(self) | {"received": dict(self.received), "orders": list(self.orders)}

    def _transfer(self, other, amount, hops):
        self.balance -= amount
        self.sent[other] = self.sent.get(other, 0) + 1
        return other.deposit(self.name, self.sent[other], amount, hops)

    def _file_receipt(self, amount):
        self.receipts += 1
        return amount


class Teller:
    """Keeps the money moving by itself, so that it goes on with no client."""

    def __init__(self, accounts, transfers):
        self.accounts, self.transfers, self.done = accounts, transfers, 0
        self.next = 0
        for _ in range(20):
            self._order()

    def progress(self):
        return self.done

    def _order(self):
        if self.next < self.transfers:
            n, size = self.next, len(self.accounts)
            self.next += 1
            payer, payee = self.accounts[n % size], self.accounts[n * 7 // 3 % size]
            ab.when(payer.pay(n, payee, n % 9 + 1), self._paid)

    def _paid(self, amount):
        self.done += 1
        self._order()


def check_books(accounts, books, opening):
    assert sum(book["balance"] for book in books) == opening
    for account, book in zip(accounts, books, strict=True):
        for sender in books:
            count = sender["sent"].get(account, 0)
            assert book["received"].get(sender["name"], []) == list(range(1, count + 1))


class Bank:
    def __init__(self):
        self.accounts = ab.Dict()

    def open(self, name):
        return ab.export(self.accounts.setdefault(name, Counter()))

    def total(self):
        return sum(account.count for account in self.accounts.values())


class Fragile(Counter):
    def exit(self):
        self.count += 1000
        os._exit(1)

    def kill(self, number=signal.SIGKILL):
        self.count += 1000
        os.kill(os.getpid(), number)

    def spin(self):
        while True:
            pass

    def keep_a_lock(self, other=None):
        self.count += 1000
        self.settings = {"lock": threading.Lock()}
        if other is not None:
            other.add(1000)

    def add_if(self, path, amount, other=None):
        self.count += amount
        if other is not None:
            other.add(amount)
        if not Path(path).exists():
            raise ab.Undo("not yet") from FileNotFoundError(path)
        return self.count

    def sleep(self, seconds):
        time.sleep(seconds)

    def pid(self):
        return os.getpid(), threading.get_ident()

    def call_out(self, function, *args, **options):
        return ab.effect(function, *args, **options)


class Table:
    def __init__(self, size=0):
        self.rows = ab.Dict((n, n) for n in range(size))

    def put(self, key, value):
        self.rows[key] = value

    def get(self, key):
        return self.rows.get(key)

    def clear(self):
        self.rows.clear()

    def everything(self):
        return self.rows


class Churn:
    """Uses everything that leaves a row behind."""

    def __init__(self):
        self.rows = ab.Dict()

    def go(self, n, other):
        self.rows[n % 50] = ab.List(["x" * 100])
        helper = ab.spawn(Counter)
        self.last = ab.timeout(helper.add(), 3600)
        ab.destroy(helper)
        ab.when(ab.timeout(ab.promise()[0], 0), None, str)
        ab.destroy(ab.export(Counter()))
        parts = [other.add(), ab.effect(abs, n), ab.after(0, functools.partial(abs, n))]
        return ab.gather(parts)


def attempt(path, failures):
    """An effect that records its key, and fails at first."""
    with open(path, "a") as file:
        file.write(ab.effect_key() + "\n")
    if len(Path(path).read_text().split()) <= failures:
        raise ConnectionError("try again")
    return "sent"


def die_at_first(path, deaths):
    with open(path, "a") as file:
        file.write(ab.effect_key() + "\n")
    if len(Path(path).read_text().split()) <= deaths:
        os._exit(1)
    return "sent"
