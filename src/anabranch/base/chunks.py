"""Cut records into lists, and a count into ranges."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

T = TypeVar("T")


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


def cut_evenly(count: int, parts: int) -> list[range]:
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]
