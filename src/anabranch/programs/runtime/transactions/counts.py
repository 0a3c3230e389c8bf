"""What the status shows of a service's transactions."""

from collections import Counter
from typing import Any

_KEYS_KEPT = 20
_FORGET_AFTER = 10_000


class TransactionCounts:
    def __init__(self) -> None:
        self.committed = self.failed = self.reruns = self.conflicts = 0
        self._keys: Counter[str] = Counter()
        """Conflicts by key. They are halved as they grow, so that recent ones stand out."""

    def add_conflicts(self, keys: Counter[tuple[str, Any]]) -> None:
        for (field, key), count in keys.most_common(_KEYS_KEPT):
            self._keys[f"{field}[{key!r:.80}]"] += count
        divisor = 2 if self._keys.total() > _FORGET_AFTER else 1
        kept = self._keys.most_common(_KEYS_KEPT)
        self._keys = Counter({key: n // divisor for key, n in kept if n >= divisor})

    def summary(self) -> dict[str, Any]:
        counts = {name: count for name, count in vars(self).items() if name != "_keys"}
        return counts | {"conflict_keys": self._keys.most_common(10)}
