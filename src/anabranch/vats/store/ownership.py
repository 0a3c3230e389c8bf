"""Let a store have one owner, and let the owner list its hosts for `anabranch status`.

The system frees the lock however the owner ends. Hosts that outlive it are stopped by their epochs.
"""

import contextlib
import fcntl
import json
import os
import platform
import weakref
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import StoreError, StoreInUseError

_FILE = "owner.lock"
_ROOM = 4096
"""Taken at the start, so that there is room to say that the disk is full."""


class FileLock:
    """Implements `Ownership`, for a folder."""

    def __init__(self, folder: str) -> None:
        try:
            os.makedirs(folder, 0o700, exist_ok=True)
            self._file = open(os.open(_path(folder), os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0)  # noqa: SIM115
        except OSError as error:
            raise StoreError(f"{folder} cannot be a store's folder: {error.strerror}.") from error
        _held.add(self)
        for _ in retrying.LOCK.attempts(1):  # a look at the status holds the lock for a moment
            if _try_lock(self._file.fileno(), fcntl.LOCK_EX):
                self.publish_hosts([])
                return
        self._file.close()
        owner = read_owner_info(folder) or {}
        raise StoreInUseError(
            f"The store in {folder} is in use by process {owner.get('pid')} on "
            f"{owner.get('machine')}, and a store has one owner.\nShare that Cluster, or "
            "close it first. `anabranch status` and `anabranch backup` work while it runs."
        )

    def publish_hosts(self, hosts: list[Any]) -> None:
        info = {"pid": os.getpid(), "machine": platform.node(), "hosts": hosts}
        size = max(_ROOM, os.fstat(self._file.fileno()).st_size)
        with contextlib.suppress(OSError):
            os.pwrite(self._file.fileno(), json.dumps(info).encode().ljust(size), 0)

    def release(self) -> None:
        self._file.close()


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
