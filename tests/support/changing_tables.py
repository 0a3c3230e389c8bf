"""Change a PostgreSQL table at random, and apply captured changes to a plain dict."""

import contextlib
import json
import threading

import psycopg

COLUMNS = (
    "id int PRIMARY KEY, day text NOT NULL, amount numeric(12, 2), details jsonb, "
    "at timestamptz, big text"
)


def make_table(server, name=None, rows=0):
    name = name or server.table(COLUMNS)
    server.run(f"ALTER TABLE {name} ALTER big SET STORAGE EXTERNAL")
    server.run(
        f"INSERT INTO {name} SELECT n, 'd' || n % 3, n, NULL, now(), "
        f"CASE WHEN n % 10 = 0 THEN repeat('x', 3000) END FROM generate_series(1, {rows}) n"
    )
    return name


def random_statement(luck, table, keys):
    key, other = luck.randrange(keys), luck.randrange(keys)
    details = json.dumps(luck.choice([None, "text", [1, 2.5], {"a": key}]))
    big = luck.choice([None, "tab\t\\N\n", luck.randbytes(2000).hex()])
    insert = f"INSERT INTO {table} VALUES (%s, %s, %s, %s, now(), %s) ON CONFLICT DO NOTHING"
    free = f"NOT EXISTS (SELECT FROM {table} WHERE id = %s)"
    options = [
        *[(insert, [key, f"d{other % 3}", other / 4, details, big])] * 3,
        (f"UPDATE {table} SET amount = amount + 1 WHERE id BETWEEN %s AND %s", [key, key + 20]),
        (f"UPDATE {table} SET big = %s, day = %s WHERE id = %s", [big, f"d{other % 3}", key]),
        (f"UPDATE {table} SET id = %s WHERE id = %s AND {free}", [other, key, other]),
        (f"DELETE FROM {table} WHERE id = %s", [key]),
    ]
    return luck.choice(options)


def random_transaction(connection, luck, table, keys):
    with connection.transaction(force_rollback=luck.random() < 0.1):
        for _ in range(luck.randint(1, 5)):
            connection.execute(*random_statement(luck, table, keys))


@contextlib.contextmanager
def being_changed(server, luck, table, keys):
    """It goes on when the server is back."""
    stop = threading.Event()

    def change():
        while not stop.wait(0.05):
            with (
                contextlib.suppress(psycopg.OperationalError),
                server.connect(autocommit=True) as c,
            ):
                while not stop.wait(0.005):
                    random_transaction(c, luck, table, keys)

    (thread := threading.Thread(target=change)).start()
    try:
        yield
        assert thread.is_alive()
    finally:
        stop.set()
        thread.join()


def apply(state, changes, key="id"):
    """A gap or an overlap fails here: each change must fit the rows as they are."""
    for change in changes:
        rows = state.setdefault(change.table, {})
        if change.op == "truncate":
            rows.clear()
            continue
        old = {} if change.op == "insert" else rows.pop((change.before or change.after)[key])
        if change.op != "delete":
            assert change.after[key] not in rows and change.key == (change.after[key],)
            rows[change.after[key]] = old | change.after
    return state
