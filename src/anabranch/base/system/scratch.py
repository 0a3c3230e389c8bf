"""Temporary data that is removed whether its owner succeeds, fails or is killed.

A scratch folder holds a lock, which its owner keeps while it lives, and claims: the names of
temporary data elsewhere. If the owner is killed, a watchdog removes both. If the watchdog dies
too, as in a power cut, `clean` does.
"""

import contextlib
import fcntl
import os
import tempfile
import time
import weakref
from pathlib import Path

from anabranch.base.system.locations import Location
from anabranch.base.system.processes import Watchdog, python_command

_PREFIX = "anabranch-scratch-"


class Scratch:
    """A private folder that lasts until `close`, garbage collection or the end of the process."""

    def __init__(self) -> None:
        self.folder = Location(tempfile.mkdtemp(prefix=_PREFIX))
        lock = os.open((self.folder / "locking").path, os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(lock, fcntl.LOCK_EX)
        (self.folder / "locking").move_to(self.folder / "lock")
        self._claims: dict[Location, Location] = {}
        watchdog = Watchdog(python_command(__name__, "_after_owner", self.folder.path))
        self._finalizer = weakref.finalize(
            self, _close, os.getpid(), self.folder, self._claims, lock, watchdog
        )

    def close(self) -> None:
        self._finalizer()

    def claim(self, location: Location) -> None:
        """Have `location` removed with this scratch. Its storage options stay off the disk."""
        note = self.folder / f"claim-{os.urandom(8).hex()}"
        draft = self.folder / "draft"
        Path(draft.path).write_bytes(os.fsencode(location.path))
        draft.move_to(note)  # half a path would name something else
        self._claims[location] = note

    def release(self, location: Location) -> None:
        """Keep `location` after all."""
        self._claims.pop(location).remove()


def clean() -> list[str]:
    """Remove what this user's dead processes left behind, and give the paths removed."""
    removed = []
    for folder in sorted(Path(tempfile.gettempdir()).glob(f"{_PREFIX}*")):
        with contextlib.suppress(FileNotFoundError, BlockingIOError):
            if folder.lstat().st_uid == os.getuid():
                with open(folder / "lock") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    removed += _remove(folder)
    return removed


def _close(
    owner: int, folder: Location, claims: dict[Location, Location], lock: int, watchdog: Watchdog
) -> None:
    if owner != os.getpid():
        return
    try:
        for location in claims:
            location.remove()
        folder.remove()
    except Exception as error:  # the job's result stands, and the claims wait for `clean`
        import warnings

        message = f"Temporary data could not be removed ({error}). Run `anabranch clean` later."
        warnings.warn(message, stacklevel=1)
    finally:
        watchdog.dismiss()
        os.close(lock)


def _remove(folder: Path) -> list[str]:
    claimed = [Location(os.fsdecode(note.read_bytes())) for note in folder.glob("claim-*")]
    locations = [*claimed, Location(str(folder))]
    for location in locations:
        location.remove()
    return list(map(str, locations))


def _after_owner(folder: str) -> None:
    time.sleep(0.2)  # the owner's workers are being killed, and may still be writing
    _remove(Path(folder))
