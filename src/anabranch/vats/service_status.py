"""The status of compiled programs. It reads the summaries that their vats save, and no code."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from anabranch.base.text import counted, printable
from anabranch.vats.store.tables import Store

_LONG_WAIT = 1.0


@dataclass(frozen=True)
class TransactionStatus:
    committed: int = 0
    failed: int = 0
    """Those that raised or were refused, and so were undone."""
    queued: int = 0
    reruns: int = 0
    """Runs that did not count, because they only found out which keys to fetch."""
    conflicts: int = 0
    """Transactions that used a key which an earlier call of the same batch had written."""
    conflict_keys: list[tuple[str, int]] = field(default_factory=list)
    """The keys with the most recent conflicts, such as `("balance['ann']", 12)`."""

    def __str__(self) -> str:
        counts = f"{self.committed:,} committed, {self.failed:,} failed, {self.queued:,} queued"
        keys = ", ".join(f"{key} ({count:,})" for key, count in self.conflict_keys[:3])
        conflicts = f"{self.conflicts:,} conflicts" + f", most at {keys}" * bool(keys)
        return f"transactions: {counts}, {self.reruns:,} reruns, {conflicts}"


@dataclass(frozen=True)
class ServiceStatus:
    name: str
    workers: int
    fields: dict[str, str]
    under_way: dict[str, int]
    """By method: how many calls, or batches of them, are between two tasks."""
    transactions: TransactionStatus | None
    error: str | None
    """Why it cannot go on, or why its transactions cannot."""

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        lines = [f"service {self.name}: {counted(self.workers, 'worker')}"]
        lines += [f"  {name}: {count:,} under way" for name, count in self.under_way.items()]
        lines += [f"  {part}" for part in (self.transactions, self.error) if part]
        return "\n".join(printable(line.replace("\n", " ")) for line in lines)


def read_service(store: Store, name: str, controller: int, now: float) -> ServiceStatus:
    workers, fields, *more = store.summary(controller) or ([], {})
    under_way: Counter[str] = Counter()
    for worker in workers:
        for (method, _), count in (store.summary(worker) or {}).items():
            under_way[method] += count
    counts = dict(more[0]) if more and more[0] else None
    closing_since = counts and counts.pop("closing_since")
    holds = filter(None, map(store.hold, [controller, *workers]))
    error = next((f"it is {hold.state}: {hold.reason}" for hold in holds), None)
    if not error and closing_since and now - closing_since > _LONG_WAIT:
        cause = f"calls of {', '.join(under_way)} to end" if under_way else "its workers"
        error = f"transactions have waited {now - closing_since:.0f} s for {cause}"
    transactions = TransactionStatus(**counts) if counts else None
    return ServiceStatus(name, len(workers), fields, dict(under_way), transactions, error)
