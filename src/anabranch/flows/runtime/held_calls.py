"""Calls that one worker keeps back, in order, until something that must come first is done."""

from typing import Any

from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.references import Promise, Ref


class HeldCalls:
    def __init__(self) -> None:
        self._queue: List[tuple[Ref[Any], str, tuple[Any, ...], Ref[Any]] | None] = List()
        """(receiver, method, arguments, resolver), or None for a wait."""
        self.released: Promise[Any] | None = None
        """Resolves when the last wait has ended."""

    def wait_for(self, promise: Promise[Any] | None) -> None:
        """Keep later calls back until it resolves."""
        self._queue.append(None)
        self.released = verbs.when(verbs.gather([self.released, promise]), self._release)

    def call(self, receiver: Ref[Any], method: str, arguments: tuple[Any, ...]) -> Promise[Any]:
        """The arguments must not be changed afterwards."""
        if not len(self._queue):
            return getattr(receiver, method)(*arguments)  # type: ignore[no-any-return]
        answer, resolver = verbs.promise()
        self._queue.append((receiver, method, arguments, resolver))
        return answer

    def _release(self, results: object) -> None:
        del self._queue[0]
        while len(self._queue) and (first := self._queue[0]) is not None:
            del self._queue[0]
            receiver, method, arguments, resolver = first
            verbs.when(getattr(receiver, method)(*arguments), resolver.resolve, resolver.reject)
