"""Being a store's owner: hold its lock, run its hosts, and let other processes attach."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any, NamedTuple, TypeVar

from anabranch.base import plugins, retrying
from anabranch.base.errors import StoreError, StuckError, TimedOutError, UsageError
from anabranch.shipping.snapshots import SourceSnapshot
from anabranch.vats.attaching.listener import Listener
from anabranch.vats.attaching.relay import Relay
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import RESUME, SHORTEN_LOGS, Packet, Placement, host_name
from anabranch.vats.core.pending import is_settled, mark_observed
from anabranch.vats.core.records import Limits, Notice
from anabranch.vats.hosts.fleet import Fleet
from anabranch.vats.hosts.in_process import InProcessHost
from anabranch.vats.hosts.processes import Processes
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.hosts.session import STOPPING_SECONDS, ClientThreads
from anabranch.vats.naming import Names
from anabranch.vats.owner import Owner
from anabranch.vats.status import HostInfo
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import Ownership, StorePlace
from anabranch.vats.store.upgrading import upgrade
from anabranch.vats.supplies import by_home

T = TypeVar("T")
MAX_HOSTS = 64
_RAY_GRACE = 60.0
_SHORTENING_SECONDS, _ANSWER_SECONDS = 15.0, 3.0
_SHARED_STOPPING_SECONDS = 0.7
"""How long the hosts of a shared store get to stop. It is short, because other processes wait
meanwhile. An effect that takes longer runs again."""
_TIDY_SECONDS = 2.0


class HostOptions(NamedTuple):
    """The arguments of `Cluster`, checked."""

    hosts: int | None
    on: Any
    patience: float
    limits: Limits
    labels: dict[str, dict[str, str]]
    port: tuple[str, int] | None
    shared: bool
    sources: SourceSnapshot | None
    """For a shared cluster: the user's modules as they were when it was opened, which may be long
    before it becomes the owner."""


class Hosting:
    """The running hosts of a store that this process owns.

    It has a client of its own, whose calls end with it. It releases `ownership` when it closes,
    and also if it cannot start.
    """

    has_failed = False
    """Set when scaling has failed. There are then no hosts, and this must be closed."""

    def __init__(
        self,
        cluster: Owner,
        place: StorePlace,
        options: HostOptions,
        ownership: Ownership,
        *,
        checks_store: bool,
    ) -> None:
        self._cluster, self._options, self._ownership = cluster, options, ownership
        self._published: list[Any] = []
        self._resuming: Any = None
        self._grace = place.grace if options.on is None else _RAY_GRACE
        self._blocked_since: dict[int, float] = {}
        self._moving, self._relays = threading.RLock(), dict[int, Relay]()
        self._listener: Listener | None = None
        self._tidied_at, self._closed = time.monotonic(), False
        with contextlib.ExitStack() as undo:
            undo.callback(ownership.release)
            place.create()
            self._store = undo.enter_context(contextlib.closing(StoreConnection(place)))
            with self._store.reading() as store:
                if checks_store:
                    store.database.check()
                upgrade(store.database, place.home)
                store.database.allow_shrinking()
            self.fleet = self._new_fleet(place)
            undo.callback(self.fleet.close)
            count = options.hosts
            count = min(self.fleet.default_hosts(), MAX_HOSTS) if count is None else int(count)
            placement = Placement(count or 1, lenient=not count)
            self._store.close()  # it was opened in the format before the upgrade
            with self._store.reading() as store:
                self.epoch, self._layout = store.begin_run(placement), store.layout()
            self.session = ClientThreads(
                self.fleet, self.raise_if_stuck, cluster.timeout_error, self._do_chores
            )
            self.session.notices = cluster.notices
            client = Client(place.home, self.epoch, placement, CLOCK, options.limits, self.session)
            self.client, client.pass_on = client, self._pass_on
            self.names = Names(client, self._store.reading)
            seconds = _SHARED_STOPPING_SECONDS if options.shared else STOPPING_SECONDS
            undo.callback(self._close_relays)
            undo.callback(self.session.close, seconds)
            self.session.start(client)
            self._do_chores()
            undo.callback(self._stop_listening)
            self._listen(place)
            self._undo = undo.pop_all()

    def _new_fleet(self, place: StorePlace) -> Fleet:
        hosts, on, patience, limits, labels, *_ = self._options
        if hosts == 0:
            return InProcessHost(place, limits)
        (sources := self._options.sources or SourceSnapshot()).update()
        common = place, limits, patience, by_home[place.home], sources
        if on is not None:
            actors = plugins.fleets.load("ray")
            fleet: Fleet = actors(on, labels, *common)
            return fleet
        return Processes(*common)

    def _listen(self, place: StorePlace) -> None:
        try:
            self._listener = Listener(place, self._store, self.epoch, self._options.port, self)
        except OSError as error:
            text = f"No other process can attach to the store in {place.home}: {error}"
            if self._options.shared or self._options.port is not None:
                raise StoreError(text) from error
            self.session.notify(Notice(logging.INFO, text))

    def admit_clients(self) -> None:
        """Call it once the cluster is ready for their requests."""
        if self._listener:
            self._listener.start()

    def _stop_listening(self) -> None:
        if self._listener:
            self._listener.close()

    def close(self) -> None:
        with self._moving:
            self._closed = True
            self._undo.close()

    @property
    def is_replaced(self) -> bool:
        """Has another process become the owner while this one was frozen or cut off?"""
        with contextlib.suppress(StoreError), self._store.reading() as store:
            return store.owner_epoch() != self.epoch
        return False

    def hosts(self) -> list[HostInfo]:
        labels = self._options.labels
        return [replace(h, labels=h.labels | labels.get(h.name, {})) for h in self.fleet.hosts()]

    # For attached clients

    def layout(self) -> tuple[int, Placement]:
        with self._moving:
            return self._layout, self.client.placement

    def attach(self, client: int, host: int, layout: int, connection: socket.socket) -> None:
        with self._moving:
            if self._closed or layout != self._layout:
                connection.close()
            elif not self.fleet.attach(client, host, connection):
                if host not in self._relays:
                    self._relays[host] = Relay(host, self.fleet, self.client)
                self._relays[host].attach(client, connection)

    def run_request(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self._cluster, *args)

    def _pass_on(self, packet: Packet) -> None:
        if relay := self._relays.get(packet.sender):
            relay.send(packet)

    def _close_relays(self) -> None:
        while self._relays:
            self._relays.popitem()[1].close()

    # Moving vats

    def scale(self, hosts: int) -> None:
        client, placement = self.client, Placement(hosts)
        if client.placement.lenient:
            raise UsageError("A cluster with hosts=0 has no processes to add to.")
        with self._store.reading() as store:
            store.refusals()  # if the store is away, say so now, with the hosts still running
        self.shorten_logs()

        def move() -> None:
            self._close_relays()
            progress = self._retrying(lambda store: store.halt(client.address))
            self._retrying(lambda store: store.rescale(client.address, placement))
            self._layout = self._retrying(lambda store: store.layout())
            client.relocate(placement, progress)

        with self._moving:
            if self._closed:
                raise UsageError("The cluster is closed.")
            try:
                self.session.restart(move)
            except BaseException:  # the store is whole, but it has no hosts
                self.has_failed = True
                raise
        self._publish_hosts()

    def shorten_logs(self) -> None:
        """Have the hosts move state to pages while they work, so that the next ones read little."""
        client, deadline = self.client, time.monotonic() + _SHORTENING_SECONDS
        with contextlib.suppress(TimedOutError):  # a host may have no machine
            while time.monotonic() < deadline:
                answers: Any = client.ask_hosts(SHORTEN_LOGS)
                mark_observed(answers)
                if all(client.wait(answers, _ANSWER_SECONDS)):
                    return
                time.sleep(0.02)

    def _retrying(self, work: Callable[[Any], T]) -> T:
        while True:
            try:
                with self._store.reading() as store:
                    return work(store)
            except StoreError as error:
                if type(error) is not StoreError:
                    raise
                time.sleep(retrying.STORE.longest)

    # Watching

    def raise_if_stuck(self, vat: int) -> None:
        if self.fleet.lost_store:
            raise self.fleet.lost_store
        client = self.client
        vats = (vat, *self._cluster.dependents.get(vat, ()))
        for host in set(map(client.placement.peer_of, vats)) if vat > 0 else client.busy_hosts():
            if blocker := self._lasting_blocker(host):
                raise host_is_stuck(host_name(host), blocker)
        with contextlib.suppress(StoreError):  # a lasting store error is reported by the hosts
            self._offer_code()
            if self._resuming is None or is_settled(self._resuming):
                self._cluster.raise_if_held(vat)

    def _lasting_blocker(self, host: int) -> str | None:
        if (blocker := self.fleet.blocker(host)) is None:
            self._blocked_since.pop(host, None)
            return None
        since = self._blocked_since.setdefault(host, time.monotonic())
        return blocker if time.monotonic() >= since + self._grace else None

    def _offer_code(self) -> None:
        if self.fleet.has_new_code():
            with self._store.reading() as store:
                is_asleep = any(state == "asleep" for _, state in store.holds())
                if is_asleep or store.held_methods(self.client.placement.hosts, 1):
                    self._resuming = self.client.ask_hosts(RESUME)

    def _do_chores(self) -> None:
        with contextlib.suppress(StoreError, UsageError):
            self._offer_code()
        for host in range(self.client.placement.hosts):
            self._lasting_blocker(host)
        self._publish_hosts()
        self.fleet.share_log_levels()
        if self._listener and time.monotonic() > self._tidied_at + _TIDY_SECONDS:
            self._tidied_at = time.monotonic()
            self._ownership.show_life()
            self._listener.tidy()

    def _publish_hosts(self) -> None:
        if (info := list(map(asdict, self.hosts()))) != self._published:
            self._published = info
            self._ownership.publish_hosts(info)


def host_is_stuck(host: str, why: str) -> StuckError:
    return StuckError(
        f"{host} cannot go on: {why}\nIt keeps trying, and nothing that was acknowledged is lost. "
        "This call may yet run."
    )
