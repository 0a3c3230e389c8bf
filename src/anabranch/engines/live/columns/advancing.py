"""Take a batch of lines along its route. Nothing is changed, so it can be declined at any point."""

import math
import operator
from itertools import groupby, repeat
from typing import Any

from anabranch.base.errors import ReadError
from anabranch.columns.evaluating import apply, evaluate, passing
from anabranch.columns.groups import Reducing
from anabranch.columns.kernels.operands import floats
from anabranch.columns.library import Declined, pc, real, row_numbers
from anabranch.columns.records import Columns, zipped
from anabranch.columns.values import NONE, TUPLE, Built, Column, Kind, Same, Value
from anabranch.connectors.source import SourceBatch
from anabranch.engines.live.columns.route import ColumnAction, ColumnRoute
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.shortcuts import Advanced
from anabranch.streams.time.placing import Pane, Placing
from anabranch.streams.windows import MILLISECONDS_FROM, NUMBER

_MOST_PANES = 32


def advanced(route: ColumnRoute, lines: SourceBatch, *, even_if_slower: bool) -> Advanced:
    records = route.reader.parse_text(lines.records, route.fields)
    if records is None:
        raise Declined
    batch, total = _Batch(records), len(records)
    counts = [(route.source.name, total, total)]
    for node, actions in groupby(route.actions, operator.attrgetter("node.name")):
        before = len(batch.records)
        for action in actions:
            batch.run(action)
        if node == route.target.name:  # it will count the records that it is given
            counts.insert(0, (node, before - len(batch.records), 0))
        else:
            counts.append((node, before, len(batch.records)))
    done = Advanced(counts, batch.stamps, route.target.name, [])
    if not batch.records:
        return done
    if route.collector:
        return _combined(route, batch, done)
    if route.is_filtered and 2 * len(batch.records) > total and not even_if_slower:
        raise Declined
    numbers = batch.lines.to_list(len(batch.records))
    results = _parsed(route, lines, numbers) if route.is_filtered else batch.records.to_list()
    if batch.times:
        times = batch.times.to_list(len(results))
        return done._replace(records=list(zip(times, repeat(NUMBER), results)))
    return done._replace(records=results, lines=numbers if route.is_filtered else None)


def _parsed(route: ColumnRoute, lines: SourceBatch, numbers: list[int]) -> list[Any]:
    assert route.source.source is not None
    some = SourceBatch([lines.records[number] for number in numbers], lines.locate)
    records = []
    for batch in route.source.source.parse_text(some):
        if isinstance(batch, ReadError):
            raise Declined
        records += batch.records
    return records


class _Batch:
    def __init__(self, records: Columns) -> None:
        self.records = records
        self.lines: Value = Column(Kind.INT, row_numbers(len(records)))
        self.times: Value | None = None
        self.key: Value = NONE
        self.stamps: list[tuple[str, float, float]] = []

    def run(self, action: ColumnAction) -> None:
        if not self.records:
            return
        if action.kind == "drop time":
            self.times = None
        elif action.kind == "stamp":
            self._stamp(action.node)
        elif action.expression is None:
            return
        elif action.kind == "filter":
            kept = passing(action.expression, self.records)
            self.records, self.lines = self.records.selected(kept), kept.of(self.lines)
            self.times = self.times and kept.of(self.times)
        elif action.kind == "map":
            self.records = Columns(evaluate(action.expression, self.records), len(self.records))
        elif action.kind == "key":
            self.key = evaluate(action.expression, self.records)
        else:
            self.times = _checked_times(evaluate(action.expression, self.records))

    def _stamp(self, node: NodeSpec) -> None:
        """Late records are left to the rows, and so is the warning about milliseconds."""
        assert isinstance(self.times, Column)
        seconds, lateness = floats(self.times), real(node.operation.timing.lateness)
        least, greatest = (end.as_py() for end in pc.min_max(self.times.array).values())
        earliest = pc.subtract(pc.cumulative_max(seconds, start=real(least)), lateness)
        if greatest >= MILLISECONDS_FROM or (
            node.in_order and pc.less(seconds, earliest).true_count
        ):
            raise Declined
        self.stamps.append((node.name, least, greatest))


def _checked_times(times: Value) -> Column:
    if not isinstance(times, Column) or times.kind not in (Kind.INT, Kind.FLOAT):
        raise Declined
    seconds = floats(times)
    if seconds is None or pc.is_finite(seconds).true_count < len(seconds):
        raise Declined
    return times


def _combined(route: ColumnRoute, batch: _Batch, done: Advanced) -> Advanced:
    collector, count = route.collector, len(batch.records)
    assert collector is not None
    panes = _panes(route.target.operation.placing, batch.times) if batch.times else []
    number: Value = Same(0)
    for since, *_ in panes[1:]:
        is_later = apply(operator.ge, [batch.times or NONE, Same(since)], count)
        number = apply(operator.add, [number, is_later], count)
    reducing = Reducing(collector.parts)
    reducing.add(collector.table(batch.records, Built(TUPLE, [batch.key, number])))
    names: list[Any] = [(since, NUMBER) for since, *_ in panes] or [None]
    pairs = zip(*collector.in_python(reducing.take()), strict=True)
    return done._replace(
        records=zipped([batch.key], count),
        partials=[(key, names[pane], state) for (key, pane), state in pairs],
        first_end=min((spans[0][0] for *_, spans in panes), default=math.inf),
    )


def _panes(placing: Placing, times: Value) -> list[Pane]:
    """Give every pane from the one with the least time to the one with the greatest."""
    assert isinstance(times, Column)
    time, greatest = (end.as_py() for end in pc.min_max(times.array).values())
    panes: list[Pane] = []
    while time <= greatest:
        try:
            panes.append(pane := placing.around(time, NUMBER))
        except Exception:
            raise Declined from None
        if len(panes) > _MOST_PANES or not pane[3]:
            raise Declined
        time = pane[1]
    return panes
