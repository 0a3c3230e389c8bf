"""Parse what a reader has read, and give it to its source's node in batches of the right size."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.connectors.items import Items
from anabranch.connectors.source import Source, SourceBatch, TextBatch, joined, parsed, sliced
from anabranch.flows.runtime.supply import DeployedNode
from anabranch.flows.runtime.turn import Turn
from anabranch.flows.runtime.turn_context import TurnContext
from anabranch.flows.shortcuts import COMBINED, Advanced
from anabranch.flows.timing import NEVER
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.scope import thread

Read = SourceBatch | ReadError


def enter(turn: Turn, node: DeployedNode, source: Source[Any], batches: Iterable[Read]) -> int:
    """Give the count of the records, with those that could not be read."""
    size, count = -(-node.spec.batch_size // node.spec.unit) * node.spec.unit, 0
    for kind, run in itertools.groupby(batches, type):
        reads: list[Any] = list(run)
        if kind is TextBatch and node.spec.text_shortcut and _advance(turn, node, joined(reads)):
            count += sum(len(read.records) for read in reads)
            continue
        for piece in [reads] if issubclass(kind, ReadError) else _pieces(reads, size):
            if not turn.satisfied:
                count += _enter_piece(turn, node, source, piece)
    return count


def _advance(turn: Turn, source: DeployedNode, lines: SourceBatch) -> bool:
    """Take the source's shortcut, if it has one for these lines and nothing would be overtaken."""
    worker, nodes = turn.worker, turn.supply.nodes
    if turn.is_suspect or turn.satisfied or any(map(worker.is_blocked, worker.backlogs)):
        return False
    specs = {name: node.spec for name, node in nodes.items()}
    done: Advanced | None = turn.timed(source, source.spec.text_shortcut.advance, specs, lines)
    if done is None or not _is_in_time(turn, done):
        return False
    for name, came, went in done.counts:
        worker.counters.add(name, "in", came)
        worker.counters.add(name, "out", went)
    for name, *times in done.stamps:
        TurnContext(turn, nodes[name], None, None).stamp(times)
    target, size = nodes[done.node], source.spec.batch_size
    ((_, port),) = nodes[done.counts[-1][0]].spec.links["out"]
    if done.partials is not None:
        turn.send_rest()  # earlier records may be waiting to be combined
        worker.counters.enter(target.spec, port, done.records, thread.scope.now())
        turn.take(target, "deliver", COMBINED, done.partials)
        return True
    indexes = done.lines or ()
    whole = SourceBatch(list(done.records), lambda index: lines.locate(indexes[index]))
    for piece in (sliced(whole, start, size) for start in range(0, len(whole.records), size)):
        turn.read = piece if indexes else SourceBatch([])
        turn.deliver(target, port, piece.records)
    turn.read = SourceBatch([])
    return True


def _is_in_time(turn: Turn, done: Advanced) -> bool:
    for name, least, _ in done.stamps:
        lateness = turn.supply.nodes[name].spec.operation.timing.lateness
        if least < turn.worker.newest.get((name, turn.origin), NEVER) - lateness:
            return False
    return done.first_end == math.inf or done.first_end > turn.ceiling(done.node)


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
            if "unreadable" in node.spec.links:
                turn.forward(node, "unreadable", reads)
            else:
                for error in reads:
                    if not turn.worker.skips(
                        node.spec.name, getattr(error, "text", None), error, None
                    ):
                        raise error
            records = reads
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
