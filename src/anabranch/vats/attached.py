"""A process's client of a store whose hosts any process may be running."""

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any, TypeVar

from anabranch.base.errors import StoreError, UsageError
from anabranch.vats.attaching.link import Link
from anabranch.vats.core.client import Client
from anabranch.vats.core.records import Limits
from anabranch.vats.hosting import host_is_stuck
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.hosts.session import ClientThreads
from anabranch.vats.naming import Named, Names
from anabranch.vats.owner import Deployable, Owner
from anabranch.vats.status import HostInfo
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import StorePlace

T = TypeVar("T")
_JOIN_PAUSE = 0.05


class Attached:
    """`patience` is for how long it waits for an owner, and for the owner to deploy something.

    `meanwhile` is called again and again while there is no first owner.
    """

    def __init__(
        self,
        cluster: Owner,
        place: StorePlace,
        store: StoreConnection,
        patience: float,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> None:
        self._cluster, self._place, self._store, self._patience = cluster, place, store, patience
        self.link = link = Link(place, store, patience)
        self._troubled_since: dict[str, float] = {}
        self._owner_seen = 0, time.monotonic()
        """The owner's epoch, and when this process first saw it."""
        try:
            link.find_owner(meanwhile)
            self.session = ClientThreads(
                link, self._raise_if_stuck, cluster.timeout_error, lambda: None
            )
            self.client = Client(
                place.home, link.epoch, link.placement, CLOCK, Limits(), self.session
            )
            self.names = _NamesFromOwner(self.client, store.reading, link)
            self.session.start(self.client)
        except BaseException:
            link.stop(0)
            raise

    def close(self) -> None:
        self.session.close()

    def hosts(self) -> list[HostInfo]:
        return [HostInfo(**host) for host in (self._place.owner_info() or {}).get("hosts", ())]

    def join(self, deployable: Deployable[T]) -> T:
        deadline = time.monotonic() + self._patience
        while (found := deployable.join(self._cluster)) is None:
            if time.monotonic() > deadline:
                raise UsageError(
                    f"The store's owner has not deployed the {deployable.vat_name}, after "
                    f"{self._patience:g} s.\nOnly its code runs. Deploy it in every process that "
                    "opens the store with ab.Cluster."
                )
            time.sleep(_JOIN_PAUSE)
        return found

    def _raise_if_stuck(self, vat: int) -> None:
        self.link.raise_if_lost()
        if not self.link.is_connected:
            return
        now = time.monotonic()
        with contextlib.suppress(StoreError):  # a lasting store error is reported by the hosts
            with self._store.reading() as store:
                if (epoch := store.owner_epoch()) != self._owner_seen[0]:
                    self._owner_seen = epoch, now
            is_starting = now < self._owner_seen[1] + self._patience
            self._cluster.raise_if_held(vat, unless_undeployed=is_starting)
            troubled = {host.name: host.trouble for host in self.hosts() if host.trouble}
            self._troubled_since = {name: self._troubled_since.get(name, now) for name in troubled}
            for name, since in self._troubled_since.items():
                if now > since + max(self._patience, self._place.grace):
                    raise host_is_stuck(name, troubled[name])


class _NamesFromOwner(Names):
    def __init__(self, client: Client, reading: Any, link: Link) -> None:
        super().__init__(client, reading)
        self._create = functools.partial(link.request, _create_named)

    def find_or_create(
        self, name: str, class_name: str, pack_call: Callable[[], bytes], host: str | None
    ) -> Named:
        """Unlike the owner's version, this waits until the store has the vat."""
        found: Named = self.find(name) or self._create(name, class_name, pack_call(), host)
        return found


def _create_named(cluster: Any, name: str, class_name: str, call: bytes, host: str | None) -> Named:
    """Runs in the owner, and uses the owner's own client. That client's calls end with the owner,
    so the next owner cannot repeat one."""
    hosting = cluster.hosting
    found: Named = hosting.names.find_or_create(name, class_name, lambda: call, host)
    hosting.client.releasing(found[0])
    return found
