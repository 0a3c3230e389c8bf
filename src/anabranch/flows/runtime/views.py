"""Answer queries of a node's state."""

from collections import defaultdict
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.flows.groups import KeyGroups, moves_groups
from anabranch.flows.runtime.supply import DeployedNode, JobCode, Route, Routes, supply_name
from anabranch.flows.shortcuts import COMBINED
from anabranch.vats import verbs
from anabranch.vats.references import Promise, Ref
from anabranch.vats.supplies import supplied

Share = frozenset[int] | int
"""A part of the state: some key groups or, for a strategy without them, a worker's number."""


class Page(NamedTuple):
    entries: list[tuple[int, Any, Any]]
    """(position, key, state)"""
    end: int
    """The position to go on from."""


def joined_pages(pages: list[Any]) -> Page:
    end = min(page.end for page in pages)
    entries = [entry for page in pages for entry in page.entries if entry[0] < end]
    return Page(sorted(entries, key=itemgetter(0)), end)


class StateView:
    """What `job.state(name)` refers to. An answer leaves after its worker's commit, so it never
    shows what a crash could take back.

    Its reference may be handed out for `get` alone. So its other methods take the job's controller
    as proof that the caller may use them.
    """

    _routes: Routes = MappingProxyType({})

    def __init__(self, job: str, node: str, route: Route | None = None) -> None:
        self._job, self._node = job, node
        if route is not None:
            self._routes = {node: route}

    def get(self, key: Any, default: Any = None) -> Promise[Any]:
        node = self._deployed()
        worker = node.spec.strategy.locate(node.deployment, key)
        return node.workers[worker.number].look_up(key, default)

    def shares(self, controller: Ref[Any]) -> list[Share]:
        """Give the parts to page through. Each is in one worker, unless groups move meanwhile."""
        self._require(controller)
        node = self._deployed()
        if (groups := _key_groups(node)) is None:
            node.spec.strategy.locate(node.deployment, None)  # it raises if keys are split
            return list(node.workers)
        return list(_by_worker(groups, range(groups.groups)).values())

    def page(self, controller: Ref[Any], share: Share, start: int) -> Promise[Page]:
        self._require(controller)
        node = self._deployed()
        if isinstance(share, int) or (groups := _key_groups(node)) is None:
            if not isinstance(share, int) or share not in node.workers:
                raise UsageError(f"The node {self._node!r} was deployed anew while it was read.")
            return node.workers[share].page(start, None)
        owned = _by_worker(groups, share).items()
        pages = [node.workers[number].page(start, own) for number, own in owned]
        return pages[0] if len(pages) == 1 else verbs.when(verbs.gather(pages), joined_pages)

    def switch(self, controller: Ref[Any], route: Route) -> Promise[Any] | None:
        """As a worker's `switch`."""
        self._require(controller)
        node = self._supply().nodes.get(self._node)
        self._routes = {self._node: route}
        workers = node.workers.values() if node and node.version < route.version else ()
        return verbs.gather([worker.process(COMBINED, [], None) for worker in workers])

    def _require(self, controller: object) -> None:
        if controller != self._supply().controller:
            raise UsageError("This reference to a job's state offers only get(key, default).")

    def _supply(self) -> JobCode:
        supply: JobCode = supplied(supply_name(self._job))
        return supply.routed(self._routes)

    def _deployed(self) -> DeployedNode:
        if (node := self._supply().nodes.get(self._node)) is None:
            raise UsageError(f"The job {self._job!r} no longer has a node {self._node!r}.")
        return node


def _key_groups(node: DeployedNode) -> KeyGroups | None:
    strategy = node.spec.strategy
    return strategy.key_groups(node.deployment) if moves_groups(strategy) else None


def _by_worker(groups: KeyGroups, numbers: Any) -> dict[int, frozenset[int]]:
    owned = defaultdict(set)
    for group in sorted(numbers):
        owned[groups.owner(group).number].add(group)
    return {worker: frozenset(own) for worker, own in owned.items()}
