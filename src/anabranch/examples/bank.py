"""Bank transfers between accounts in separate vats. Kill it at any moment: no money is lost."""

import random
import tempfile
import time

import anabranch as ab


class Account:
    def __init__(self, balance: int) -> None:
        self.balance = balance

    def pay(self, other: "ab.Ref[Account]", amount: int) -> "ab.Promise[int] | None":
        if amount > self.balance:
            return None
        self.balance -= amount
        return ab.send(other, Account.deposit, amount)

    def deposit(self, amount: int) -> int:
        self.balance += amount
        return self.balance


def main(
    store: str | None = None, accounts: int = 10, transfers: int = 10_000, hosts: int = 2
) -> None:
    """Make random transfers between durable accounts, and print the balances."""
    with (
        tempfile.TemporaryDirectory() as scratch,
        ab.Cluster(store or scratch, hosts=hosts) as cluster,
    ):
        bank = [cluster.spawn(Account, 1000, name=f"account {n}") for n in range(max(1, accounts))]
        pairs = (random.choices(bank, k=2) for _ in range(transfers))
        ab.wait(ab.gather(payer.pay(payee, random.randint(1, 100)) for payer, payee in pairs))
        while cluster.status().messages:  # transfers that a killed run left under way
            time.sleep(0.01)
        balances = ab.wait(ab.gather(account.deposit(0) for account in bank))
    print(*balances, f"total {sum(balances)}")
