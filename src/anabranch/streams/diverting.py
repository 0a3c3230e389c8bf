"""Write a job's diverted records. They count, and appear, only if the job succeeds."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from anabranch.connectors.sink import Sink, Writer
from anabranch.streams.context import too_many_diverted
from anabranch.streams.plan import Divert


class Output:
    """One write to a sink, whose records come from tasks or from the client."""

    def __init__(self, sink: Sink[Any], stack: contextlib.ExitStack) -> None:
        self.sink, self.ticket = sink, sink.begin()
        self.receipts: list[Any] = []
        self._writer: Writer[Any] | None = None
        stack.callback(self._end)

    def write(self, records: Sequence[Any]) -> None:
        if self._writer is None:
            self._writer = self.sink.writer(self.ticket)
        self._writer.write(records)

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


class Diversions:
    def __init__(self, diverts: Iterable[Divert], stack: contextlib.ExitStack) -> None:
        self._diverts = {divert.id: divert for divert in diverts}
        sinks = {id(divert.sink): divert.sink for divert in self._diverts.values()}
        self._outputs = {key: Output(sink, stack) for key, sink in sinks.items()}
        self._counts: Counter[str] = Counter()

    def add(self, counts: Mapping[str, int], batches: Iterable[list[tuple[str, Any]]]) -> None:
        self._counts.update(counts)
        for batch in batches:
            for divert in (self._diverts[key] for key in dict(batch)):
                entries = [entry for key, entry in batch if key == divert.id]
                if divert.limit is not None and self._counts[divert.id] > divert.limit:
                    error = too_many_diverted(divert)
                    error.add_note(
                        "One of them failed in {step} with {error}: {message}".format(**entries[0])
                    )
                    raise error
                self._outputs[id(divert.sink)].write(entries)

    def commit(self) -> None:
        while self._outputs:
            self._outputs.popitem()[1].commit()
