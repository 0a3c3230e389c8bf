"""The checkout example, through real kills and an edit of its method."""

import contextlib
import inspect
import os
import signal
import sqlite3
from collections import Counter

import psutil
import pytest
from servers import eventually

from anabranch.examples import checkout

SCRIPT = inspect.getsource(checkout) + "\nmain('shop', orders=1000, patience=4)\n"
EDITED = SCRIPT.replace(
    "            await ab.effect(ship, self.number, item)\n",
    "            self.paid = amount\n"
    "            await ab.step('packing', ab.sleep(0.1))\n"
    "            await ab.effect(ship, self.number, item=item)\n",
).replace('return "refunded"', 'return "paid back"')


def ledger(folder):
    with contextlib.closing(sqlite3.connect(folder / "shop/service.sqlite")) as database:
        return database.execute("SELECT number, action FROM ledger").fetchall()


def has_done(folder, count):
    with contextlib.suppress(sqlite3.Error):
        return len(ledger(folder)) >= count


def test_the_order_method_is_short():
    assert len(inspect.getsourcelines(checkout.Order.place)[0]) <= 25


@pytest.mark.slow
def test_each_order_is_charged_once_and_then_shipped_or_refunded_once(scripts):
    for run, count in enumerate((50, 250, 500, 800, 1100, 1400)):
        process = scripts.start(SCRIPT if run < 3 else EDITED)
        eventually(lambda count=count: has_done(scripts.folder, count), 120)
        for child in psutil.Process(process.pid).children()[: 3 * (run % 2)]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(child.pid, signal.SIGKILL)
        eventually(lambda count=count: has_done(scripts.folder, count + 60), 120)
        process.kill()
        process.wait()
    assert "paid back" in scripts.run(EDITED)
    expected = Counter()
    for number in (n for n in range(1000) if n % 50 != 2):
        is_refunded = number % 10 == 0 or number % 20 == 1
        expected.update([(number, "charge"), (number, "refund" if is_refunded else "ship")])
    assert Counter(ledger(scripts.folder)) == expected
