"""Refuse to read the files of a Delta Lake or Iceberg table as if they were the table."""

import contextlib
from collections.abc import Iterable
from itertools import chain

from anabranch.base.errors import ReadError
from anabranch.base.system.locations import Location
from anabranch.connectors.files.finding import File, root_of


def refuse_tables(location: Location, files: Iterable[File]) -> None:
    """Look where the path leads, and above each of its files. One file may be named by itself."""
    folders = {root_of(location)}
    for file in files:
        if file.location == location:
            return
        folders.add(file.location.parent)
    for folder in set(chain.from_iterable(map(_possible_tables, folders))):
        if found := _table_in(folder):
            kind, reader = found
            raise ReadError(
                f"It is {kind} table, whose Parquet files also hold rows that were overwritten, "
                f"deleted or never committed.\nUse {reader}.",
                file=str(folder),
            )


def _table_in(folder: Location) -> tuple[str, str] | None:
    with contextlib.suppress(PermissionError):  # the user may have a right to the files alone
        if (folder / "_delta_log").exists():
            return "a Delta Lake", "ab.read_delta"
        if any(name.endswith(".metadata.json") for name in (folder / "metadata").children()):
            return "an Iceberg", "ab.read_iceberg, with the table's catalog"
    return None


def _possible_tables(folder: Location) -> Iterable[Location]:
    """Data lies in `name=value` folders, and in Iceberg's `data` or Delta's `_change_data`."""
    while "=" in folder.name:
        if folder.is_local:  # where looking costs nothing
            yield folder
        folder = folder.parent
    if not folder.path.endswith("://"):
        yield folder
    if folder.name in ("data", "_change_data") and not folder.parent.path.endswith("://"):
        yield folder.parent
