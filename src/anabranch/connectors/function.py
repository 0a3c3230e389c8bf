"""A sink that only calls a function."""

import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anabranch.base import stored
from anabranch.base.usercode import name_of
from anabranch.connectors.sink import Appender, Sink, Writer
from anabranch.shipping.bindings import freeze

T = TypeVar("T")


class FunctionSink(Sink[T]):
    """Calls `function(record)` **at least once** for each record: after a crash, again.

    With `batches=True` it is called with lists. In a live job it runs after the commit and may
    block, and raising `ab.UnavailableError` has the job wait and try again.
    """

    def __init__(self, function: Callable[[Any], object], *, batches: bool = False) -> None:
        self._calls = _Calls(freeze(function), batches)
        self._name = name_of(function)

    def __str__(self) -> str:
        return f"function({self._name}), at least once"

    def writer(self, ticket: Any) -> Writer[T]:
        return self._calls

    def commit(self, ticket: Any, receipts: list[Any]) -> None:
        """The calls have been made."""

    def appender(self) -> Appender[T]:
        return self._calls


class _Calls(Writer[Any], Appender[Any]):
    def __init__(self, function: Callable[[Any], object], batches: bool) -> None:
        self._function, self._batches = function, batches

    def write(self, records: Sequence[Any]) -> None:
        for argument in [list(records)] if self._batches else records:
            if isinstance(result := self._function(argument), types.CoroutineType):
                import asyncio

                asyncio.run(result)

    def close(self) -> None:
        """Nothing is held."""

    def encode(self, records: Sequence[Any], memo: None) -> tuple[bytes, None]:
        return stored.dumps(list(records)), None

    def append(self, writer: int, number: int, pieces: list[bytes], position: None) -> None:
        self.write([record for piece in pieces for record in pickle.loads(piece)])
