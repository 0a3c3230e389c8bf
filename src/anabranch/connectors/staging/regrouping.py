"""Collect pieces of data by partition. What does not fit in memory waits in a temporary file."""

import marshal
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import IO, Any

from anabranch.base.sizes import MB

MOST_IN_MEMORY = 32 * MB
_OVERHEAD = 200
"""The bytes that Python needs for a piece, besides its data."""

Piece = tuple[bytes, Any]
"""Data, and plain values that describe it."""


def regrouped(pieces: Iterable[tuple[str, Piece]]) -> Iterator[tuple[str, Iterator[Piece]]]:
    """Give each partition, in sorted order, with its pieces in the order in which they came."""
    held: dict[str, list[Piece]] = defaultdict(list)
    spilled: dict[str, list[range]] = defaultdict(list)
    size = 0
    with tempfile.TemporaryFile() as file:
        for partition, piece in pieces:
            held[partition].append(piece)
            if (size := size + len(piece[0]) + _OVERHEAD) > MOST_IN_MEMORY:
                for name, own in held.items():
                    start = file.tell()
                    spilled[name].append(range(start, start + file.write(marshal.dumps(own))))
                held.clear()
                size = 0
        for name in sorted({*held, *spilled}):
            yield name, _pieces(file, spilled.pop(name, []), held.pop(name, []))


def _pieces(file: IO[bytes], spilled: list[range], held: list[Piece]) -> Iterator[Piece]:
    for place in spilled:
        file.seek(place.start)
        yield from marshal.loads(file.read(len(place)))
    yield from held
