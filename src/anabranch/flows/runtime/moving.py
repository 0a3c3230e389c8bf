"""A worker's part in moving key groups while the job runs. `rerouting.py` has the whole protocol.

A worker hands over its leaving keys a batch at a time, in the order of their positions. Senders go
on sending to it, and it passes on each record whose key has left. A key's new worker must not emit
before what the old one emitted has arrived, so each handover waits for that, and so does all that
follows it.
"""

import operator
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.keys import stable_hashes
from anabranch.base.sizes import MB
from anabranch.flows.callbacks import has
from anabranch.flows.context import Worker
from anabranch.flows.groups import moves_groups
from anabranch.flows.operation import DROP
from anabranch.flows.routing import keys_of
from anabranch.flows.runtime.event_time import TimedWorker
from anabranch.flows.runtime.key_passes import entries_in, keys_and_timers
from anabranch.flows.runtime.parcels import pickled
from anabranch.flows.runtime.supply import DeployedNode, Route
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.views import Page, joined_pages
from anabranch.flows.shortcuts import COMBINED, PASSED_ON
from anabranch.vats import verbs
from anabranch.vats.containers import Dict, List
from anabranch.vats.containers.large.mapping import entries_of, look_at, remove_all
from anabranch.vats.containers.large.positions import END, group_width, positions_of
from anabranch.vats.core.names import unpack
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread

_PART_BYTES = 4 * MB
MovedKey = tuple[Any, Any, float | None, float | None]
"""A key, its state or DROP, its timer and its deadline."""


class Move:
    def __init__(self, groups: int, leaving: dict[int, int]) -> None:
        self.groups, self.leaving = groups, leaving
        """For each group that leaves this worker, the number of its next."""
        self.cursor = 0 if leaving else END
        """The leaving keys before this position have left."""
        self.output: Promise[Any] | None = None
        """Resolves when all that this worker has emitted since the move began is done."""

    def destinations(self, keys: list[Any]) -> list[int | None]:
        return [self.leaving.get(code % self.groups) for code in stable_hashes(keys)]


class MovingWorker(TimedWorker):
    _move: Move | None = None
    _arriving: "Dict[int, List[bytes]] | None" = None
    """For each sender: the first parts of a handover that is too large for one message."""

    # What the controller calls, in this order

    def begin_move(self, route: Route, target: bytes) -> Promise[Any] | None:
        """`route` has the joining workers too. `target` is the deployment to come."""
        self._add_route(self.node, route)
        self._move = Move(1, {})
        node = self._supply().nodes.get(self.node)
        if node is not None and moves_groups(strategy := node.spec.strategy):
            old = strategy.key_groups(node.deployment)
            if old is not None and (new := strategy.key_groups(pickle.loads(target))) is not None:
                own = (group for group in range(old.groups) if old.owner(group) == self.identity)
                owners = {group: new.owner(group) for group in own}
                leaving = {n: to.number for n, to in owners.items() if to != self.identity}
                self._move = Move(old.groups, leaving)
        return self._stop_keeping()

    def move_some(self) -> Any:
        """Answer when some keys have arrived at their new workers: True if they were the last."""
        move, backlog = self._move, self.backlogs.get(self.node)
        if move is None or move.cursor == END or self.node not in self._supply().nodes:
            return True
        if backlog is not None and len(backlog.batches) and backlog.batches[0].port is None:
            # These keys' timers have been taken already, so they must first fire here.
            return verbs.when(verbs.gather([move.output]), operator.not_)
        arrived: list[Promise[Any]] = []
        self._take_turn(lambda turn, node: arrived.extend(self._hand_over(move, node)))
        return verbs.when(verbs.gather([move.cursor == END, *arrived]), operator.itemgetter(0))

    def switch(self, name: str, route: Route) -> Promise[Any] | None:
        """Send by a node's new route. Answer when all that went by the old one has arrived."""
        node = self._supply().nodes.get(name)
        self._add_route(name, route)
        if node is None or node.version >= route.version:
            return None
        passes_on = name == self.node and self._move is not None and self._move.leaving
        if passes_on or (name, "sent") not in self.counters.counts:
            return None
        held = self.held_calls(name)
        held.wait_for(self.ask_for_all_sent(node))
        return held.released

    def end_move(self) -> Promise[Any]:
        move, self._move = self._move, None
        return verbs.gather([move and move.output, self.held_calls(self.node).released])

    def ask_for_all_sent(self, node: DeployedNode) -> Promise[list[Any]]:
        """Give the promise that the node's workers have had what this one has sent them."""
        name, workers = node.spec.name, node.workers.values()
        return verbs.gather(self.call(name, own, "process", COMBINED, [], None) for own in workers)

    # Handing over

    def _hand_over(self, move: Move, node: DeployedNode) -> list[Promise[Any]]:
        start, stop = move.cursor, END
        if entries_of(self.state).groups == move.groups:
            width = group_width(move.groups)
            start = max(start, width * min(n for n in move.leaving if n >= start // width))
            stop = width * (max(move.leaving) + 1)
        keys, end = keys_and_timers(self, start, stop)
        move.cursor = END if end == stop else end
        if move.cursor == END:
            entries_of(self.state).end_pass()
        receivers = zip(keys, move.destinations(keys), strict=True)
        leaving = {key: receiver for key, receiver in receivers if receiver is not None}
        # At the end each receiver hears from it, for the sake of `last_deadline`.
        parts: dict[int, list[MovedKey]] = defaultdict(list)
        parts.update((number, []) for number in move.leaving.values() if move.cursor == END)
        for moved in self._take_keys(list(leaving)):
            parts[leaving[moved[0]]].append(moved)
        if parts:
            self.held_calls(self.node).wait_for(move.output)
        return [self._send_keys(node, number, part) for number, part in parts.items()]

    def _take_keys(self, keys: list[Any]) -> list[MovedKey]:
        keys, get, _ = self.state.edit(keys)
        states = [get(key, DROP) for key in keys]
        remove_all(self.state, [k for k, own in zip(keys, states, strict=True) if own is not DROP])
        both = (self.timers, self.deadlines)
        timers, deadlines = (own.far.take(keys) if own.far else {} for own in both)
        return list(zip(keys, states, map(timers.get, keys), map(deadlines.get, keys), strict=True))

    def _send_keys(self, node: DeployedNode, number: int, keys: list[MovedKey]) -> Promise[Any]:
        data = thread.scope.dumps((keys, self.watermark, self.last_deadline))
        *others, last = (data[n : n + _PART_BYTES] for n in range(0, len(data), _PART_BYTES))
        receiver, own = node.workers[number], self.identity.number
        for part in others:
            self.call(self.node, receiver, "take_part", own, part)
        return self.call(self.node, receiver, "take_over", own, last)

    def take_part(self, sender: int, data: bytes) -> None:
        self._arriving = Dict() if self._arriving is None else self._arriving
        self._arriving.setdefault(sender, List()).append(data)

    def take_over(self, sender: int, data: bytes) -> None:
        earlier = self._arriving.pop(sender, ()) if self._arriving else ()

        def work(turn: Turn, node: DeployedNode) -> None:
            moved, watermark, last_deadline = unpack(b"".join([*earlier, data]), thread.scope)
            self.watermark = max(self.watermark, watermark)
            self.last_deadline = max(self.last_deadline, last_deadline)
            keys, _, put = self.state.edit([key for key, *_ in moved])
            self.expect_timers(keys)
            for key, (_, state, due, deadline) in zip(keys, moved, strict=True):
                if state is not DROP:
                    put(key, state)
                if due is not None:
                    self.timers.set(key, due)
                if deadline is not None:
                    self.deadlines.set_if_earlier(key, deadline)

        self._take_turn(work)
        self._schedule_timer()

    # Passing on what comes for keys that have left

    def without_moved(
        self, turn: Turn, node: DeployedNode, port: str, records: list[Any]
    ) -> list[Any]:
        move = self._move
        if move is None and records and node.version:
            self._check_owner(node, port, records[-1])
        if move is None or not move.leaving:
            return records
        if not records and port == COMBINED:
            for number in dict.fromkeys(move.leaving.values()):
                turn.post(self.node, number, PASSED_ON, (), None, 0)
        key = _key_function(node, port)
        if key is None or not (records and move.cursor):
            return records
        staying, parts = list[Any](), defaultdict[int, list[Any]](list)
        for record, gone_to in zip(records, self._gone_to(keys_of(records, key)), strict=True):
            (staying if gone_to is None else parts[gone_to]).append(record)
        for number, part in parts.items():
            for piece, data in pickled(part):
                assert data is not None  # they have come in a message
                turn.post(self.node, number, port, (data,), self._via(turn.origin), len(piece))
        return staying

    def _check_owner(self, node: DeployedNode, port: str, record: Any) -> None:
        """A user's `deliver` that ignores the groups would give a key a second state."""
        strategy = node.spec.strategy
        if strategy.deliver.__module__.startswith("anabranch.") or not moves_groups(strategy):
            return
        groups, key = strategy.key_groups(node.deployment), _key_function(node, port)
        is_keeper = groups is not None and self.identity in groups and port in node.spec.inputs
        if (
            groups
            and key
            and is_keeper
            and groups.owner(groups.group_of(key(record))) != self.identity
        ):
            raise UsageError(
                f"{strategy} has sent the key {key(record)!r:.80} to a worker that does not have "
                "its group.\nPass the KeyGroups itself to ab.scatter, and not a list made of it."
            )

    def _gone_to(self, keys: list[Any]) -> list[int | None]:
        """For each key, give its new worker if it has left."""
        if self._move is None or not self._move.leaving or not self._move.cursor:
            return [None] * len(keys)
        cursor, numbers = self._move.cursor, self._move.destinations(keys)
        placed = zip(numbers, positions_of(keys, entries_of(self.state).groups), strict=True)
        return [number if position < cursor else None for number, position in placed]

    def _via(self, origin: Hashable) -> Hashable:
        """Later records of the track may get there first. That must not make these ones late."""
        return (*origin, self.identity.number) if isinstance(origin, tuple) else origin

    def _after_turn(self, turn: Turn) -> None:
        super()._after_turn(turn)
        if self._move is not None and (output := turn.output()):
            self._move.output = verbs.when(verbs.gather([self._move.output, *output]), len)

    # Reading the state

    def look_up(self, key: Any, default: Any) -> Any:
        node = self._supply().nodes[self.node]
        if (number := self._gone_to([key])[0]) is not None:
            return self.call(self.node, node.workers[number], "look_up", key, default)
        [state] = _shown(node, look_at(self.state, [key], DROP))
        return default if state is DROP else state

    def page(self, start: int, groups: frozenset[int] | None) -> Any:
        """Give some entries from a position on: those of these key groups, wherever they now are,
        or else those that the strategy locates here."""
        node = self._supply().nodes[self.node]
        self._prepare_state(node)
        entries, is_wanted = entries_in(self.state), _filter(node, self.identity, groups)
        positions, end = entries.keys_between(start, END, entries.batch_size())
        keys = list(filter(is_wanted, positions))
        states = zip(keys, _shown(node, entries.values_of(keys)), strict=True)
        own = Page([(positions[k], k, state) for k, state in states if state is not DROP], end)
        elsewhere = defaultdict(set)
        for group, number in self._move.leaving.items() if self._move and groups else ():
            if groups is not None and group in groups:
                elsewhere[number].add(group)
        if not elsewhere:
            return own
        others = (
            self.call(self.node, node.workers[number], "page", start, frozenset(gone))
            for number, gone in elsewhere.items()
        )
        return verbs.when(verbs.gather([own, *others]), joined_pages)

    def _add_route(self, name: str, route: Route) -> None:
        if name not in self.routes or self.routes[name].version < route.version:
            self.routes = {**self.routes, name: route}


def _key_function(node: DeployedNode, port: str) -> Callable[[Any], Any] | None:
    operation, has_view = node.spec.operation, port in node.spec.inputs or port == COMBINED
    return node.spec.strategy.key_of(operation.on(port) if has_view else operation, port)


def _shown(node: DeployedNode, states: list[Any]) -> list[Any]:
    operation, copy = node.spec.operation, thread.scope.copy
    if not has(operation, "view"):
        return states
    return [state if state is DROP else operation.view(copy(state)) for state in states]


def _filter(node: DeployedNode, own: Worker, groups: frozenset[int] | None) -> Callable[..., bool]:
    strategy = node.spec.strategy
    if groups is None or (key_groups := strategy.key_groups(node.deployment)) is None:
        return lambda key: strategy.locate(node.deployment, key) == own
    return lambda key: key_groups.group_of(key) in groups
