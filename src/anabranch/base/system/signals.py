"""Handle SIGTERM and SIGINT in this process, but not in the children that users' code forks.

A child that kept our handler would ignore `terminate()`, and `with multiprocessing.Pool()` would
wait for it for ever.
"""

import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_forking = threading.local()


@dataclass(frozen=True)
class Handler:
    """Pass it to `signal.signal`. A forked child gets `previous` instead."""

    action: Callable[[], object]
    previous: Any

    def __call__(self, *details: object) -> None:
        self.action()


def handle(number: int, action: Callable[[], object]) -> Any:
    """Give the handler that it replaces."""
    return signal.signal(number, Handler(action, signal.getsignal(number)))


def _block() -> None:
    """Otherwise a child would lose a signal that came before it had its own handlers."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_previous() -> None:
    for number in STOP_SIGNALS:
        while isinstance(handler := signal.getsignal(number), Handler):
            signal.signal(number, handler.previous)
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_restore_previous)
