"""Let a store have one owner, and let the owner list its hosts for `anabranch status`.

The system frees the lock however the owner ends. Hosts that outlive it are stopped by their epochs.
"""

import contextlib
import fcntl
import json
import os
import platform
import time
import weakref
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import StoreError, StoreInUseError

_FILE = "owner.lock"
_ROOM = 4096
"""Taken at the start, so that there is room to say that the disk is full."""
FROZEN_SECONDS = 10
"""A standby replaces a shared owner that has given no sign of life for this long."""
_LONGEST_COUNTED_GAP = 2.5
HOW_TO_SHARE = (
    "Close it first, or call it with ab.attach(store). For the workers of a web server, open it "
    "with shared=True in each."
)


class FileLock:
    """Implements `Ownership`, for a folder."""

    def __init__(self, folder: str, shared: bool, seconds: float) -> None:
        self._shared = shared
        for _ in retrying.LOCK.attempts(seconds):  # a look at the status holds it for a moment
            try:
                os.makedirs(folder, 0o700, exist_ok=True)
                descriptor = os.open(_path(folder), os.O_RDWR | os.O_CREAT, 0o600)
            except OSError as error:
                why = error.strerror
                raise StoreError(f"{folder} cannot be a store's folder: {why}.") from error
            self._file = open(descriptor, "r+b", 0)  # noqa: SIM115
            _held.add(self)
            if _try_lock(descriptor, fcntl.LOCK_EX) and os.fstat(descriptor).st_nlink:
                self.publish_hosts([])
                return
            self._file.close()
        owner = read_owner_info(folder) or {}
        raise StoreInUseError(
            f"The store in {folder} is in use by process {owner.get('pid')} on "
            f"{owner.get('machine')}, and a store has one owner.\n{HOW_TO_SHARE} "
            "`anabranch status` and `anabranch backup` work while it runs."
        )

    def publish_hosts(self, hosts: list[Any]) -> None:
        info = {"pid": os.getpid(), "machine": platform.node(), "hosts": hosts}
        info["shared"] = self._shared
        size = max(_ROOM, os.fstat(self._file.fileno()).st_size)
        with contextlib.suppress(OSError):
            os.pwrite(self._file.fileno(), json.dumps(info).encode().ljust(size), 0)

    def show_life(self) -> None:
        if self._shared:
            with contextlib.suppress(OSError):
                os.utime(self._file.fileno())

    def release(self) -> None:
        self._file.close()


class FrozenOwnerWatch:
    """A lock cannot be taken from a process, so the file of a frozen owner is removed instead."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._seen: tuple[int, int] | None = None
        self._silent = self._looked_at = 0.0

    def look(self) -> None:
        """Time in which this process was frozen too, as when a laptop sleeps, does not count."""
        now, state = time.monotonic(), self._state()
        passed, self._looked_at = min(now - self._looked_at, _LONGEST_COUNTED_GAP), now
        self._silent, self._seen = self._silent + passed if state == self._seen else 0.0, state
        if self._silent >= FROZEN_SECONDS and (read_owner_info(self._folder) or {}).get("shared"):
            with contextlib.suppress(OSError), open(_path(self._folder) + ".removing", "w") as turn:
                if _try_lock(turn.fileno(), fcntl.LOCK_EX) and self._state() == state:
                    os.unlink(_path(self._folder))

    def _state(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            found = os.stat(_path(self._folder))
            return found.st_ino, found.st_mtime_ns
        return None


def read_owner_info(folder: str) -> dict[str, Any] | None:
    """Give what the owner last wrote, or None if the store has no owner."""
    with contextlib.suppress(FileNotFoundError), open(_path(folder), "rb") as file:
        if not _try_lock(file.fileno(), fcntl.LOCK_SH):
            for _ in retrying.LOCK.attempts(0.03):  # it may be in the middle of a write
                with contextlib.suppress(ValueError):
                    return dict(json.loads(os.pread(file.fileno(), 1 << 24, 0)))
            return {}
    return None


def _path(folder: str) -> str:
    return os.path.join(folder, _FILE)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _leave_to_parent() -> None:
    for lock in _held:
        lock.release()


_held: weakref.WeakSet[FileLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
