"""Where streams begin: any source, or an iterable. See `file_readers` and `server_readers` too."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from anabranch.base.dataframes import is_table
from anabranch.base.errors import UsageError
from anabranch.connectors.into import Into
from anabranch.connectors.items import Items
from anabranch.connectors.sink import Sink, check_divert
from anabranch.connectors.source import Source
from anabranch.streams.collection import Collection
from anabranch.streams.plan import Divert, IntoStep, Label, Plan
from anabranch.streams.stream import Stream

T = TypeVar("T")
if TYPE_CHECKING:  # before Python 3.13, only a type checker's TypeVar has a default
    import typing_extensions

    Row = typing_extensions.TypeVar("Row", default=dict[str, Any])
    Value = typing_extensions.TypeVar("Value", default=Any)
else:
    Row, Value = TypeVar("Row"), TypeVar("Value")


def divert(sink: Sink[dict[str, Any]], *, limit: int | None = None) -> Divert:
    """For `on_error=`: write each record that fails to `sink`, and go on.

    The sink gets dicts with `step`, `error`, `message`, `file`, `line` and `record`. Beyond `limit`
    records the job fails after all. A batch job's output appears when it has succeeded.
    """
    return Divert(sink, limit=limit)


@overload
def read(source: Source[T], *, into: None = None, on_error: Divert | None = None) -> Stream[T]: ...
@overload
def read(source: Source[Any], *, into: type[T], on_error: Divert | None = None) -> Stream[T]: ...
def read(source: Source[Any], *, into: Any = None, on_error: Divert | None = None) -> Stream[Any]:
    """The records of any source, such as your own subclass of `ab.Source`.

    With `into`, a record class, each record is checked and becomes an instance of it.
    """
    return converted(source, into and Into(into), on_error)


def converted(source: Source[Any], convert: Any, on_error: Divert | None) -> Stream[Any]:
    if not isinstance(source, Source):
        raise UsageError(
            f"ab.read takes an ab.Source, not {source!r:.60}.\n"
            "For a path use ab.read_text and the like, and for an iterable ab.stream."
        )
    label = Label.here("read")._replace(text=str(source))
    plan = Plan(label, source, check_divert(on_error))
    if convert is not None:
        plan = plan.then(IntoStep(Label.here("into", convert), convert, on_error))
    return Stream(plan)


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
