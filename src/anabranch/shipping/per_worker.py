"""`ab.per_worker`: an object that each process makes for itself, since it cannot be sent."""

import atexit
import inspect
import logging
import os
import pkgutil
import sys
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from anabranch.base.usercode import name_of
from anabranch.shipping.bindings import freeze

T = TypeVar("T")
_CLOSING_SECONDS = 10
_objects: dict[str, Any] = {}
_locks: dict[str, threading.RLock] = {}


class PerWorker(Generic[T]):
    """Calling it gives this process's object. Its copies in one process share that object."""

    def __init__(self, make: Callable[[], T], module: str, token: str) -> None:
        self._make, self._module, self._token = make, module, token

    def __repr__(self) -> str:
        return f"per_worker({name_of(self._make)})"

    def __call__(self) -> T:
        if self._token not in _objects:
            with _locks.setdefault(self._token, threading.RLock()):
                if self._token not in _objects:
                    _objects[self._token] = self._make()
        made: T = _objects[self._token]
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that imports its module makes one there, and must not get a second."""
        module = None if self._module == "__main__" else sys.modules.get(self._module)
        for name, value in vars(module).items() if getattr(module, "__spec__", None) else ():
            if value is self:
                return pkgutil.resolve_name, (f"{self._module}:{name}",)
        return PerWorker, (self._make, self._module, self._token)


def per_worker(make: Callable[[], T]) -> Callable[[], T]:
    """Give a function that gives this process's one object, such as a model or a connection.

    `make()` is called at the first use in each process. At the end, the object's `close` or
    `aclose` is called, if it has one.
    """
    module = sys._getframe(1).f_globals.get("__name__", "")  # noqa: SLF001
    return PerWorker(freeze(make, "The function given to per_worker"), module, os.urandom(8).hex())


@atexit.register
def close_all() -> None:
    """Close this process's objects, the newest first. One that is used again is made again."""
    while _objects:
        _, made = _objects.popitem()
        try:
            close = getattr(made, "aclose", None) or getattr(made, "close", None)
            if callable(close) and inspect.iscoroutine(closing := close()):
                from anabranch.base.background import in_background

                in_background(closing).result(_CLOSING_SECONDS)
        except Exception:
            logging.getLogger("anabranch").exception("A per_worker object failed to close.")


def _leave_to_parent() -> None:
    _objects.clear()
    _locks.clear()


os.register_at_fork(after_in_child=_leave_to_parent)
