"""A shop whose orders fail while the file `down` exists in the current folder."""

import asyncio
import dataclasses
import logging
import os
from collections import Counter

import anabranch as ab

log = logging.getLogger("shop")


def charge(number):
    log.info("charging %s", number)
    if number % 5 < 2 and os.path.exists("down"):
        raise ConnectionError(f"the bank has refused order {number}")
    return f"receipt {number}"


async def hang():
    while os.path.exists("down"):
        await asyncio.sleep(1000)
    return "at last"


@dataclasses.dataclass
class Item:
    name: str
    price: int


class Order:
    def __init__(self, number, retries=999):
        self.number, self.retries, self.receipt = number, retries, None
        self.items = ab.Dict(first=Item("tea", 3))

    async def pay(self):
        log.info("paying %s", self.number)
        attempt = "the first"
        self.receipt = await ab.effect(charge, self.number, retries=self.retries)
        return attempt

    async def wait(self):
        try:
            await ab.sleep(days=30)
        finally:
            self.receipt = "cancelled"

    async def wait_for_the_bank(self):
        self.receipt = await ab.effect(hang)

    async def pay_later(self, other):
        await ab.sleep(0.01)
        return await other.pay()

    async def check(self):
        if os.path.exists("down"):
            raise KeyError(self.number)
        self.number += 1

    def begin(self, method="pay"):
        ab.start(getattr(self, method)())

    def keep(self, note):
        self.note = note

    def tell(self, text):
        log.warning("told %s", text)
        raise ValueError(text)

    def paid(self):
        return self.receipt


class Stock:
    left = ab.partitioned(Counter)

    def add(self, item):
        self.left[item] += 1

    def add_number(self, text):
        self.left[int(text)] += 1


def add_up(total, line):
    return total + int(line), total + int(line)
