"""Tell from the least and greatest values of some records whether filters would drop them all.

The answer is no if a filter could raise for one of them, since skipping them would hide the error.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from anabranch.columns.functions import expressions as e
from anabranch.columns.functions.expressions import Constant, Expression, Term


class Between(NamedTuple):
    """What a field holds in each of the records. The bounds need not be among its values."""

    least: Any
    greatest: Any
    has_none: bool = False
    has_nan: bool = False


class Exactly(NamedTuple):
    value: Any


class _Unknown:
    pass


Known = Between | Exactly | _Unknown
Facts = Callable[[str], Between | Exactly | None]
"""Says what is known of the field of this name, if all the records have it."""

_TRUE_OR_FALSE, _RECORD, _ANYTHING = _Unknown(), _Unknown(), _Unknown()
_MOST_ASSUMED = 4
_MIRRORED = {
    **{operator.lt: operator.gt, operator.le: operator.ge, operator.eq: operator.eq},
    **{operator.gt: operator.lt, operator.ge: operator.le, operator.ne: operator.ne},
}


class _MayRaise(Exception):
    pass


def drop_all(filters: Sequence[Expression], facts: Facts) -> bool:
    try:
        for test in filters:
            results = list(_outcomes(test, facts))  # none may raise, before a later test counts
            if all(_is(result, False) for result in results):
                return True
    except Exception:  # _MayRaise, or what a comparison of the bounds raised
        pass
    return False


def _is(known: Known, truth: bool) -> bool:
    return isinstance(known, Exactly) and known.value is truth


def _outcomes(test: Expression, facts: Facts, assumed: tuple[bool, ...] = ()) -> Iterator[Known]:
    """Give the test's result for each way in which its first open comparisons may come out."""
    found: dict[Term, Known] = {test.record: _RECORD}
    open_so_far = 0

    def known(term: Term) -> Known:
        return Exactly(term.value) if isinstance(term, Constant) else found[term]

    for operation in test.operations:
        arguments = list(map(known, operation.arguments))
        if _is(known(operation.guard), False):
            found[operation] = _ANYTHING
        elif operation.function in e.CONTROL:
            found[operation] = _control(operation.function, *arguments)
        elif all(t.is_plain for t in operation.arguments if isinstance(t, Constant)):
            found[operation] = _apply(operation.function, arguments, facts)
        else:
            raise _MayRaise
        if found[operation] is _TRUE_OR_FALSE and open_so_far < _MOST_ASSUMED:
            if open_so_far == len(assumed):
                for truth in (True, False):
                    yield from _outcomes(test, facts, (*assumed, truth))
                return
            found[operation] = Exactly(assumed[open_so_far])
            open_so_far += 1
    yield known(test.result)


def _control(function: Any, *arguments: Known) -> Known:
    if function is e.choose:
        guard, value, other_guard, other = arguments
        if _is(guard, False) or _is(other_guard, False):
            return other if _is(guard, False) else value
        if any(_is(value, truth) and _is(other, truth) for truth in (False, True)):
            return value
        are_tests = all(
            _TRUE_OR_FALSE is k or _is(k, False) or _is(k, True) for k in (value, other)
        )
        return _TRUE_OR_FALSE if are_tests else _ANYTHING
    ones, others = ([t for t in (False, True) if not _is(known, not t)] for known in arguments)
    return _one_of({function(one, other) for one in ones for other in others})


def _one_of(outcomes: set[bool]) -> Known:
    return Exactly(outcomes.pop()) if len(outcomes) == 1 else _TRUE_OR_FALSE


def _apply(function: Any, arguments: list[Known], facts: Facts) -> Known:
    if all(isinstance(known, Exactly) for known in arguments) and not isinstance(
        function, e.MakeRecord
    ):
        return Exactly(function(*(known.value for known in arguments)))  # type: ignore[union-attr]
    match arguments:
        case [record, Exactly(str(name)), *_] if record is _RECORD:
            if function in (operator.getitem, e.Method("get")) and (field := facts(name)):
                return field
        case [test] if test is _TRUE_OR_FALSE and function in (bool, operator.not_):
            return test
        case [Between() as field] if function is e.is_none:
            return _one_of({False, field.has_none})
        case [Between() as field, Exactly(value)] if function in _MIRRORED:
            return _one_of(_comparisons(function, field, value))
        case [Exactly(value), Between() as field] if function in _MIRRORED:
            return _one_of(_comparisons(_MIRRORED[function], field, value))
        case [Exactly(tuple() | list() | set() | frozenset() as values), Between() as field]:
            if function is operator.contains:
                may_equal = any(True in _comparisons(operator.eq, field, x) for x in values)
                return _one_of({False, may_equal})
    raise _MayRaise


def _comparisons(compare: Any, field: Between, value: Any) -> set[bool]:
    """Give the outcomes that `compare(field, value)` can have."""
    samples = [field.least, field.greatest]
    if value is not None and field.least <= value <= field.greatest:
        samples.append(value)
    samples += [None] * field.has_none + [float("nan")] * field.has_nan
    return {compare(sample, value) for sample in samples}
