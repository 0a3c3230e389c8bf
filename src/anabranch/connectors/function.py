"""A sink that only calls a function."""

import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from anabranch.base import stored
from anabranch.base.errors import BadRecordError
from anabranch.base.usercode import name_of
from anabranch.connectors.blaming import is_temporary
from anabranch.connectors.sink import Appender, Divert, Sink, Writer, check_divert
from anabranch.shipping.bindings import freeze

T = TypeVar("T")


class FunctionSink(Sink[T]):
    """Calls `function(record)` **at least once** for each record: after a crash, again.

    With `batches=True` it is called with lists. In a live job it runs after the commit and may
    block, and raising `ab.UnavailableError` has the job wait and try again. With `on_error`, any
    other exception diverts the record; a list that fails is given again in halves.
    """

    def __init__(
        self,
        function: Callable[[Any], object],
        *,
        batches: bool = False,
        on_error: Divert | None = None,
    ) -> None:
        self.on_error = check_divert(on_error)
        self._calls = _Calls(freeze(function, awaited=True), batches, on_error is not None)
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
    _diverts = False

    def __init__(self, function: Callable[[Any], object], batches: bool, diverts: bool) -> None:
        self._function, self._batches, self._diverts = function, batches, diverts

    def write(self, records: Sequence[Any]) -> None:
        for index, argument in enumerate([list(records)] if self._batches else records):
            try:
                if isinstance(result := self._function(argument), types.CoroutineType):
                    import asyncio

                    asyncio.run(result)
            except Exception as error:
                if not self._diverts or is_temporary(error):
                    raise
                raise BadRecordError(index=None if self._batches else index) from error

    def close(self) -> None:
        """Nothing is held."""

    def encode(self, records: Sequence[Any], memo: None) -> tuple[bytes, None]:
        return stored.dumps(list(records)), None

    def split(self, piece: bytes) -> list[tuple[bytes, Any]]:
        return [(stored.dumps([record]), record) for record in pickle.loads(piece)]

    def append(self, writer: int, number: int, pieces: list[bytes], position: None) -> None:
        self.write([record for piece in pieces for record in pickle.loads(piece)])
