"""Say all about one vat, job or service, and give its state."""

import contextlib
import itertools
import json
import pickle
import time
from collections.abc import Iterator
from typing import Any

from anabranch.base.errors import DamagedStoreError, StoreError, UsageError
from anabranch.base.failures import Failure
from anabranch.base.text import without_web_keys
from anabranch.base.usercode import is_ours
from anabranch.flows.status.report import read_jobs
from anabranch.operating.listing import Entry
from anabranch.operating.values import as_data, attributes_of, items_of
from anabranch.vats.core import messages as m
from anabranch.vats.core import stand_ins
from anabranch.vats.core.methods.frames import saved_variables
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.core.records import NEVER_DUE
from anabranch.vats.core.vat import Vat
from anabranch.vats.reading import VatReader
from anabranch.vats.scope import thread
from anabranch.vats.service_status import read_service
from anabranch.vats.store.database import unseal
from anabranch.vats.store.rows import load
from anabranch.vats.store.tables import Store

_LISTED = 20
_LARGEST_SHOWN = 32 << 20
"""Loading more than this many bytes would keep a page waiting."""
_PAGE_BYTES = 4000


def state_bytes(store: Store, vats: list[int]) -> int:
    """Give about how much of the store these vats take."""
    logged, pages = _sizes(store, vats)
    return logged + pages * _PAGE_BYTES


def _sizes(store: Store, vats: list[int]) -> tuple[int, int]:
    where = f"WHERE vat IN ({', '.join(map(str, vats or [0]))})"
    [(state, changes, pages)] = store.database.query(
        f"SELECT (SELECT SUM(LENGTH(state)) FROM vats {where}), "
        f"(SELECT SUM(LENGTH(data)) FROM changes {where}), "
        f"(SELECT SUM(last - first + 1) FROM segments {where})"
    )
    return int((state or 0) + (changes or 0)), int(pages or 0)


@contextlib.contextmanager
def _loaded(store: Store, home: str, vat: int) -> Iterator[Vat | None]:
    wanted = stand_ins.are_wanted.set(True)
    try:
        with VatReader(store, f"a look at {home}").load(vat) as loaded:
            yield loaded
    except Undo as error:
        kind = DamagedStoreError if "damaged" in str(error) else StoreError
        raise kind(f"The state of {store.describe(vat)} cannot be read: {error}") from None
    finally:
        stand_ins.are_wanted.reset(wanted)


def details_of(
    store: Store, home: str, entry: Entry, members: list[int] | None, is_running: bool
) -> dict[str, Any]:
    """`members` are the vats of a job or a service."""
    details = entry.to_dict() | {"bytes": state_bytes(store, members or [entry.vat])}
    if members is None:
        return details | _of_vat(store, home, entry.vat, is_running)
    if entry.kind == "service":
        return details | {
            "service": read_service(store, str(entry.name), entry.vat, time.time()).to_dict()
        }
    job = next(job for job in read_jobs(store, is_running=is_running) if job.name == entry.name)
    errors = filter(None, (_cause_of_hold(store, vat) for vat in members))
    return details | {
        "job": job.to_dict(),
        "error": next(errors, None),
        "skipped": _skipped_by(store, entry.vat),
    }


def count_skipped(store: Store, job: int) -> int:
    return int(store.database.query("SELECT COUNT(*) FROM skipped WHERE vat = ?", job)[0][0])


def _skipped_by(store: Store, job: int) -> list[dict[str, Any]]:
    rows = store.database.query("SELECT at, entry FROM skipped WHERE vat = ? ORDER BY at", job)
    return [{"at": at} | json.loads(without_web_keys(entry)) for at, entry in rows]


def _of_vat(store: Store, home: str, vat: int, is_running: bool) -> dict[str, Any]:
    query, fields, variables = store.database.query, None, {}
    waiting = "SELECT number, name, label, place, since, trouble FROM methods WHERE vat = ?"
    methods = query(f"{waiting} ORDER BY number LIMIT {_LISTED}", vat)
    if _sizes(store, [vat])[0] <= _LARGEST_SHOWN:
        with _loaded(store, home, vat) as loaded:
            fields = as_data(attributes_of(loaded.root), short=True) if loaded else {}
            variables = {row[0]: _variables(store, vat, row[0]) for row in methods}
    effects = query(
        "SELECT name, running, started, due, failures, retries, error FROM effects WHERE vat = ? "
        f"ORDER BY error DESC, number LIMIT {_LISTED}",
        vat,
    )
    [(timers, due)] = query(
        "SELECT COUNT(*), MIN(due) FROM timers WHERE vat = ? AND due < ?", vat, NEVER_DUE
    )
    kept = query(f"SELECT data FROM held WHERE vat = ? ORDER BY number LIMIT {_LISTED}", vat)
    return {
        "fields": fields,
        "methods": [
            {"name": name, "awaits": label, "place": place, "since": since, "trouble": why or None}
            | {"variables": variables.get(number)}
            for number, name, label, place, since, why in methods
        ],
        "effects": [
            {"name": name, "running_since": started if running and is_running else None, "due": due}
            | {"failures": failures, "retries": retries, "error": without_web_keys(error) or None}
            for name, running, started, due, failures, retries, error in effects
        ],
        "timers": {"count": timers, "next": due},
        "messages": [m.describe(load(data, "a kept message")) for (data,) in kept],
        "error": _cause_of_hold(store, vat) or _last_error(store, vat),
    }


def _variables(store: Store, vat: int, number: int) -> Any:
    with contextlib.suppress(Exception):  # they are only an aid
        row = store.method(vat, number)
        found = saved_variables(row.frames) if row else {}
        shown = {
            name: x
            for name, x in found.items()
            if name != "self" and name.isidentifier() and name[0] != "_"
        }
        return as_data(shown, short=True)
    return None


def _cause_of_hold(store: Store, vat: int) -> dict[str, Any] | None:
    hold = store.hold(vat)
    if hold is None or hold.cause is None:
        return None
    failure = pickle.loads(hold.cause)
    return {
        "at": None,
        "method": None,
        "summary": without_web_keys(failure.summary),
        "traceback": _traceback(failure),
    }


def _last_error(store: Store, vat: int) -> dict[str, Any] | None:
    for at, method, summary, data in store.database.query(
        "SELECT at, method, summary, data FROM errors WHERE vat = ?", vat
    ):
        failure = unseal(data, "an error")
        lines = _traceback(pickle.loads(failure)) if failure else []
        return {
            "at": at,
            "method": method or None,
            "summary": without_web_keys(summary),
            "traceback": lines,
        }
    return None


def _traceback(failure: Failure) -> list[str]:
    lines = [*_traceback(failure.cause), "which led to:"] if failure.cause else []
    lines += [
        f"  {file}:{line} in {name}" for file, line, name in failure.frames if not is_ours(file)
    ]
    texts = itertools.chain(*(text.splitlines() for text in (failure.summary, *failure.notes)))
    return [*lines, *map(without_web_keys, texts)]


def records_of(
    store: Store, home: str, entry: Entry, members: list[int] | None, part: str | None
) -> Iterator[dict[str, Any]]:
    """`part` picks one field, or one step of a job."""
    word, seen = "step" if entry.kind == "job" and members else "field", set[str]()
    for vat in members[1:] if members else [entry.vat]:
        with _loaded(store, home, vat) as loaded:
            if loaded is None:
                continue
            parts = _parts_of(loaded.root, entry.kind if members else "")
            seen.update(parts)
            chosen = {name: value for name, value in parts.items() if part in (None, name)}
            records = _records(word, chosen, with_empty=members is None)
            while some := list(itertools.islice(records, 1000)):
                with _outside():
                    yield from some
    if part is not None and part not in seen:
        choices = ", ".join(sorted(seen)) or "none"
        raise UsageError(f"{entry.label} has no {word} {part!r} with state. It has: {choices}.")


@contextlib.contextmanager
def _outside() -> Iterator[None]:
    """The caller's own code must not run as a turn of the vat."""
    scope, thread.scope, wanted = thread.scope, None, stand_ins.are_wanted.set(False)
    try:
        yield
    finally:
        thread.scope = scope
        stand_ins.are_wanted.reset(wanted)


def _parts_of(root: Any, kind: str) -> dict[str, Any]:
    if kind == "service":
        return dict(vars(root)["_own"].fields)
    if kind == "job":
        return {} if getattr(root, "state", None) is None else {root.node: root.state}
    return attributes_of(root)


def _records(word: str, parts: dict[str, Any], *, with_empty: bool) -> Iterator[dict[str, Any]]:
    for name, value in parts.items():
        if (items := items_of(value)) is None or (with_empty and not len(value)):
            yield {word: name, "value": as_data(value, short=False)}
            continue
        for key, item in items:
            yield {
                word: name,
                "key": as_data(key, short=False),
                "value": as_data(item, short=False),
            }
