"""A connection to a store for the threads of one process to share."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store

_FORK_WAITS_SECONDS = 5.0


class StoreConnection:
    """It is made at its first use, and closed for every fork: a child of a process that has SQLite
    open believes that it holds the parent's locks, and could damage the store."""

    def __init__(self, place: StorePlace) -> None:
        self._place, self._lock = place, threading.RLock()
        self._store: Store | None = None
        self._users = 0
        _connections.add(self)

    @contextlib.contextmanager
    def reading(self) -> Iterator[Store]:
        with self._lock:
            if self._store is None:
                self._store = Store(self._place.open())
            self._users += 1
            try:
                yield self._store
            finally:
                self._users -= 1

    def close(self) -> None:
        with self._lock:
            if self._store is not None and not self._users:
                self._store.database.close()
                self._store = None

    def close_for_fork(self) -> bool:
        """If it gives True, nobody can use it until `after_fork`."""
        if self._place.is_shared or not self._lock.acquire(timeout=_FORK_WAITS_SECONDS):
            return False
        self.close()
        return True

    def after_fork(self) -> None:
        self._lock.release()


_connections: weakref.WeakSet[StoreConnection] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.closed = [own for own in list(_connections) if own.close_for_fork()]


def _after_fork_in_parent() -> None:
    while _forking.closed:
        _forking.closed.pop().after_fork()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_connections.clear
)
