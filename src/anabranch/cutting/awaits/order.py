"""Notice an edit that has moved an await to the other side of the one at which a call waits."""

import struct
from collections import Counter
from collections.abc import Hashable, Iterable

from anabranch.base.errors import Error

SUBJECT = struct.Struct("<I")
"""The hash of what an await waits for."""
Around = tuple[bytes, bytes]
"""The subjects before an await in its function, and those after it, with their helpers' too."""
ANOTHER_ORDER = (
    "now has its awaits in another order, so going on would repeat or skip one. Keep the old order "
    "in this method, and put the new one in a method of another name."
)


class CannotFollow(Error):
    """An edit that a waiting method cannot follow."""


def has_crossed(*sides: Iterable[Hashable]) -> bool:
    """Has an await moved from one side of the waiting one to the other?

    `sides` are the awaits before it and after it in the old code, and then the same in the new.
    """
    was_before, was_after, is_before, is_after = map(Counter, sides)
    moved_on = (was_before - is_before) & (is_after - was_after)
    moved_back = (was_after - is_after) & (is_before - was_before)
    return bool(moved_on or moved_back)


def require_same_order(method: str, old: list[Around], new: list[Around]) -> None:
    """The lists have an item for each frame of the call."""
    if old != new:
        sides = (b"".join(side) for frames in (old, new) for side in zip(*frames, strict=True))
        if has_crossed(*map(SUBJECT.iter_unpack, sides)):
            raise CannotFollow(f"{method} {ANOTHER_ORDER}")
