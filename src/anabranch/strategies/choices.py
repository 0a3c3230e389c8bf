"""Send each record to the least loaded of its key's candidates (Nasir et al., ICDE 2015 and 2016).

Senders share nothing: each balances its own load, and finds its own hot keys.
"""

import functools
import math
import random
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from anabranch.flows.context import Batch, Context, Worker
from anabranch.flows.routing import hashes_of, keys_of
from anabranch.flows.status.hotkeys import HotKeys
from anabranch.strategies.splitting import Splitting

_EPSILON = 1e-4
_RECORDS_BETWEEN_REFRESHES = 1000
_MOST_EXCESS_LOAD = 100_000
"""How far one worker's load is remembered to lie above the least, so that an old skew fades."""


class PartialKey(Splitting):
    """Each key has two candidates."""

    def wider(self, ctx: Context, codes: list[int], n: int) -> dict[int, Sequence[int]]:
        """Give the candidates of the keys that have more than two, by the key's hash."""
        return {}

    def route(self, ctx: Context, batch: Batch, workers: list[Worker]) -> Any:
        n, codes = len(workers), hashes_of(batch, keys_of(batch, ctx.operation.key))
        loads, wider = ctx.local.get("loads") or [0] * n, self.wider(ctx, codes, n)
        parts: list[list[Any]] = [[] for _ in workers]
        for record, code in zip(batch, codes, strict=True):
            if code in wider:
                chosen = min(wider[code], key=loads.__getitem__)
            else:
                first, second = _pair(code, n)
                chosen = first if loads[first] <= loads[second] else second
            loads[chosen] += 1
            parts[chosen].append(record)
        least = min(loads)
        ctx.local["loads"] = [min(load - least, _MOST_EXCESS_LOAD) for load in loads]
        return zip(workers, parts, strict=True)

    def advise(self, operation: Any, hottest: float, workers: int) -> str | None:
        return "WChoices would split the hot keys further." if type(self) is PartialKey else None


class WChoices(PartialKey):
    """A hot key, with more than a fifth of one worker's fair share, may go to any worker."""

    def wider(self, ctx: Context, codes: list[int], n: int) -> dict[int, Sequence[int]]:
        sketch = ctx.local.setdefault("sketch", HotKeys(max(100, 10 * n)))
        sketch.add(Counter(codes))
        hot = sketch.above(1 / (5 * n))
        count = self.choices(ctx, list(hot.values()), n, len(codes))
        return {code: _candidates(code, n)[:count] for code in hot}

    def choices(self, ctx: Context, shares: list[float], n: int, records: int) -> int:
        return n


class DChoices(WChoices):
    """A hot key has as few candidates as will balance the load."""

    def choices(self, ctx: Context, shares: list[float], n: int, records: int) -> int:
        count, age = ctx.local.get("choices", (n, math.inf))
        if age >= _RECORDS_BETWEEN_REFRESHES:
            count, age = fewest_choices(sorted(shares, reverse=True), n), 0
        ctx.local["choices"] = count, age + records
        return int(count)


def fewest_choices(shares: list[float], n: int) -> int:
    """Give the least d with which each prefix of the hot keys fits the workers it can reach."""
    prefixes = list(accumulate(shares))

    def fits(d: int, h: int, prefix: float) -> bool:
        x, hot = 1 - (1 - 1 / n) ** (h * d), prefixes[-1]
        return prefix + x**d * (hot - prefix) + x * x * (1 - hot) <= x * (1 + n * _EPSILON)

    tries = range(max(2, math.ceil(max(shares, default=0) * n)), n)
    return next((d for d in tries if all(fits(d, h, p) for h, p in enumerate(prefixes, 1))), n)


def _pair(code: int, n: int) -> tuple[int, int]:
    first = code % n
    return first, (first + 1 + (code >> 32) % (n - 1 or 1)) % n


@functools.lru_cache(maxsize=4096)
def _candidates(code: int, n: int) -> list[int]:
    """An order of all the workers that the key decides, and that begins with its pair."""
    return list(dict.fromkeys([*_pair(code, n), *random.Random(code).sample(range(n), n)]))
