"""Which workers a node has, as the store keeps it, and whether new code still fits them."""

import contextlib
import pickle
import types
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from anabranch.base.bindings import is_empty
from anabranch.base.errors import UsageError
from anabranch.base.keys import fingerprint
from anabranch.connectors.source import Source
from anabranch.flows.operation import has
from anabranch.flows.plan import Plan, gates_of, upstream
from anabranch.flows.pushing import Pushed
from anabranch.flows.strategy import MAX_WORKERS, Strategy, Worker
from anabranch.flows.watermarks import Timing
from anabranch.flows.workflow import Step
from anabranch.vats.core.messages import Placement, host_name
from anabranch.vats.status import HostInfo

READER = "reader"


@dataclass
class Layout:
    """A node's lasting facts. It holds users' objects only as bytes, so it loads without them."""

    strategy: str
    pickled_strategy: bytes | None
    """To drain the node with, when it is replaced by another."""
    options: int
    """A fingerprint of what else decides where state lies."""
    shown: str
    count: int
    workers: list[Worker]
    readers: list[Worker]
    deployment: bytes
    roles: tuple[str, ...]
    lasting: bool
    """Whether it has state, a position, or messages on their way."""
    stateless: bool
    end: str | None
    """"source" or "sink", if it is one."""
    kind: str
    named: bool
    signature: int
    before: list[str]
    gates: list[tuple[str, bool]]
    """The nodes that a source waits for, and whether each is endless."""
    shape: str | None
    way: str | None
    """How a source is read: "scanned", "polled" or "pushed"."""
    stampers: list[str] | None
    """For a node with watermarks: where its times come from. With none, they follow the clock."""
    timings: dict[str, Timing]
    tracks: dict[Hashable, int] = field(default_factory=dict)
    """Which reader has each track."""


class Birth(NamedTuple):
    worker: Worker
    slot: int
    state: Any


class Deploying:
    """The `ctx` of a strategy's `deploy` hook."""

    def __init__(self, step: Step, count: int, sites: "Sites") -> None:
        self.operation = step.operation
        self.workers = count
        """The strategy's `workers`, or else the number of hosts at the first deployment."""
        self.hosts = sites.hosts
        self.births: list[Birth] = []
        self._step, self._sites = step, sites

    def spawn(
        self,
        state: Any = None,
        role: str | None = None,
        *,
        host: str | None = None,
        label: str | None = None,
        near: Worker | None = None,
        away_from: Worker | None = None,
    ) -> Worker:
        """Make a worker. By default workers take the hosts in turn.

        `label` is "name" or "name=value". `near` shares another worker's host, and `away_from`
        avoids it if there is a choice.
        """
        roles = self._step.strategy.roles
        if (role := role or next(iter(roles), None)) not in roles:
            raise UsageError(f"{role!r} is not one of the strategy's roles, {roles}.")
        if len(self.births) >= 4 * MAX_WORKERS:
            raise UsageError(f"A node can have at most {4 * MAX_WORKERS:,} workers.")
        self.births.append(self._sites.place(str(role), state, host, label, near, away_from))
        return self.births[-1].worker


class Sites:
    """Numbers a job's workers, and gives each a slot. Slots in a row lie on hosts in a row."""

    def __init__(self, hosts: list[HostInfo], placement: Placement, number: int) -> None:
        self.hosts, self._placement, self.number = hosts, placement, number
        self._slots: dict[Worker, int] = {}
        self._next = number

    def place(
        self,
        role: str,
        state: Any = None,
        host: str | None = None,
        label: str | None = None,
        near: Worker | None = None,
        away_from: Worker | None = None,
    ) -> Birth:
        peer_of = self._placement.peer_of
        for other in (near, away_from):
            if other is not None and other not in self._slots:
                raise UsageError(f"near and away_from take a worker from ctx.spawn, not {other!r}.")
        slots = list(range(self._next, self._next + len(self.hosts)))
        if host is not None or near is not None:
            slots = [self._slots[near] if near else self._placement.slot_on(host)]
        if label is not None and not self._placement.lenient:
            fitting = {h.name for h in self.hosts if label in _spellings(h.labels)}
            # The host's own slot, so that the worker stays there when hosts are added.
            if not (slots := [peer_of(s) for s in slots if host_name(peer_of(s)) in fitting]):
                raise UsageError(f"No host that it may use has the label {label!r}.")
        if away_from is not None:
            slots = [s for s in slots if peer_of(s) != peer_of(self._slots[away_from])] or slots
        if host is None and near is None:
            self._next = slots[0] + 1
        worker, self.number = Worker(self.number, role), self.number + 1
        self._slots[worker] = slots[0]
        return Birth(worker, slots[0], state)


def _spellings(labels: dict[str, str]) -> set[str]:
    return {*labels, *(f"{name}={value}" for name, value in labels.items())}


def lay_out(plan: Plan, step: Step, count: int, sites: Sites) -> tuple[Layout, list[Birth]]:
    """Run a node's `deploy` hook. Nothing is spawned yet."""
    strategy, ctx = step.strategy, Deploying(step, count, sites)
    readers = [sites.place(READER) for _ in range(step.readers)]
    try:
        deployment = pickle.dumps(strategy.deploy(ctx), 5)
        if ctx.births and type(strategy).process is Strategy.process:
            raise UsageError("It spawns workers, but has no process hook.")
        if step.appender and step.appender.single and len(ctx.births) != 1:
            raise UsageError(f"{step.label} is one file, so it needs one worker. Name a folder.")
    except UsageError as error:
        raise UsageError(f"The {step} cannot be deployed with {strategy}: {error}") from None
    except Exception as error:
        error.add_note(f"In the deploy hook of {step}")
        raise
    pickled = None
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(strategy, 5)
    before = upstream(plan, step.name)
    stampers = [name for name in before if plan[name].operation.timing]
    layout = Layout(
        strategy=type(strategy).__qualname__,
        pickled_strategy=pickled,
        options=fingerprint([vars(strategy) | {"workers": None}, has(step.operation, "key")]),
        shown=repr(strategy),
        count=count,
        workers=[birth.worker for birth in ctx.births],
        readers=[birth.worker for birth in readers],
        deployment=deployment,
        roles=strategy.roles,
        lasting=bool(ctx.births or readers or step.appender),
        stateless=not (ctx.births and strategy.keeps_state(step.operation)),
        end="source" if step.source else "sink" if step.appender else None,
        kind=step.kind,
        named=step.named,
        signature=fingerprint([step.label, before, *_code_of(step.operation)]),
        before=before,
        gates=gates_of(plan, step.after),
        shape=step.source.shape if step.source else step.operation.shape,
        way=way_of(step.source) if step.source else None,
        stampers=stampers if has(step.operation, "on_watermark") else None,
        timings=step.timings,
    )
    return layout, readers + ctx.births


def way_of(source: Source[Any]) -> str:
    return "pushed" if isinstance(source, Pushed) else "polled" if source.polled else "scanned"


def _code_of(operation: object) -> Iterator[Any]:
    """Enough to tell two unnamed nodes of one class apart."""
    for value in getattr(operation, "__dict__", {}).values():
        code = getattr(value, "__code__", None)
        if isinstance(code, types.CodeType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if not is_empty(cell)]
            yield code.co_name, code.co_code, code.co_names, code.co_consts
            yield cells, value.__defaults__, value.__kwdefaults__
        elif callable(value):
            yield getattr(value, "__qualname__", repr(value).partition(" at 0x")[0])
        else:
            yield value


def check_names(plan: Plan, new: dict[str, Layout], old: dict[str, Layout], drop: set[str]) -> None:
    """Refuse to give stored state to a node that may not be its own, or to leave it with none."""
    for name in drop & plan.keys():
        raise UsageError(f"drop= names {plan[name]}, which is still there. Give that a new name.")
    for name, stored in old.items():
        if stored.lasting and name not in plan and name not in drop:
            others = [str(plan[n]) for n in plan if n not in old and new[n].lasting]
            hint = f"If it is now {' or '.join(others)}, pass name={name!r} there. " * bool(others)
            raise UsageError(
                f"The stored job has a node {name!r}, with state, and this workflow has none.\n"
                f"{hint}To delete its state, pass drop=[{name!r}] to deploy or start."
            )
        if name in plan and stored.lasting and stored.end != new[name].end:
            what = stored.end or "operation"
            raise UsageError(f"The {plan[name]} has the name of a stored {what}. Give it another.")
        if name in plan and stored.lasting and stored.shape != new[name].shape:
            raise UsageError(
                f"The {plan[name]} has the state of {stored.shape or 'another kind of step'}, and "
                f"is now {new[name].shape or 'something else'}.\nDeploy it as it was; or to start "
                f"it afresh, give it a new name, and pass drop=[{name!r}] to deploy or start."
            )
    matched = [n for n in plan if n in old and old[n].lasting and not plan[n].named]
    edited = [name for name in matched if old[name].signature != new[name].signature]
    for name in edited:
        kind = new[name].kind
        was, now = (
            {n: x for n, x in side.items() if x.kind == kind and not x.named} for side in (old, new)
        )
        alone = Counter(new[n].kind for n in edited)[kind] == 1
        taken = any(x.signature == new[name].signature for x in was.values())
        if was.keys() != now.keys() or not alone or taken:
            raise UsageError(
                f"The {plan[name]} has no name, and has changed along with others of its kind, so "
                f"it may not be the stored {name!r}.\nGive each the name that it had, one of "
                f"{sorted(was)}, with name=. Give a new one a new name."
            )


def must_be_replaced(step: Step, new: Layout, old: Layout) -> bool:
    """Does the node need other workers than it has? Raises if its state could not follow."""
    if len(new.readers) != len(old.readers) and old.lasting:
        raise UsageError(
            f"The {step} was deployed with readers={len(old.readers)}, and each keeps its own "
            "positions, so that cannot change."
        )
    if old.end == "source" and (new.way == "pushed") != (old.way == "pushed"):
        raise UsageError(
            f"The {step} has changed between a source and an iterator or a batch stage, so its "
            "position means nothing.\nGive it a new name, to read it from its start."
        )
    roles, were = ([worker.role for worker in x.workers] for x in (new, old))
    now, before = (
        (x.strategy, x.options, x.count, x.stateless, len(x.readers)) for x in (new, old)
    )
    if (now, roles) == (before, were):
        return False
    if old.stateless or (
        step.strategy.rescale and not new.stateless and set(were) <= set(new.roles)
    ):
        return True
    raise UsageError(
        f"The {step} has its state in {len(were)} workers of {old.shown}. It now has "
        f"{step.strategy}, or has gained or lost its key, and no rescale hook can move that state."
        "\nDeploy it as it was, "
        f"or start it afresh under a new name, with deploy(cluster, drop=[{step.name!r}])."
    )
