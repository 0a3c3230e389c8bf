"""Find what is failing. Each query has an index, so healthy vats cost it no time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from anabranch.base.text import printable, without_web_keys
from anabranch.vats.store.tables import Store

HANGING_SECONDS = 30.0
"""An effect of the user's that has run for this long counts as hanging."""
FAILING = ("paused", "asleep", "failed", "retrying", "hanging")
"""A vat that has several kinds of trouble is listed under the first."""
_NUMBERS = re.compile(r"\b[0-9a-f]{8,}\b|(?<!\.py:)\b\d+")
_OUR_EFFECTS = ("fetch", "close_follower")
"""They wait for input, so they may run for any time."""


class Trouble(NamedTuple):
    state: str
    why: str


def shown(text: str) -> str:
    return printable(without_web_keys(text.replace("\n", " ")))


def troubles_in(store: Store, now: float, *, is_running: bool) -> dict[int, Trouble]:
    found: dict[int, Trouble] = {}
    for vat, state, why in _all(store, now, is_running):
        if vat not in found:
            found[vat] = Trouble(state, why)
    return found


def _all(store: Store, now: float, is_running: bool) -> Iterator[tuple[int, str, str]]:
    query = store.database.query
    yield from query("SELECT vat, state, reason FROM holds")
    for vat, name, why in query("SELECT vat, name, trouble FROM methods WHERE trouble <> ''"):
        yield vat, "asleep", f"{name}: {why}"
    for vat, method, why in query("SELECT vat, method, summary FROM errors WHERE failed = 1"):
        yield vat, "failed", f"{method}() ended with {why}" if method else f"nothing handled {why}"
    for vat, name, why in query("SELECT vat, name, error FROM effects WHERE error <> ''"):
        yield vat, "retrying", f"the effect {name} failed with {why}"
    for vat, name, _, _ in hanging_effects(store, now) if is_running else ():
        yield vat, "hanging", f"the effect {name} has not ended"


def hanging_effects(store: Store, now: float) -> list[tuple[int, str, int, int]]:
    """Give (vat, name, number, slot)."""
    running = (
        "SELECT vat, name, number, slot, origin FROM effects "
        "WHERE host = ? AND running = 1 AND started < ?"
    )
    hosts = range(store.placement().hosts)
    rows = [
        row for host in hosts for row in store.database.query(running, host, now - HANGING_SECONDS)
    ]
    return [
        row[:4] for row in rows if not (row[1] in _OUR_EFFECTS and row[4].endswith("(ReaderVat)"))
    ]


def error_group(why: str) -> str:
    """Errors that differ only in their numbers and ids are one group."""
    return _NUMBERS.sub("N", shown(why[:300]))
