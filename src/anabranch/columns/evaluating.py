"""Run an expression on a batch.

Each operation is done in the first of these ways that applies: by `structures.py`, by a kernel, or
by Python's own function on each value. For a record that its guard leaves out, the result may be
anything, since nothing will choose it.
"""

from collections.abc import Sequence

from anabranch.columns import kernels
from anabranch.columns.by_value import by_value, on_distinct_values
from anabranch.columns.functions import expressions as e
from anabranch.columns.functions.expressions import Constant, Expression, Function, Term
from anabranch.columns.library import Declined, integer, pa, pc, without_nulls
from anabranch.columns.making import chosen
from anabranch.columns.records import Columns
from anabranch.columns.structures import on_structure
from anabranch.columns.values import FALSE, NONE, TRUE, Column, Kind, Same, Selection, Value


def evaluate(expression: Expression, records: Columns) -> Value:
    """Raises `Declined` if the function would raise for a record, or might run the user's code."""
    found: dict[Term, Value] = {expression.record: records.value}

    def value_of(term: Term) -> Value:
        return Same(term.value, term.is_plain) if isinstance(term, Constant) else found[term]

    try:
        for operation in expression.operations:
            function, arguments = operation.function, list(map(value_of, operation.arguments))
            if function in e.CONTROL:
                found[operation] = _control(function, arguments)
            else:
                guard = value_of(operation.guard)
                found[operation] = _guarded(function, arguments, guard, len(records))
    except Exception:
        raise Declined from None
    return value_of(expression.result)


def passing(test: Expression, records: Columns) -> Selection:
    """Give the records of which a translated test is true."""
    outcome = evaluate(test, records)
    if isinstance(outcome, Same):
        return Selection(range(len(records) if outcome.value else 0))
    if not isinstance(outcome, Column):
        raise Declined
    if outcome.array.true_count == len(records):
        return Selection(range(len(records)))
    return Selection.where(outcome.array)


def apply(function: Function, arguments: Sequence[Value], count: int) -> Value:
    """Call an allowed function for each record. It raises if one of the calls does."""
    return (
        on_structure(function, arguments, None)
        or on_distinct_values(apply, function, arguments, count)
        or kernels.run(function, arguments, None)
        or by_value(function, arguments, count)
    )


def _guarded(function: Function, arguments: list[Value], guard: Value, count: int) -> Value:
    if isinstance(guard, Same):
        return apply(function, arguments, count) if guard.value else NONE
    assert isinstance(guard, Column)
    mask = guard.array
    if result := on_structure(function, arguments, mask) or kernels.run(function, arguments, mask):
        return result
    reached = Selection.where(mask)
    result = apply(function, list(map(reached.of, arguments)), reached.count)
    places = pc.cumulative_sum(mask.cast(pa.int64()), start=integer(-1))
    return Selection(pc.if_else(mask, places, pa.scalar(None, pa.int64()))).of(result)


def _control(function: Function, arguments: list[Value]) -> Value:
    """A guard is the same for all records, or else a mask with both truths and no null in it."""
    if function is e.choose:
        guard, value, other_guard, other = arguments
        if isinstance(guard, Same):
            return value if guard.value else other
        assert isinstance(guard, Column)
        return value if isinstance(other_guard, Same) else chosen(guard.array, value, other)
    one, other = arguments
    if isinstance(one, Same) and isinstance(other, Same):
        return TRUE if function(one.value, other.value) else FALSE
    if isinstance(one, Same) and function is not e.either and not one.value:
        return FALSE
    kernel = {e.both: pc.and_, e.unless: pc.and_not, e.either: pc.or_}[function]
    mask = kernel(_truths(one), _truths(other))
    if (count := mask.true_count) in (0, len(mask)):
        return TRUE if count else FALSE
    return Column(Kind.BOOL, mask)


def _truths(value: Value) -> object:
    if isinstance(value, Same):
        return pa.scalar(bool(value.value), pa.bool_())
    assert isinstance(value, Column)
    return without_nulls(value.array)
