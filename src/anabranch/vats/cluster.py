"""Open a store, and run its vats."""

import atexit
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, NoReturn, TypeVar

from anabranch.base import plugins, retrying
from anabranch.base.checks import require_count, require_seconds
from anabranch.base.errors import (
    Error,
    StoreError,
    StoreInUseError,
    StuckError,
    TimedOutError,
    UsageError,
)
from anabranch.base.sizes import MB, format_size, parse_size
from anabranch.cutting.source import remember_imported
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import RESUME, SHORTEN_LOGS, Placement, host_name
from anabranch.vats.core.pending import is_settled, mark_observed
from anabranch.vats.core.records import Limits, Notice
from anabranch.vats.hosts.fleet import Fleet
from anabranch.vats.hosts.in_process import InProcessHost
from anabranch.vats.hosts.processes import Processes
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.hosts.session import ClientThreads
from anabranch.vats.owner import Labels, Owner
from anabranch.vats.references import clients
from anabranch.vats.status import HostInfo, Status, read_status
from anabranch.vats.store.place import place_of
from anabranch.vats.store.tables import Store
from anabranch.vats.store.upgrading import upgrade
from anabranch.vats.supplies import Supplies, by_home

T = TypeVar("T")
MAX_HOSTS = 64
_LEAST_MEMORY = MB
_RAY_GRACE = 60.0
_SHORTENING_SECONDS, _ANSWER_SECONDS = 15.0, 3.0
_LINGER = 10.0
"""How long closing waits for the answers to calls that are already safe in the store."""


class Cluster(Owner):
    """The owner of a store, and of the hosts that run its vats. Any thread may use it.

    `hosts` is the number of processes, by default one for each core up to 4; with 0, turns run in
    this process. A host that is silent for `turn_timeout` seconds is replaced. `ab.once` keys are
    kept for `keep_once` seconds. `labels` gives hosts, by name, labels for workflows to ask for.
    With `on="ray"`, or an `engines.Ray`, hosts are actors, on machines that have their labels.
    `memory`, such as "256MB", is how much state each host keeps in memory.
    """

    def __init__(
        self,
        store: str | os.PathLike[str],
        *,
        hosts: int | None = None,
        on: Any = None,
        turn_timeout: float = 30,
        keep_once: float = 24 * 3600,
        labels: Labels | None = None,
        memory: int | str | None = None,
    ) -> None:
        super().__init__(labels)
        remember_imported()
        if hosts is not None:
            _check_hosts(hosts, 0 if on is None else 1)
        patience = require_seconds("turn_timeout", turn_timeout)
        if patience < 1:
            raise UsageError(f"turn_timeout must be at least 1 second, not {turn_timeout!r}.")
        limits = Limits(
            once_seconds=require_seconds("keep_once", keep_once), memory=parse_memory(memory)
        )
        self.place = place = place_of(store)
        self._pid, home = os.getpid(), place.home
        if home in clients:
            raise StoreInUseError(
                f"This process already has a Cluster open on {home}, and a store has one owner.\n"
                "Use that one, or close it first. In a notebook, open it in a cell of its own."
            )
        self._published: list[Any] = []
        self._resuming: Any = None
        self._grace = place.grace if on is None else _RAY_GRACE
        self._blocked_since: dict[int, float] = {}
        self._stopping, self._closing = threading.Event(), threading.RLock()
        with contextlib.ExitStack() as undo:
            self._ownership = place.own()
            undo.callback(self._ownership.release)
            by_home[home] = supplies = Supplies()
            undo.callback(by_home.pop, home)
            place.create()
            database = undo.enter_context(contextlib.closing(place.open()))
            database.check()
            upgrade(database, home)
            database.allow_shrinking()
            self._store = Store(database)
            self.fleet: Fleet
            if on is not None:
                actors = plugins.fleets.load("ray")
                self.fleet = actors(on, self._labels, place, limits, patience, supplies)
            elif hosts == 0:
                self.fleet = InProcessHost(place, limits)
            else:
                self.fleet = Processes(place, limits, patience, supplies)
            undo.callback(self.fleet.close)
            count = min(self.fleet.default_hosts(), MAX_HOSTS) if hosts is None else int(hosts)
            placement = Placement(count or 1, lenient=not count)
            epoch = self._store.begin_run(placement)
            self._session = ClientThreads(
                self.fleet, self._raise_if_stuck, self.timeout_error, self._do_chores
            )
            self._client = Client(home, epoch, placement, CLOCK, limits, self._session)
            undo.callback(self._session.close)
            self._session.start(self._client)
            clients[home] = self._client
            undo.callback(clients.pop, home, None)
            atexit.register(self.close)
            undo.callback(atexit.unregister, self.close)
            self._do_chores()
            self._undo = undo.pop_all()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            with contextlib.suppress(Error):
                self.close(wait=isinstance(error, Exception | SystemExit))

    def __repr__(self) -> str:
        return f"<Cluster on {self._client.home}{', closed' * self.closed}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cluster stays in its own process; a vat makes others with ab.spawn")

    def hosts(self) -> list[HostInfo]:
        self.open_client()
        return self._labelled(self.fleet.hosts())

    def scale(self, hosts: int) -> None:
        """Go on with this many hosts, spread over the machines that there now are. All vats pause
        while they move, and calls wait."""
        client = self.open_client()
        if client.placement.lenient:
            raise UsageError("A cluster with hosts=0 has no processes to add to.")
        _check_hosts(hosts, 1)
        placement = Placement(int(hosts))
        with self.reading() as store:
            store.refusals()  # if the store is away, say so now, with the hosts still running
        self._shorten_logs()

        def move() -> None:
            progress = self._retrying(lambda: self._store.halt(client.address))
            self._retrying(lambda: self._store.rescale(client.address, placement))
            client.relocate(placement, progress)

        with self._closing:
            self.open_client()
            try:
                self._session.restart(move)
            except BaseException:  # the store is whole, but it has no hosts
                self.close(wait=False)
                raise

    def _shorten_logs(self) -> None:
        """Have the hosts move state to pages while they work, so that the next ones read little."""
        client, deadline = self._client, time.monotonic() + _SHORTENING_SECONDS
        with contextlib.suppress(TimedOutError):  # a host may have no machine
            while time.monotonic() < deadline:
                answers: Any = client.ask_hosts(SHORTEN_LOGS)
                mark_observed(answers)
                if all(client.wait(answers, _ANSWER_SECONDS)):
                    return
                time.sleep(0.02)

    def _retrying(self, work: Callable[[], T]) -> T:
        while True:
            try:
                with self.reading():
                    return work()
            except StoreError as error:
                if type(error) is not StoreError:
                    raise
                time.sleep(retrying.STORE.longest)

    def status(self) -> Status:
        """Say what is waiting, and why. Print it, or read its fields."""
        info = {"pid": self._pid, "hosts": list(map(asdict, self.hosts()))}
        with self.reading() as store:
            return read_status(store, self._client.home, info)

    def run(self) -> None:
        """Serve until SIGTERM or Ctrl-C, or until another thread closes the cluster. Then close."""
        self.open_client()
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    previous = signal.signal(number, lambda *_: self._stopping.set())
                    restore.callback(signal.signal, number, previous)
            while not (self._stopping.is_set() or self.fleet.lost_store):
                time.sleep(0.2)  # a handler that sets the event could deadlock with its `wait`
        self.close(wait=not self.fleet.lost_store)
        if self.fleet.lost_store:
            raise self.fleet.lost_store

    def close(self, *, wait: bool = True) -> None:
        """Wait for this process's calls, and stop the hosts. The rest goes on at the next start.

        Raises `StuckError` if calls had to be dropped because the store would not take them.
        """
        with self._closing:
            if self.closed or os.getpid() != self._pid:
                return
            self._stopping.set()
            try:
                for server in self.servers[:]:
                    server.close()
                if wait:
                    self._drain()
            finally:
                self.closed = True
                self._undo.close()

    def _drain(self) -> None:
        client, block = self._client, self._session.block
        deadline = time.monotonic() + _LINGER
        quiet = 0
        while quiet < 2:  # twice, since an answer may be on its way when the store falls quiet
            try:
                block(lambda: not client.uncommitted(), 0)
            except StuckError as error:
                lost = f"{client.uncommitted():,} calls did not reach the store, and are dropped."
                raise StuckError(f"{lost} {error}") from None
            with contextlib.suppress(TimedOutError):
                block(lambda: not client.has_awaited(), 0, 0.05)
            if not client.has_awaited() or time.monotonic() > deadline:
                break
            moving = True
            with contextlib.suppress(StoreError), self.reading() as store:
                moving = store.is_moving(time.time() + 1)
            quiet = 0 if moving or client.uncommitted() or self._session.calling_back else quiet + 1
        if client.unreleased:
            text = f"{client.unreleased:,} calls on unresolved promises were never sent."
            self._session.notify(Notice(logging.WARNING, text))

    def check_code(self, name: str, code: object) -> None:
        self.fleet.check(name, code)

    def _refresh_code(self) -> None:
        self.fleet.refresh()

    def _raise_if_stuck(self, vat: int) -> None:
        if self.fleet.lost_store:
            raise self.fleet.lost_store
        client = self._client
        vats = (vat, *self.dependents.get(vat, ()))
        for host in set(map(client.placement.peer_of, vats)) if vat > 0 else client.busy_hosts():
            if blocker := self._lasting_blocker(host):
                raise StuckError(
                    f"{host_name(host)} cannot go on: {blocker}\nIt keeps trying, and nothing that "
                    "was acknowledged is lost. This call may yet run."
                )
        with contextlib.suppress(StoreError):  # the hosts say so, if it lasts
            self._offer_code()
            if self._resuming is None or is_settled(self._resuming):
                self.raise_if_held(vat)

    def _lasting_blocker(self, host: int) -> str | None:
        if (blocker := self.fleet.blocker(host)) is None:
            self._blocked_since.pop(host, None)
            return None
        since = self._blocked_since.setdefault(host, time.monotonic())
        return blocker if time.monotonic() >= since + self._grace else None

    def _offer_code(self) -> None:
        if self.fleet.has_new_code():
            with self.reading() as store:
                is_asleep = any(state == "asleep" for _, state in store.holds())
                if is_asleep or store.held_methods(self._client.placement.hosts, 1):
                    self._resuming = self._client.ask_hosts(RESUME)

    def _do_chores(self) -> None:
        with contextlib.suppress(StoreError, UsageError):
            self._offer_code()
        for host in range(self._client.placement.hosts):
            self._lasting_blocker(host)
        info = list(map(asdict, self._labelled(self.fleet.hosts())))
        if info != self._published:
            self._published = info
            self._ownership.publish_hosts(info)


def parse_memory(memory: int | str | None) -> int | None:
    if isinstance(memory, float):
        raise UsageError(f'memory takes whole bytes, or a size such as "256MB", not {memory!r}.')
    size = None if memory is None else parse_size("memory", memory)
    if size is not None and size < _LEAST_MEMORY:
        raise UsageError(
            f"memory={memory!r} is {format_size(size)}, which is too little to work with. Give "
            f'each host at least {format_size(_LEAST_MEMORY)}, such as memory="256MB".'
        )
    return size


def _check_hosts(hosts: int, least: int) -> None:
    require_count("hosts", hosts, least)
    if hosts > MAX_HOSTS:
        raise UsageError(f"hosts can be at most {MAX_HOSTS}, not {hosts}.")
