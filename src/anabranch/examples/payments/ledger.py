"""The accounts, as a program with transactions."""

from collections import Counter

import anabranch as ab


class NotEnough(Exception):
    pass


class Ledger:
    balance = ab.partitioned(Counter[str])

    def deposit(self, account: str, amount: int) -> int:
        self.balance[account] += amount
        return self.balance[account]

    def balance_of(self, account: str) -> int:
        return self.balance[account]

    @ab.atomic
    def pay(self, payer: str, payee: str, amount: int) -> int:
        if self.balance[payer] < amount:
            raise NotEnough(f"{payer} has only {self.balance[payer]}")
        self.balance[payer] -= amount
        self.balance[payee] += amount
        return self.balance[payer]
