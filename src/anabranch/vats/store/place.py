"""Where a store is: a folder, or a schema in PostgreSQL."""

import os
import re
from typing import Any, Protocol

from anabranch.base.errors import UsageError
from anabranch.vats.store.database import Database, Fill
from anabranch.vats.store.folders import Folder
from anabranch.vats.store.schema import FORMAT

OwnerInfo = dict[str, Any]


class Ownership(Protocol):
    """Being the owner. It is lost with the process, however that ends."""

    def publish_hosts(self, hosts: list[Any]) -> None: ...
    def show_life(self) -> None: ...
    def release(self) -> None: ...


class StorePlace(Protocol):
    """Where a store is. It is pickled for the hosts, with its password."""

    home: str
    """The canonical path or URL, with no password."""
    is_shared: bool
    """Can other machines reach it?"""
    grace: float
    """For how many seconds trouble counts as temporary, and does not make a wait fail."""

    def own(self, *, shared: bool = False, seconds: float = 1.0) -> Ownership:
        """Raises `StoreInUseError` if it is not free in time. A `shared` owner loses it if it
        gives no sign of life for `FROZEN_SECONDS`."""

    def free_if_frozen(self) -> None:
        """A standby calls this again and again, so that it can see if a shared owner is frozen."""

    def create(self, fill: Fill | None = None, format: int = FORMAT) -> None:
        """Make the store, whole or not at all, unless it is there. To `fill` it, it must not be."""

    def open(self, user: str = "", patience: float = 0.0) -> Database:
        """`user` is for `evict`. A read waits for `patience` seconds for a server to come back."""

    def owner_info(self) -> OwnerInfo | None:
        """Give what the owner last said of itself, or None if there is no owner."""


def place_of(store: "str | os.PathLike[str]") -> StorePlace:
    path = os.fspath(store) if isinstance(store, str | os.PathLike) else None
    if not path or not isinstance(path, str) or "\0" in path:
        raise UsageError(f'A store is a folder, such as "state/", or a URL, not {store!r}.')
    if path.strip().startswith(("postgresql://", "postgres://")):
        from anabranch.vats.store.postgres_schema import Schema

        return Schema(path.strip())
    if re.search(r"(^|\s)(host|dbname|user|password)\s*=|^postgres(ql)?:", path):
        raise UsageError('Give PostgreSQL as a str, such as "postgresql://user@host/database".')
    if scheme := re.match(r"\s*([\w+]+):/", path):
        raise UsageError(f"A store is a folder or a postgresql:// URL, not a {scheme[1]}:// URL.")
    return Folder(path)
