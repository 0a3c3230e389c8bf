"""Join strategies that spread a key over workers, and work for any predicate.

They ask a join for `key` (which may be None), `keep(record)`, the form in which a record is stored,
and `meet(records, kept, ctx)`, which emits the matches of one side's records among kept ones.

A worker's "shelf" is a dict from each key to the kept records of one side.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.routing import deal, keys_of, scatter
from anabranch.flows.strategy import Strategy
from anabranch.strategies.paging import may_page
from anabranch.vats.containers import Dict, List
from anabranch.vats.containers.large.mapping import as_large, look_at

_OTHER = {"left": "right", "right": "left"}
_SHORT = 16


def appended(items: Any, more: Iterable[Any]) -> Any:
    """Extend a key's list. A long one becomes an `ab.List`, of which only changes are saved."""
    items.extend(more)
    return List(items) if type(items) is list and len(items) > _SHORT else items


def _by_key(side: Any, records: list[Any], items: Iterable[Any]) -> dict[Any, list[Any]]:
    groups, keys = defaultdict(list), keys_of(records, side.key or _no_key)
    for key, item in zip(keys, items, strict=True):
        groups[key].append(item)
    return groups


def _no_key(record: Any) -> None:
    return None


def _store(shelf: Dict[Any, Any], side: Any, records: list[Any], items: Iterable[Any]) -> None:
    groups = _by_key(side, records, items)
    keys, get, put = shelf.edit(list(groups))
    for key, group in zip(keys, groups.values(), strict=True):
        put(key, appended(get(key, []), group))


def _with_stored(shelf: Any, groups: dict[Any, list[Any]]) -> Iterable[tuple[list[Any], Any]]:
    """Pair each key's group with what the shelf has for that key."""
    return zip(groups.values(), look_at(shelf, list(groups), ()), strict=True)


class JoinMatrix(Strategy):
    """A grid. A left record goes to a whole row and a right one to a whole column, so each pair
    meets in one cell. By default the grid is as square as `workers` allows."""

    requires, roles = ("keep", "meet"), ("cell",)

    def __init__(self, workers: int | None = None, *, rows: int | None = None) -> None:
        super().__init__(workers)
        if rows is not None:
            require_count("rows", rows, 1)
        self.rows = rows

    def deploy(self, ctx: Deploying) -> dict[str, list[list[Worker]]]:
        n = ctx.workers
        height = self.rows or max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
        if n % height:
            raise UsageError(f"{n} workers do not make {height} equal rows.")
        cells = [ctx.spawn({"left": Dict(), "right": Dict()}) for _ in range(n)]
        rows = [cells[row::height] for row in range(height)]
        return {"left": rows, "right": list(map(list, zip(*rows, strict=True)))}

    def deliver(self, ctx: Context, batch: Batch) -> None:
        for line, part in deal(batch, ctx.deployment[batch.port], ctx):
            for cell in line:
                ctx.send(cell, part)

    def process(self, ctx: Context, batch: Batch, shelves: Any, role: str) -> None:
        side, other = ctx.operation, shelves[_OTHER[batch.port]]
        _store(shelves[batch.port], side, batch, map(side.keep, batch))
        for records, stored in _with_stored(other, _by_key(side, batch, batch)):
            side.meet(records, stored, ctx)

    def paged_state(self, shelves: Any, role: str) -> Any:
        if may_page(self):
            shelves.update({side: as_large(shelves[side]) for side in _OTHER})
        return shelves


class JoinBiclique(Strategy):
    """Two sides of workers. A record is stored once, on its own side, and probes all of the other.

    The worker that stores a record sends its probes, so at least one of a pair's two workers sees
    the pair. The left one emits it if it can. A left probe says how many of the right worker's
    records had already passed by, and the right worker emits just those. So no order is needed
    between senders, and no probe is kept.
    """

    requires: tuple[str, ...] = ("keep", "meet")
    roles = ("left", "right")

    def group_count(self, ctx: Deploying) -> int:
        return 1

    def deploy(self, ctx: Deploying) -> dict[str, list[list[Worker]]]:
        groups, sides = self.group_count(ctx), {}
        for role, count in zip(self.roles, (ctx.workers // 2, (ctx.workers + 1) // 2), strict=True):
            states = ({"shelf": Dict(), "stored": 0, "seen": {}} for _ in range(max(count, groups)))
            workers = [ctx.spawn(state, role) for state in states]
            sides[role] = [workers[group::groups] for group in range(groups)]
        return sides

    def deliver(self, ctx: Context, batch: Batch) -> None:
        groups = ctx.deployment[batch.port]
        for group, records in scatter(batch, ctx.operation.key or _no_key, groups):
            for worker, part in deal(records, group, ctx):
                ctx.send(worker, part)

    def process(self, ctx: Context, batch: Batch, state: Any, role: str) -> None:
        if batch.port == role:
            self._store_and_probe(ctx, batch, state, role)
            return
        side, records = ctx.operation.on(_OTHER[role]), [record for _, _, record in batch]
        for probes, stored in _with_stored(state["shelf"], _by_key(side, records, batch)):
            passed = probes[0][1] if role == "right" else math.inf
            kept = [item for number, item in stored if number <= passed]
            side.meet([record for _, _, record in probes], kept, ctx)
        if role == "left":
            sender, state["seen"][sender], _ = batch[-1]

    def paged_state(self, state: Any, role: str) -> Any:
        if may_page(self):
            state["shelf"] = as_large(state["shelf"])
        return state

    def _store_and_probe(self, ctx: Context, batch: Batch, state: Any, role: str) -> None:
        side, me = ctx.operation, ctx.worker
        numbers = range(state["stored"] + 1, state["stored"] + 1 + len(batch))
        state["stored"] += len(batch)
        _store(state["shelf"], side, batch, zip(numbers, map(side.keep, batch), strict=True))
        index = next(n for n, group in enumerate(ctx.deployment[role]) if me in group)
        for other in ctx.deployment[_OTHER[role]][index]:
            marks = (
                numbers if role == "right" else [state["seen"].get(other.number, 0)] * len(batch)
            )
            probes = [(me.number, mark, r) for mark, r in zip(marks, batch, strict=True)]
            ctx.send(other, probes, "probe")


class ContRand(JoinBiclique):
    """A biclique within the group that the key's hash picks, so a probe reaches fewer workers."""

    requires = (*JoinBiclique.requires, "key")

    def __init__(self, workers: int | None = None, *, groups: int | None = None) -> None:
        super().__init__(workers)
        if groups is not None:
            require_count("groups", groups, 1)
        self.groups = groups

    def group_count(self, ctx: Deploying) -> int:
        return self.groups or max(1, math.isqrt(ctx.workers // 2))
