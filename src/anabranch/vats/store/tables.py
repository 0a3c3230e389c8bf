"""Read and write the protocol's records, in SQL that any `Database` can run."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import StoreError, StoreInUseError
from anabranch.base.sizes import MB
from anabranch.vats.core.messages import SLOTS, Message, Placement, describe_vat, host_name
from anabranch.vats.core.records import (
    OWN_DEATH,
    Commit,
    Hold,
    MessageBatch,
    OnceRow,
    VatRow,
)
from anabranch.vats.store.clients import Clients
from anabranch.vats.store.database import Cursor, seal, unseal
from anabranch.vats.store.errors import write_errors
from anabranch.vats.store.pages import delete_unowned_pages, read_pages, write_pages
from anabranch.vats.store.rows import as_text, dump, load, replace_row
from anabranch.vats.store.timed_work import resume_methods, write_timed_work

_OF_A_VAT = ("vats", "changes", "promises", "timers", "once", "methods", "errors", "skipped")
_ONCE_KEYS_AT_A_TIME = 50_000
_LOG_BYTES_AT_A_TIME = 4 * MB


class Replaced(Exception):
    """The host's epoch is over: another has taken its place, and it must end."""


class Store(Clients):
    """Implements `Reader`. A host touches only its own rows, and those of vats that it spawns."""

    # The owner

    def begin_run(self, placement: Placement) -> int:
        """End every host's epoch, and forget the last owner's client. Give the new one's epoch."""
        self.database.evict("host-")
        with self.database.transaction() as sql:
            sql.execute("UPDATE hosts SET epoch = 0")
            sql.execute("UPDATE cluster SET owner = ?", (epoch := self._next_epoch(sql),))
            self._restart(sql, placement, always_move=False)
        return epoch

    def halt(self, client: int) -> dict[int, tuple[int, list[MessageBatch]]]:
        """End every host's epoch. Give how many of the client's messages each has committed, and
        what it has for the client."""
        self.database.evict("host-")
        with self.database.transaction() as sql:
            sql.execute("UPDATE hosts SET epoch = 0")
            self._require_owner(client)
        progress = {}
        for host, received in self._query(
            "SELECT host, received FROM lanes WHERE peer = ?", client
        ):
            batches: list[MessageBatch] = []
            while more := self.batches(host, client, batches[-1].last if batches else 0, 1 << 26):
                batches += more
            progress[host] = received, batches
        return progress

    def rescale(self, client: int, placement: Placement) -> None:
        """After `halt`: start every lane afresh. It is safe to repeat."""
        with self.database.transaction() as sql:
            sql.execute("UPDATE hosts SET epoch = 0")
            self._require_owner(client)
            self._restart(sql, placement, always_move=True)

    def claim(self, host: int, client: int, blame: int) -> tuple[int, int, str]:
        """Start a host anew. Give its epoch, the blame for a death, and its attempts."""
        self._require_owner(client)
        self.database.evict(f"{host_name(host)} ")
        with self.database.transaction() as sql:
            sql.execute("UPDATE hosts SET epoch = 0 WHERE host = ?", (host,))  # waits for a commit
            epoch = self._next_epoch(sql)
            self._require_owner(client)
            [(died, attempts)] = self._query(
                "SELECT running, attempts FROM hosts WHERE host = ?", host
            )
            blame = blame if died else 0
            sql.execute(
                "UPDATE hosts SET epoch = ?, commits = 0, running = 1 WHERE host = ?", (epoch, host)
            )
            sql.execute(
                "UPDATE effects SET running = 0, blame = blame + ? WHERE host = ? AND running = 1",
                (blame, host),
            )
            sql.execute("DELETE FROM holds WHERE host = ?", (host,))
            if blame < OWN_DEATH:  # or two methods that each kill the host would take turns
                resume_methods(sql, host, 0)
        return epoch, blame, attempts

    def placement(self) -> Placement:
        return Placement(max(1, self._query("SELECT hosts FROM cluster")[0][0]))

    def refusals(self) -> int:
        """Give how many hosts have tried to commit after they were replaced."""
        return int(self._query("SELECT refused FROM cluster")[0][0])

    def named(self, name: str) -> tuple[int, str] | None:
        """Give the id and the class name of the vat of that name."""
        return next(iter(self._query("SELECT vat, class FROM vats WHERE name = ?", name)), None)

    def jobs(self) -> dict[str, int]:
        """Give each job's controller, by the job's name."""
        return self._deployed("anabranch:JobController")

    def services(self) -> dict[str, int]:
        return self._deployed("anabranch:ServiceController")

    def _deployed(self, class_name: str) -> dict[str, int]:
        rows = self._query(
            "SELECT name, vat FROM vats WHERE SUBSTR(name, 1, 4) IN ('job ', 'prog') "
            "AND class IN (?, ?) AND born = 1",
            *stored.spellings(class_name),
        )
        return {name.partition(" ")[2]: vat for name, vat in sorted(rows)}

    def keep_for_the_next_start(self, messages: list[Message]) -> None:
        """For whoever holds the lock of a stopped store."""
        placement = self.placement()
        with self.database.transaction() as sql:
            for message in messages:
                self._keep(sql, placement.peer_of(message[1]), [message])

    def hold(self, vat: int) -> Hold | None:
        row = _first(self._query("SELECT state, reason, cause FROM holds WHERE vat = ?", vat))
        return row and Hold(row[0], row[1], row[2] and unseal(row[2], "the cause of a pause"))

    def summary(self, vat: int) -> Any:
        row = _first(self._query("SELECT summary FROM vats WHERE vat = ?", vat))
        return row and row[0] and load(row[0], "a vat's summary")

    def holds(self) -> list[tuple[int, str]]:
        """Give each vat on hold, and its state."""
        return self._query("SELECT vat, state FROM holds")

    def is_moving(self, now: float) -> bool:
        """Is a message on its way to a vat, or an effect or a timer due?"""
        [(moving,)] = self._query(
            """SELECT EXISTS (SELECT 1 FROM lanes a WHERE peer >= 0 AND sent > COALESCE(
                    (SELECT received FROM lanes b WHERE b.host = a.peer AND b.peer = a.host), 0))
                OR EXISTS (SELECT 1 FROM held WHERE vat NOT IN (SELECT vat FROM holds))
                OR EXISTS (SELECT 1 FROM timers WHERE due <= ?)
                OR EXISTS (SELECT 1 FROM effects WHERE due <= ?)""",
            now,
            now,
        )
        return bool(moving)

    def in_flight(self) -> list[Message]:
        """Give the messages to vats that are committed but not yet received, each lane in order."""
        rows = self._query(
            """SELECT a.first, COALESCE(b.received, 0), a.data FROM batches a
                LEFT JOIN lanes b ON b.host = a.peer AND b.peer = a.host
                WHERE a.peer >= 0 AND a.last > COALESCE(b.received, 0)
                ORDER BY a.host, a.peer, a.last"""
        )
        return [
            message
            for first, received, data in rows
            for message in load(data, "a batch of messages")[max(0, received + 1 - first) :]
        ]

    def _require_owner(self, client: int) -> None:
        if self.owner_epoch() != -client:
            raise StoreInUseError(
                "Another program has opened the store while this one was cut off from it, and "
                "owns it now."
            )

    def _restart(self, sql: Cursor, placement: Placement, always_move: bool) -> None:
        self._drop_lanes_of_former_clients(sql)
        sql.execute("DELETE FROM holds")
        if always_move or self._query("SELECT hosts FROM cluster") != [(placement.hosts,)]:
            self._move_vats(sql, placement)

    def _move_vats(self, sql: Cursor, placement: Placement) -> None:
        """Messages in flight become kept ones, which their new hosts run before any others."""
        self._keep(sql, 0, [*self.in_flight(), *self._end_layout(sql)])
        for table in ("held", "timers"):
            sql.execute(f"UPDATE {table} SET host = ABS(vat) % ? % ?", (SLOTS, placement.hosts))
        sql.execute("UPDATE effects SET host = slot % ?", (placement.hosts,))
        for table in ("batches", "lanes", "hosts"):
            sql.execute(f"DELETE FROM {table}")
        sql.executemany(
            "INSERT INTO hosts VALUES (?, 0, 0, 0, '')", [(n,) for n in range(placement.hosts)]
        )
        sql.execute("UPDATE cluster SET hosts = ?", (placement.hosts,))

    # A host's writes

    def commit(self, commit: Commit) -> None:
        """Raises `Replaced`, or a `StoreError` after which the same commit may be tried again."""
        mine = (commit.host, commit.epoch, commit.number)
        if self.database.write(
            "UPDATE hosts SET commits = commits + 1, attempts = ?, running = ? "
            "WHERE host = ? AND epoch = ? AND commits + 1 = ?",
            (commit.attempts, int(not commit.last), *mine),
            functools.partial(self._write, commit),
        ):
            return
        if self._query("SELECT 1 FROM hosts WHERE host = ? AND epoch = ? AND commits = ?", *mine):
            return  # an earlier try has made it
        with contextlib.suppress(StoreError), self.database.transaction() as sql:
            sql.execute("UPDATE cluster SET refused = refused + 1")
        raise Replaced

    def tidy(self, *, idle: bool) -> bool:
        """Free some room that nothing uses. Say if there may be more. Any host may do it."""
        # A busy store would soon need a little free room again.
        least = MB if idle else 256 * MB
        return delete_unowned_pages(self.database) or self.database.shrink(least)

    def _write(self, commit: Commit, sql: Cursor) -> None:
        host = commit.host
        for lane in commit.lanes:
            sql.execute(
                "INSERT INTO lanes VALUES (?, ?, ?, ?) ON CONFLICT (host, peer) "
                "DO UPDATE SET sent = excluded.sent, received = excluded.received",
                (host, *lane),
            )
        for peer, last in commit.acknowledged:
            sql.execute(
                "DELETE FROM batches WHERE host = ? AND peer = ? AND last <= ?", (host, peer, last)
            )
        for peer, (first, last, data) in commit.batches:
            sql.execute(
                "INSERT INTO batches VALUES (?, ?, ?, ?, ?)", (host, peer, first, last, seal(data))
            )
        for peer in commit.former_clients:
            for table in ("lanes", "batches"):
                sql.execute(f"DELETE FROM {table} WHERE host = ? AND peer = ?", (host, peer))
        self._write_state(sql, commit)
        write_pages(sql, commit)
        self._write_waiting(sql, commit)
        if commit.errors or commit.recovered or commit.skipped:
            write_errors(sql, commit)
        if commit.destroyed:
            for table in _OF_A_VAT:
                sql.executemany(f"DELETE FROM {table} WHERE vat = ?", zip(commit.destroyed))

    def _write_state(self, sql: Cursor, commit: Commit) -> None:
        if commit.created:
            sql.executemany(
                "INSERT INTO vats VALUES (?, ?, ?, 0, 0, NULL, ?)",
                [(vat, r.name, r.class_name, seal(r.state)) for vat, r in commit.created.items()],
            )
        for vat, class_name, summary, state in commit.saved:
            sql.execute(
                "UPDATE vats SET class = ?, born = 1, summary = ?, state = ? WHERE vat = ?",
                (class_name, summary and seal(summary), seal(state), vat),
            )
        for vat, generation, number, data in commit.changes:
            sql.execute(
                "INSERT INTO changes VALUES (?, ?, ?, ?)", (vat, generation, number, seal(data))
            )
        for vat, generation in commit.compacted:
            sql.execute("UPDATE vats SET generation = ? WHERE vat = ?", (generation, vat))
        for row in commit.pruned:
            sql.execute("DELETE FROM changes WHERE vat = ? AND (generation, number) < (?, ?)", row)

    def _write_waiting(self, sql: Cursor, commit: Commit) -> None:
        host = commit.host
        for vat, number, pending, data in commit.promises:
            replace_row(sql, "promises", vat, number, data and (int(pending), seal(data)))
        write_timed_work(sql, commit)
        if commit.forget_once_before is not None:
            sql.execute(
                "DELETE FROM once WHERE (vat, key) IN "
                "(SELECT vat, key FROM once WHERE answered < ? LIMIT ?)",
                (commit.forget_once_before, _ONCE_KEYS_AT_A_TIME),
            )
        for (vat, key), once in commit.once.items():
            answered = once.at if once.outcome else None
            replace_row(sql, "once", vat, _short(key), (answered, dump(tuple(once))), "key")
        for vat, hold in commit.holds.items():
            sql.execute("DELETE FROM holds WHERE vat = ?", (vat,))
            if hold is not None:
                sql.execute(
                    "INSERT INTO holds VALUES (?, ?, ?, ?, ?)",
                    (vat, host, hold.state, as_text(hold.reason), hold.cause and seal(hold.cause)),
                )
        if commit.held:
            self._keep(sql, host, commit.held)
        if commit.released:
            sql.executemany("DELETE FROM held WHERE number = ?", zip(commit.released))

    def _keep(self, sql: Cursor, host: int, messages: list[Message]) -> None:
        rows = [(message[1], host, dump(message)) for message in messages]
        sql.executemany("INSERT INTO held (vat, host, data) VALUES (?, ?, ?)", rows)

    # A host's reads

    def lanes(self, host: int) -> list[tuple[int, int, int]]:
        return self._query("SELECT peer, sent, received FROM lanes WHERE host = ?", host)

    def batches(self, host: int, peer: int, after: int, size: int) -> list[MessageBatch]:
        later, until = "FROM batches WHERE host = ? AND peer = ? AND last > ?", after
        for until, length in self._query(  # noqa: B007
            f"SELECT last, LENGTH(data) {later} ORDER BY last LIMIT 1000", host, peer, after
        ):
            if (size := size - length) <= 0:
                break
        rows = self._query(
            f"SELECT first, last, data {later} AND last <= ? ORDER BY last",
            host,
            peer,
            after,
            until,
        )
        return [
            MessageBatch(first, last, unseal(data, "a batch of messages"))
            for first, last, data in rows
        ]

    def vat(self, vat: int) -> VatRow | None:
        rows = self._query(
            "SELECT name, class, born, state, generation, failed FROM vats "
            "LEFT JOIN errors USING (vat) WHERE vat = ?",
            vat,
        )
        for name, class_name, born, state, generation, failed in rows:
            state = unseal(state, "its state")
            return VatRow(name, class_name, bool(born), state, generation, bool(failed))
        return None

    def has_vat(self, vat: int) -> bool:
        return bool(self._query("SELECT 1 FROM vats WHERE vat = ?", vat))

    def describe(self, vat: int) -> str:
        row = _first(self._query("SELECT name, class FROM vats WHERE vat = ?", vat))
        return describe_vat(vat, *row or ())

    def changes(self, vat: int, generation: int) -> Iterator[tuple[int, int, bytes]]:
        later = (
            "SELECT generation, number, data FROM changes WHERE vat = ? "
            "AND (generation, number) > (?, ?) ORDER BY generation, number LIMIT ?"
        )
        after, count = (generation, -(1 << 62)), 16
        while True:
            rows = self._query(later, vat, *after, count)
            for own_generation, number, data in rows:
                yield own_generation, number, unseal(data, "its state")
            if len(rows) < count:
                return
            largest = max(len(row[2]) for row in rows)
            after, count = (
                rows[-1][:2],
                max(1, min(4 * count, 256, _LOG_BYTES_AT_A_TIME // largest)),
            )

    def pages(self, numbers: Sequence[int]) -> dict[int, bytes]:
        return read_pages(self.database, numbers)

    def promises(self, vat: int) -> list[tuple[int, bytes]]:
        rows = self._query("SELECT number, data FROM promises WHERE vat = ? ORDER BY number", vat)
        return [(number, unseal(data, "a promise")) for number, data in rows]

    def once(self, vat: int, key: str) -> OnceRow | None:
        row = _first(
            self._query("SELECT data FROM once WHERE vat = ? AND key = ?", vat, _short(key))
        )
        return row and OnceRow(*load(row[0], "a once key"))

    def has_once_before(self, time: float) -> bool:
        return bool(self._query("SELECT 1 FROM once WHERE answered < ? LIMIT 1", time))

    def held(self, host: int, after: int, count: int) -> list[tuple[int, Message]]:
        rows = self._query(
            "SELECT number, data FROM held WHERE host = ? AND number > ? ORDER BY number LIMIT ?",
            *(host, after, count),
        )
        return [(number, load(data, "a kept message")) for number, data in rows]


def _short(key: str) -> str:
    """An index takes no long keys."""
    return key if len(key) <= 200 else "#" + hashlib.sha256(key.encode()).hexdigest()


def _first(rows: list[Any]) -> Any:
    return rows[0] if rows else None
