"""Say what is waiting in a store, and why. It reads the tables alone, so it needs no user code."""

import contextlib
import dataclasses
import datetime
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from anabranch.base.text import counted, printable, without_web_keys
from anabranch.vats.core.messages import describe_vat, host_name
from anabranch.vats.core.records import NEVER_DUE
from anabranch.vats.service_status import ServiceStatus, read_service
from anabranch.vats.store.place import place_of
from anabranch.vats.store.tables import Store

_LISTED = 50
"""The most items that are listed for each kind of waiting."""


@dataclass(frozen=True)
class HostInfo:
    name: str
    pid: int | None
    """None while it is not running."""
    machine: str
    labels: dict[str, str] = dataclasses.field(default_factory=dict)
    restarts: int = 0
    trouble: str | None = None


@dataclass(frozen=True)
class Waiting:
    vat: str
    name: str | None
    host: str
    state: str
    """paused, asleep, queued, await, effect, timer or promise."""
    count: int
    why: str


@dataclass(frozen=True)
class Status:
    store: str
    running: bool
    owner: int | None
    """The process that has the store open."""
    hosts: list[HostInfo]
    vats: int
    held_vats: int
    messages: int
    timers: int
    effects: int
    promises: int
    waiting: list[Waiting]
    methods: int = 0
    """How many `async def` methods wait."""
    services: Sequence[ServiceStatus] = ()

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        lines = [
            f"{self.store}: " + (f"running, in process {self.owner}" if self.running else "stopped")
        ]
        for host in self.hosts:
            where = f" on {host.machine}" * (len({host.machine for host in self.hosts}) > 1)
            state = f"process {host.pid}{where}" if host.pid else "down"
            trouble = f": {host.trouble}" if host.trouble else ""
            lines.append(f"  {host.name}: {state}, {counted(host.restarts, 'restart')}{trouble}")
        counts = {"message": self.messages, "method": self.methods, "timer": self.timers}
        counts |= {"effect": self.effects, "promise": self.promises}
        waiting = ", ".join(counted(n, what) for what, n in counts.items() if n) or "nothing"
        held = f", {self.held_vats:,} on hold" if self.held_vats else ""
        lines.append(f"{counted(self.vats, 'vat')}{held}. Waiting: {waiting}.")
        lines += [f"  {item.vat} on {item.host}: {item.why}" for item in self.waiting]
        lines = [printable(line.replace("\n", " ")) for line in lines]
        return without_web_keys("\n".join([*lines, *map(str, self.services)]))


def status_of(store: str) -> Status:
    """Look at a store from outside its owner."""
    place = place_of(store)
    with contextlib.closing(place.open()) as database:
        return read_status(Store(database), place.home, place.owner_info())


def read_status(
    store: Store, home: str, info: dict[str, Any] | None, now: float | None = None
) -> Status:
    """`info` is what the owner says of itself and its hosts, or None if there is no owner."""
    query = store.database.query
    with store.database.snapshot():
        now = time.time() if now is None else now
        survey = _Survey(store, info is not None, now)
        services = [read_service(store, *found, now) for found in store.services().items()]
        has_methods = store.database.format > 1
        waiting = [*survey.holds(), *(survey.methods() if has_methods else ()), *survey.queues()]
        waiting += [*survey.effects(), *survey.timers(), *survey.promises()]
        methods = query("SELECT COUNT(*) FROM methods")[0][0] if has_methods else 0
        tables = ["vats", "holds", f"timers WHERE due < {NEVER_DUE}", "effects"]
        tables += ["promises WHERE pending = 1"]
        vats, holds, *others = (query(f"SELECT COUNT(*) FROM {table}")[0][0] for table in tables)
    hosts = [HostInfo(**host) for host in (info or {}).get("hosts", ())]
    owner, messages = (info or {}).get("pid"), survey.messages.total()
    return Status(
        home,
        info is not None,
        owner,
        hosts,
        vats,
        holds,
        messages,
        *others,
        waiting,
        methods,
        services,
    )  # type: ignore[call-arg]


class _Survey:
    def __init__(self, store: Store, running: bool, now: float) -> None:
        self._query, self._running, self._now = store.database.query, running, now
        self._store, self._placement = store, store.placement()
        self.messages = Counter(message[1] for message in store.in_flight())
        self.messages.update(dict(self._query("SELECT vat, COUNT(*) FROM held GROUP BY vat")))
        self._held = {vat for (vat,) in self._query("SELECT vat FROM holds")}

    def holds(self) -> list[Waiting]:
        rows = self._query("SELECT vat, state, reason FROM holds ORDER BY vat LIMIT ?", _LISTED)
        return [
            self._item(vat, state, n, f"{state}, with {counted(n, 'message')} kept: {reason}")
            for vat, state, reason in rows
            for n in [self.messages[vat]]
        ]

    def methods(self) -> list[Waiting]:
        """Those on hold, and then those that have waited longest."""
        held = self._store.held_methods(self._placement.hosts, _LISTED)
        found = [
            self._item(vat, "asleep", 1, f"{name} is asleep: {why}") for vat, name, why in held
        ]
        for vat, name, label, place, since in self._query(
            "SELECT vat, name, label, place, since FROM methods WHERE trouble = '' "
            "ORDER BY since, vat, number LIMIT ?",
            _LISTED,
        ):
            time = datetime.datetime.fromtimestamp(since, datetime.UTC)
            why = f"{name} awaits {label} at {place}, since {time:%Y-%m-%d %H:%M:%S} UTC"
            found.append(self._item(vat, "await", 1, why))
        return found

    def queues(self) -> list[Waiting]:
        why = "its host has yet to run them" if self._running else "the cluster is stopped"
        queues = [(vat, n) for vat, n in self.messages.most_common() if vat not in self._held]
        return [
            self._item(vat, "queued", n, f"{counted(n, 'message')} queued: {why}")
            for vat, n in queues[:_LISTED]
        ]

    def effects(self) -> list[Waiting]:
        found = []
        for vat, name, running, error, due, n in self._query(
            "SELECT vat, name, running, MAX(error), MIN(due), COUNT(*) FROM effects "
            "GROUP BY vat, name, running ORDER BY MAX(error) DESC, MIN(due) LIMIT ?",
            _LISTED,
        ):
            state = "running" if running and self._running else self._when(due)
            why = f"{counted(n, 'effect')} of {name}, {state}" + (
                error and f"; it failed with {error}"
            )
            found.append(self._item(vat, "effect", n, why))
        return found

    def timers(self) -> list[Waiting]:
        rows = self._query(
            "SELECT vat, COUNT(*), MIN(due) FROM timers WHERE due < ? GROUP BY vat "
            "ORDER BY 3 LIMIT ?",
            *(NEVER_DUE, _LISTED),
        )
        return [
            self._item(vat, "timer", n, f"{counted(n, 'timer')}, the first {self._when(due)}")
            for vat, n, due in rows
        ]

    def promises(self) -> list[Waiting]:
        rows = self._query(
            "SELECT vat, COUNT(*) FROM promises WHERE pending = 1 GROUP BY vat "
            "ORDER BY 2 DESC LIMIT ?",
            _LISTED,
        )
        why = "waiting for an answer, an effect, a timer or a resolver"
        return [self._item(vat, "promise", n, f"{counted(n, 'promise')} {why}") for vat, n in rows]

    def _item(self, vat: int, state: str, count: int, why: str) -> Waiting:
        rows = self._query("SELECT name, class FROM vats WHERE vat = ?", vat)
        name, class_name = rows[0] if rows else (None, None)
        host = host_name(self._placement.peer_of(vat))
        return Waiting(describe_vat(vat, name, class_name), name, host, state, count, why)

    def _when(self, due: float) -> str:
        if due <= self._now:
            return "due now" if self._running else "due, but the cluster is stopped"
        return f"due in {datetime.timedelta(seconds=round(min(due - self._now, 1e12)))}"
