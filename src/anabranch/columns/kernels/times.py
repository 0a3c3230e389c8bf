"""The parts of dates and datetimes."""

from functools import partial
from typing import Any

from anabranch.columns.functions import expressions as e
from anabranch.columns.kernels.operands import Arguments, Kernels
from anabranch.columns.library import pa, pc
from anabranch.columns.values import Column, Kind, Value

_WITH_TIME = (Kind.DATETIME, Kind.UTC)
_WITH_DATE = (Kind.DATE, *_WITH_TIME)


def _without_zone(column: Column) -> Any:
    return column.array.view(pa.timestamp("us")) if column.kind is Kind.UTC else column.array


def _part(name: str, kinds: tuple[Kind, ...], arguments: Arguments) -> Value | None:
    match arguments:
        case [Column() as column] if column.kind in kinds:
            return Column(Kind.INT, getattr(pc, name)(_without_zone(column)))
    return None


def _date(arguments: Arguments) -> Value | None:
    match arguments:
        case [Column() as column] if column.kind in _WITH_TIME:
            return Column(Kind.DATE, _without_zone(column).cast(pa.date32()))
    return None


KERNELS: Kernels = {
    **{e.Attribute(name): partial(_part, name, _WITH_DATE) for name in ("year", "month", "day")},
    **{
        e.Attribute(name): partial(_part, name, _WITH_TIME) for name in ("hour", "minute", "second")
    },
    e.Method("weekday"): partial(_part, "day_of_week", _WITH_DATE),
    e.Method("date"): _date,
}
