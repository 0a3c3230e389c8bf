"""A store in a folder."""

import os
import shlex
from typing import Any

from anabranch.base.errors import StoreError
from anabranch.base.system.disks import network_file_system
from anabranch.vats.store.database import Fill
from anabranch.vats.store.ownership import FileLock, FrozenOwnerWatch, read_owner_info
from anabranch.vats.store.schema import FORMAT
from anabranch.vats.store.sqlite import COPY, FILE, SQLite


class Folder:
    """Implements `StorePlace`."""

    is_shared, grace = False, 0.0

    def __init__(self, path: str) -> None:
        self.home = path = os.path.realpath(os.path.expanduser(path))
        self._watch = FrozenOwnerWatch(path)
        if os.path.isfile(path):
            inside = os.path.basename(path) == FILE
            advice = f"Give its folder, {os.path.dirname(path)}." if inside else "Give a folder."
            raise StoreError(f"{path} is a file, but a store is a folder. {advice}")

    def own(self, *, shared: bool = False, seconds: float = 1.0) -> FileLock:
        """Only running a store needs a local disk. A backup may be written or read anywhere."""
        if kind := network_file_system(self.home):
            raise StoreError(
                f"{self.home} is on a network file system ({kind}), where SQLite's locks and log "
                "are not safe.\nUse a folder on a local disk, or a postgresql:// URL. To move a "
                f"store that is there: anabranch backup {shlex.quote(self.home)} DESTINATION"
            )
        return FileLock(self.home, shared, seconds)

    def free_if_frozen(self) -> None:
        self._watch.look()

    def create(self, fill: Fill | None = None, format: int = FORMAT) -> None:
        if fill:
            try:
                os.makedirs(self.home, 0o700, exist_ok=True)
                others = [n for n in os.listdir(self.home) if not n.startswith(FILE + COPY)]
            except OSError as error:
                raise StoreError(f"{self.home} cannot take a copy: {error.strerror}.") from error
            if others:
                raise StoreError(f"{self.home} is not empty, and a copy replaces nothing.")
        SQLite.create(self.home, fill, format)

    def open(self, user: str = "", patience: float = 0.0) -> SQLite:
        return SQLite(self.home)

    def owner_info(self) -> dict[str, Any] | None:
        return read_owner_info(self.home)
