"""How an operation is spread over workers: the hooks of a strategy, and the two simplest."""

from collections.abc import Callable
from typing import Any

from anabranch.base.awaiting import PlainMethods
from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.flows.callbacks import is_stateful, paces
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.groups import KeyGroups
from anabranch.shipping.hints import signature_of

MAX_WORKERS = 1024


class Strategy(PlainMethods):
    """Three hooks, `deploy`, `deliver` and `process`, and some optional ones.

    Every hook but `deploy` and `check` runs in a turn, so it takes effect exactly once, and what
    one worker sends another arrives in order. A strategy keeps no state in `self`. An exception
    undoes the turn and pauses the job.
    """

    requires: tuple[str, ...] = ()
    """The callbacks that it needs of an operation."""
    roles: tuple[str, ...] = ("worker",)
    """The kinds of its workers, in the order in which they finish."""
    workers: int | None = None
    rescale: Any = None
    """`rescale(ctx, state, role)` lets the number of workers change. It runs in each old worker,
    with nothing in flight, and sends what it has to the new `ctx.deployment`."""
    moves_groups = False
    """Promises that each key's state is the entry of that key in the worker that `key_groups` has
    for it. The runtime can then move keys while the job runs."""

    def __init__(self, workers: int | None = None) -> None:
        if workers is not None:
            require_count("workers", workers, 1, MAX_WORKERS)
        self.workers = workers

    def __repr__(self) -> str:
        """With the arguments that differ from their defaults."""
        parameters = signature_of(type(self)).parameters.values()
        values = ((p, getattr(self, p.name, p.default)) for p in parameters)
        given = (f"{p.name}={value!r:.40}" for p, value in values if repr(value) != repr(p.default))
        return f"{type(self).__name__}({', '.join(given)})"

    def check(self, operation: Any) -> None:
        """Raise `UsageError` if it cannot run this operation, which has what it `requires`."""

    def keeps_state(self, operation: Any) -> bool:
        """If not, its workers can be replaced without a `rescale` hook."""
        return True

    def deploy(self, ctx: Deploying) -> Any:
        """Spawn the workers. The result of the first deployment is kept, as `ctx.deployment`."""

    def deliver(self, ctx: Context, batch: Batch) -> None:
        """Route a batch that came to the node. It runs in the sender's turn."""
        raise NotImplementedError

    def process(self, ctx: Context, batch: Batch, state: Any, role: str) -> Any:
        """Take a batch in a worker. Give the worker's next state, or None to keep it."""
        raise NotImplementedError

    def output(self, ctx: Context, batch: Batch) -> None:
        """Route what the operation has emitted. `batch.port` is one of its outputs."""
        ctx.forward(batch)

    def on_timer(self, ctx: Context, keys: list[Any], state: Any, role: str) -> Any:
        """Take the keys whose timers are due, as `process` takes a batch."""
        raise NotImplementedError(f"{self} has no on_timer hook, so a timer cannot be set.")

    def on_watermark(self, ctx: Context, keys: list[Any], state: Any, role: str) -> Any:
        """Take the keys that `ctx.watermark` has woken, if any, after the roles before."""
        raise NotImplementedError(f"{self} has no on_watermark hook.")

    def locate(self, deployment: Any, key: Any) -> Worker:
        """For `job.state`: give the worker whose state, a dict, has this key."""
        raise UsageError(f"{self} does not keep a key's state in one place, so it cannot be read.")

    def key_groups(self, deployment: Any) -> KeyGroups | None:
        """For `moves_groups`: give the workers that keep the keys."""
        return KeyGroups(deployment)

    def with_key_groups(self, deployment: Any, groups: KeyGroups) -> Any:
        """For `moves_groups`: give the deployment with these in place of its `key_groups`."""
        return groups

    def key_of(self, operation: Any, port: str) -> Callable[[Any], Any] | None:
        """For `moves_groups`: say how the records sent to a port are keyed, if they are."""
        return operation.key  # type: ignore[no-any-return]

    def paged_state(self, state: Any, role: str) -> Any:
        """Give a worker's state in the form to go on with, at its first turn of each deployment."""
        return state

    def finish(self, ctx: Context, state: Any, role: str) -> Any:
        """At the end of input, once nothing is in flight in the node. Give the next state."""

    def advise(self, operation: Any, hottest: float, workers: int) -> str | None:
        """Name a better strategy, when one worker has far more than its share.

        `hottest` is the share of the commonest key.
        """
        return None


class Local(Strategy):
    """No workers: a stateless operation runs in the turn that emitted its records."""

    requires = ("react",)
    roles: tuple[str, ...] = ()

    def __init__(self) -> None:
        super().__init__()

    def check(self, operation: Any) -> None:
        if is_stateful(operation):
            raise UsageError(f"{self} keeps no state. Pass strategy=strategies.Keyed().")

    def keeps_state(self, operation: Any) -> bool:
        return False

    @paces
    def deliver(self, ctx: Context, batch: Batch) -> None:
        ctx.operation.apply(batch, ctx)


class Single(Local):
    """One worker for a stateless operation, such as a sink that writes one file."""

    roles = ("worker",)

    def __init__(self) -> None:
        Strategy.__init__(self, workers=1)

    def deploy(self, ctx: Deploying) -> Worker:
        return ctx.spawn()

    def deliver(self, ctx: Context, batch: Batch) -> None:
        ctx.send(ctx.deployment, batch)

    @paces
    def process(self, ctx: Context, batch: Batch, state: None, role: str) -> None:
        ctx.operation.apply(batch, ctx)
