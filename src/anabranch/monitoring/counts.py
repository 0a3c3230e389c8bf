"""Count a store's rows for metrics and the dashboard, without slowing a large store."""

import math
import time

from anabranch.vats.core.records import NEVER_DUE
from anabranch.vats.store.tables import Store

_QUICK_SECONDS, _KEEP_FACTOR = 0.01, 200
_SLOW_TO_COUNT = {
    "vats": "vats",
    "methods": "methods",
    "effects": "effects",
    "timers": f"timers WHERE due < {NEVER_DUE}",
}
_MESSAGES = """
    SELECT (SELECT COUNT(*) FROM held) + COALESCE(SUM(a.sent - COALESCE(b.received, 0)), 0)
    FROM lanes a LEFT JOIN lanes b ON b.host = a.peer AND b.peer = a.host WHERE a.peer >= 0"""


class Counts:
    """Where counting is slow, the counts are kept for 200 times as long as it took."""

    def __init__(self) -> None:
        self._kept: dict[str, int] = {}
        self._until = -math.inf

    def of(self, store: Store) -> dict[str, int]:
        def count(rows: str) -> int:
            return int(store.database.query(f"SELECT COUNT(*) FROM {rows}")[0][0])

        if (start := time.monotonic()) >= self._until:
            self._kept = {name: count(rows) for name, rows in _SLOW_TO_COUNT.items()}
            seconds = time.monotonic() - start
            self._until = start + (_KEEP_FACTOR * seconds if seconds > _QUICK_SECONDS else 0)
        messages = int(store.database.query(_MESSAGES)[0][0])
        return self._kept | {"held_vats": count("holds"), "messages": messages}
