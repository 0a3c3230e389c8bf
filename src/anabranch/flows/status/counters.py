"""What one worker has counted, for a job's status."""

import contextlib
import logging
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any

from anabranch.flows.callbacks import has
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.status.hotkeys import HotKeys
from anabranch.vats.scope import thread

NodeCounts = dict[tuple[str, str], int]
"""By (node, what): in, out, late, sent to its workers, or processed by them; and microseconds.
Three are no counts: `behind_since` and `sampled_at` are times, and `recent` weighs the hot keys."""
HALF_LIFE = 2.0
"""Of a key's share, in seconds."""
_LEAST_KEPT = 50
_SAMPLE, _LONGEST_GAP = 16, 10_000
Decision = tuple[float, str, str]
"""When, at which node, and what."""
_MOST_DECISIONS = 20


def with_decision(earlier: Sequence[Decision], node: str, text: str, now: float) -> list[Decision]:
    return [*earlier, (now, node, text[:500])][-_MOST_DECISIONS:]


class Counters:
    decisions: Sequence[Decision] = ()

    def __init__(self) -> None:
        self.counts: NodeCounts = {}
        self.troubles: dict[str, str] = {}
        """Why it waits for a node's source or sink."""
        self.asked_at: dict[str, float] = {}
        """When it asked one that has yet to answer."""
        self._sampled_at: dict[str, int] = {}
        self._keys: dict[str, HotKeys] = {}

    def add(self, node: str, what: str, count: int) -> None:
        self.counts[node, what] = self.counts.get((node, what), 0) + count

    def note(self, node: str, text: str, now: float) -> None:
        self.decisions = with_decision(self.decisions, node, text, now)

    def note_trouble(self, job: str, node: str, trouble: str | None) -> None:
        if trouble and node not in self.troubles:
            thread.scope.notify(logging.WARNING, f"The job {job!r} is waiting: {trouble}")
        if trouble is None:
            self.troubles.pop(node, None)
        else:
            self.troubles[node] = trouble

    def enter(self, spec: NodeSpec, port: str, records: Sequence[Any], now: float) -> None:
        """Count records that come to a node, and look at the keys of a few."""
        self.add(spec.name, "in", size := len(records))
        total = self.counts[spec.name, "in"]
        weight = total - self._sampled_at.get(spec.name, 0)
        is_due = (
            weight >= min(total // 64, _LONGEST_GAP) or now > self._last_sample(spec.name) + 0.25
        )
        if is_due and has(operation := spec.operation.on(port), "key"):
            self._sampled_at[spec.name] = total
            sample = records if size <= _SAMPLE else random.Random(total).sample(records, _SAMPLE)
            with contextlib.suppress(Exception):  # the strategy will meet the error too
                keys = Counter(f"{operation.key(record)!r:.80}" for record in sample)
                weighted = {key: n * weight / len(sample) for key, n in keys.items()}
                self._add_keys(spec.name, weighted, 0, now)

    def _last_sample(self, node: str) -> float:
        return self.counts.get((node, "sampled_at"), 0) / 1000

    def _add_keys(self, node: str, weighted: dict[str, float], others: float, now: float) -> None:
        keys = self._keys.setdefault(node, HotKeys(24))
        if keys.total > _LEAST_KEPT:
            passed = max(0.0, now - self._last_sample(node))
            keys.fade(max(0.5 ** (passed / HALF_LIFE), _LEAST_KEPT / keys.total))
        keys.add(weighted)
        keys.total += others
        self.counts[node, "sampled_at"], self.counts[node, "recent"] = (
            int(now * 1000),
            int(keys.total),
        )

    def note_lag(self, node: str, now: float, *, is_behind: bool) -> None:
        if is_behind:
            self.counts.setdefault((node, "behind_since"), int(now * 1000))
        else:
            self.counts.pop((node, "behind_since"), None)

    def take_over(self, other: "Counters") -> None:
        """Add what a helper has counted."""
        for (node, what), count in other.counts.items():
            if what not in ("sampled_at", "recent"):
                self.add(node, what, count)
        for now, node, text in other.decisions:
            self.note(node, text, now)
        for node, shares in other.hot_keys().items():
            weighted = {key: share * other.counts[node, "in"] for key, share in shares.items()}
            rest = other.counts[node, "in"] - sum(weighted.values())
            self._add_keys(node, weighted, max(0, rest), thread.scope.now())

    def hot_keys(self) -> dict[str, dict[str, float]]:
        """Give each node's commonest keys, with their shares of what this worker sent there."""
        return {node: keys.above(0.01) for node, keys in self._keys.items()}
