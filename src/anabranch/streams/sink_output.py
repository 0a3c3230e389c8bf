"""One batch job's write to one sink, from `begin` to `end`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from anabranch.connectors.diverting import write_good_records
from anabranch.connectors.sink import Sink, Writer


class SinkOutput:
    """Tasks add their receipts to `receipts`. The client calls `write` instead."""

    def __init__(
        self,
        sink: Sink[Any],
        stack: contextlib.ExitStack,
        reject: Callable[[Any, Exception], None] | None,
    ) -> None:
        self._reject = reject
        self.sink, self.ticket = sink, sink.begin()
        self.receipts: list[Any] = []
        self._writer: Writer[Any] | None = None
        stack.callback(self._end)

    def write(self, records: Sequence[Any]) -> None:
        if self._writer is None:
            self._writer = self.sink.writer(self.ticket)
        if self._reject is None:
            self._writer.write(records)
        else:
            write_good_records(self._writer.write, records, self._reject)

    def commit(self) -> None:
        if self._writer is not None:
            self.receipts.append(self._writer.close())
            self._writer = None
        self.sink.commit(self.ticket, self.receipts)

    def _end(self) -> None:
        try:
            if self._writer is not None:
                self._writer.abandon()
        finally:
            self.sink.end(self.ticket)
