"""Write a job's diverted records. They count, and appear, only if the job succeeds."""

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.connectors.sink import Sink
from anabranch.streams.plan import Divert
from anabranch.streams.sink_output import SinkOutput
from anabranch.streams.tasks.context import too_many_diverted


class Diversions:
    def __init__(self, diverts: Iterable[Divert], stack: contextlib.ExitStack) -> None:
        self._diverts = {divert.id: divert for divert in diverts}
        self._stack = stack
        self._outputs: dict[Hashable, SinkOutput] = {}
        for sink in (divert.sink for divert in self._diverts.values()):
            earlier = self._outputs.get(sink.destination)
            if earlier is None or type(earlier.sink) is not type(sink):
                self._outputs[sink.destination] = self.begin(sink)
        self._counts: Counter[str] = Counter()

    def begin(self, sink: Sink[Any]) -> SinkOutput:
        """Begin another output of the job."""
        if sink.destination in self._outputs:
            raise UsageError(
                f"This job writes to {sink} twice, and one output would replace the other.\n"
                "Give each a path of its own."
            )
        return SinkOutput(sink, self._stack)

    def beside(self, sink: Sink[Any]) -> SinkOutput:
        """Begin an output that is committed with the diverted records."""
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

    def commit(self) -> None:
        while self._outputs:
            self._outputs.popitem()[1].commit()
