"""`join(within=)`: keep each side in the order of time, and find matches by bisection."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from operator import itemgetter
from typing import Any

from anabranch.base.seconds import Interval, just_after
from anabranch.streams import plan
from anabranch.streams.time.keyed_logic import Held, KeyLogic, Output
from anabranch.streams.windows import NUMBER
from anabranch.vats.containers import List
from anabranch.vats.containers.lists import unmarked

_TIME, _FIRST, _LAST = itemgetter(0), itemgetter(1), itemgetter(2)
_SHORT = 16


class Pairing(KeyLogic):
    """A key's state is [left entries, right entries, form, the bounds that the entries are for].

    An entry is a record's time, the first and the last time of its matches, the record, and whether
    it has met one.

    A live worker passes `pack` and `unpack`, to keep records as bytes that later steps cannot
    change. Its long lists become containers, of which a commit saves only the changes.
    """

    def __init__(
        self,
        step: plan.TimedJoinStep,
        pack: Callable[[Any], bytes] | None = None,
        unpack: Callable[[bytes], Any] | None = None,
    ) -> None:
        least, most = self._bounds = step.bounds
        self._reaches = Interval(least, most), Interval(-most, -least)
        self._keeps_unmatched = step.how in ("left", "outer"), step.how in ("right", "outer")
        self._pack, self._unpack = pack, unpack

    def take(self, held: Held | None, key: Any, timed: tuple[float, int, Any], out: Output) -> Held:
        """Here the record is (side, record)."""
        time, form, (side, record) = timed
        if held and len(held[0]) + len(held[1]) > _SHORT:
            held = self.advance(held, key, time, out)
        return self.add(held, side, time, form, record, out)

    def add(
        self, held: Held | None, side: int, time: float, form: int, record: Any, out: Output
    ) -> Held:
        """Emit the record's pairs, and keep it. `side` is 0 for the left, and 1 for the right."""
        if held is None:
            held = [[], [], form, self._bounds]
        elif held[-1] != self._bounds:
            self._renew(held)
        first, last = self._reaches[side].around(time)
        own, others, unpack = held[side], held[not side], self._unpack
        others = others if type(others) is list else unmarked(others)
        # Either way it is the left record's reach that decides, so order of arrival cannot.
        if side:
            found = bisect_left(others, time, key=_LAST), bisect_right(others, time, key=_FIRST)
        else:
            found = bisect_left(others, first, key=_TIME), bisect_right(others, last, key=_TIME)
        for index in range(*found):
            entry = others[index]
            partner = unpack(entry[3]) if unpack else entry[3]
            pair = (partner, record) if side else (record, partner)
            out.records.append((max(time, entry[0]), form, pair))
            if not entry[4]:  # also for an inner join, which an edit may make an outer one
                held[not side][index] = (*entry[:4], True)
        kept = self._pack(record) if self._pack else record
        entries = own if type(own) is list else unmarked(own)
        entry = time, first, last, kept, found[0] < found[1]
        if not entries or entries[-1][0] <= time:
            own.append(entry)
        else:
            own.insert(bisect_right(entries, time, key=_TIME), entry)
        if len(entries) > _SHORT and own is entries and self._pack:
            held[side] = List(entries)
        return held

    def advance(self, held: Held, key: Any, watermark: float, out: Output) -> Held | None:
        if held[-1] != self._bounds:
            self._renew(held)
        for side in (0, 1):
            entries = unmarked(held[side])
            if not entries or entries[0][2] >= watermark:
                continue
            count = bisect_left(entries, watermark, key=_LAST)
            for time, _, last, kept, matched in entries[: count * self._keeps_unmatched[side]]:
                if not matched:
                    record = self._unpack(kept) if self._unpack else kept
                    pair = (None, record) if side else (record, None)
                    out.records.append((max(time, last), held[2], pair))
            del held[side][:count]
        return held if len(held[0]) or len(held[1]) else None

    def next_due(self, held: Held) -> float:
        left, right = unmarked(held[0]), unmarked(held[1])
        return just_after(min(left[0][2] if left else math.inf, right[0][2] if right else math.inf))

    def past_all(self, time: float) -> float:
        """Give the watermark at which a record of this time is forgotten, on either side."""
        return just_after(max(reach.around(time)[1] for reach in self._reaches))

    def records(self, held: Held) -> tuple[list[Any], ...]:
        assert self._unpack is not None
        self._renew(held)
        sides = map(unmarked, held[:2])
        return tuple([self._unpack(entry[3]) for entry in entries] for entries in sides)

    def _renew(self, held: Held) -> None:
        """Make the entries anew, after `within` was edited or the store was upgraded."""
        if len(held) == 2:  # format 1 had unsorted [when to forget it, time, record, matched]
            sides = [[(time, 0, 0, *rest) for _, time, *rest in entries] for entries in held]
            held[:] = *(sorted(entries, key=_TIME) for entries in sides), NUMBER, None
        for side, reach in enumerate(self._reaches):
            entries = unmarked(held[side])
            held[side] = [(time, *reach.around(time), *rest) for time, _, _, *rest in entries]
        held[3] = self._bounds
