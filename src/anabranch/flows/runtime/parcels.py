"""Pickle records for the messages between workers."""

from collections.abc import Hashable, Iterator
from typing import Any

from anabranch.base.chunks import cut_evenly
from anabranch.base.errors import Error, MessageTooLargeError, ShippingError
from anabranch.base.sizes import KB, MB, format_size
from anabranch.vats.scope import MAX_MESSAGE, thread

_MESSAGE_BYTES = 4 * MB
_LARGEST_RECORD = MAX_MESSAGE - 64 * KB
"""A message needs room for its port and its origin too."""


class Parcel:
    """Small batches for one worker, which share a message."""

    def __init__(self, port: str | None, origin: Hashable) -> None:
        self.port, self.origin = port, origin
        self.pickles: list[bytes] = []
        self.count = self.size = 0


def pickled(records: list[Any]) -> Iterator[tuple[list[Any], bytes | None]]:
    """Cut the records into pieces of a good size for a message. None is for one that cannot go."""
    try:
        data = thread.scope.dumps(records)
    except Exception:
        data = None
    if data is not None and len(data) <= (_MESSAGE_BYTES if len(records) > 1 else _LARGEST_RECORD):
        yield records, data
    elif len(records) == 1:
        yield records, None
    else:
        parts = min(len(records), 2 * len(data) // _MESSAGE_BYTES if data else 2)
        del data
        for run in cut_evenly(len(records), parts):
            yield from pickled(records[run.start : run.stop])


def why_unsendable(record: Any) -> Error:
    try:
        size = len(thread.scope.pack(record, "The record", "record"))
    except Error as error:
        return error
    if size > _LARGEST_RECORD // 2:
        return MessageTooLargeError(f"The record takes {format_size(size)}, which is too much.")
    return ShippingError("The record cannot be sent: it is nested too deeply to pickle.")
