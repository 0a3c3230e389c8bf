"""Key grouping: each key's state lives in one worker."""

from operator import itemgetter
from typing import Any

from anabranch.base.keys import stable_hash
from anabranch.flows.callbacks import has, paces
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.operation import DROP
from anabranch.flows.routing import keys_of, scatter
from anabranch.flows.strategy import Strategy
from anabranch.vats.containers import Dict
from anabranch.vats.containers.dicts import remove_all
from anabranch.vats.verbs import now

States = Dict[Any, Any]
MOVED = "moved states"


class Keyed(Strategy):
    """Routes by the key's stable hash. Each key sees one sender's records in order."""

    requires: tuple[str, ...] = ("key", "react")
    roles: tuple[str, ...] = ("keeper",)
    allows_shortcuts = True

    def deploy(self, ctx: Deploying) -> Any:
        return [ctx.spawn(Dict(), role="keeper") for _ in range(ctx.workers)]

    def keepers(self, ctx: Context) -> list[Worker]:
        return list(ctx.deployment)

    def deliver(self, ctx: Context, batch: Batch) -> None:
        for worker, part in scatter(batch, ctx.operation.key, ctx.deployment):
            ctx.send(worker, part)

    @paces
    def process(self, ctx: Context, batch: Batch, states: States, role: str) -> None:
        if batch.port == MOVED:
            return self._take_over(ctx, batch, states)
        react, initial, dropped = ctx.operation.react, _initial(ctx), []
        keys, get, put = states.edit(keys_of(batch, ctx.operation.key))
        keyed = ctx.pace(zip(keys, batch, strict=True))
        if has(ctx.operation, "react_all"):
            ctx.operation.react_all(keyed, get, put, ctx)
            return None
        for key, record in keyed:
            ctx.key, state = key, get(key, DROP)
            put(key, state := react(initial() if state is DROP else state, record, ctx))
            if state is DROP:
                dropped.append(key)
                ctx.cancel_timer()
        for key in dropped:
            if get(key) is DROP:
                del states[key]
        return None

    @paces
    def on_timer(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        paced = ctx.pace(keys)
        for ctx.key in paced:
            state = states[ctx.key] if ctx.key in states else _initial(ctx)()
            states[ctx.key] = state = ctx.operation.on_timer(state, ctx)
            if state is DROP:
                del states[ctx.key]
                ctx.cancel_timer()

    @paces
    def on_watermark(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        wake, (keys, get, put) = ctx.operation.on_watermark, states.edit(keys)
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
        worker: Worker = deployment[stable_hash(key) % len(deployment)]
        return worker

    def finish(self, ctx: Context, states: States, role: str) -> None:
        if has(ctx.operation, "finish"):
            for ctx.key, state in states.items():
                ctx.operation.finish(state, ctx)

    def rescale(self, ctx: Context, states: States, role: str) -> None:
        keys = [*states, *(key for key in ctx.timers if key not in states)]
        timers, deadlines, last = ctx.timers, ctx.deadlines, ctx.last_deadline
        entries = [(k, states.get(k, DROP), timers.get(k), deadlines.get(k), last) for k in keys]
        for worker, part in scatter(entries, itemgetter(0), self.keepers(ctx)):
            ctx.send(worker, part, MOVED)

    def _take_over(self, ctx: Context, entries: Batch, states: States) -> None:
        for key, state, due, deadline, last in entries:
            if state is not DROP:
                states[key] = state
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
