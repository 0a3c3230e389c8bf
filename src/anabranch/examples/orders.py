"""Copy PostgreSQL's orders into a Delta table that is partitioned by day, and keep a live total."""

import contextlib
import datetime
import random
import tempfile
import time
from decimal import Decimal
from typing import Annotated, Any

import typer

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch.base.extras import import_extra
from anabranch.examples.private_postgres import private_postgres

TABLE = """
    CREATE TABLE orders (id int PRIMARY KEY, day date NOT NULL, amount numeric(12, 2) NOT NULL);
    ALTER TABLE orders REPLICA IDENTITY FULL"""
"""With that identity, an update or a delete has the old amount too."""


def difference(change: ab.Change[dict[str, Any]]) -> Decimal:
    if change.op == "truncate":
        raise ValueError("A truncate does not say which amounts it has removed.")
    before, after = (row["amount"] if row else Decimal(0) for row in (change.before, change.after))
    return Decimal(after - before)


def start(url: str, folder: str) -> Any:
    changes = ab.read_postgres_changes(url, ["orders"])
    changes = changes.with_engine(engines.Live(f"{folder}/state", "orders"))
    changes = changes.tee(
        sinks.delta(f"{folder}/orders", key="id", partition_by="day"), name="lake"
    )
    totals = changes.running(lambda change: "total", c.sum(difference), name="totals")
    return totals.start(sinks.function(lambda pair: print(f"live total: {pair[1]}", flush=True)))


def run_shop(database: Any, count: int) -> None:
    """Place orders, and change or cancel some."""
    luck = random.Random(1)
    for id in range(count):
        day = datetime.date(2026, 1, 1) + datetime.timedelta(id * 3 // count)
        amount, earlier = Decimal(luck.randrange(100, 10_000)) / 100, luck.randrange(id + 1)
        database.execute("INSERT INTO orders VALUES (%s, %s, %s)", [id, day, amount])
        if id % 5 == 0:
            database.execute("UPDATE orders SET amount = amount + 1 WHERE id = %s", [earlier])
        elif id % 11 == 0:
            database.execute("DELETE FROM orders WHERE id = %s", [earlier])
        time.sleep(3 / count)


def demonstrate(url: str, folder: str, count: int) -> None:
    with import_extra("psycopg", "postgres").connect(url, autocommit=True) as database:
        database.execute(TABLE)
        with start(url, folder) as job:
            run_shop(database, count)
            rows, total = database.execute("SELECT count(*), sum(amount) FROM orders").fetchone()
            has_caught_up = False
            while not has_caught_up:
                has_caught_up = ab.wait(job.state("totals").get("total")) == total
                with contextlib.suppress(ab.TimedOutError):
                    job.wait(1.2)  # a total is printed once a second. This raises if it pauses.
            job.stop()
    lake = ab.read_delta(f"{folder}/orders")
    in_lake = lake.collect(c.all_of(c.count(), c.sum(lambda order: order["amount"])))
    print(f"PostgreSQL: {rows} orders, worth {total}")
    print(f"Delta Lake: {in_lake[0]} orders, worth {in_lake[1]}")


def main(
    postgres: Annotated[
        str | None, typer.Option(help="Follow the table `orders` of this database until stopped.")
    ] = None,
    folder: Annotated[
        str, typer.Option(help="With --postgres: for the table and the state.")
    ] = "lake",
    orders: int = 1000,
) -> None:
    """Copy PostgreSQL's orders to Delta Lake with a live total, by default on a private server."""
    if postgres is not None:
        start(postgres, folder).wait()
        return
    with private_postgres() as url, tempfile.TemporaryDirectory() as temporary:
        demonstrate(url, temporary, orders)
