"""Strategies that split a key's state over workers, and the key merging that adds it up again."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.flows.callbacks import has, is_stateful, paces
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.groups import KeyGroups
from anabranch.flows.operation import DROP
from anabranch.flows.routing import deal, scatter
from anabranch.flows.strategy import Strategy
from anabranch.strategies.keyed import MOVED, Keyed, States
from anabranch.vats.containers import Dict

PARTIAL, FLUSH = "partial states", "flush"


class Roles(NamedTuple):
    splitters: list[Worker]
    keepers: list[Worker]


class Splitting(Keyed):
    """A subclass says only how to `route`.

    Splitters react to the records. Every `merge_every` seconds, at watermarks and at the end, they
    send their states to keepers, which merge them and `report`; only keepers emit. With
    `merge=False` there are no keepers, and each splitter emits from its partial state.
    """

    roles = ("splitter", "keeper")
    moves_groups = True  # a class that overrides routing or state hooks does not inherit it

    def __init__(
        self, workers: int | None = None, *, merge: bool = True, merge_every: float = 1
    ) -> None:
        super().__init__(workers)
        self.merge, self.merge_every = merge, merge_every
        require_seconds("merge_every", merge_every)
        if not merge:
            self.rescale = None  # type: ignore[method-assign,assignment]

    def route(
        self, ctx: Context, batch: Batch, workers: list[Worker]
    ) -> Iterable[tuple[Worker, list[Any]]]:
        raise NotImplementedError

    def check(self, operation: Any) -> None:
        if self.merge and not has(operation, "merge"):
            if why := getattr(operation, "why_no", {}).get("merge"):
                raise UsageError(f"{self} splits a key's state. {why}")
            raise UsageError(
                f"{self} splits a key's state, and needs merge(a, b) to add it up. Add that, or "
                "ask for partial results with merge=False."
            )
        if self.merge and has(operation, "on_timer"):
            raise UsageError(f"{self} splits a key's state, so the key cannot have a timer.")

    def deploy(self, ctx: Deploying) -> Roles:
        splitters = [ctx.spawn(Dict(), role="splitter") for _ in range(ctx.workers)]
        return Roles(splitters, super().deploy(ctx) if self.merge else [])

    def keepers(self, ctx: Context) -> list[Worker]:
        keepers: list[Worker] = ctx.deployment.keepers
        return keepers

    def paged_state(self, states: Any, role: str) -> Any:
        is_soon_sent_on = self.merge and role == "splitter"
        return states if is_soon_sent_on else super().paged_state(states, role)

    def key_groups(self, deployment: Roles) -> KeyGroups | None:
        return KeyGroups(deployment.keepers) if deployment.keepers else None

    def with_key_groups(self, deployment: Roles, groups: KeyGroups) -> Roles:
        return deployment._replace(keepers=groups)

    def key_of(self, operation: Any, port: str) -> Callable[[Any], Any] | None:
        return itemgetter(0) if port == PARTIAL else super().key_of(operation, port)

    def deliver(self, ctx: Context, batch: Batch) -> None:
        for worker, part in self.route(ctx, batch, ctx.deployment.splitters):
            ctx.send(worker, part)

    @paces
    def process(self, ctx: Context, batch: Batch, states: States, role: str) -> None:
        if batch.port == PARTIAL:
            keys, get, put = states.edit([key for key, _ in batch])
            ctx.fetch_timers(keys)
            paced = ctx.pace(zip(keys, batch, strict=True))
            for ctx.key, (_, state) in paced:
                if (earlier := get(ctx.key, DROP)) is not DROP:
                    state = ctx.operation.merge(earlier, state)
                put(ctx.key, state)
                ctx.operation.report(state, ctx)
            return
        super().process(ctx, batch, states, role)
        if self.merge and batch.port != MOVED:
            ctx.discard_output()
            if FLUSH not in ctx.timers:
                ctx.set_timer(self.merge_every, FLUSH)

    @paces
    def on_timer(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        if not self.merge:
            return super().on_timer(ctx, keys, states, role)
        for worker, part in scatter(list(states.items()), itemgetter(0), self.keepers(ctx)):
            ctx.send(worker, part, PARTIAL)
        return states.clear()

    @paces
    def on_watermark(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        if self.merge and role == "splitter":
            return self.on_timer(ctx, keys, states, role)
        return super().on_watermark(ctx, keys, states, role)

    def locate(self, deployment: Any, key: Any) -> Worker:
        if not deployment.keepers:
            return Strategy.locate(self, deployment, key)
        return super().locate(deployment.keepers, key)

    @paces
    def rescale(self, ctx: Context, states: States, role: str) -> None:
        if role == "splitter":
            self.on_timer(ctx, [], states, role)
        else:
            super().rescale(ctx, states, role)

    def advise(self, operation: Any, hottest: float, workers: int) -> str | None:
        return None


class Shuffle(Splitting):
    """Round robin for each sender. It also runs stateless operations, which need no merging."""

    requires = ("react",)
    moves_groups = True

    def route(self, ctx: Context, batch: Batch, workers: list[Worker]) -> Any:
        return deal(batch, workers, ctx)

    def check(self, operation: Any) -> None:
        if is_stateful(operation):
            if not has(operation, "key"):
                raise UsageError(f"{self} needs the callback key, for an operation with state.")
            super().check(operation)

    def keeps_state(self, operation: Any) -> bool:
        return is_stateful(operation)

    def deploy(self, ctx: Deploying) -> Roles:
        if is_stateful(ctx.operation):
            return super().deploy(ctx)
        return Roles([ctx.spawn() for _ in range(ctx.workers)], [])

    @paces
    def process(self, ctx: Context, batch: Batch, states: Any, role: str) -> None:
        if states is None:
            return ctx.operation.apply(batch, ctx)  # type: ignore[no-any-return]
        return super().process(ctx, batch, states, role)

    @paces
    def finish(self, ctx: Context, states: Any, role: str) -> None:
        if states is not None:
            super().finish(ctx, states, role)
