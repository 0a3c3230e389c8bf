"""Call Python's own function on the values of a batch, where there is no kernel for it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, starmap
from operator import attrgetter, methodcaller, mul
from typing import Any

from anabranch.base.sizes import MB, weigh
from anabranch.columns.functions import expressions as e
from anabranch.columns.functions.allowed import are_immutable
from anabranch.columns.library import Declined, pa, pc
from anabranch.columns.making import from_values
from anabranch.columns.values import Column, Kind, Lists, Objects, Same, Selection, Value

Apply = Callable[[e.Function, Sequence[Value], int], Value]
_FEW, _MOST_BYTES = 256, 64 * MB
_MAY_MAKE_MUCH = {mul, *map(e.Method, ["center", "ljust", "rjust", "zfill"])}


def by_value(function: e.Function, arguments: Sequence[Value], count: int) -> Value:
    if function is not e.is_none and not all(argument.is_plain for argument in arguments):
        raise Declined
    constants = [argument.value for argument in arguments if isinstance(argument, Same)]
    if len(constants) == len(arguments) and are_immutable([result := function(*constants)]):
        return Same(result)
    column = _only_column(arguments)
    if column and count > _FEW and column.kind not in (Kind.FLOAT, Kind.WORDS):
        encoded = pc.dictionary_encode(column.array, null_encoding="encode")
        if 2 * len(encoded.dictionary) < count:
            distinct = column.with_array(encoded.dictionary)
            fewer = [distinct if argument is column else argument for argument in arguments]
            results = _called(function, fewer, len(encoded.dictionary))
            if are_immutable(results):  # records must not share a mutable result
                return _spread(from_values(results, True), encoded)
    return from_values(_called(function, arguments, count), True)


def on_distinct_values(
    apply: Apply, function: e.Function, arguments: Sequence[Value], count: int
) -> Value | None:
    """For dictionary-encoded text, work on the dictionary."""
    column = _only_column(arguments)
    encoded = column and column.stored()
    if not isinstance(encoded, pa.DictionaryArray) or encoded.null_count:
        return None
    if 2 * len(words := encoded.dictionary) > count:
        return None
    fewer = [Column(Kind.TEXT, words) if given is column else given for given in arguments]
    try:
        result = apply(function, fewer, len(words))
    except Exception:  # perhaps for a word that no record has
        return None
    if isinstance(result, Objects) and not are_immutable(result.values):
        return None
    return _spread(result, encoded)


def _spread(result: Value, encoded: Any) -> Value:
    """Give each record the result for its word of the dictionary."""
    if result.weight() * len(encoded) > _MOST_BYTES * len(encoded.dictionary):
        raise Declined
    return Selection(encoded.indices).of(result)


def _only_column(arguments: Sequence[Value]) -> Column | None:
    varying = [argument for argument in arguments if not isinstance(argument, Same)]
    return varying[0] if len(varying) == 1 and isinstance(varying[0], Column) else None


def _called(function: e.Function, arguments: Sequence[Value], count: int) -> list[Any]:
    """Raises `Declined` if the results are too large. On rows, only a few are held at a time."""
    results, calls, weight = list[Any](), _calls(function, arguments, count), 0
    stride = 64 if function in _MAY_MAKE_MUCH else 2048
    while some := list(islice(calls, min(stride, len(results) + 8))):
        results += some
        if (weight := weight + weigh(some, 2, 2)) > _MOST_BYTES:
            raise Declined
    if isinstance(function, e.Attribute) and any(map(callable, results)):
        raise Declined
    return results


def _calls(function: e.Function, arguments: Sequence[Value], count: int) -> Iterator[Any]:
    lists: Lists = {}
    columns = [argument.to_list(count, lists) for argument in arguments]
    constants = [argument.value for argument in arguments[1:] if isinstance(argument, Same)]
    if isinstance(function, e.Method) and len(constants) == len(arguments) - 1:
        return map(methodcaller(function.method, *constants), columns[0])
    if isinstance(function, e.Attribute):
        return map(attrgetter(function.attribute), columns[0])
    return map(function, *columns) if columns else starmap(function, [()] * count)
