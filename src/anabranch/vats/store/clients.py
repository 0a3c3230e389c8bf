"""The processes that have attached to a store, and what its owner tells them through it.

An attached client has lanes of its own, which outlast the owner. They end only when vats move to
other hosts. The store then gets a new *layout*, and notes how far each old lane had come.
"""

import json
from typing import Any

from anabranch.vats.core.messages import Message
from anabranch.vats.store.database import Cursor
from anabranch.vats.store.rows import load
from anabranch.vats.store.timed_work import TimedWork

_ATTACHED = "(SELECT address FROM clients)"


class Clients(TimedWork):
    """A base of `Store`."""

    def setting(self, name: str) -> Any:
        """Give None if it was never set."""
        rows = self._query("SELECT value FROM settings WHERE name = ?", name)
        return json.loads(rows[0][0]) if rows else None

    def set_setting(self, name: str, value: object) -> None:
        with self.database.transaction() as sql:
            _set(sql, name, value)

    def remove_setting(self, name: str) -> None:
        with self.database.transaction() as sql:
            sql.execute("DELETE FROM settings WHERE name = ?", (name,))

    def layout(self) -> int:
        return self.setting("layout") or 0

    def owner_epoch(self) -> int:
        return int(self._query("SELECT owner FROM cluster")[0][0])

    def add_client(self, digest: str, epoch: int | None = None) -> int:
        """`digest` is that of the secret by which the owner will know it. Give its epoch."""
        with self.database.transaction() as sql:
            epoch = epoch or self._next_epoch(sql)
            sql.execute("INSERT INTO clients VALUES (?, ?)", (-epoch, digest))
        return epoch

    def remove_client(self, address: int) -> None:
        """Each host deletes its lanes when it notices."""
        with self.database.transaction() as sql:
            sql.execute("DELETE FROM clients WHERE address = ?", (address,))
            sql.execute("DELETE FROM moved_lanes WHERE client = ?", (address,))

    def clients(self) -> set[int]:
        return {address for (address,) in self._query("SELECT address FROM clients")}

    def client_digest(self, address: int) -> str | None:
        rows = self._query("SELECT digest FROM clients WHERE address = ?", address)
        return rows[0][0] if rows else None

    def moved_lanes(self, client: int, layout: int) -> dict[int, int]:
        """Give how many of the client's messages each host had committed when that layout ended."""
        return dict(
            self._query(
                "SELECT host, received FROM moved_lanes WHERE client = ? AND layout = ?",
                *(client, layout),
            )
        )

    def _next_epoch(self, sql: Cursor) -> int:
        sql.execute("UPDATE cluster SET epoch = epoch + 1")
        return int(self._query("SELECT epoch FROM cluster")[0][0])

    def _drop_lanes_of_former_clients(self, sql: Cursor) -> None:
        for table in ("lanes", "batches"):
            sql.execute(f"DELETE FROM {table} WHERE peer < 0 AND peer NOT IN {_ATTACHED}")

    def _end_layout(self, sql: Cursor) -> list[Message]:
        """Give the messages that clients may not have got. Getting one twice does no harm."""
        layout = self.layout()
        rows = self._query(f"SELECT peer, host, received FROM lanes WHERE peer IN {_ATTACHED}")
        sql.executemany(
            "INSERT INTO moved_lanes VALUES (?, ?, ?, ?)",
            [(client, layout, host, received) for client, host, received in rows],
        )
        _set(sql, "layout", layout + 1)
        batches = self._query("SELECT data FROM batches WHERE peer < 0 ORDER BY host, peer, last")
        return [message for (data,) in batches for message in load(data, "a batch of messages")]


def _set(sql: Cursor, name: str, value: object) -> None:
    sql.execute(
        "INSERT INTO settings VALUES (?, ?) "
        "ON CONFLICT (name) DO UPDATE SET value = excluded.value",
        (name, json.dumps(value)),
    )
