"""Name a store, and look at or copy one without owning it."""

import contextlib
import os

from anabranch.base.errors import StoreError, UsageError
from anabranch.vats.store.sqlite import FILE, SQLite


def home_of(store: str | os.PathLike[str]) -> str:
    """Give the one spelling of a store's place."""
    path = os.fspath(store) if isinstance(store, str | os.PathLike) else None
    if not path or not isinstance(path, str) or "\0" in path:
        raise UsageError(f'A store is a folder, such as "state/", not {store!r}.')
    if "://" in path:
        raise UsageError(f"A store is a local folder, not a {path.partition(':')[0]}:// URL.")
    path = os.path.realpath(os.path.expanduser(path))
    if os.path.isfile(path):
        inside = os.path.basename(path) == FILE
        advice = f"Give its folder, {os.path.dirname(path)}." if inside else "Give a folder."
        raise StoreError(f"{path} is a file, but a store is a folder. {advice}")
    return path


def backup(store: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Copy one moment of a store, running or not, into a new or empty folder."""
    target = home_of(destination)
    with contextlib.closing(SQLite(home_of(store))) as database:
        try:
            os.makedirs(target, 0o700, exist_ok=True)
            occupied = [name for name in os.listdir(target) if not name.startswith(FILE + ".new")]
        except OSError as error:
            raise StoreError(f"{target} cannot take a backup: {error.strerror}.") from error
        if occupied:
            raise StoreError(f"{target} is not empty, and a backup replaces nothing. Name another.")
        database.check()
        database.copy_to(target)
