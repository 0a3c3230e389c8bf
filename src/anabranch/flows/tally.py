"""What one worker has counted, for a job's status."""

import contextlib
import random
from collections import Counter
from typing import Any

from anabranch.flows.hotkeys import HotKeys
from anabranch.flows.operation import has
from anabranch.flows.workflow import Step

Counts = dict[tuple[str, str], int]
"""By (node, what): in, out, late, sent to its workers, or processed by them."""
_SAMPLE, _LONGEST_GAP = 16, 10_000


class Tally:
    def __init__(self) -> None:
        self.counts: Counts = {}
        self.troubles: dict[str, str] = {}
        """Why it waits for a node's source or sink."""
        self.asked_at: dict[str, float] = {}
        """When it asked one that has yet to answer."""
        self._sampled_at: dict[str, int] = {}
        self._keys: dict[str, HotKeys] = {}

    def add(self, node: str, what: str, count: int) -> None:
        self.counts[node, what] = self.counts.get((node, what), 0) + count

    def note_trouble(self, node: str, trouble: str | None) -> None:
        if trouble is None:
            self.troubles.pop(node, None)
        else:
            self.troubles[node] = trouble

    def enter(self, step: Step, port: str, records: list[Any]) -> None:
        """Count records that come to a node, and look at the keys of a few."""
        self.add(step.name, "in", size := len(records))
        total = self.counts[step.name, "in"]
        weight = total - self._sampled_at.get(step.name, 0)
        if weight >= min(total // 64, _LONGEST_GAP) and has(
            operation := step.operation.on(port), "key"
        ):
            self._sampled_at[step.name] = total
            sample = records if size <= _SAMPLE else random.Random(total).sample(records, _SAMPLE)
            with contextlib.suppress(Exception):  # the strategy will meet the error too
                keys = Counter(f"{operation.key(record)!r:.80}" for record in sample)
                weighted = {key: n * weight / len(sample) for key, n in keys.items()}
                self._keys.setdefault(step.name, HotKeys(24)).add(weighted)

    def hot_keys(self) -> dict[str, dict[str, float]]:
        """Give each node's commonest keys, with their shares of what this worker sent there."""
        return {node: keys.above(0.01) for node, keys in self._keys.items()}
