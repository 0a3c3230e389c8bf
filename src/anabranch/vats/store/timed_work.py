"""Read and write what waits for its time or its turn: timers, effects and `async def` methods."""

import math
from typing import Any

from anabranch.vats.core.messages import Message
from anabranch.vats.core.records import NEVER_DUE, Commit, Effect, MethodRow
from anabranch.vats.store.database import Cursor, Database, seal, unseal
from anabranch.vats.store.rows import as_text, dump, load, replace_row

_WRITE_METHOD = """INSERT INTO methods VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (vat, number)
    DO UPDATE SET name = excluded.name, label = excluded.label, place = excluded.place,
        since = excluded.since, trouble = excluded.trouble, data = excluded.data"""
_EFFECTS = """SELECT vat, number, key, name, data, due, retries, failures, running, blame, error,
    queue, slot, started, origin, trace FROM effects"""


def resume_methods(sql: Cursor, host: int, vat: int) -> None:
    """Have the methods on hold try again: those of one vat, or with 0 those of the host."""
    held = "UPDATE timers SET due = 0 WHERE host = ? AND due = ?"
    if vat:
        sql.execute(f"{held} AND vat = ?", (host, NEVER_DUE, vat))
    else:
        sql.execute(held, (host, NEVER_DUE))


def write_timed_work(sql: Cursor, commit: Commit) -> None:
    host = commit.host
    for vat in commit.resumed:
        resume_methods(sql, host, vat)
    for (vat, number), timer in commit.timers.items():
        replace_row(sql, "timers", vat, number, timer and (host, timer[0], dump(timer[1])))
    for (vat, number), effect in commit.effects.items():
        replace_row(sql, "effects", vat, number, effect and (host, *_columns_of(effect)))
    for rate in commit.rates.items():
        sql.execute(
            "INSERT INTO rates VALUES (?, ?) ON CONFLICT (queue) DO UPDATE SET due = excluded.due",
            rate,
        )
    for key, method in commit.methods.items():
        if method is None:
            sql.execute("DELETE FROM methods WHERE vat = ? AND number = ?", key)
        else:
            name, label, place, since, trouble, frames = method
            shown = name, as_text(label), as_text(place), since, trouble and as_text(trouble)
            sql.execute(_WRITE_METHOD, (*key, *shown, seal(frames)))
    for vat in commit.destroyed:
        sql.execute(
            "DELETE FROM effects WHERE vat = ? AND +host = ? AND +running = 0 AND error <> ''",
            (vat, host),
        )


def _effect_of(row: tuple[Any, ...]) -> Effect:
    return Effect._make((*row[:4], unseal(row[4], "an effect"), *row[5:]))


def _columns_of(effect: Effect) -> tuple[object, ...]:
    progress = effect.due, effect.retries, effect.failures, int(effect.running), effect.blame
    call, error = seal(effect.call), as_text(effect.error)
    return (
        effect.key,
        effect.name,
        *progress,
        error,
        call,
        effect.queue,
        effect.slot,
        effect.started,
        as_text(effect.origin),
        effect.trace,
    )


class TimedWork:
    """Implements part of `Reader`."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._query = database.query

    def timers(self, host: int, until: float, count: int) -> list[tuple[int, Message]]:
        rows = self._query(
            "SELECT number, data FROM timers WHERE host = ? AND due <= ? "
            "ORDER BY due, vat, number LIMIT ?",
            *(host, until, count),
        )
        return [(number, load(data, "a timer")) for number, data in rows]

    def timers_of(self, vat: int, count: int) -> list[Message]:
        rows = self._query("SELECT data FROM timers WHERE vat = ? LIMIT ?", vat, count)
        return [load(data, "a timer") for (data,) in rows]

    def next_timer(self, host: int) -> float:
        [(due,)] = self._query("SELECT MIN(due) FROM timers WHERE host = ?", host)
        return math.inf if due is None or due == NEVER_DUE else float(due)

    def effects(self, host: int, queue: str, count: int) -> list[Effect]:
        rows = self._query(
            f"{_EFFECTS} WHERE host = ? AND running = 0 AND queue = ? "
            "ORDER BY due, vat, number LIMIT ?",
            *(host, queue, count),
        )
        return list(map(_effect_of, rows))

    def effect(self, vat: int, number: int) -> Effect | None:
        rows = self._query(f"{_EFFECTS} WHERE vat = ? AND number = ?", vat, number)
        return _effect_of(rows[0]) if rows else None

    def effect_queues(self, host: int) -> dict[str, float]:
        return dict(
            self._query(
                "SELECT queue, MIN(due) FROM effects WHERE host = ? AND running = 0 "
                "GROUP BY queue ORDER BY queue",
                host,
            )
        )

    def next_start(self, queue: str) -> float:
        rows = self._query("SELECT due FROM rates WHERE queue = ?", queue)
        return float(rows[0][0]) if rows else 0.0

    def method(self, vat: int, number: int) -> MethodRow | None:
        for *shown, frames in self._query(
            "SELECT name, label, place, since, trouble, data FROM methods "
            "WHERE vat = ? AND number = ?",
            *(vat, number),
        ):
            return MethodRow._make((*shown, unseal(frames, "a waiting method")))
        return None

    def held_methods(self, hosts: int, count: int) -> list[tuple[int, str, str]]:
        """Give the vat, the name and the trouble of some methods on hold."""
        found: list[tuple[int, str, str]] = []
        for host in range(hosts):
            found += self._query(
                "SELECT m.vat, m.name, m.trouble FROM timers t JOIN methods m ON m.vat = t.vat "
                "AND m.number = t.number WHERE t.host = ? AND t.due = ? LIMIT ?",
                *(host, NEVER_DUE, count - len(found)),
            )
        return found
