"""Notice that the server is shutting down, also while the job does not read from it.

PostgreSQL first ends its ordinary connections. It then waits until each replication stream has been
read to its end, or for `wal_sender_timeout`. A job does not read while it waits for its sink, and
that sink may be waiting for the same server to come back.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from anabranch.base.system.postgres import library

_CHECK_EVERY = 0.5


class ConnectionWatch:
    """Calls the method `on_end`, in a thread, when the server has ended an idle connection.

    It does not keep the method's object alive.
    """

    def __init__(self, connection: Any, on_end: Callable[[], None]) -> None:
        self._connection, self._on_end = weakref.ref(connection), weakref.WeakMethod(on_end)
        self._lock, self._stopped = threading.RLock(), threading.Event()
        self._error: Exception | None = None
        threading.Thread(target=self._watch, name="anabranch-capture", daemon=True).start()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Let the caller use the connection. Raise psycopg's error if it has ended."""
        with self._lock:
            if self._error is not None:
                raise self._error
            yield

    def stop(self) -> None:
        with self._lock:
            self._stopped.set()

    def _watch(self) -> None:
        while not self._stopped.wait(_CHECK_EVERY):
            with self._lock:
                self._check()

    def _check(self) -> None:
        connection, on_end = self._connection(), self._on_end()
        if self._stopped.is_set() or connection is None or on_end is None:
            self._stopped.set()
            return
        try:
            connection.pgconn.consume_input()  # it does not block
        except library().OperationalError as error:
            self._error = error.with_traceback(None)
            self._stopped.set()
            on_end()
