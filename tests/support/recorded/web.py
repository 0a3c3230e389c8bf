"""A cluster that calls its own web-key, so that one store has both ends of a channel."""

import contextlib
import fcntl
import socket

from servers import unavailable

import anabranch as ab
from recorded import in_second_half, pause, post, wait, wait_until

WAITING = ("promises", "changes", "timers")
SIMULATED = False
PORT = 23817
"""It is in the stored web-keys."""


@contextlib.contextmanager
def surroundings():
    """Take turns at the port with other runs of the tests, and never call a stranger on it."""
    with open("/tmp/anabranch-recorded-port.lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            socket.create_server(("127.0.0.1", PORT)).close()
        except OSError:
            unavailable(f"another program has port {PORT}")
        yield


class OutOfStock(Exception):
    pass


class Shop:
    def __init__(self):
        self.orders = []
        self.opening, self.opener = ab.promise()

    def order(self, number):
        self.orders.append(number)
        return ab.when(ab.gather([len(self.orders), self.opening]), min)

    def fail(self):
        raise OutOfStock("tea")

    def open(self):
        self.opener.resolve(1000)

    def all(self):
        return self.orders


class Customer:
    def __init__(self, shop):
        self.shop = shop
        self.answers = [shop.order(1), ab.once("two", shop).order(2), shop.order(3)]
        self.failures = [ab.when(call, None, self._keep) for call in (shop.fail(), shop.missing())]
        self.errors = []

    def _keep(self, error):
        self.errors.append(error)
        return getattr(error, "type", type(error).__name__)

    def results(self):
        later = [ab.once("two", self.shop).order(2), ab.once("four", self.shop).order(4)]
        return ab.gather([*self.answers, *later, *self.failures])


def start(cluster):
    server = ab.serve(cluster, port=PORT)
    shop = cluster.spawn(Shop, name="shop")
    key = server.webkey(shop, name="shop")
    server.webhook(shop, "order", name="hook", once="X-Delivery")
    if not in_second_half():
        assert wait(ab.connect(key).all()) == []
    return shop, key, cluster.spawn(Customer, ab.connect(key), name="customer")


def begin(cluster):
    shop, _, _ = start(cluster)
    wait_until(cluster, lambda: len(wait(shop.all())) == 3)
    pause(cluster, 0.5)


def finish(cluster):
    shop, key, customer = start(cluster)
    shop.open()
    assert wait(customer.results()) == [1, 2, 3, 2, 4, "OutOfStock", "UnknownMethodError"]
    assert post(key, "all") == [1, 2, 3, 4]
