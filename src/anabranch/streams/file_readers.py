"""Readers of files and of a lake's tables. A format's module is imported on first use.

`paths` is a file, a folder, a glob or an fsspec URL, or a list of them. Files compressed with gzip,
bz2, xz or zstd are unpacked. `block_size` is the bytes in a partition. `encoding` is UTF-8 unless
given or told by a byte-order mark. A line longer than `max_line` is refused. With `follow`, a live
job reads on as the files grow and new ones appear. With `into`, a record class, each record is
checked and becomes an instance of it.
"""

import datetime
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.base.system.locations import PathLike
from anabranch.connectors.files.finding import FileSource, Paths
from anabranch.connectors.files.textfile import MAX_LINE
from anabranch.connectors.into import Into
from anabranch.streams.plan import Divert
from anabranch.streams.reading import Row, Value, converted, read
from anabranch.streams.stream import Stream


def read_text(
    paths: Paths,
    *,
    encoding: str | None = None,
    block_size: int | str | None = None,
    max_line: int | str = MAX_LINE,
    storage_options: Mapping[str, Any] | None = None,
    follow: bool = False,
    olddir: Paths = (),
    on_error: Divert | None = None,
) -> Stream[str]:
    """The lines of text files, without their line ends."""
    from anabranch.connectors.files.text import TextSource

    source = TextSource(
        paths,
        encoding=encoding,
        block_size=block_size,
        max_line=max_line,
        storage_options=storage_options,
        follow=follow,
        olddir=olddir,
    )
    return read(source, on_error=on_error)


def read_jsonl(
    paths: Paths,
    *,
    folder_fields: bool = True,
    encoding: str | None = None,
    block_size: int | str | None = None,
    max_line: int | str = MAX_LINE,
    storage_options: Mapping[str, Any] | None = None,
    follow: bool = False,
    olddir: Paths = (),
    into: type[Value] | None = None,
    on_error: Divert | None = None,
) -> Stream[Value]:
    """The JSON value on each line of the files.

    A subfolder `name=value` adds that field to each object, unless `folder_fields=False`.
    """
    from anabranch.connectors.files.jsonl import JsonlSource

    source = JsonlSource(
        paths,
        folder_fields=folder_fields,
        encoding=encoding,
        block_size=block_size,
        max_line=max_line,
        storage_options=storage_options,
        follow=follow,
        olddir=olddir,
    )
    return _with_folder_fields(source, into, on_error)


def read_csv(
    paths: Paths,
    *,
    types: Mapping[str, Callable[[str], Any]] | None = None,
    delimiter: str | None = None,
    quote: str | None = '"',
    columns: Sequence[str] | None = None,
    skip_rows: int | None = None,
    skip_spaces: bool | None = None,
    decimal: str = ".",
    folder_fields: bool = True,
    encoding: str | None = None,
    block_size: int | str | None = None,
    max_line: int | str = MAX_LINE,
    storage_options: Mapping[str, Any] | None = None,
    follow: bool = False,
    olddir: Paths = (),
    into: type[Row] | None = None,
    on_error: Divert | None = None,
) -> Stream[Row]:
    """The rows of CSV files, as dicts of strings unless `types` converts a column.

    `delimiter`, `skip_rows` (the lines above the header) and `skip_spaces` (after delimiters and
    at the end of a row) are found from each file unless given. `columns` names the columns of a
    file that has no header. `decimal=","` reads 1,5 as a float or a Decimal. With `quote=None`,
    quotes are ordinary characters. A subfolder `name=value` adds that field, unless
    `folder_fields=False`.
    """
    from anabranch.connectors.files.csv.source import CsvSource

    source = CsvSource(
        paths,
        types=types,
        delimiter=delimiter,
        quote=quote,
        columns=columns,
        skip_rows=skip_rows,
        skip_spaces=skip_spaces,
        decimal=decimal,
        folder_fields=folder_fields,
        encoding=encoding,
        block_size=block_size,
        max_line=max_line,
        storage_options=storage_options,
        follow=follow,
        olddir=olddir,
    )
    return converted(source, into and Into(into, decimal), on_error)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    block_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    into: type[Row] | None = None,
    on_error: Divert | None = None,
) -> Stream[Row]:
    """The rows of Parquet files, as dicts of all columns or of those in `columns`.

    One of `columns` that only some files have is None in the rows of the others.
    """
    from anabranch.connectors.files.parquet import ParquetSource

    source = ParquetSource(
        paths, columns=columns, block_size=block_size, storage_options=storage_options
    )
    return _with_folder_fields(source, into, on_error)


def read_delta(
    path: PathLike,
    *,
    version: int | datetime.datetime | None = None,
    follow: bool = False,
    skip_changes: bool = False,
    columns: Sequence[str] | None = None,
    storage_options: Mapping[str, Any] | None = None,
    into: type[Row] | None = None,
    on_error: Divert | None = None,
) -> Stream[Row]:
    """The rows of a Delta Lake table, as it is now, at a `version`, or at a time.

    With `follow`, a live job goes on with the rows that later commits add. A commit that changes or
    deletes rows pauses it, unless `skip_changes`.
    """
    from anabranch.connectors.lake.delta.source import DeltaSource

    source = DeltaSource(
        path,
        version=version,
        follow=follow,
        skip_changes=skip_changes,
        columns=columns,
        storage_options=storage_options,
    )
    return converted(source, into and Into(into), on_error)


def read_iceberg(
    table: str | tuple[str, ...],
    *,
    catalog: Any = "default",
    snapshot: int | None = None,
    follow: bool = False,
    skip_changes: bool = False,
    columns: Sequence[str] | None = None,
    into: type[Row] | None = None,
    on_error: Divert | None = None,
) -> Stream[Row]:
    """The rows of an Iceberg table, as it is now or at a `snapshot`.

    `catalog` is pyiceberg's properties for it, its name in pyiceberg's configuration, or a
    pyiceberg catalog. `follow` and `skip_changes` are as for `read_delta`.
    """
    from anabranch.connectors.lake.iceberg.source import IcebergSource

    source = IcebergSource(
        table,
        catalog=catalog,
        snapshot=snapshot,
        follow=follow,
        skip_changes=skip_changes,
        columns=columns,
    )
    return converted(source, into and Into(into), on_error)


def _with_folder_fields(
    source: FileSource[Any], into: type | None, on_error: Divert | None
) -> Stream[Any]:
    """The values of `name=value` folders are text, and get the types that the class declares."""
    if into is None:
        return read(source, on_error=on_error)
    source.folder_values = (convert := Into(into)).folder_values
    return converted(source, convert, on_error)
