"""Parse what a reader has read, and give it to its source's node in batches of the right size."""

import itertools
from collections.abc import Iterable
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.connectors.items import Items
from anabranch.connectors.source import Source, SourceBatch, joined, parsed, sliced
from anabranch.flows.runtime.supply import DeployedNode
from anabranch.flows.runtime.turn import Turn
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.scope import thread

Read = SourceBatch | ReadError


def enter(turn: Turn, node: DeployedNode, source: Source[Any], batches: Iterable[Read]) -> int:
    """Give the count of the records, with those that could not be read."""
    size, count = -(-node.spec.batch_size // node.spec.unit) * node.spec.unit, 0
    for kind, run in itertools.groupby(batches, type):
        reads: list[Any] = list(run)
        for piece in [reads] if issubclass(kind, ReadError) else _pieces(reads, size):
            if not turn.satisfied:
                count += _enter_piece(turn, node, source, piece)
    return count


def _pieces(batches: list[SourceBatch], size: int) -> Iterable[list[Read]]:
    whole = joined(batches)
    return ([sliced(whole, start, size)] for start in range(0, len(whole.records), size))


def _enter_piece(turn: Turn, node: DeployedNode, source: Source[Any], piece: list[Read]) -> int:
    count = 0
    for unreadable, run in itertools.groupby(parsed(source, piece), _is_error):
        reads: list[Any] = list(run)
        if turn.satisfied:
            break
        if unreadable:
            if "unreadable" not in node.spec.links:
                raise reads[0]
            turn.forward(node, "unreadable", records := reads)
        else:
            records, locate = joined(reads)
            # Items are read again after an undone turn, so no operation may change the originals.
            if isinstance(source, Items) and any(map(is_mutable, records)):
                records = list(thread.scope.copy(records))
            turn.read = SourceBatch(records, locate)
            if records:
                turn.deliver(node, "in", records)
            turn.read = SourceBatch([])
        count += len(records)
    return count


def _is_error(read: Read) -> bool:
    return isinstance(read, ReadError)
