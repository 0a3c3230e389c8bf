"""Decide what leaves a host's memory: to keep within `memory=`, and to keep restarts quick.

A restart reads a vat's log, and none of its pages. So even without a budget, a vat whose log has
become slow to read is flushed. Its entries then stay in memory as well. Flushing takes longer than
most turns do, so without a budget it waits until the host has time to spare, up to a limit.
"""

import heapq
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from anabranch.base.sizes import KB, weigh
from anabranch.vats.containers import LargeDict, Matrix, tracking
from anabranch.vats.containers.large.entries import Entries
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.flushing import Flush
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import Promise

_FLUSH_FROM = 0.75
"""Flushing starts at this share of the budget. Turns go on until the whole budget is used."""
_VAT_BYTES, _CONTAINER_BYTES, _SLOT_BYTES, _CELL_BYTES = 4 * KB, 400, 90, 110
_UNPICKLED = 4
"""Objects are taken to be this many times as large as their pickles."""
_SAMPLE = 16
_WEIGHING_SHARE = 0.02
"""The share of the host's time that weighing a vat may take."""
_BUSY_SECONDS = 1.0
_SHORT_LOG, _OVERDUE_LOG = 0.05, 8
"""Lengths of a log, as multiples of `Limits.replay_seconds`."""


@dataclass(slots=True)
class _Usage:
    """Of one vat. Sizes are estimates, in bytes."""

    state: int = 0
    cache: int = 0
    heads: int = 0
    fixed: int = 0
    """The part of `state` that the last flush could not move."""
    weigh_at: float = 0.0
    weigh_at_log_size: int = 0
    """The clock alone is not enough: a host that stalls while it weighs would wait for long."""
    patience: int = 1
    """Doubles when a flush has not shortened the log, because most of it is other containers."""
    log_size: int = 0
    """The size of the vat's log when the flush began."""

    @property
    def total(self) -> int:
        return self.state + self.cache + self.heads


class Budget:
    def __init__(self, context: HostContext) -> None:
        self._limits, self._ticks = context.limits, context.clock.ticks
        self._usage: dict[int, _Usage] = {}
        self.flushing: set[int] = set()
        self._total = 0

    @property
    def stops_turns(self) -> bool:
        """Must turns wait until a flush has made room?"""
        memory = self._limits.memory
        return memory is not None and self._total > memory and bool(self.flushing)

    def forget(self, vat: int) -> None:
        if usage := self._usage.pop(vat, None):
            self._total -= usage.total
            self.flushing.discard(vat)

    def note_commit(self, vat: Vat) -> None:
        if self._limits.memory is None and not vat.heap.large:
            return
        if (usage := self._usage.get(vat.id)) is None:
            usage = self._usage[vat.id] = _Usage()
        if vat.flush is not None and vat.flush.is_done:
            self._end_flush(vat, vat.flush, usage)
        elif (
            self._ticks() >= usage.weigh_at
            or vat.journal.size > usage.weigh_at_log_size
            or self.stops_turns
        ):
            self._weigh(vat, usage)
        if vat.flush is None and vat.heap.large:
            large = vat.heap.large_containers()
            if self._is_log_longer(vat, _OVERDUE_LOG if self._limits.memory is None else 1):
                self._start_flush(vat, Flush(large, values=True, cached=True))
            elif emptied := [own for own in large if entries_of(own).has_many_deleted()]:
                self._start_flush(vat, Flush(emptied, values=False, cached=False))

    def shorten_logs(self, vats: Iterable[Vat], *, thoroughly: bool) -> bool:
        """Flush each vat whose log is slow to read. Say if there is none."""
        are_short = True
        for vat in (vat for vat in vats if vat.heap.large and vat.id in self._usage):
            if vat.flush is None and self._is_log_longer(vat, _SHORT_LOG if thoroughly else 1):
                self._start_flush(vat, Flush(vat.heap.large_containers(), values=True, cached=True))
            if vat.flush is not None or vat.journal.is_outdated or vat.journal.holds_a_copy:
                are_short = False
        return are_short

    def _is_log_longer(self, vat: Vat, factor: float) -> bool:
        longest = factor * self._limits.replay_seconds * self._usage[vat.id].patience
        return vat.journal.replay_seconds > longest

    def make_room(self, vats: Mapping[int, Vat], used: Mapping[int, float]) -> list[int]:
        """Drop caches and start flushes. Give the vats that should leave, of `vats`, which has
        the least recently used first."""
        memory = self._limits.memory
        if memory is None or self._total <= (goal := _FLUSH_FROM * memory):
            return []
        usages = [(vats[id], usage) for id, usage in self._usage.items()]
        heads_are_many = sum(usage.heads for _, usage in usages) > memory / 2
        for vat, usage in usages:
            if self._total > goal and (usage.cache or (heads_are_many and usage.heads)):
                self._drop_caches(vat, usage, heads_are_many)
        movable = {
            vat.id: usage.state - usage.fixed
            for vat, usage in usages
            if vat.heap.large and usage.state - usage.fixed > usage.fixed / 8
        }
        if self._total > goal and movable and not self.flushing:
            vat = vats[max(movable, key=movable.__getitem__)]
            if movable[vat.id] > memory / 64:
                self._start_flush(
                    vat, Flush(vat.heap.large_containers(), values=True, cached=False)
                )
        excess = self._total - goal - sum(size for size in movable.values() if size > memory / 64)
        return self._idle_vats(vats, used, excess)

    def _idle_vats(
        self, vats: Iterable[int], used: Mapping[int, float], excess: float
    ) -> list[int]:
        """Choose vats to unload. Busy ones are left out, since they would only be loaded again."""
        leaving, busy_since = list[int](), self._ticks() - _BUSY_SECONDS
        for id in vats:
            if excess <= 0 or used[id] > busy_since:
                break
            leaving.append(id)
            excess -= self._usage[id].total
        return leaving

    def _start_flush(self, vat: Vat, flush: Flush) -> None:
        vat.flush, self._usage[vat.id].log_size = flush, vat.journal.size
        self.flushing.add(vat.id)

    def _end_flush(self, vat: Vat, flush: Flush, usage: _Usage) -> None:
        vat.flush = None
        self.flushing.discard(vat.id)
        self._weigh(vat, usage)
        if not flush.values:
            return
        if flush.cached:
            usage.patience = 2 * usage.patience if 8 * flush.written < usage.log_size else 1
        if self._limits.memory is not None:
            recent = [entries.recent for entries in _entries(vat)]
            movable_share = 1 - min(1, flush.stuck / max(1, sum(map(len, recent))))
            usage.fixed = usage.state - int(movable_share * sum(map(_weight, recent)))

    def _drop_caches(self, vat: Vat, usage: _Usage, with_heads: bool) -> None:
        for entries in _entries(vat):
            entries.cache = {}
            if with_heads:
                entries.table.forget_heads()
        if vat.flush is not None:
            vat.flush.cached = False
        self._total -= usage.cache + usage.heads * with_heads
        usage.cache, usage.heads = 0, 0 if with_heads else usage.heads

    def _weigh(self, vat: Vat, usage: _Usage) -> None:
        if self._limits.memory is None:
            return
        start, before = self._ticks(), usage.total
        usage.state = _VAT_BYTES + _UNPICKLED * len(vat.state) + _total_weight(vat.heap.live())
        usage.cache = sum(_weight(entries.cache, skip=(Promise,)) for entries in _entries(vat))
        usage.heads = sum(entries.table.heads_weight for entries in _entries(vat))
        if vat.flush is None:  # a sample misses the few very large values that the log has
            usage.state = max(usage.state, vat.journal.size // 3)
        usage.fixed = min(usage.fixed, usage.state)
        self._total += usage.total - before
        usage.weigh_at = start + (self._ticks() - start) / _WEIGHING_SHARE
        usage.weigh_at_log_size = vat.journal.size + self._limits.memory // 8


def _entries(vat: Vat) -> list[Entries]:
    return list(map(entries_of, vat.heap.large_containers()))


def _total_weight(containers: list[Container]) -> int:
    """Weigh the longest, and a sample of the others."""
    if len(containers) <= 2 * _SAMPLE:
        return sum(map(_weight, containers))
    longest = heapq.nlargest(_SAMPLE, containers, key=tracking.saved_size)
    chosen = set(map(id, longest))
    others = [container for container in containers if id(container) not in chosen]
    sample = others[:: len(others) // _SAMPLE]
    return sum(map(_weight, longest)) + sum(map(_weight, sample)) * len(others) // len(sample)


def _weight(container: Any, skip: tuple[type, ...] = (Container, Promise)) -> int:
    """Containers inside it are left out, since the vat knows each of them."""
    if isinstance(container, LargeDict) or not len(container):
        return 0
    if isinstance(container, Matrix):
        return _CONTAINER_BYTES + _CELL_BYTES * len(container)
    columns: Any
    if isinstance(container, dict):
        columns = dict.keys(container), dict.values(container)
    else:
        columns = (container,) if isinstance(container, set) else tracking.snapshot_of(container)
    slots = _SLOT_BYTES * len(container) if isinstance(container, dict | set) else 0
    return _CONTAINER_BYTES + slots + sum(weigh(column, skip=skip) for column in columns)
