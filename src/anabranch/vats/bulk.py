"""Call one method for many records, and learn how each call went."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.failures import Failure
from anabranch.vats import verbs
from anabranch.vats.references import Method, Promise, Ref, caller_for, target_of

CallOutcome = tuple[int, bool, Any]
"""(the record's index, whether its call succeeded, the result or a `Failure`)"""


class Singles(Sequence[Any]):
    """The arguments of calls that take one each. Without their tuples they move much faster."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values

    def __len__(self) -> int:
        return len(self.values)

    def __iter__(self) -> Iterator[tuple[Any]]:
        return zip(self.values)

    def __getitem__(self, index: Any) -> Any:
        found = self.values[index]
        return Singles(found) if isinstance(index, slice) else (found,)


def check_method(method: Any) -> Method:
    if not isinstance(method, Method) or not isinstance(target_of(method), Ref):
        raise UsageError(
            f"Expected a method of a service or a vat, such as service.add, not {method!r:.60}."
        )
    return method


def call_all(
    method: Method, records: list[Any], star: bool, wanted: bool
) -> Promise[list[CallOutcome]]:
    """Give the failures, and if they are `wanted`, the results. A service takes them in a batch.

    With `star`, a record is the arguments.
    """
    calls = list(map(_arguments, records)) if star else Singles(records)
    if hasattr(type(method), "call_all"):
        return method.call_all(calls, wanted)  # type: ignore[attr-defined,no-any-return]
    return verbs.gather(
        verbs.when(method(*call), partial(_succeeded, n, wanted), partial(_failed, method, n))
        for n, call in enumerate(calls)
    )


def error_of(method: Method, failure: Failure) -> Any:
    caller: Any = caller_for(target_of(method))
    return failure.exception(caller)


def _arguments(record: Any) -> tuple[Any, ...]:
    if not isinstance(record, tuple | list):
        raise UsageError(f"With star=True a record is a tuple of arguments, not {record!r:.100}.")
    return tuple(record)


def _succeeded(index: int, wanted: bool, result: Any) -> CallOutcome:
    return index, True, result if wanted else None


def _failed(method: Method, index: int, error: Exception) -> CallOutcome:
    caller: Any = caller_for(target_of(method))
    return index, False, Failure.of(error, caller)
