"""Match a graph to the stored service of its name. All is checked before anything changes."""

import contextlib
import logging
import weakref
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import TimedOutError, UsageError
from anabranch.flows.strategy import MAX_WORKERS
from anabranch.flows.workflow import check_name
from anabranch.programs.compiled import CompiledProgram
from anabranch.programs.runtime.controller import ServiceController, StoredService
from anabranch.programs.runtime.loading import ProgramCode, supply_name
from anabranch.programs.runtime.service import Routes, Service
from anabranch.vats import verbs
from anabranch.vats.core.messages import NOWHERE
from anabranch.vats.local_classes import local_classes
from anabranch.vats.owner import Owner
from anabranch.vats.references import Promise, Ref, home_of, vat_of
from anabranch.vats.supplies import by_home

DRAIN_SECONDS = 60.0
_routes: weakref.WeakValueDictionary[tuple[str, str], Routes] = weakref.WeakValueDictionary()


def deploy(
    graph: CompiledProgram, cluster: Owner, name: str, workers: int | None, drop: Iterable[str]
) -> Service:
    if not isinstance(cluster, Owner):
        raise UsageError(f"deploy takes an ab.Cluster or a Simulator, not {cluster!r:.60}.")
    if workers is not None:
        require_count("workers", workers, 1, MAX_WORKERS)
    dropped = {drop} if isinstance(drop, str) else set(drop)
    return cluster.deploy(_ServiceToDeploy(graph, name, controller_name(name), workers, dropped))


@dataclass
class _ServiceToDeploy:
    """Implements `Deployable`."""

    graph: CompiledProgram
    name: str
    vat_name: str
    workers: int | None
    dropped: set[str]

    def apply(self, cluster: Owner) -> Service:
        service = apply(self.graph, cluster, self.name, self.workers, self.dropped)
        for workers in cluster.rescale_requests(self.vat_name).values():
            cluster.forget_rescale_request(self.vat_name, "")
            try:
                apply(self.graph, cluster, self.name, workers, set())
            except UsageError as error:
                logging.getLogger("anabranch").warning("A rescale was not made: %s", error)
        return service

    def join(self, cluster: Owner) -> Service | None:
        return reference_to(cluster, self.name)

    def rehearse(self, cluster: Owner) -> tuple[Service, list[str]]:
        cluster.check_code(self.graph.cls.__qualname__, self.graph)
        stored = _stored(cluster, self.name)
        _check_fields(self.graph, stored, self.workers or len(stored.workers), self.dropped)
        lost = sorted(self.dropped & stored.fields.keys())
        nowhere: Ref[Any] = Ref(cluster.open_client().home, NOWHERE)
        stand_in = Service(nowhere, nowhere, self.name, Routes())
        return stand_in, [f"drop= deletes the field {field}" for field in lost]

    def finish_calls(self, cluster: Owner) -> Promise[Any] | None:
        """Close the service, and answer when its calls are done. The next deployment opens it."""
        controller = cluster.find(self.vat_name)
        return None if controller is None else controller.close()


def reference_to(cluster: Owner, name: str) -> Service | None:
    """Give the service, once it has been deployed."""
    controller = cluster.find(controller_name(name))
    if controller is None or not _stored(cluster, name).workers:
        return None
    routes = routes_of(home_of(controller), name)
    routes.is_never_direct = cluster.is_shared
    return Service(cluster.ask(controller, "entry"), controller, name, routes)


def _stored(cluster: Owner, name: str) -> StoredService:
    found = cluster.find(controller_name(name))
    with cluster.reading() as store:
        summary = store.summary(vat_of(found)) if found else None
    return StoredService(*summary) if summary else StoredService([], {})


def apply(
    graph: CompiledProgram, cluster: Owner, name: str, workers: int | None, dropped: set[str]
) -> Service:
    """Deploy or rescale the service. This runs in the process that owns the store."""
    home, vat_name = cluster.open_client().home, controller_name(name)
    cluster.check_code(graph.cls.__qualname__, graph)
    routes = routes_of(home, name)
    with routes.lock:
        stored = _stored(cluster, name)
        count = workers or len(stored.workers) or len(cluster.hosts())
        _check_fields(graph, stored, count, dropped)
        controller = cluster.spawn(ServiceController, name, name=vat_name)
        cluster.dependents[vat_of(controller)] = stored.workers
        old_workers: list[Ref[Any]] = [Ref(home, vat) for vat in stored.workers]
        if supply_name(name) in by_home[home] and not _is_held(cluster, stored, controller):
            _drain(controller, old_workers, name)
        else:
            _check_calls_in_flight(graph, cluster, stored, name)
        classes = local_classes(graph)
        classes = [c for c in classes if c.cls not in graph.cls.__mro__]
        supply = ProgramCode(graph, count, classes, vat_of(controller))
        codes = {supply_name(name): supply} | {c.name: c for c in supply.classes}
        cluster.supply(codes, [controller, *old_workers])
        fields = {field: str(element) for field, element in graph.elements.items()}
        routes.supply = None
        entry, routes.workers = verbs.wait(controller.settle(count, fields))
        routes.supply, routes.is_never_direct = supply, cluster.is_shared
        cluster.dependents[vat_of(controller)] = [vat_of(worker) for worker in routes.workers]
    return Service(entry, controller, name, routes)


def controller_name(service: str) -> str:
    return f"program {check_name(service, 'A service')}"


def routes_of(home: str, service: str) -> Routes:
    return _routes.setdefault((home, service), Routes())


def _check_fields(
    graph: CompiledProgram, stored: StoredService, count: int, drop: set[str]
) -> None:
    for field in drop & graph.elements.keys():
        raise UsageError(f"drop= names {field}, which is still declared. Give that a new name.")
    for field, kind in stored.fields.items():
        element = graph.elements.get(field)
        if element is None and field not in drop:
            raise UsageError(
                f"The stored service has a field {field}, and {graph.cls.__name__} has none.\n"
                f"To delete its state, pass drop=[{field!r}]."
            )
        if element and str(element) != kind:
            raise UsageError(
                f"The field {field} is stored as a {kind}, and is now a {element}.\nDeclare the "
                "new one under another name, and copy the state over in a method."
            )
        if element and count < len(stored.workers) and not (element.partitioned or element.merge):
            raise UsageError(
                f"Going from {len(stored.workers)} workers to {count} would lose replicas of "
                f"{field}.\nSay how two become one: ab.partial(..., merge=function)."
            )


def _is_held(cluster: Owner, stored: StoredService, controller: Ref[Any]) -> bool:
    with cluster.reading() as store:
        return any(vat in (*stored.workers, vat_of(controller)) for vat, _ in store.holds())


def _drain(controller: Ref[ServiceController], workers: list[Ref[Any]], name: str) -> None:
    """The old code is running, so it can finish what it has begun."""
    try:
        # This process calls the workers directly, so only its own `idle` arrives after them.
        own_calls = [worker.idle() for worker in workers]
        verbs.wait(verbs.gather([controller.close(), *own_calls]), DRAIN_SECONDS)
    except BaseException as error:
        with contextlib.suppress(Exception):
            controller.open()
        if isinstance(error, TimedOutError):
            raise UsageError(
                f"Calls of {name!r} are still in flight, and could not go on in other code. "
                "Nothing was changed.\nStop what feeds it, or look for an endless loop."
            ) from error
        raise


def _check_calls_in_flight(
    graph: CompiledProgram, cluster: Owner, stored: StoredService, name: str
) -> None:
    """Refuse an edit to a method that has a call between two tasks. Calls that have not begun can
    run the new code."""
    begun: Counter[tuple[str, int]] = Counter()
    with cluster.reading() as store:
        for vat in stored.workers:
            begun.update(store.summary(vat) or {})
    edited = {
        method
        for method, version in begun
        if method not in graph.methods or not graph.methods[method].has_version(version)
    }
    if edited:
        raise UsageError(
            f"Calls of {', '.join(sorted(edited))} were between two tasks when {name!r} stopped, "
            "and that code has changed. Nothing was changed.\nDeploy the old code once, which "
            "finishes them, and then the new."
        )
