"""Keep a vat's log of changes short, without stopping its turns.

The log is a snapshot and the changes since. A new generation starts with a shallow copy of the
containers, which is written a part with each commit, while the changes go on being logged behind
it. Its last part makes it current, and the older rows then go, a stretch with each commit. A
crash before that only wastes it.

A mutable value may be newer in the snapshot than the copy is. Then it was read, so a later change
replaces it.
"""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from anabranch.base.errors import DamagedStoreError
from anabranch.base.sizes import KB, MB
from anabranch.vats.containers import tracking
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.heap import EntryPickler, Heap
from anabranch.vats.core.records import Commit

_FIRST_PART = -(1 << 31)
"""Parts of a snapshot are numbered up from here, so that they sort before the changes."""
_ROW_BYTES = 200
"""What replaying a row costs, beyond its size."""
_PART_ENTRIES = 16_384
_STRETCH = 256 * KB
_SPEED_UP_WHILE_FLUSHING = 16
_READ_PER_SECOND = 400 * MB


class Journal:
    def __init__(self, vat: int, heap: Heap, context: HostContext) -> None:
        self._vat, self._heap, self._limits = vat, heap, context.limits
        self._ticks, self._on_progress = context.clock.ticks, context.on_progress
        self.is_outdated = False
        """Set when most entries have left the containers, to have a new generation begin."""
        self._seconds = 0.0
        """What pickling this generation took, which is about what unpickling it will."""
        self._generation = self._number = 0
        self._snapshot_bytes = self._log_bytes = 0
        self._most_entries = self._uncounted = 0
        self._unwritten: deque[tuple[Container, tuple[Sequence[Any], ...]]] = deque()
        self._position = self._part = self._stride = 0
        self._marks: list[tuple[int, int]] = []
        """Rows about `_STRETCH` bytes apart. Old rows are deleted from one mark to the next."""
        self._unmarked = 0
        self._rows: Counter[int] = Counter()
        self._obsolete: deque[tuple[int, int]] = deque()

    @property
    def compacting(self) -> bool:
        return bool(self._unwritten or self._obsolete or self.is_outdated)

    @property
    def replay_seconds(self) -> float:
        return 0.0 if self.is_outdated else self._seconds + self.size / _READ_PER_SECOND

    @property
    def size(self) -> int:
        return self._snapshot_bytes + self._log_bytes

    @property
    def rows(self) -> int:
        """How many rows the log has, so that a lost one is noticed."""
        return self._rows.total()

    def replay(
        self, current: int, rows: Iterable[tuple[int, int, bytes]], count: int
    ) -> Iterator[bytes]:
        """Give the blobs to apply, from the rows of generation `current` and later."""
        self._generation = current
        for generation, number, data in rows:
            self._generation, self._number = generation, max(0, number + 1)
            self._mark(generation, number, len(data))
            if generation == current and (number < 0 or not self.size):
                self._snapshot_bytes += len(data)
            else:
                self._log_bytes += len(data) + _ROW_BYTES
            if number >= 0 or generation == current:
                start = self._ticks()
                yield data
                self._seconds += self._ticks() - start
                self._on_progress()
        if self.rows != count:
            raise DamagedStoreError(
                f"The store is damaged: its state has {self.rows} rows, not {count}. "
                "Restore a backup."
            )

    def restart(self, group: Commit) -> None:
        """Drop the whole log in this commit, which must then write every container."""
        self._heap.forget_saved()
        self._next_generation()
        self._finish(group)

    @property
    def holds_a_copy(self) -> bool:
        """Is a snapshot under way? It keeps its entries in memory, even if they are flushed."""
        return bool(self._unwritten)

    def append(self, changes: bytes, seconds: float, group: Commit, *, flushing: bool) -> None:
        """`seconds` is how long the changes took to pickle. While `flushing`, a snapshot hurries,
        and no other begins."""
        self._seconds += seconds
        if changes:
            group.changes.append((self._vat, self._generation, self._number, changes))
            self._mark(self._generation, self._number, len(changes))
            if self.size:
                self._log_bytes += len(changes) + _ROW_BYTES
            else:
                self._snapshot_bytes = len(changes)
            self._number += 1
        is_free = not (self._unwritten or self._obsolete or flushing)
        if is_free and (self.is_outdated or (self.size and self._is_wasteful())):
            self._next_generation()
            self._unwritten.extend(
                (c, tracking.snapshot_of(c)) for c in self._heap.live() if tracking.saved_size(c)
            )
            if not self._unwritten:
                self._finish(group)
        # Parts outpace the changes, so that a snapshot ends under any load.
        least = self._limits.snapshot_part_bytes * (_SPEED_UP_WHILE_FLUSHING if flushing else 1)
        goal = self._snapshot_bytes + max(least, 2 * len(changes))
        if self._unwritten:
            start = self._ticks()
            self._write_part(goal, max(_PART_ENTRIES, len(changes) // 4), group)
            self._seconds += self._ticks() - start
        if self._obsolete:
            for _ in range(min(len(self._obsolete), 4 + 2 * len(changes) // _STRETCH)):
                mark = self._obsolete.popleft()
            group.pruned.append((self._vat, *mark))

    def _mark(self, generation: int, number: int, size: int) -> None:
        self._rows[generation] += 1
        self._unmarked += size + _ROW_BYTES
        if number < 0 or self._unmarked > _STRETCH:
            self._marks.append((generation, number))
            self._unmarked = 0

    def _finish(self, group: Commit) -> None:
        group.compacted.append((self._vat, self._generation))
        self._rows = Counter({self._generation: self._rows[self._generation]})
        start = self._generation, _FIRST_PART
        self._obsolete = deque([*sorted(mark for mark in self._marks if mark < start), start])
        self._marks = [mark for mark in self._marks if mark >= start]

    def _is_wasteful(self) -> bool:
        # Small state can afford a longer log, since replaying it is quick all the same.
        longer = min(8 * self._snapshot_bytes, 64 * self._limits.log_bytes)
        if self._log_bytes > max(2 * self._snapshot_bytes, longer) + self._limits.log_bytes:
            return True
        # Emptying or dropping a container logs almost nothing, so entries are counted too.
        self._uncounted += 16
        if self._uncounted < len(self._heap.containers) or self.size < self._limits.log_bytes:
            return False
        self._uncounted, entries = 0, sum(map(tracking.saved_size, self._heap.live()))
        self._most_entries = max(self._most_entries, entries)
        return entries < self._most_entries // 4

    def _next_generation(self) -> None:
        self._generation += 1
        self.is_outdated, self._seconds = False, 0.0
        self._number = self._snapshot_bytes = self._log_bytes = self._most_entries = 0
        self._position, self._part, self._stride = 0, _FIRST_PART, 1

    def _write_part(self, goal: int, entries: int, group: Commit) -> None:
        data = bytearray()
        try:
            while self._unwritten and self._snapshot_bytes + len(data) < goal and entries > 0:
                pickler = EntryPickler(self._heap)
                pickler.dump(self._take(self._stride))
                data += pickler.file.getbuffer()
                entries -= self._stride
                # Entries may be of any size, so adjust the stride to fill a quarter of a part.
                fitting = (
                    self._stride * self._limits.snapshot_part_bytes // 4 // pickler.file.tell()
                )
                self._stride = max(1, min(4 * self._stride, fitting, _PART_ENTRIES // 4))
        except Exception:  # a value was removed since the copy, and then became unpicklable
            self._unwritten.clear()
            return
        group.changes.append((self._vat, self._generation, self._part, bytes(data)))
        self._mark(self._generation, self._part, len(data))
        self._part += 1
        self._snapshot_bytes += len(data)
        if not self._unwritten:
            self._finish(group)

    def _take(self, count: int) -> list[tuple[Container, Any]]:
        changes = []
        while count > 0 and self._unwritten:
            container, columns = self._unwritten[0]
            rows = tuple(column[self._position : self._position + count] for column in columns)
            changes.append((container, tracking.change_from(container, rows)))
            count -= len(rows[0])
            self._position += len(rows[0])
            if self._position == len(columns[0]):
                self._unwritten.popleft()
                self._position = 0
        return changes
