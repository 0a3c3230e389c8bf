"""Async methods at their awaits, under a lock, with a schedule, and effects that have a policy."""

import anabranch as ab
from recorded import in_second_half, pause, require_second_half, wait, wait_until

WAITING = ("methods", "timers", "effects")


@ab.policy(retries=10**6, concurrency=1)
def charge(number):
    require_second_half(ConnectionError)
    return f"receipt {number}"


class Stock:
    def take(self, item):
        return item.upper()


class Order:
    def __init__(self, stock):
        self.stock, self.lock, self.steps, self.ticks = stock, ab.Lock(), ab.List(), 0
        self.schedule = ab.every(5, self._tick)
        self.results = ab.gather([ab.start(self.place(n)) for n in range(2)])
        self.sleeper = ab.start(self._sleep())

    def _tick(self):
        self.ticks += in_second_half()

    async def place(self, number):
        taken = []
        async with self.lock:
            for item in ("tea", "jam"):
                taken.append(await self.stock.take(item))
            receipt = await self._pay(number)
            self.steps.append(number)
        await ab.sleep(0.01)
        return taken, receipt

    async def _pay(self, number):
        try:
            return await ab.timeout(ab.effect(charge, number), 1e10)
        finally:
            self.steps.append("paid")

    async def _sleep(self):
        try:
            await ab.sleep(1e10)
        finally:
            self.steps.append("woken")

    async def finish(self):
        results = await self.results
        ab.cancel(self.schedule)
        ab.cancel(self.sleeper)
        return results

    def history(self):
        return list(self.steps)


def start(cluster):
    return cluster.spawn(Order, cluster.spawn(Stock, name="stock"), name="order")


def begin(cluster):
    start(cluster)
    pause(cluster, 1)


def finish(cluster):
    order = start(cluster)
    assert wait(order.finish()) == [(["TEA", "JAM"], f"receipt {n}") for n in range(2)]
    wait_until(cluster, lambda: "woken" in wait(order.history()))
    assert wait(order.history()) == ["paid", 0, "paid", 1, "woken"]
