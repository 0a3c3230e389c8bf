"""What a real cluster and the simulator have in common: spawning, finding and explaining vats."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Protocol, Self, TypeVar

from anabranch.base.errors import StoreError, StuckError, TimedOutError, UsageError
from anabranch.base.stored import MissingCode
from anabranch.vats.authority import proxies
from anabranch.vats.authority.makers import VatMaker
from anabranch.vats.core import messages as m
from anabranch.vats.core.client import Client
from anabranch.vats.core.names import class_name, find
from anabranch.vats.core.outcomes import error_of
from anabranch.vats.core.pending import is_settled, set_awaited_vat
from anabranch.vats.hosts.notices import Notices
from anabranch.vats.naming import Names
from anabranch.vats.references import Promise, Ref, clients, ping, vat_of
from anabranch.vats.scope import thread
from anabranch.vats.spawning import check_constructor
from anabranch.vats.status import HostInfo, Status
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import NOT_DEPLOYED, CodeName, by_home

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
Labels = Mapping[str, Mapping[str, str]]


class Deployable(Protocol[T_co]):
    """A job or a service, with its code."""

    @property
    def vat_name(self) -> str:
        """The name of the vat that stands for the job or the service."""

    def apply(self, cluster: "Owner") -> T_co:
        """In the store's owner: check it, supply its code and start it."""

    def join(self, cluster: "Owner") -> T_co | None:
        """In another process: give what the owner has deployed, or None if it has not yet."""

    def rehearse(self, cluster: "Owner") -> tuple[T_co, list[str]]:
        """Raise what `apply` would, and change nothing. Say which stored state it would delete."""

    def finish_calls(self, cluster: "Owner") -> Promise[Any] | None:
        """Before other code takes over: end the calls that could not go on in that."""


class Owner:
    _client: Client
    _names: Names
    simulated = False
    """Whether it is the simulator, which only the thread that made it may use."""
    is_shared = False
    """Whether other processes use the same jobs and services."""
    poll_seconds = 0.25
    """The seconds for which an effect may wait for input."""

    def __init__(self, labels: Labels | None) -> None:
        self._labels = _check_labels(labels or {})
        self.dependents: dict[int, list[int]] = {}
        """For a vat, those that its answers wait for, so that a wait can say if one is stuck."""
        self.later_dependents: dict[int, Callable[[Store], list[int]]] = {}
        """For a vat that spawns more of them: how to find them all."""
        self._checked: weakref.WeakSet[type] = weakref.WeakSet()
        self.deploying = threading.RLock()
        """Held while the numbers of a job's new workers are being chosen."""
        self.servers: list[Any] = []
        """Web servers, which are closed with the cluster."""
        self.notices = Notices()
        self.closed = False

    def __enter__(self) -> Self:
        return self

    def spawn(
        self,
        cls: type[T],
        /,
        *args: Any,
        name: str | None = None,
        host: str | None = None,
        **kwargs: Any,
    ) -> Ref[T]:
        """Make a vat that holds `cls(*args, **kwargs)`, or find the one that has this name.

        It does not wait: if the constructor raises, calls of the reference break with that error.
        """
        client = self.open_client()
        cls = check_constructor(cls, args, kwargs)
        if cls.__module__ == "__main__" and cls not in self._checked:
            self.check_code(cls.__qualname__, cls)
            self._checked.add(cls)
        self._refresh_code()
        pack_call = functools.partial(client.pack_call, cls.__qualname__, cls, args, kwargs)
        if name is None:
            return Ref(client.home, client.create(None, class_name(cls), pack_call(), host))
        vat, stored_class = self._names.find_or_create(name, class_name(cls), pack_call, host)
        _check_same_class(name, stored_class, cls)
        return Ref(client.home, vat)

    def find(self, name: str) -> Ref[Any] | None:
        """Give the vat of this name, or None. Its class is not needed."""
        client = self.open_client()
        found = self._names.find(name)
        return Ref(client.home, found[0]) if found else None

    @property
    def maker(self) -> Ref[Any]:
        """The root `VatMaker`, which has every host."""
        return self.spawn(VatMaker, name="root maker")

    def revocable(
        self, ref: Ref[T], *, only: Iterable[str] | None = None
    ) -> Promise[tuple[Ref[T], Ref[Any]]]:
        """Give a promise of a stand-in for the reference, and of its revoker."""
        client, methods = self.open_client(), proxies.check(ref, only)
        call = client.pack_call("revocable", proxies.RevocableProxy, (ref, methods), {})
        proxy: Ref[T] = Ref(
            client.home,
            client.create(None, class_name(proxies.RevocableProxy), call, proxies.slot_of(ref)),
        )
        pair = proxy, proxies.revoker_of(proxy)
        return client.when(ping(proxy), lambda _: pair, None)

    def resume(self, ref: Ref[Any] | None = None) -> None:
        """Have a vat that is paused or asleep, or every such vat, try its kept messages again."""
        client = self.open_client()
        if ref is not None and not isinstance(ref, Ref):
            raise UsageError(f"resume takes a reference, not {ref!r}. See cluster.find(name).")
        client.held.clear()
        promise: Any = client.ask(m.RESUME, vat_of(ref), ()) if ref else client.ask_hosts(m.RESUME)
        set_awaited_vat(promise, 0)
        client.wait(promise, None)

    def status(self) -> Status:
        raise NotImplementedError

    def hosts(self) -> list[HostInfo]:
        raise NotImplementedError

    def deploy(self, deployable: Deployable[T]) -> T:
        """For jobs and services, whose own `deploy` calls this."""
        return deployable.apply(self)

    def at_owner(self, function: Callable[..., T], *args: Any) -> T:
        """Call `function(cluster, *args)` in the store's owner. It may be called twice."""
        return function(self, *args)

    def rescale_requests(self, vat_name: str) -> dict[str, int]:
        """Give the workers, by step, that an operator asked for while the store was stopped."""
        with self.reading() as store:
            return dict(store.setting(f"rescale {vat_name}") or {})

    def forget_rescale_request(self, vat_name: str, step: str) -> None:
        requests = self.rescale_requests(vat_name)
        if requests.pop(step, None) is not None:
            with self.reading() as store:
                store.set_setting(f"rescale {vat_name}", requests)

    def ask(self, vat: Ref[Any], method: str) -> Any:
        """Give the result of a method of one of our own vats.

        The method must not wait for the vat's dependents, which may be paused or asleep.
        """
        dependents = self.dependents.pop(vat_of(vat), None)
        try:
            return self.open_client().wait(getattr(vat, method)(), None)
        finally:
            if dependents is not None:
                self.dependents.setdefault(vat_of(vat), dependents)

    def check_code(self, name: str, code: object) -> None:
        """Raise `ShippingError` if the code cannot reach the hosts."""

    def _refresh_code(self) -> None:
        """Return once no host runs code that has since been defined or supplied anew."""

    def supply(self, codes: dict[CodeName, Any], vats: Iterable[Ref[Any]]) -> None:
        """Give code to the hosts, and wake those of the vats that are on hold."""
        client = self.open_client()
        by_home[client.home].update(codes)
        self._refresh_code()
        woken = client.gather([client.ask(m.RESUME, vat_of(ref), ()) for ref in vats])
        client.driver.block(functools.partial(is_settled, woken), 0)

    def _labelled(self, hosts: list[HostInfo]) -> list[HostInfo]:
        return [replace(h, labels=h.labels | self._labels.get(h.name, {})) for h in hosts]

    def open_client(self) -> Client:
        if thread.scope is not None and thread.scope.in_turn:
            raise UsageError("A vat cannot use the cluster object. To make a vat, use ab.spawn.")
        if self.closed or clients.get(self._client.home) is not self._client:
            raise UsageError("The cluster is closed.")
        return self._client

    def reading(self) -> AbstractContextManager[Store]:
        """Give the store to one thread at a time."""
        raise NotImplementedError

    def timeout_error(self, seconds: float) -> TimedOutError:
        held = []
        with contextlib.suppress(StoreError), self.reading() as store:
            held = [store.describe(vat) for vat, _ in store.holds()[:3]]
            methods = store.held_methods(store.placement().hosts, 3)
            held += [f"{name} of {store.describe(vat)}" for vat, name, _ in methods]
        hint = f"\nIt may be waiting for {', '.join(held)}, on hold: see cluster.status()."
        return TimedOutError(m.timed_out(seconds) + hint * bool(held))

    def raise_if_held(self, vat: int, *, unless_undeployed: bool = False) -> None:
        with self.reading() as store:
            if vat in self.dependents:
                held = {held for held, _ in store.holds()}
                find = self.later_dependents.get(vat) if held else None
                others = [*self.dependents[vat], *(find(store) if find else ())]
                vat = next((other for other in others if other in held), vat)
            hold = store.hold(vat) if vat > 0 else None
            label = store.describe(vat) if hold else None
        if hold is not None and not (unless_undeployed and hold.reason.endswith(NOT_DEPLOYED)):
            cause = error_of((False, hold.cause), self._client) if hold.cause else None
            raise StuckError(
                f"{label} is {hold.state}: {hold.reason}\nIts messages are kept. It tries them "
                "again at cluster.resume(), and when the cluster next starts."
            ) from cause


def _check_same_class(name: str, stored: str, cls: type) -> None:
    with contextlib.suppress(MissingCode):
        if stored == class_name(cls) or find(stored) is cls:
            return
    module, _, old = stored.partition(":")
    raise UsageError(
        f"The vat {name!r} holds a {module}.{old}, not a {cls.__module__}.{cls.__qualname__}. "
        f"Nothing was changed.\nIf the class was renamed or moved, keep its old name too: "
        f"`{old} = {cls.__name__}` in {module}. "
        f"To start afresh: ab.destroy(cluster.find({name!r}))."
    )


def _check_labels(labels: Any) -> dict[str, dict[str, str]]:
    if isinstance(labels, Mapping) and all(isinstance(x, Mapping) for x in labels.values()):
        for host in labels:
            m.Placement(1, lenient=True).slot_on(host)
        return {host: {str(k): str(v) for k, v in own.items()} for host, own in labels.items()}
    raise UsageError(f'labels must be like {{"host-1": {{"disk": "ssd"}}}}, not {labels!r:.80}.')
