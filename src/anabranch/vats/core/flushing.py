"""Move the recent entries of a vat's large containers to pages, a part with each commit."""

from collections import deque
from typing import Any

from anabranch.base.sizes import MB
from anabranch.vats.containers import LargeDict
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.containers.large.positions import END
from anabranch.vats.core.outcomes import Undo

_COMMIT_BYTES, _URGENT_BYTES = MB, 4 * MB
"""Turns wait while a part is written, so it is small, unless the flush is urgent."""
_SHARD_COST = 2000


class Flush:
    """One pass over some containers. It is not saved: after a restart, another begins."""

    def __init__(
        self, containers: list[LargeDict[Any, Any]], *, values: bool, cached: bool
    ) -> None:
        """Without `values`, only deletions are written. If `cached`, entries stay in memory too."""
        self.values, self.cached = values, cached
        self.written = self.stuck = 0
        """Bytes, and how many entries had to stay."""
        self._left, self._position = deque(containers), 0

    @property
    def is_done(self) -> bool:
        return not self._left

    def go_on(self, *, urgent: bool) -> None:
        """With the vat as the thread's scope. Raises `Undo`."""
        room = _URGENT_BYTES if urgent else _COMMIT_BYTES
        while self._left and room > 0:
            entries = entries_of(self._left[0])
            try:
                self._position, size, stuck = entries.flush(
                    self._position, values=self.values, cached=self.cached
                )
            except Exception as error:
                raise Undo("its state cannot be written to pages") from error
            self.written, self.stuck = self.written + size, self.stuck + stuck
            room -= size + _SHARD_COST
            if self._position == END:
                self._left.popleft()
                self._position = 0
