"""Go through a worker's keys a batch at a time, in the order of their positions."""

from collections.abc import Mapping
from typing import Any

from anabranch.flows.runtime.state import WorkerState
from anabranch.vats.containers import LargeDict
from anabranch.vats.containers.large.entries import Entries
from anabranch.vats.containers.large.mapping import entries_of
from anabranch.vats.containers.large.positions import END
from anabranch.vats.scope import thread

_MOVED_AT_ONCE = 2000


def keys_and_timers(worker: WorkerState, start: int, stop: int) -> tuple[list[Any], int]:
    """Give some of the keys that have a state or a timer, and the position to go on from."""
    worker.limit_timers(keep_none=True)  # only far timers can be found by position
    far = [timers.far.due for timers in (worker.timers, worker.deadlines) if timers.far]
    found: dict[Any, int] = {}
    for entries in map(entries_of, (worker.state, *far)):
        own, stop = entries.keys_between(start, stop, min(entries.batch_size(), _MOVED_AT_ONCE))
        found |= own
    return [key for key, position in found.items() if position < stop], stop


def entries_in(states: Any) -> Entries:
    """For reading only. A strategy may keep its states in any dict."""
    if isinstance(states, LargeDict):
        return entries_of(states)
    entries = Entries()
    entries.recent = states
    return entries


class KeyPass:
    """What `ctx.next_keys` gives in one call of a `finish` or a `rescale` hook."""

    def __init__(self, worker: WorkerState, cursor: int, *, paced: bool, timers: bool) -> None:
        self._worker, self._cursor, self._is_paced, self._timers = worker, cursor, paced, timers
        self.following = END
        """Where the next call goes on."""

    def next_keys(self, states: Mapping[Any, Any]) -> list[Any]:
        worker = self._worker
        if not (self._is_paced and isinstance(states, LargeDict)) or self._fits(states):
            timers = worker.timers.as_mapping() if self._timers else ()
            return [*states, *(key for key in timers if key not in states)]
        if self._timers and states is worker.state:
            keys, self.following = keys_and_timers(worker, self._cursor, END)
            return keys
        keys, following = states.next_keys(self._cursor)
        self.following = END if following is None else following
        return keys

    def _fits(self, states: LargeDict[Any, Any]) -> bool:
        """Then its keys come in the order in which they were added."""
        entries, has_budget = entries_of(states), thread.scope.host.limits.memory is not None
        if self._cursor or entries.older or self._worker.timers.far:
            return False
        return not has_budget or len(states) <= entries.batch_size()
