"""A compiled class, with calls between two of its tasks, and a change to fewer workers."""

import operator
from collections import Counter, defaultdict

import numpy

import anabranch as ab
from anabranch import engines, sinks
from recorded import (
    PATIENCE,
    bounded,
    check_lines,
    in_second_half,
    lines,
    pause,
    rows,
    wait,
    wait_until,
)

WAITING = ("promises", "changes")
MISSING = object()
PAYMENTS = [(f"user {n % 5}", f"user {n * 3 % 7}", n + 1) for n in range(8)]
WORDS = ["tea", "jam", "", "cake", "tea", "pie", "", "jam"]


def merge_lists(left, right):
    for key, items in right.items():
        left[key] += items
    return left


def names_then_failure(names):
    yield from names
    raise KeyError("no more")


def lists():
    return defaultdict(list)


class Bank:
    balances = ab.partitioned(Counter)
    history = ab.partitioned(lists)
    payers = ab.partitioned(set)
    flows = ab.partitioned(ab.Matrix)
    limits = ab.partitioned(dict)
    words = ab.partitioned(Counter)
    totals = ab.partial(Counter, merge=operator.add)
    amounts = ab.partial(lists, merge=merge_lists)
    count = ab.partial(int, merge=operator.add)

    def pay(self, payer, payee, amount):
        self.balances[payer] -= amount
        self.payers.add(payer)
        self.flows[payer, payee] += amount
        self.balances[payee] += amount
        self.history[payee].append(amount)
        self.totals["paid"] += amount
        self.amounts["all"].append(amount)
        self.count += 1
        return amount

    def has_no_limit(self, first, second):
        limit = self.limits.get(first, MISSING)
        other = self.limits.get(second, MISSING)
        return limit is MISSING and other is MISSING

    def received(self, first, second):
        amounts = self.history[first]
        more = self.history[second]
        return sorted(amounts + more)

    def shares_memory(self, first, second):
        whole = numpy.zeros(4)
        half = whole[2:]
        half[0] = self.balances[first]
        half[1] = self.balances[second]
        return whole.tolist()

    def sum_until_failure(self, names):
        total = 0
        for name in names_then_failure(names):
            total += self.balances[name]
        return total

    def summary(self):
        paid = sum(totals["paid"] for totals in ab.replicas(self.totals))
        amounts = [a for replica in ab.replicas(self.amounts) for a in replica.get("all", [])]
        return paid, sorted(amounts), sum(ab.replicas(self.count))

    def books(self):
        return dict(self.balances), sorted(self.payers), self.flows.row("user 1")

    def note(self, word):
        self.words[word] += 1
        self.words[word[0]] += 1
        return word.upper()

    def tick(self, word):
        self.words["all"] += 1

    def noted(self):
        return dict(self.words)


USERS = [f"user {n}" for n in range(7)]
QUERIES = [
    ("has_no_limit", "user 0", "user 1"),
    ("has_no_limit", "user 2", "user 4"),
    ("received", "user 0", "user 3"),
    ("received", "user 2", "user 6"),
    ("shares_memory", "user 0", "user 1"),
    ("shares_memory", "user 2", "user 4"),
    ("sum_until_failure", USERS),
    ("summary",),
    ("books",),
]


class Customer:
    def __init__(self, bank):
        self.bank = bank
        paid = ab.gather([bank.pay(*payment) for payment in PAYMENTS])
        self.answers = ab.when(paid, self._ask)

    def _ask(self, amounts):
        asked = [getattr(self.bank, method)(*arguments) for method, *arguments in QUERIES]
        return ab.gather([amounts, *(ab.when(answer, None, repr) for answer in asked)])

    def results(self):
        return self.answers


def in_plain_python():
    bank = Bank()
    results = [[bank.pay(*payment) for payment in PAYMENTS]]
    for method, *arguments in QUERIES:
        try:
            results.append(getattr(bank, method)(*arguments))
        except KeyError as error:
            results.append(repr(error))
    return bank, results


def start(cluster):
    bank = ab.compile(Bank).deploy(cluster, workers=2 if in_second_half() else 3)
    words = bounded(WORDS, 4).with_engine(engines.Live(cluster=cluster, name="words", readers=1))
    noted = words.call(bank.note, on_error=ab.divert(sinks.jsonl("diverted.jsonl")))
    job = noted.tee(sinks.calls(bank.tick)).start(sinks.text("noted.txt"))
    return bank, cluster.spawn(Customer, bank, name="customer"), job


def begin(cluster):
    wait(start(cluster)[1].results())
    wait_until(cluster, lambda: len(lines("noted.txt")) == 3)
    pause(cluster, 1)


def finish(cluster):
    bank, customer, job = start(cluster)
    plain, results = in_plain_python()
    assert wait(customer.results()) == results
    assert (wait(bank.summary()), wait(bank.books())) == (plain.summary(), plain.books())
    job.wait(PATIENCE)
    words = list(filter(None, WORDS))
    check_lines("noted.txt", map(str.upper, words), ordered=True)
    assert [entry["error"] for entry in rows("diverted.jsonl")] == ["IndexError"] * 2
    assert wait(bank.noted()) == Counter([*WORDS, *(word[0] for word in words), *["all"] * 6])


def moments(commits, halfway):
    best = max(commits, key=lambda commit: commit.count("batches", b"Frame"))
    assert best.count("batches", b"Frame")
    return {"between-tasks": best}
