"""Cut records into lists, and a count into ranges."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

from anabranch.base.errors import MessageTooLargeError

T = TypeVar("T")
R = TypeVar("R")


def chunked(records: Iterable[T], largest: int, first: int = 1) -> Iterator[list[T]]:
    """Cut into lists that start small, so that a slow or failing iterator is barely read ahead."""
    iterator, size = iter(records), first
    while True:
        chunk: list[T] = []
        try:
            chunk.extend(islice(iterator, size))
        except Exception:
            if chunk:
                yield chunk
            raise
        if not chunk:
            return
        yield chunk
        size = min(largest, size * 2)


def send_in_pieces(records: list[T], send: Callable[[list[T]], R]) -> list[R]:
    """Call `send(records)`. While a message is too large, send its halves instead, in order."""
    try:
        return [send(records)]
    except MessageTooLargeError:
        if len(records) <= 1:
            raise
    half = len(records) // 2
    return send_in_pieces(records[:half], send) + send_in_pieces(records[half:], send)


def cut_evenly(count: int, parts: int) -> list[range]:
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
