"""Refuse to read the files of a Delta Lake or Iceberg table as if they were the table."""

from collections.abc import Iterable
from itertools import chain

from anabranch.base.errors import ReadError
from anabranch.base.system.locations import Location
from anabranch.connectors.files.finding import File, root_of

_WHY = "Its Parquet files also hold rows that were overwritten, deleted or never committed."


def refuse_tables(location: Location, files: Iterable[File]) -> None:
    """Look where the path leads, and above each of its files. One file may be named by itself."""
    folders = {root_of(location)}
    for file in files:
        if file.location == location:
            return
        folders.add(file.location.parent)
    for folder in set(chain.from_iterable(map(_possible_tables, folders))):
        if (folder / "_delta_log").exists():
            raise ReadError(
                f"It is a Delta Lake table. {_WHY}\nUse ab.read_delta.", file=str(folder)
            )
        if any(name.endswith(".metadata.json") for name in (folder / "metadata").children()):
            raise ReadError(
                f"It is an Iceberg table. {_WHY}\nUse ab.read_iceberg, with the table's catalog.",
                file=str(folder),
            )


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
