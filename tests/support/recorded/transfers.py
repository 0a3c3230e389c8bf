"""Transactions in each of their phases, among calls that are not atomic."""

from collections import Counter

import anabranch as ab
from recorded import in_second_half, wait

WAITING = ("changes",)
TRANSFERS = [(f"user {n % 3}", f"user {n * 2 % 5}", 4 + n) for n in range(6)]


class Bank:
    balance = ab.partitioned(Counter)
    visits = ab.partitioned(Counter)

    def deposit(self, user, amount):
        self.balance[user] += amount

    def visit(self, user):
        self.visits[user] += 1

    @ab.atomic
    def transfer(self, payer, payee, amount):
        self.balance[payee] += amount
        if self.balance[payer] < amount:
            raise ValueError(payer)
        self.balance[payer] -= amount
        return amount

    @ab.atomic
    def books(self):
        return {user: n for user, n in self.balance.items() if n}, sum(self.visits.values())


class Customer:
    def __init__(self, bank):
        self.bank = bank
        self.answers = ab.start(self._pay())

    async def _pay(self):
        await ab.gather([self.bank.deposit(f"user {n}", 10) for n in range(3)])
        answers = []
        for transfer in TRANSFERS:
            visit, answer = self.bank.visit(transfer[0]), self.bank.transfer(*transfer)
            answers.append(await ab.when(answer, None, repr))
            await visit
        return answers

    def results(self):
        return self.answers


def in_plain_python():
    balance, answers = Counter({f"user {n}": 10 for n in range(3)}), []
    for payer, payee, amount in TRANSFERS:
        if balance[payer] + amount * (payer == payee) < amount:
            answers.append(repr(ValueError(payer)))
        else:
            balance.update({payee: amount}), balance.subtract({payer: amount})
            answers.append(amount)
    return answers, (dict(+balance), len(TRANSFERS))


def start(cluster):
    bank = ab.compile(Bank).deploy(cluster, workers=2 if in_second_half() else 3)
    return bank, cluster.spawn(Customer, bank, name="customer")


def begin(cluster):
    wait(start(cluster)[1].results())


def finish(cluster):
    bank, customer = start(cluster)
    assert (wait(customer.results()), wait(bank.books())) == in_plain_python()


def moments(commits, halfway):
    end = commits.index(halfway)
    return {f"under-way-{n}": commits[n] for n in range(end // 2, end // 2 + 12, 2)}
