"""Write a job's diverted records. They count, and appear, only if the job succeeds."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.connectors.diverting import diverted_entry, too_many_diverted
from anabranch.connectors.sink import Sink, divert_of, shared_by_sinks
from anabranch.streams.plan import Divert
from anabranch.streams.sink_output import SinkOutput


class Diversions:
    def __init__(self, diverts: Iterable[Divert], stack: contextlib.ExitStack) -> None:
        self._diverts: dict[str, Divert] = {}
        self._stack = stack
        self._outputs: dict[Hashable, SinkOutput] = {}
        self._shared: dict[Hashable, Any] = {}
        self._counts: Counter[str] = Counter()
        for divert in diverts:
            self._open(divert)

    def _open(self, divert: Divert) -> None:
        self._diverts[divert.id], sink = divert, divert.sink
        earlier = self._outputs.get(sink.destination)
        if earlier is None or type(earlier.sink) is not type(sink):
            self._outputs[sink.destination] = self.begin(sink)

    def begin(self, sink: Sink[Any]) -> SinkOutput:
        """Begin another output of the job."""
        if on_error := divert_of(sink):
            self._open(on_error)
        if sink.destination in self._outputs:
            raise UsageError(
                f"This job writes to {sink} twice, and one output would replace the other.\n"
                "Give each a path of its own."
            )
        reject = partial(self._reject, sink, on_error) if on_error else None
        earlier = shared_by_sinks.set(self._shared)
        try:
            return SinkOutput(sink, self._stack, reject)
        finally:
            shared_by_sinks.reset(earlier)

    def _reject(self, sink: Sink[Any], to: Divert, record: Any, error: Exception) -> None:
        """Divert a record that the client could not write."""
        self.add({to.id: 1}, [[(to.id, diverted_entry(f"write({sink})", error, record))]])

    def begin_side_output(self, sink: Sink[Any], share: bool) -> SinkOutput:
        """Begin an output that is committed with the diverted records. With `share`, it may be one
        that a divert has begun already."""
        if share and any(d.sink.destination == sink.destination for d in self._diverts.values()):
            return self._outputs[sink.destination]
        self._outputs[sink.destination] = output = self.begin(sink)
        return output

    def add(self, counts: Mapping[str, int], batches: Iterable[list[tuple[str, Any]]]) -> None:
        self._counts.update(counts)
        for batch in batches:
            for divert in (self._diverts[key] for key in dict(batch)):
                entries = [entry for key, entry in batch if key == divert.id]
                if divert.limit is not None and self._counts[divert.id] > divert.limit:
                    raise too_many_diverted(divert, entries[0])
                self._outputs[divert.sink.destination].write(entries)

    def commit(self, last: SinkOutput | None) -> None:
        """The main output comes last, since it must not appear without the diverted records."""
        committed: list[str] = []
        for output in filter(None, [*reversed(self._outputs.values()), last]):
            try:
                output.commit()
            except Exception as error:
                if committed:
                    error.add_note(f"These outputs are already committed: {', '.join(committed)}.")
                raise
            committed.append(str(output.sink))
        self._outputs.clear()
