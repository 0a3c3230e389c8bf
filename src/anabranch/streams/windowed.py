"""`WindowedStream`, a stream that waits to be told what to collect in each window."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from anabranch.streams import plan
from anabranch.streams.collecting import standard
from anabranch.streams.collecting.collector import ByKeyCollector, Collector, check_collector
from anabranch.streams.plan import Divert, Label, TimeSpec
from anabranch.streams.windows import Window, Windows

if TYPE_CHECKING:
    # For types only. `Stream.window` gives a WindowedStream, whose methods give a Stream again.
    from anabranch.streams.stream import Stream

T = TypeVar("T", covariant=True)
K = TypeVar("K")
R = TypeVar("R")


class WindowedStream(Generic[T]):
    """Each result comes when its window closes, and with `early`, before that too."""

    def __init__(
        self,
        stream: "Stream[T]",
        windows: Windows,
        clock: TimeSpec,
        on_error: Divert | None,
        early: float | None = None,
    ) -> None:
        self._stream, self._windows, self._clock = stream, windows, clock
        self._on_error, self._early = on_error, early

    def __repr__(self) -> str:
        return f"<WindowedStream {self._windows} of {self._stream!r}>"

    @overload
    def group_by(
        self, key: Callable[[T], K], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[tuple[tuple[Window, K], list[T]]]": ...
    @overload
    def group_by(
        self,
        key: Callable[[T], K],
        collector: Collector[T, R],
        *,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[tuple[tuple[Window, K], R]]": ...
    def group_by(
        self,
        key: Callable[[T], K],
        collector: Collector[T, Any] | None = None,
        *,
        strategy: Any = None,
        name: str | None = None,
    ) -> "Stream[Any]":
        """Give `((window, key), result)` for each key that has records in a window."""
        groups = standard.group_by(key, standard.to_list() if collector is None else collector)
        return self.collect_to_stream(groups, strategy=strategy, name=name)

    @overload
    def collect_to_stream(  # type: ignore[overload-overlap]
        self, collector: ByKeyCollector[T, K, R], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[tuple[tuple[Window, K], R]]": ...
    @overload
    def collect_to_stream(
        self, collector: Collector[T, R], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[tuple[Window, R]]": ...
    def collect_to_stream(
        self, collector: Collector[T, Any], *, strategy: Any = None, name: str | None = None
    ) -> "Stream[Any]":
        """Give `(window, result)`, or for a by-key collector `((window, key), result)`."""
        label = Label.here("window", f"{self._windows}, {check_collector(collector).name}")
        key = None
        if isinstance(collector, ByKeyCollector):
            key, collector = collector.key or _itself, collector.downstream
        return self._stream.with_step(
            plan.WindowedStep(
                label,
                self._windows,
                self._clock,
                key,
                collector,
                self._on_error,
                self._early,
                strategy=strategy,
                name=name,
            )
        )


def _itself(record: Any) -> Any:
    """Do not rename it. A live job recognises its stored node by the names of its functions."""
    return record
