"""The buckets of a shuffle, as a task receives them.

One that is too large for the memory budget is split again by further bits of the hash.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from anabranch.base.keys import canonical_all, stable_hashes
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.frames import Frame
from anabranch.streams.tasks.outlets import scatter
from anabranch.streams.tasks.spool import Spool

_SPLIT_BITS, _FIRST_SPLIT_BIT = 4, 16


class Side(NamedTuple):
    """One bucket of one input of a shuffle. It can be read more than once."""

    context: TaskContext
    spool: Spool
    tag: int

    @property
    def weight(self) -> int:
        return self.spool.weights.get(self.tag, 0)

    def payloads(self) -> Iterator[Any]:
        return map(
            self.context.codec.loads, map(attrgetter("payload"), self.spool.frames(self.tag))
        )

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return chain.from_iterable(
            zip(canonical_all(keys), values, strict=True) for keys, values in self.payloads()
        )

    def split(self, shift: int) -> Iterator[Frame]:
        mask = (1 << _SPLIT_BITS) - 1
        for frame in self.spool.frames(self.tag):
            keys, values = self.context.codec.loads(frame.payload)
            if type(keys) is list:
                buckets = (h >> shift & mask for h in stable_hashes(keys))
                yield from scatter(self.context, buckets, keys, values, frame.weight)
            else:
                yield from self._split_columns(keys, values, shift)

    def _split_columns(self, keys: Any, values: Any, shift: int) -> Iterator[Frame]:
        from anabranch.streams.tasks.column_outlets import frames_by_hash

        return frames_by_hash(self.context, keys, values, 1 << _SPLIT_BITS, shift)

    def has_one_hash(self) -> bool:
        seen: set[int] = set()
        for keys, _ in self.payloads():
            seen.update(stable_hashes(keys))
            if len(seen) > 1:
                return False
        return True


def buckets_of(
    context: TaskContext, sides: Sequence[Sequence[Iterable[Frame]]]
) -> Iterator[tuple[Any, list[Side]]]:
    """Give buckets whose last side, the one that is held in memory, fits the budget if it can."""
    return _fitting(context, (), [chain(*side) for side in sides], _FIRST_SPLIT_BIT)


def _fitting(
    context: TaskContext, within: tuple[int, ...], frames: Sequence[Iterable[Frame]], shift: int
) -> Iterator[tuple[Any, list[Side]]]:
    with contextlib.ExitStack() as stack:
        share = 1 / (16 if within else 4) / len(frames)
        spools = [stack.enter_context(context.spool(share, side)) for side in frames]
        for tag in sorted({tag for spool in spools for tag in spool.weights}):
            sides = [Side(context, spool, tag) for spool in spools]
            if sides[-1].weight <= context.share(1 / 3) or shift >= 64 or sides[-1].has_one_hash():
                yield (*within, tag) if within else tag, sides
            else:
                parts = [side.split(shift) for side in sides]
                yield from _fitting(context, (*within, tag), parts, shift + _SPLIT_BITS)
