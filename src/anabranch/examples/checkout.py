"""Orders that are charged, wait for approval, and are then shipped or refunded. Kill it at any
moment, and run it again with the same --store: nothing is charged or shipped twice."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import urllib3

import anabranch as ab
from anabranch.examples.checkout_service import DECLINED_CARD, SOLD_OUT_ITEM, serving


class RefusedError(Exception):
    """Trying again would not help."""


def post(action: str, **body: object) -> str:
    url, key = f"{os.environ['CHECKOUT_SERVICE']}/{action}", ab.effect_key()
    headers = {"Idempotency-Key": key}
    answer = urllib3.request("POST", url, json=body, headers=headers, timeout=5, retries=False)
    if answer.status == 409:
        raise RefusedError(f"The service refused to {action}.")
    if answer.status != 204:
        raise ConnectionError(f"The service answered {answer.status}.")
    return key


@ab.policy(timeout=10, retries=100, give_up_on=RefusedError, concurrency=20, rate=500)
def charge(order: int, card: str, amount: int) -> str:
    return post("charge", order=order, card=card, amount=amount)


@ab.policy(timeout=10, retries=100, concurrency=20)
def refund(order: int, payment: str) -> None:
    post("refund", order=order, payment=payment)


@ab.policy(timeout=10, retries=100, give_up_on=RefusedError, concurrency=20)
def ship(order: int, item: str) -> None:
    post("ship", order=order, item=item)


class Order:
    def __init__(self, number: int) -> None:
        self.number = number
        self.approval, self.approver = ab.promise()

    async def place(self, item: str, card: str, amount: int, patience: float) -> str:
        try:
            payment = await ab.effect(charge, self.number, card, amount)
        except RefusedError:
            return "declined"
        try:
            await ab.timeout(self.approval, patience)
            await ab.effect(ship, self.number, item)
        except (ab.TimedOutError, RefusedError):
            await ab.effect(refund, self.number, payment)
            return "refunded"
        return "shipped"

    def approve(self, manager: str) -> None:
        self.approver.resolve(manager)


def main(store: str | None = None, orders: int = 1000, patience: float = 3, hosts: int = 2) -> None:
    """Place orders against a local HTTP service, and print how they ended and what it was paid."""
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(store or scratch)).mkdir(parents=True, exist_ok=True)
        with serving(folder / "service.sqlite") as service:
            os.environ["CHECKOUT_SERVICE"] = service.url
            with ab.Cluster(folder / "orders", hosts=hosts) as cluster:
                placed = [_place(cluster, number, patience) for number in range(orders)]
                outcomes = Counter(ab.wait(ab.gather(placed)))
            print("orders:", *(f"{n} {outcome}" for outcome, n in sorted(outcomes.items())))
            print("service:", *(f"{n} {action}" for action, n in sorted(service.totals().items())))


def _place(cluster: ab.Cluster, number: int, patience: float) -> "ab.Promise[str]":
    order = cluster.spawn(Order, number, name=f"order {number}")  # found, or made if it is new
    item = SOLD_OUT_ITEM if number % 20 == 1 else "kettle"
    card = DECLINED_CARD if number % 50 == 2 else "4242"
    if number % 10:  # nobody approves the others in time
        order.approve("Dee")
    outcome: ab.Promise[str] = ab.once("place", order).place(item, card, 30, patience)
    return outcome
