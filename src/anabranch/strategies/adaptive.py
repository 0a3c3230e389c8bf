"""Key grouping that moves key groups off busy workers, and splits keys that are too hot for one.

Senders find hot keys, each in its own records. Keepers count the records of their key groups, and
tell the first keeper, which decides what moves.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from anabranch.base.checks import require_count, require_seconds
from anabranch.base.text import counted
from anabranch.flows.callbacks import has, paces
from anabranch.flows.context import Batch, Context, Deploying, Worker
from anabranch.flows.groups import KeyGroups
from anabranch.flows.routing import deal, hashes_of, keys_of, scatter
from anabranch.strategies.keyed import MOVED, Keyed, States
from anabranch.strategies.splitting import PARTIAL, Roles, Splitting
from anabranch.vats.containers import Dict
from anabranch.vats.verbs import now

LOADS = "loads"
_SAMPLE = 64
_HOT, _COOL = 1.1, 0.5
"""In multiples of a worker's fair share: a key is split above _HOT, and joined below _COOL."""
_BUSY, _EVEN = 1.3, 1.05
"""Likewise: groups move off a worker whose load is above _BUSY, until it is down to _EVEN."""
_LEAST_GAIN = 0.9
_RECORDS_FOR_A_MOVE = 10
"""Times `min_records`. A move costs more than a split, so it needs more evidence."""


class Adaptive(Splitting):
    """Starts as `Keyed`. Where the operation has `merge` and no timers, hot keys go to splitters.

    Loads are compared every `check_every` seconds. No decision rests on fewer than `min_records`
    records for each worker.
    """

    allows_shortcuts = moves_groups = True

    def __init__(
        self,
        workers: int | None = None,
        *,
        merge_every: float = 1,
        check_every: float = 1,
        min_records: int = 50,
    ) -> None:
        super().__init__(workers, merge_every=merge_every)
        require_seconds("check_every", check_every)
        require_count("min_records", min_records, 1)
        self.check_every, self.min_records = check_every, min_records

    def check(self, operation: Any) -> None:
        """It runs all that `Keyed` does."""

    def deploy(self, ctx: Deploying) -> Roles:
        count = ctx.workers if _can_split(ctx.operation) else 0
        splitters = [ctx.spawn(Dict(), role="splitter") for _ in range(count)]
        return Roles(splitters, Keyed.deploy(self, ctx))

    def key_of(self, operation: Any, port: str) -> Callable[[Any], Any] | None:
        return None if port == LOADS else super().key_of(operation, port)

    def deliver(self, ctx: Context, batch: Batch) -> None:
        splitters, keepers = ctx.deployment
        key, cool = ctx.operation.key, list(batch)
        if len(splitters) > 1 and _can_split(ctx.operation) and (hot := self._hot_keys(ctx, batch)):
            coded = list(zip(batch, hashes_of(batch, keys_of(batch, key)), strict=True))
            cool = [record for record, code in coded if code not in hot]
            for worker, part in deal([r for r, code in coded if code in hot], splitters, ctx):
                ctx.send(worker, part)
        for worker, part in scatter(cool, key, keepers):
            ctx.send(worker, part)

    @paces
    def process(self, ctx: Context, batch: Batch, states: States, role: str) -> None:
        if role == "splitter" or batch.port in (PARTIAL, MOVED):
            super().process(ctx, batch, states, role)
        elif batch.port == LOADS:
            self._compare_loads(ctx, batch)
        elif (keys := self._react(ctx, batch, states)) and len(ctx.deployment.keepers) > 1:
            self._count_load(ctx, keys)

    @paces
    def on_timer(self, ctx: Context, keys: list[Any], states: States, role: str) -> None:
        if role == "splitter":
            super().on_timer(ctx, keys, states, role)
        else:
            Keyed.on_timer(self, ctx, keys, states, role)

    def advise(self, operation: Any, hottest: float, workers: int) -> str | None:
        if hottest > _HOT / workers and not _can_split(operation):
            return "Adaptive can split a key only if it has no timers, and merges in any order."
        return None

    # Hot keys. A sender's `ctx.local` stays empty while there is no sign of one.

    def _hot_keys(self, ctx: Context, batch: Batch) -> dict[int, str]:
        """Give the hash and the name of each key to split."""
        sample, fair = _sample(batch), 1 / len(ctx.deployment.splitters)
        codes = hashes_of(sample, keys := keys_of(sample, ctx.operation.key))
        counts, local = Counter(codes), ctx.local
        if "watched" not in local and max(counts.values()) <= _HOT * fair * len(sample):
            return {}
        hot, records, watched = local.get("watched", ({}, 0, {}))
        for code, count in counts.most_common(2 * len(ctx.deployment.splitters)):
            name, before = watched.get(code) or (f"{keys[codes.index(code)]!r:.80}", 0)
            watched[code] = name, before + count * len(batch) / len(sample)
        local["watched"] = hot, records + len(batch), watched
        if records + len(batch) >= self.min_records / fair:
            shares = {code: n / (records + len(batch)) for code, (_, n) in watched.items()}
            for code in [code for code in hot if shares.get(code, 0) < _COOL * fair]:
                ctx.note(f"Joined the key {hot.pop(code)} again, because it has cooled.")
            for code, share in shares.items():
                if share > _HOT * fair and code not in hot:
                    hot[code] = name = watched[code][0]
                    ctx.note(f"Split the key {name}, because it had {share:.0%} of the records.")
            local["watched"] = hot, 0, {}
            if not hot:
                del local["watched"]
        return dict(hot)

    # Busy workers

    def _count_load(self, ctx: Context, keys: list[Any]) -> None:
        groups, sample = KeyGroups(ctx.deployment.keepers), _sample(keys)
        since, counts = ctx.local.setdefault("counted", (now(), {}))
        for code in hashes_of(sample, sample):
            group = code % groups.groups
            counts[group] = counts.get(group, 0) + len(keys) / len(sample)
        if (seconds := now() - since) > require_seconds("check_every", self.check_every):
            ctx.send(groups[0], [(ctx.worker, seconds, counts)], LOADS)
            ctx.local["counted"] = now(), {}

    def _compare_loads(self, ctx: Context, reports: Batch) -> None:
        groups = KeyGroups(ctx.deployment.keepers)
        since, heard = ctx.local.setdefault("heard", (now(), {}))
        for worker, seconds, counts in reports:
            earlier_seconds, total = heard.get(worker, (0, Counter()))
            total.update(counts)
            heard[worker] = earlier_seconds + seconds, total
        records = sum(total.total() for _, total in heard.values())
        is_enough = records >= _RECORDS_FOR_A_MOVE * self.min_records * len(groups)
        # A keeper that gets no records does not report.
        if is_enough and (len(heard) >= len(groups) or now() - since >= 1.5 * self.check_every):
            del ctx.local["heard"]
            rates = {
                group: count / seconds
                for worker, (seconds, total) in heard.items()
                for group, count in total.items()
                if groups.owner(group) == worker
            }
            _even_out(ctx, groups, rates)


def _even_out(ctx: Context, groups: KeyGroups, rates: dict[int, float]) -> None:
    loads = dict.fromkeys(groups, 0.0)
    for group, rate in rates.items():
        loads[groups.owner(group)] += rate
    fair, busiest = sum(loads.values()) / len(loads), max(loads, key=loads.__getitem__)
    before, moves = loads[busiest], dict[int, Worker]()
    if before <= _BUSY * fair:
        return
    for group in sorted(rates, key=rates.__getitem__, reverse=True):
        owner, idlest = groups.owner(group), min(loads, key=loads.__getitem__)
        stays_even = loads[idlest] + rates[group] <= max(_EVEN * fair, loads[owner] - rates[group])
        if loads[owner] > _EVEN * fair and stays_even:
            moves[group] = idlest
            loads[owner] -= rates[group]
            loads[idlest] += rates[group]
    if max(loads.values()) < _LEAST_GAIN * before:
        why = f"worker {groups.index(busiest) + 1} had {before / fair:.1f} times its share"
        count = counted(len(moves), "key group")
        ctx.reroute(groups.moved(moves), f"Moved {count}, because {why} of the records.")


def _can_split(operation: Any) -> bool:
    can_merge = has(operation, "merge") and getattr(operation, "merges_in_any_order", True)
    return can_merge and not has(operation, "on_timer")


def _sample(items: list[Any]) -> list[Any]:
    """Take eight short runs. Every nth item could miss keys that come in a repeating order."""
    if len(items) <= _SAMPLE:
        return list(items)
    stride = len(items) // 8
    return [item for n in range(0, 8 * stride, stride) for item in items[n : n + _SAMPLE // 8]]
