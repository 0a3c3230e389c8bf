"""List a store's vats, jobs and services. The vats inside a job or a service count as that."""

import dataclasses
import fnmatch
import functools
import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import UsageError
from anabranch.flows.status.report import read_jobs, vats_of_job
from anabranch.operating.troubles import FAILING, Trouble, error_group, shown, troubles_in
from anabranch.vats.service_status import read_service
from anabranch.vats.store.tables import Store

STATES = (*FAILING, "waiting", "idle", "running", "stopped", "finished")
_PAGE = 500
_IN_PLAIN_WORDS = {"Gateway": "web-keys", "RevocableProxy": "revocable reference"}
_INSIDE = ("flows.", "programs.", "engines.")


@dataclass(frozen=True)
class Entry:
    id: str
    name: str | None
    kind: str
    """The name of its class, or "job" or "service"."""
    state: str
    why: str

    @property
    def vat(self) -> int:
        return int(self.id, 16)

    @property
    def label(self) -> str:
        return shown(self.id if self.name is None else self.name)

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


@dataclass(frozen=True)
class Filter:
    name: str | None = None
    """A name, a pattern with `*` and `?`, or an id."""
    kind: str | None = None
    state: str | None = None
    failing: bool = False
    error: str | None = None
    """Text that `why` must have."""

    def __post_init__(self) -> None:
        if self.state not in (None, *STATES):
            raise UsageError(
                f"There is no state {self.state!r}. The states are: {', '.join(STATES)}."
            )

    @property
    def is_one_name(self) -> bool:
        return self.name is not None and not re.search(r"[*?]", self.name)

    @property
    def needs_trouble(self) -> bool:
        return self.failing or self.state in FAILING or self.error is not None

    def takes_vat(self, id: str, name: str | None, kind: str) -> bool:
        if self.kind not in (None, kind):
            return False
        if self.name is None or self.name in (id, name):
            return True
        return name is not None and fnmatch.fnmatchcase(name, self.name.replace("[", "[[]"))

    def takes_state(self, state: str, why: str) -> bool:
        if self.state not in (None, state) or (self.needs_trouble and state not in FAILING):
            return False
        return self.error is None or self.error in why or self.error == error_group(why)


@functools.lru_cache(maxsize=1000)
def kind_of(class_name: str) -> str | None:
    """Give None for a part of a job or of a service."""
    for name, row in stored.names.items():
        if class_name in stored.spellings(name):
            if row.path.removeprefix("anabranch.").startswith(_INSIDE):
                return None
            class_name = name
    plain = class_name.partition(":")[2]
    return _IN_PLAIN_WORDS.get(plain, plain) if class_name.startswith(stored.PREFIX) else plain


class Listing:
    """Of one moment, more or less."""

    def __init__(self, store: Store, *, is_running: bool, now: float | None = None) -> None:
        self._store, self._query, self._is_running = store, store.database.query, is_running
        self._now = time.time() if now is None else now
        self.troubles = troubles_in(store, self._now, is_running=is_running)
        self.members: dict[int, list[int]] = {}
        """For the controller of each job and service: all its vats."""
        self.deployed = list(self._deployed())

    def entries(self, wanted: Filter) -> Iterator[Entry]:
        """Jobs and services come first, and then vats in the order in which they were made."""
        for entry in self.deployed:
            is_named = wanted.name == f"{entry.kind} {entry.name}"
            is_taken = is_named or wanted.takes_vat(entry.id, entry.name, entry.kind)
            if is_taken and wanted.takes_state(entry.state, entry.why):
                yield entry
        if wanted.state in ("running", "stopped", "finished"):
            return
        for rows in self._pages(wanted):
            kinds = ((vat, name, kind_of(class_name)) for vat, name, class_name in rows)
            taken = [x for x in kinds if x[2] and wanted.takes_vat(f"{x[0]:x}", x[1], x[2])]
            waits = self._waits([vat for vat, _, _ in taken if vat not in self.troubles])
            for vat, name, kind in taken:
                state, why = self.troubles.get(vat) or waits.get(vat) or ("idle", "")
                if wanted.takes_state(state, why):
                    yield Entry(f"{vat:x}", name, str(kind), state, shown(why))

    def count_failing(self) -> int:
        return len(self.troubles) + sum(entry.state in FAILING for entry in self.deployed)

    def _deployed(self) -> Iterator[Entry]:
        store, jobs = self._store, self._store.jobs()
        for job in read_jobs(store, is_running=self._is_running):
            if (vat := jobs.get(job.name)) is not None:
                state = "retrying" if job.state == "waiting" else job.state
                yield self._whole(
                    vat, vats_of_job(vat, store), job.name, "job", Trouble(state, job.error or "")
                )
        for name, vat in store.services().items():
            error = read_service(store, name, vat, self._now).error if self._is_running else None
            state = "hanging" if error else "running" if self._is_running else "stopped"
            workers = (store.summary(vat) or [[]])[0]
            yield self._whole(vat, workers, name, "service", Trouble(state, error or ""))

    def _whole(self, vat: int, parts: list[int], name: str, kind: str, own: Trouble) -> Entry:
        self.members[vat] = members = [vat, *parts]
        inner = [self.troubles.pop(member) for member in members if member in self.troubles]
        if inner and (own.state in ("running", "hanging") or inner[0].state == "asleep"):
            own = inner[0]
        return Entry(f"{vat:x}", name, kind, own.state, shown(own.why))

    def _pages(self, wanted: Filter) -> Iterator[list[Any]]:
        rows = "SELECT vat, name, class FROM vats WHERE"
        if wanted.is_one_name:
            named = (
                self._query(f"{rows} name = ?", wanted.name) if "\0" not in str(wanted.name) else []
            )
            is_id = re.fullmatch(r"[0-9a-f]{1,15}", str(wanted.name))
            yield named or (self._query(f"{rows} vat = ?", int(is_id[0], 16)) if is_id else [])
        elif wanted.needs_trouble:
            ids = iter(sorted(v for v, x in self.troubles.items() if wanted.takes_state(*x)))
            while some := list(itertools.islice(ids, _PAGE)):
                yield self._query(f"{rows} vat IN ({_listed(some)}) ORDER BY vat")
        else:
            yield from self._scan(rows, wanted)

    def _scan(self, rows: str, wanted: Filter) -> Iterator[list[Any]]:
        """The database leaves out most of what the filter would."""
        tests, values, after = ["vat > ?"], list[str](), 0
        if wanted.name is not None:
            tests.append("name LIKE ? ESCAPE '!'")
            values.append(
                re.sub(r"([!%_])", r"!\1", wanted.name).replace("*", "%").replace("?", "_")
            )
        if wanted.kind is not None and re.fullmatch(r"[\w.]+", wanted.kind):
            tests.append("(class LIKE ? OR class LIKE 'anabranch%')")
            values.append(f"%:{wanted.kind}")
        page = f"{rows} {' AND '.join(tests)} ORDER BY vat LIMIT {_PAGE}"
        while found := self._query(page, after, *values):
            yield found
            after = found[-1][0]

    def _waits(self, vats: list[int]) -> dict[int, Trouble]:
        waits: dict[int, Trouble] = {}
        for table, columns, text in (
            ("timers", "vat", "for a timer"),
            ("effects", "vat, name", "for the effect {}"),
            ("methods", "vat, name, label", "{} awaits {}"),
        ):
            found = f"SELECT DISTINCT {columns} FROM {table} WHERE vat IN ({_listed(vats)})"
            for vat, *details in self._query(found) if vats else ():
                waits[vat] = Trouble("waiting", text.format(*details))
        return waits


def _listed(vats: list[int]) -> str:
    return ", ".join(map(str, vats))
