"""Where streams begin. A format's module is imported on first use, to keep start-up short.

`paths` is a file, a folder, a glob or an fsspec URL, or a list of them. Files compressed with gzip,
bz2, xz or zstd are unpacked. `block_size` is the bytes in a partition. `encoding` is UTF-8 unless
given or told by a byte-order mark. A line longer than `max_line` is refused. With `follow`, a live
job reads on as the files grow and new ones appear.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar, overload

from anabranch.base.dataframes import is_table
from anabranch.base.errors import UsageError
from anabranch.connectors.files.finding import Paths
from anabranch.connectors.files.textfile import MAX_LINE
from anabranch.connectors.items import Items
from anabranch.connectors.sink import Sink, check_divert
from anabranch.connectors.source import Source
from anabranch.streams.collection import Collection
from anabranch.streams.plan import Divert, Label, Plan
from anabranch.streams.stream import Stream

T = TypeVar("T")


def divert(sink: Sink[dict[str, Any]], *, limit: int | None = None) -> Divert:
    """For `on_error=`: write each record that fails to `sink`, and go on.

    The sink gets dicts with `step`, `error`, `message`, `file`, `line` and `record`. Beyond `limit`
    records the job fails after all. A batch job's output appears when it has succeeded.
    """
    return Divert(sink, limit=limit)


def read(source: Source[T], *, on_error: Divert | None = None) -> Stream[T]:
    """The records of any source, such as your own subclass of `ab.Source`."""
    if not isinstance(source, Source):
        raise UsageError(
            f"ab.read takes an ab.Source, not {source!r:.60}.\n"
            "For a path use ab.read_text and the like, and for an iterable ab.stream."
        )
    label = Label.here("read")._replace(text=str(source))
    return Stream(Plan(label, source, check_divert(on_error)))


class ArrowTable(Protocol):
    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


@overload
def stream(iterable: Stream[T], *, partitions: int | None = None) -> Stream[T]: ...
@overload
def stream(iterable: ArrowTable, *, partitions: int | None = None) -> Stream[Any]: ...
@overload
def stream(iterable: Iterable[T], *, partitions: int | None = None) -> Stream[T]: ...
def stream(iterable: Any, *, partitions: int | None = None) -> Stream[Any]:
    """The items of an iterable. An iterator may be endless, and can be run only once.

    Of a DataFrame or an Arrow table, they are its rows, as dicts.
    """
    if isinstance(iterable, Stream | Collection):  # spare its records a detour through the client
        whole: Stream[Any] = iterable if isinstance(iterable, Stream) else iterable.stream()
        return whole if partitions is None else whole.repartition(partitions)
    if is_table(iterable):
        from anabranch.connectors.arrow.source import TableSource

        return read(TableSource(iterable, partitions))
    return read(Items(iterable, partitions=partitions))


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
    on_error: Divert | None = None,
) -> Stream[Any]:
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
    return read(source, on_error=on_error)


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
    on_error: Divert | None = None,
) -> Stream[dict[str, Any]]:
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
    return read(source, on_error=on_error)


def read_parquet(
    paths: Paths,
    *,
    columns: Sequence[str] | None = None,
    block_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    on_error: Divert | None = None,
) -> Stream[dict[str, Any]]:
    """The rows of Parquet files, as dicts of all columns or of those in `columns`.

    One of `columns` that only some files have is None in the rows of the others.
    """
    from anabranch.connectors.files.parquet import ParquetSource

    source = ParquetSource(
        paths, columns=columns, block_size=block_size, storage_options=storage_options
    )
    return read(source, on_error=on_error)


def read_kafka(
    topics: str | Iterable[str],
    *,
    brokers: str | list[str] | None = None,
    format: str | Callable[[bytes], Any] = "json",
    messages: bool = False,
    key_format: str | Callable[[bytes], Any] = "bytes",
    follow: bool | None = None,
    start: Literal["earliest", "latest"] = "earliest",
    group: str | None = None,
    config: Mapping[str, Any] | None = None,
    on_error: Divert | None = None,
) -> Stream[Any]:
    """The values of Kafka topics, without the nulls; or with `messages`, every `ab.KafkaMessage`.

    A live job follows the topics unless `follow=False`, and reports its offsets to `group`. A batch
    job reads what is there. `config` goes to the client as it is.
    """
    from anabranch.connectors.kafka.source import KafkaSource

    source = KafkaSource(
        topics,
        brokers=brokers,
        format=format,
        messages=messages,
        key_format=key_format,
        follow=follow,
        start=start,
        group=group,
        config=config,
    )
    return read(source, on_error=on_error)


def read_postgres(
    url: str,
    table: str | tuple[str, str] | None = None,
    *,
    query: str | None = None,
    params: Sequence[Any] = (),
    columns: Sequence[str] | None = None,
    by: str | None = None,
    partitions: int | None = None,
    follow: bool = False,
    every: float = 0.25,
) -> Stream[dict[str, Any]]:
    """The rows of a table, or of a `query` with `params`, as dicts.

    `by` names a column to read in the order of. With `follow`, a live job polls `every` so many
    seconds for rows in which that column is greater.
    """
    from anabranch.connectors.postgres.source import PostgresSource

    source = PostgresSource(
        url,
        table,
        query=query,
        params=params,
        columns=columns,
        by=by,
        partitions=partitions,
        follow=follow,
        every=every,
    )
    return read(source)


def read_coherence(cache: str, *, address: str | None = None, what: str = "entries") -> Stream[Any]:
    """The "entries", "keys" or "values" of a NamedCache, through the gRPC proxy at `address`."""
    from anabranch.connectors.coherence.source import CoherenceSource

    return read(CoherenceSource(cache, address=address, what=what))
