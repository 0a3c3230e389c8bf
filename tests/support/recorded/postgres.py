"""A polled PostgreSQL table, and a sink that has written one batch and waits to write the next.

The server's rows are kept among the program's files, and put into a new server.
"""

import contextlib
import json
import os
from pathlib import Path
from unittest import mock

from data_servers import PASSWORD, Postgres

import anabranch as ab
from anabranch import engines, sinks
from recorded import PATIENCE, pause, wait_until

WAITING = ("promises", "changes")
ONLY_HALFWAY = True
TABLES = {
    "orders": "id int, item text",
    "copies": "id int, item text",
    "anabranch_batches": "writer text PRIMARY KEY, batch bigint NOT NULL, digest text NOT NULL",
}
ORDERS = [(n, f"item {n}") for n in range(12)]
SAVED = Path("server.json")


@contextlib.contextmanager
def surroundings():
    saved = json.loads(SAVED.read_text()) if SAVED.exists() else {"orders": [], "copies": []}
    with Postgres() as server, mock.patch.dict(os.environ, POSTGRES_URL=server.url):
        for table, rows in saved.items():
            run(f"CREATE TABLE {table} ({TABLES[table]})")
            insert(table, rows)
        yield


def run(statement, values=None):
    import psycopg

    with psycopg.connect(os.environ["POSTGRES_URL"], autocommit=True) as connection:
        cursor = connection.execute(statement, values)
        return cursor.fetchall() if cursor.description else None


def insert(table, rows):
    for row in rows:
        run(f"INSERT INTO {table} VALUES ({', '.join(['%s'] * len(row))})", row)


def copies():
    return run("SELECT * FROM copies ORDER BY id")


def start(cluster, password=PASSWORD):
    url = os.environ["POSTGRES_URL"]
    orders = ab.read_postgres(url, "orders", by="id", follow=True, every=0.02)
    sink = sinks.postgres(url.replace(PASSWORD, password), "copies")
    return orders.with_engine(engines.Live(cluster=cluster)).start(sink)


def begin(cluster):
    insert("orders", ORDERS[:4])
    job = start(cluster)
    wait_until(cluster, lambda: len(copies()) == 4)
    job.stop(PATIENCE)
    job = start(cluster, "wrong")
    insert("orders", ORDERS[4:6])
    wait_until(cluster, lambda: job.status().state == "waiting")
    pause(cluster, 0.5)
    SAVED.write_text(json.dumps({table: run(f"SELECT * FROM {table}") for table in TABLES}))
    ab.wait(cluster.maker.hosts())  # a commit, which has that file


def finish(cluster):
    insert("orders", ORDERS[6:])
    job = start(cluster)
    wait_until(cluster, lambda: len(copies()) >= len(ORDERS))
    job.stop(PATIENCE)
    assert copies() == ORDERS
