"""The standard collectors on columns: what to compute of each record, and what becomes of it."""

import operator
from collections.abc import Iterator
from typing import Any

from anabranch.columns import groups, keys
from anabranch.columns.evaluating import apply, evaluate
from anabranch.columns.functions.expressions import Expression, Untranslatable
from anabranch.columns.functions.fields import WHOLE, Use, united, use_of_record
from anabranch.columns.functions.translating import translate
from anabranch.columns.groups import Part
from anabranch.columns.records import Columns, zipped
from anabranch.columns.values import NONE, TUPLE, Built, Value, dict_of
from anabranch.streams.collecting import reductions as r
from anabranch.streams.collecting.collector import ByKeyCollector, Collector

_SIMPLE = {
    r.Sum: Part("sum"),
    r.ToList: Part("list"),
    r.Quantile: Part("list"),
    r.ToSet: Part("set"),
    r.First: Part("first"),
}
_COUNT = (Part("sum"), None)


class ColumnCollector:
    """Raises `Untranslatable` for a collector that needs rows. See also `columns/groups.py`."""

    def __init__(self, collector: Collector[Any, Any]) -> None:
        self._key = None
        if isinstance(collector, ByKeyCollector) and type(collector) is ByKeyCollector:
            self._key, collector = translate(collector.key), collector.downstream
        self._collector = collector
        self._inputs = list(_inputs(collector))
        self.parts = [part for part, _ in self._inputs]
        self.expressions = [one for one in (self._key, *(e for _, e in self._inputs)) if one]
        self.keeps_many = any(part.keeps_many for part in self.parts)

    def use(self) -> Use:
        use: Use = WHOLE if any(part.how in ("min", "max", "top") for part in self.parts) else {}
        for expression in self.expressions:
            use = united(use, use_of_record(expression))
        return use

    def table(self, records: Columns, key: Value = NONE) -> Columns:
        """`key` is for a collector that has none. Raises `Declined` if it must see rows."""
        key = evaluate(self._key, records) if self._key else key
        keys.check_keys(Columns(key, len(records)))
        states = (
            groups.state_of(part, evaluate(value, records), records) if value else groups.ONE
            for part, value in self._inputs
        )
        return zipped([key, *states], len(records))

    def in_python(self, table: Columns) -> tuple[list[Any], list[Any]]:
        """Give the keys of a reduced table, and their states as the collector has them."""
        found, parts = groups.in_python(self.parts, table)
        return found, _states(self._collector, iter(parts))

    def results(self, table: Columns) -> Columns:
        """Give (key, result) for a reduced table, unless it `keeps_many`."""
        key, *parts = (table.part(index).value for index in range(len(self.parts) + 1))
        return zipped([key, _result(self._collector, iter(parts), len(table))], len(table))


def _inputs(collector: Any) -> Iterator[tuple[Part, Expression | None]]:
    """The expression is None for a count."""
    kind = type(collector)
    if kind is r.AllOf:
        for part in collector.parts:
            yield from _inputs(part)
    elif kind is r.Count:
        yield _COUNT
    elif kind is r.Mean:
        yield from [(Part("sum"), translate(collector.value)), _COUNT]
    elif kind is r.Extreme:
        yield Part(collector.name), translate(collector.value)
    elif kind is r.Top:
        yield Part("top", collector.k), translate(collector.value)
    elif kind is r.Reduce and collector.keeps_last:
        yield Part("last"), translate(collector.value)
    elif kind in _SIMPLE:
        yield _SIMPLE[kind], translate(collector.value)
    else:
        raise Untranslatable(f"{collector.name} takes one record at a time")


def _states(collector: Any, parts: Iterator[list[Any]]) -> list[Any]:
    kind = type(collector)
    if kind is r.AllOf:
        return list(
            map(list, zip(*[_states(part, parts) for part in collector.parts], strict=True))
        )
    if kind is r.Mean:
        return list(map(list, zip(next(parts), next(parts), strict=True)))
    if kind is r.Extreme:  # the first key matters only if it is NaN
        return [best + best for best in next(parts)]
    if kind is r.Top:
        return [collector.combine([], state) for state in next(parts)]
    return list(map(set, next(parts))) if kind is r.ToSet else next(parts)


def _result(collector: Any, parts: Iterator[Value], count: int) -> Value:
    kind = type(collector)
    if kind is r.AllOf:
        results = [_result(part, parts, count) for part in collector.parts]
        named = dict(zip(collector.names, results, strict=False))
        return dict_of(named) if named else Built(TUPLE, results)
    if kind is r.Mean:
        return apply(operator.truediv, [next(parts), next(parts)], count)
    return Columns(next(parts), count).part(1).value if kind is r.Extreme else next(parts)
