"""A sink for records that nobody wants, as in a benchmark."""

from collections.abc import Sequence
from typing import Any

from anabranch.connectors.sink import Appender, Divert, Sink, Writer, check_divert


class DiscardSink(Sink[object]):
    """Takes every record, and writes nothing."""

    def __init__(self, *, on_error: Divert | None = None) -> None:
        self.on_error = check_divert(on_error)

    def writer(self, ticket: Any) -> Writer[object]:
        return _Discarding()

    def commit(self, ticket: Any, receipts: list[Any]) -> None:
        """There is nothing to show."""

    def appender(self) -> Appender[object]:
        return _Discarding()

    def __str__(self) -> str:
        return "discard"


class _Discarding(Writer[object], Appender[object]):
    def write(self, records: Sequence[object]) -> None:
        """Drop them."""

    def close(self) -> None:
        """There is no receipt."""

    def encode(self, records: Sequence[object], memo: Any) -> tuple[bytes, Any]:
        return b"", memo

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> None:
        """Never called, since nothing is encoded."""
