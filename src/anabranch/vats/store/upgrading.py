"""Make sure that this code can read all of a store, and bring the store to today's format.

The table `names` lists every stored name that an owner of the store could have written. While this
code knows them all, that is the whole check, however large the store is. Otherwise, and for format
1, which has no such table, every blob is searched once for names that it does not know.
"""

import pkgutil
from collections.abc import Iterator

from anabranch.base import stored
from anabranch.base.errors import StoreVersionError
from anabranch.vats.store.database import Database
from anabranch.vats.store.schema import FORMAT, blob_columns


def upgrade(database: Database, home: str) -> None:
    """For the owner, before any host starts. If it raises, the store is unchanged."""
    listed: set[str] = set()
    if database.format > 1:
        listed = {name for (name,) in database.query("SELECT name FROM names")}
    if listed == stored.names.keys():
        return
    foreign = listed - stored.names.keys()
    if foreign or database.format == 1:
        with database.snapshot():
            unknown = sorted(_unknown_names(database, foreign))
        if unknown:
            raise StoreVersionError(
                f"The store in {home} holds {', '.join(unknown[:10])}, which this anabranch does "
                "not know. Nothing was changed.\nOpen it with the version that wrote it, or a "
                "newer one."
            )
    with database.transaction() as sql:
        for newer in range(database.format + 1, FORMAT + 1):
            database.raise_format(sql, newer)
        sql.execute("DELETE FROM names")
        sql.executemany("INSERT INTO names VALUES (?)", zip(stored.names))


def _unknown_names(database: Database, foreign: set[str]) -> set[str]:
    held = {name for (name,) in database.query("SELECT DISTINCT class FROM vats")}
    for blob in _blobs(database):
        held |= stored.paths_in(blob)
        if foreign:
            held |= stored.names_in(blob)
    paths = {name for name in held if name.startswith("anabranch.")}
    return (held & foreign) | {path for path in paths if not _exists(path)}


def _blobs(database: Database) -> Iterator[bytes]:
    for table, column in blob_columns(database.format):
        for (blob,) in database.scan(f"SELECT {column} FROM {table}"):
            if isinstance(blob, bytes):  # damage is reported where it is met
                yield blob


def _exists(path: str) -> bool:
    try:
        pkgutil.resolve_name(path)
    except AttributeError:
        return False
    except ImportError as error:  # a missing extra only puts its own vats to sleep
        return not (error.name or "").startswith("anabranch")
    return True
