"""Read the state of a job's node from outside."""

from collections.abc import Callable, Iterator
from typing import Any

from anabranch.vats.containers.large.positions import END
from anabranch.vats.references import Promise, Ref, address_of, home_of

Wait = Callable[[Promise[Any]], Any]


class StateRef(Ref[Any]):
    """A reference to a `StateView`. A copy of it is a plain reference, which has only `get`."""

    __slots__ = ("_controller", "_wait")

    def __init__(self, view: Ref[Any], controller: Ref[Any], wait: Wait) -> None:
        super().__init__(home_of(view), *address_of(view))
        self._controller, self._wait = controller, wait

    def items(self) -> "StateItems":
        """Give each (key, state), in no order. They are read a page at a time, as they are used."""
        return StateItems(self, self._controller, self._wait)


class StateItems:
    """Each pass reads anew. A key that has a state all along comes once."""

    def __init__(self, view: Ref[Any], controller: Ref[Any], wait: Wait) -> None:
        self._view, self._controller, self._wait = view, controller, wait

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        for share in self._wait(self._view.shares(self._controller)):
            start = 0
            while start != END:
                entries, start = self._wait(self._view.page(self._controller, share, start))
                yield from ((key, state) for _, key, state in entries)
