"""Open a store: as its one owner, as one of several processes that share it, or only to call it."""

import atexit
import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, ClassVar, NoReturn, Self, TypeVar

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
from anabranch.base.system import signals
from anabranch.cutting.source import remember_imported
from anabranch.shipping.fingerprint import program_fingerprint
from anabranch.shipping.snapshots import SourceSnapshot
from anabranch.vats.attached import Attached
from anabranch.vats.attaching.addresses import parse_listen
from anabranch.vats.core.client import Client
from anabranch.vats.core.records import Limits, Notice
from anabranch.vats.hosting import MAX_HOSTS, Hosting, HostOptions
from anabranch.vats.hosts.fleet import Fleet
from anabranch.vats.owner import Deployable, Labels, Owner
from anabranch.vats.references import clients, reattach_after_fork
from anabranch.vats.standby import Standby
from anabranch.vats.status import HostInfo, Status, read_status
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import place_of
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import Supplies, by_home

T = TypeVar("T")
_LEAST_MEMORY = MB
_SHARED_PATIENCE = 60.0
_LINGER = 10.0
"""How long closing waits for the answers to calls that are already safe in the store."""


class _Replaceable:
    """It is a class of its own so that `help(Cluster)` shows the arguments of `__init__`."""

    stand_in: ClassVar[Callable[[], Owner] | None] = None
    """While `anabranch check` runs a script: gives what the script gets in place of a cluster."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        return cls.stand_in() if cls.stand_in else super().__new__(cls)  # type: ignore[return-value]


class Cluster(Owner, _Replaceable):
    """A store, and the hosts that run its vats. Any thread may use it.

    `hosts` is the number of processes, by default one for each core up to 4; with 0, turns run in
    this process. A host that is silent for `turn_timeout` seconds is replaced. `ab.once` keys are
    kept for `keep_once` seconds. `labels` gives hosts, by name, labels for workflows to ask for.
    With `on="ray"`, or an `engines.Ray`, hosts are actors, on machines that have their labels.
    `memory`, such as "256MB", is how much state each host keeps in memory.

    With `shared`, several processes may open the store: one runs the hosts, and the others call
    them and stand by. With `take_over` too, this one becomes the owner, if its code fits the store.
    With `listen`, such as "10.0.0.5:0", processes on other machines can attach there, over TLS.
    """

    standby: Standby | None = None
    _attached: Attached | None = None
    _sole_hosting: Hosting | None = None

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
        shared: bool = False,
        take_over: bool = False,
        listen: str | None = None,
    ) -> None:
        super().__init__(labels)
        if hosts is not None:
            require_count("hosts", hosts, 0 if on is None else 1, MAX_HOSTS)
        patience = require_seconds("turn_timeout", turn_timeout)
        if patience < 1:
            raise UsageError(f"turn_timeout must be at least 1 second, not {turn_timeout!r}.")
        if take_over and not shared:
            raise UsageError("take_over=True needs shared=True, here and in the store's owner.")
        limits = Limits(
            once_seconds=require_seconds("keep_once", keep_once), memory=parse_memory(memory)
        )
        port = parse_listen(listen)
        sources = SourceSnapshot() if shared else None
        options = HostOptions(
            hosts, on, patience, limits, self._labels, port, bool(shared), sources
        )
        self._code = program_fingerprint() if shared else ""
        self._open_first(store, options, _SHARED_PATIENCE, take_over=take_over)

    def _open_first(
        self, store: Any, options: HostOptions | None, patience: float, *, take_over: bool
    ) -> None:
        remember_imported()
        self.place, self._options, self._patience = place_of(store), options, patience
        self.is_shared = options is None or options.shared
        self._deployed: dict[str, Deployable[Any]] = {}
        if (home := self.place.home) in clients:
            raise StoreInUseError(
                f"This process already has a Cluster open on {home}, and a store has one owner.\n"
                "Use that one, or close it first. In a notebook, open it in a cell of its own."
            )
        if self.is_shared and getattr(by_home.get(home), "fetch", None):
            raise UsageError(
                "A host has imported a module that opens the store, to find a class there.\nOpen "
                "it in a function, such as a web app's lifespan, or move the classes to a module "
                "of their own."
            )
        self._open(take_over=take_over)

    def _open(self, *, take_over: bool) -> None:
        place, options, home = self.place, self._options, self.place.home
        self._pid, self._stopping, self._closing = os.getpid(), threading.Event(), threading.RLock()
        with contextlib.ExitStack() as undo:
            ownership = place.own() if not self.is_shared else None
            by_home[home] = Supplies()
            undo.callback(by_home.pop, home, None)
            self._store = undo.enter_context(contextlib.closing(StoreConnection(place)))
            role: Hosting | Attached
            if options and ownership:
                role = self._sole_hosting = Hosting(
                    self, place, options, ownership, checks_store=True
                )
                undo.callback(role.close)
            else:
                role = self._attach(undo)
            self._client, self._session, self._names = role.client, role.session, role.names
            clients[home] = self._client
            undo.callback(clients.pop, home, None)
            if isinstance(role, Hosting):
                role.admit_clients()
            elif self.standby:
                if take_over:
                    self.standby.take_over(role)
                self.standby.start(role)
            open_clusters[home] = self
            undo.callback(open_clusters.pop, home, None)
            atexit.register(self.close)
            undo.callback(atexit.unregister, self.close)
            self._undo = undo.pop_all()

    def _attach(self, undo: contextlib.ExitStack) -> Attached:
        place, meanwhile = self.place, lambda: None
        if self._options is not None:
            standby = Standby(self, place, self._store, self._options, self._code, self._deployed)
            self.standby, meanwhile = standby, standby.open_if_free
            undo.callback(standby.close)
            standby.open_if_free()
        self._attached = Attached(self, place, self._store, self._patience, meanwhile)
        undo.callback(self._attached.close)
        if self.standby:  # close it first, or it might take over with no client to deploy with
            undo.callback(self.standby.close)
        reattach_after_fork[place.home] = self.open_client
        undo.callback(reattach_after_fork.pop, place.home, None)
        return self._attached

    def open_client(self) -> Client:
        if self._pid != os.getpid() and self._attached and not self.closed:
            with _after_fork:
                if self._pid != os.getpid():
                    self._open_in_child(self._attached)
        return super().open_client()

    def _open_in_child(self, inherited: Attached) -> None:
        """What the parent had stays referenced, so that nothing of it is closed from here."""
        _inherited.append((self._undo, self.servers))
        inherited.link.leave_to_parent()
        parent, self.servers, self.deploying = self._pid, [], threading.RLock()
        try:
            self._open(take_over=False)
        except BaseException:
            self._pid = parent
            raise

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if error is None:
            self.close()
        else:
            with contextlib.suppress(Error):
                self.close(wait=isinstance(error, Exception | SystemExit))

    def __repr__(self) -> str:
        return f"<Cluster on {self.place.home}{', closed' * self.closed}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a cluster stays in its own process; a vat makes others with ab.spawn")

    @property
    def is_owner(self) -> bool:
        """Does this process run the hosts just now?"""
        return self._own_hosting is not None and self._pid == os.getpid() and not self.closed

    @property
    def _own_hosting(self) -> Hosting | None:
        return self.standby.hosting if self.standby else self._sole_hosting

    @property
    def hosting(self) -> Hosting:
        if (hosting := self._own_hosting) is None:
            raise UsageError("This process does not run the store's hosts.")
        return hosting

    @property
    def fleet(self) -> Fleet:
        return self.hosting.fleet

    @property
    def _lost_store(self) -> Exception | None:
        return self._sole_hosting.fleet.lost_store if self._sole_hosting else None

    def reading(self) -> contextlib.AbstractContextManager[Store]:
        return self._store.reading()

    def hosts(self) -> list[HostInfo]:
        self.open_client()
        role = self._own_hosting or self._attached
        assert role is not None
        return role.hosts()

    def scale(self, hosts: int) -> None:
        """Go on with this many hosts, spread over the machines that there now are. All vats pause
        while they move, and calls wait."""
        self.open_client()
        require_count("hosts", hosts, 1, MAX_HOSTS)
        self.at_owner(_scale, int(hosts))

    def status(self) -> Status:
        """Say what is waiting, and why. Print it, or read its fields."""
        hosts = list(map(asdict, self.hosts()))
        info = {"pid": self._pid, "hosts": hosts} if self.is_owner else self.place.owner_info()
        with self.reading() as store:
            return read_status(store, self.place.home, info)

    def deploy(self, deployable: Deployable[T]) -> T:
        self.open_client()
        if self.standby:
            return self.standby.deploy(deployable)
        return self._attached.join(deployable) if self._attached else deployable.apply(self)

    def at_owner(self, function: Callable[..., T], *args: Any) -> T:
        self.open_client()
        if self._attached is None:
            return function(self, *args)
        result: T = self._attached.link.request(function, *args)
        return result

    def run(self) -> None:
        """Serve until SIGTERM or Ctrl-C, or until another thread closes the cluster. Then close."""
        self.open_client()
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in signals.STOP_SIGNALS:
                    previous = signals.handle(number, self._stopping.set)
                    restore.callback(signal.signal, number, previous)
            while not (self._stopping.is_set() or self._lost_store):
                time.sleep(0.2)  # a handler that sets the event could deadlock with its `wait`
        self.close(wait=not self._lost_store)
        if lost := self._lost_store:
            raise lost

    def close(self, *, wait: bool = True) -> None:
        """Wait for this process's calls, and stop the hosts. The rest goes on at the next start.

        Raises `StuckError` if calls had to be dropped because the store would not take them.
        """
        with self._closing:
            if self.closed:
                return
            if os.getpid() != self._pid:
                self.closed = True
                reattach_after_fork.pop(self.place.home, None)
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
        if hosting := self._own_hosting:
            hosting.fleet.check(name, code)

    def _refresh_code(self) -> None:
        if hosting := self._own_hosting:
            hosting.fleet.refresh()
        elif self._options and self._options.sources:
            self._options.sources.update()


def attach(store: str | os.PathLike[str], *, timeout: float = 10) -> Cluster:
    """Call the vats of a store that another process runs. This process never runs them.

    It waits up to `timeout` seconds for the store to have an owner, now and whenever one is lost.
    """
    patience, cluster = require_seconds("timeout", timeout), Cluster.__new__(Cluster)
    if Cluster.stand_in is None:
        Owner.__init__(cluster, None)
        cluster._open_first(store, None, patience, take_over=False)  # noqa: SLF001
    return cluster


open_clusters: dict[str, Cluster] = {}
"""Those of this process, by home."""
_inherited: list[object] = []
_after_fork = threading.RLock()


def _scale(cluster: Cluster, hosts: int) -> None:
    hosting = cluster.hosting
    try:
        hosting.scale(hosts)
    finally:
        if hosting.has_failed and cluster.standby is None:
            cluster.close(wait=False)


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
