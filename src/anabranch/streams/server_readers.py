"""Readers of Kafka, PostgreSQL and Coherence. Each one's module is imported on first use.

With `into`, a record class, each record is checked and becomes an instance of it.
"""

import datetime
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar, Unpack, overload

from anabranch.connectors.changes import Change
from anabranch.connectors.into import Into, IntoChange, IntoMessage
from anabranch.streams.plan import Divert
from anabranch.streams.reading import Row, Value, converted
from anabranch.streams.stream import Stream

T = TypeVar("T")
Start = Literal["earliest", "latest"] | datetime.datetime | float


class KafkaOptions(TypedDict, total=False):
    brokers: str | list[str] | None
    format: str | Callable[[bytes], Any]
    key_format: str | Callable[[bytes], Any]
    follow: bool | None
    start: Start
    registry: str | Mapping[str, Any] | None
    group: str | None
    config: Mapping[str, Any] | None
    on_error: Divert | None


@overload
def read_kafka(
    topics: str | Iterable[str],
    *,
    into: type[T],
    messages: Literal[False] = False,
    **options: Unpack[KafkaOptions],
) -> Stream[T]: ...
@overload
def read_kafka(
    topics: str | Iterable[str],
    *,
    into: type | None = None,
    messages: bool = False,
    **options: Unpack[KafkaOptions],
) -> Stream[Any]: ...
def read_kafka(
    topics: str | Iterable[str],
    *,
    brokers: str | list[str] | None = None,
    format: str | Callable[[bytes], Any] = "json",
    messages: bool = False,
    key_format: str | Callable[[bytes], Any] = "bytes",
    follow: bool | None = None,
    start: Start = "earliest",
    registry: str | Mapping[str, Any] | None = None,
    group: str | None = None,
    config: Mapping[str, Any] | None = None,
    into: type | None = None,
    on_error: Divert | None = None,
) -> Stream[Any]:
    """The values of Kafka topics, without the nulls; or with `messages`, every `ab.KafkaMessage`.

    A live job follows the topics unless `follow=False`, and reports its offsets to `group`. A batch
    job reads what is there. `start` may be a time. The format "avro" needs a schema `registry`.
    `config` goes to the client as it is.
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
        registry=registry,
        group=group,
        config=config,
    )
    return converted(source, into and (IntoMessage if messages else Into)(into), on_error)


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
    into: type[Row] | None = None,
    on_error: Divert | None = None,
) -> Stream[Row]:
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
    return converted(source, into and Into(into), on_error)


def read_postgres_changes(
    url: str,
    tables: str | Sequence[str | tuple[str, str]],
    *,
    follow: bool | None = None,
    publication: str | None = None,
    into: type[Row] | None = None,
    on_error: Divert | None = None,
) -> Stream[Change[Row]]:
    """The rows of tables as inserts, and then every `ab.Change` to them, in the order of commits.

    A live job has a replication slot of its own, and follows it unless `follow=False`. It creates
    a publication too, unless `publication` names yours. A batch job gets only the rows that exist.
    """
    from anabranch.connectors.postgres.capture.source import ChangeSource

    source = ChangeSource(url, tables, follow=follow, publication=publication)
    return converted(source, into and IntoChange(into), on_error)


def read_coherence(
    cache: str,
    *,
    address: str | None = None,
    what: str = "entries",
    into: type[Value] | None = None,
    on_error: Divert | None = None,
) -> Stream[Value]:
    """The "entries", "keys" or "values" of a NamedCache, through the gRPC proxy at `address`."""
    from anabranch.connectors.coherence.source import CoherenceSource

    return converted(
        CoherenceSource(cache, address=address, what=what), into and Into(into), on_error
    )
