"""Key grouping: each key's state lives in one worker."""

import copy
from operator import itemgetter, length_hint
from typing import Any

from anabranch.base.keys import stable_hash
from anabranch.flows.callbacks import has, paces
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.groups import KeyGroups
from anabranch.flows.operation import DROP
from anabranch.flows.routing import keys_of, scatter
from anabranch.flows.strategy import Strategy
from anabranch.strategies.paging import may_page
from anabranch.vats.containers import Dict, LargeDict
from anabranch.vats.containers.large.mapping import as_large, look_at, remove_all
from anabranch.vats.containers.tracking import Container, is_mutable
from anabranch.vats.verbs import now

States = Dict[Any, Any] | LargeDict[Any, Any]
MOVED = "moved states"


class Keyed(Strategy):
    """Routes by the key's stable hash. Each key sees one sender's records in order."""

    requires: tuple[str, ...] = ("key", "react")
    roles: tuple[str, ...] = ("keeper",)
    allows_shortcuts = moves_groups = True

    def deploy(self, ctx: Deploying) -> Any:
        return [ctx.spawn(Dict(), role="keeper") for _ in range(ctx.workers)]

    def paged_state(self, states: Any, role: str) -> Any:
        return as_large(states) if may_page(self) else states

    def keepers(self, ctx: Context) -> list[Worker]:
        return copy.copy(ctx.deployment) if isinstance(ctx.deployment, list) else [*ctx.deployment]

    def deliver(self, ctx: Context, batch: Batch) -> None:
        for worker, part in scatter(batch, ctx.operation.key, ctx.deployment):
            ctx.send(worker, part)

    @paces
    def process(self, ctx: Context, batch: Batch, states: States, role: str) -> None:
        if batch.port == MOVED:
            self._take_over(ctx, batch, states)
        else:
            self._react(ctx, batch, states)

    def _react(self, ctx: Context, batch: Batch, states: States) -> list[Any]:
        """Give the keys of the records that it has got through."""
        react, initial, dropped = ctx.operation.react, _initial(ctx), list[Any]()
        keys, get, put = states.edit(keys_of(batch, ctx.operation.key))
        ctx.fetch_timers(keys)
        keyed = ctx.pace(zip(left := iter(keys), batch, strict=True))
        if has(ctx.operation, "react_all"):
            dropped = ctx.operation.react_all(keyed, get, put, ctx) or []
        else:
            for key, record in keyed:
                ctx.key, state = key, get(key, DROP)
                put(key, state := react(initial() if state is DROP else state, record, ctx))
                if state is DROP:
                    dropped.append(key)
                    ctx.cancel_timer()
        for key in dropped:
            if get(key) is DROP:
                del states[key]
        return keys[: len(keys) - length_hint(left)]

    @paces
    def on_timer(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        keys, get, put = states.edit(keys)
        ctx.fetch_timers(keys)
        paced = ctx.pace(keys)
        for ctx.key in paced:
            state = get(ctx.key, DROP)
            state = ctx.operation.on_timer(_initial(ctx)() if state is DROP else state, ctx)
            put(ctx.key, state)
            if state is DROP:
                del states[ctx.key]
                ctx.cancel_timer()

    @paces
    def on_watermark(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        wake, (keys, get, put) = ctx.operation.on_watermark, states.edit(keys)
        ctx.fetch_timers(keys)
        timers, paced, dropped = ctx.timers, ctx.pace(keys), dict[Any, None]()
        for ctx.key in paced:
            if (state := get(ctx.key, DROP)) is not DROP:
                put(ctx.key, state := wake(state, ctx))
                if state is DROP:
                    dropped[ctx.key] = None
                    if timers:  # windows drop many keys, and set no timers
                        ctx.cancel_timer()
        remove_all(states, dropped)

    def locate(self, deployment: Any, key: Any) -> Worker:
        if isinstance(deployment, KeyGroups):
            return deployment.owner(deployment.group_of(key))
        worker: Worker = deployment[stable_hash(key) % len(deployment)]
        return worker

    @paces
    def finish(self, ctx: Context, states: States, role: str) -> None:
        if has(ctx.operation, "finish"):
            keys = ctx.next_keys(states)
            for ctx.key, state in zip(keys, look_at(states, keys, None), strict=True):
                may_change = is_mutable(state) or isinstance(state, Container | tuple)
                ctx.operation.finish(states[ctx.key] if may_change else state, ctx)

    @paces
    def rescale(self, ctx: Context, states: States, role: str) -> None:
        ctx.fetch_timers(keys := ctx.next_keys(states))
        timers, deadlines, last = ctx.timers, ctx.deadlines, ctx.last_deadline
        held = zip(keys, look_at(states, keys, DROP), strict=True)
        entries = [(key, state, timers.get(key), deadlines.get(key), last) for key, state in held]
        for worker, part in scatter(entries, itemgetter(0), self.keepers(ctx)):
            ctx.send(worker, part, MOVED)

    def _take_over(self, ctx: Context, entries: Batch, states: States) -> None:
        keys, _, put = states.edit([entry[0] for entry in entries])
        ctx.fetch_timers(keys)
        for key, (_, state, due, deadline, last) in zip(keys, entries, strict=True):
            if state is not DROP:
                put(key, state)
            if due is not None:
                ctx.set_timer(max(0, due - now()), key)
            if deadline is not None:
                ctx.wake_at(deadline, key, flush=False)
                ctx.wake_at(max(deadline, last), key, flush=deadline <= last)

    def advise(self, operation: Any, hottest: float, workers: int) -> str | None:
        if has(operation, "meet"):
            return "JoinBiclique spreads a key over workers, and ContRand over a few."
        better = "PartialKey" if hottest < 2 / workers else "WChoices"
        needs = "" if has(operation, "merge") else ", once the operation has a merge callback"
        return f"{better} would split the hot keys{needs}."


def _initial(ctx: Context) -> Any:
    return getattr(ctx.operation, "initial", None) or type(None)
