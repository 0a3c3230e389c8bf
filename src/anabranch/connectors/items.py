"""A source over a Python iterable in the caller's process."""

from collections.abc import AsyncIterable, Awaitable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from anabranch.base.checks import require_count
from anabranch.base.chunks import chunked, cut_evenly
from anabranch.base.dataframes import refuse_dataframe
from anabranch.base.errors import UsageError
from anabranch.base.sizes import MB, weigh
from anabranch.base.usercode import is_importable
from anabranch.connectors.source import BATCH, PARTITIONS, BatchSource, Place, SourceBatch, Track

T = TypeVar("T")

_ItemRun = tuple[int, Sequence[Any]]
_LARGEST_PART = 100_000
_HEAVIEST_PART = 2 * MB


class Items(BatchSource[T]):
    """The items of `iterable`. An iterator is read as the job goes, and serves one job only."""

    def __init__(self, iterable: Iterable[T], *, partitions: int | None = None) -> None:
        if partitions is not None:
            require_count("partitions", partitions, 1)
        refuse_dataframe(iterable)
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            advice = "\nIt is async: gather its items into a list first, with asyncio.run."
            is_async = isinstance(iterable, AsyncIterable | Awaitable)
            raise UsageError(f"Expected an iterable, not {iterable!r:.60}.{advice * is_async}")
        self._iterable, self._count, self._used = iterable, partitions, False

    def __reduce__(self) -> tuple[Any, ...]:
        """Each partition carries its own records. Their classes count as the job's code."""
        items = self._iterable
        head = items[:100] if isinstance(items, list | tuple) else ()
        return Items, (list(filter(is_importable, set(map(type, head)))),)

    @property
    def comes_one_by_one(self) -> bool:
        return isinstance(self._iterable, Iterator) or not hasattr(self._iterable, "__len__")

    def iterator(self) -> Iterator[T]:
        if self._used:
            raise UsageError(
                f"This stream reads a {type(self._iterable).__name__}, which an earlier run has "
                "used up.\nPass list(...) of it, or call .persist() to keep the records."
            )
        self._used = isinstance(self._iterable, Iterator)
        return iter(self._iterable)

    def __str__(self) -> str:
        return f"stream({type(self._iterable).__name__})"

    def partitions(self) -> Iterable[_ItemRun]:
        items = self._iterable
        if isinstance(items, list | tuple | range | str):
            return self._cut(items)
        return self._as_they_come() if self.comes_one_by_one else self._cut(list(items))

    def size(self, partition: _ItemRun) -> int:
        records = partition[1]
        sample = list(records[:: len(records) // 4 + 1])
        return weigh(sample) * len(records) // max(1, len(sample))

    def batches(self, partition: Any) -> Iterator[SourceBatch]:
        first, records, *stride = partition
        step = stride[0] if stride else 1
        for start in range(0, len(records), BATCH):
            yield SourceBatch(
                list(records[start : start + BATCH]), partial(_place, first + start * step, step)
            )

    def tracks(self, readers: int) -> dict[Hashable, Track]:
        """Each reader takes every n-th item, so that a longer list continues a shorter one.

        With `partitions`, those are the tracks.
        """
        items: Any = self._iterable
        if self.comes_one_by_one or isinstance(items, set | frozenset):
            raise UsageError(
                f"A workflow cannot read a {type(items).__name__}: after a restart it must find "
                "the same items in the same order.\nPass a list."
            )
        items = items if isinstance(items, list | tuple | range | str) else list(items)
        if self._count:
            return {n: Track([part], len(part[1])) for n, part in enumerate(self._cut(items))}
        strides = [items[reader::readers] for reader in range(readers)]
        return {n: Track([(n, stride, readers)], len(stride)) for n, stride in enumerate(strides)}

    def _cut(self, items: Sequence[T]) -> list[_ItemRun]:
        count = self._count or max(1, min(len(items), PARTITIONS))
        return [(run.start, items[run.start : run.stop]) for run in cut_evenly(len(items), count)]

    def _as_they_come(self) -> Iterator[_ItemRun]:
        items = self.iterator()
        if self._count:
            head = list(islice(items, _LARGEST_PART))
            if len(head) < _LARGEST_PART:
                yield from self._cut(head)
                return
            items = chain(head, items)
        first, part, weight = 0, [], 0
        try:
            for chunk in chunked(items, 64):
                part += chunk
                weight += weigh(chunk, sample=1)
                # Parts grow with what has been read: a short input still reaches every worker.
                if len(part) >= min(first // 8, _LARGEST_PART) or weight > _HEAVIEST_PART:
                    yield first, part
                    first, part, weight = first + len(part), [], 0
        except Exception:
            yield first, part  # a limit may be met before the failure
            raise
        yield first, part


def _place(first: int, step: int, index: int) -> Place:
    return Place("the iterable", first + index * step, "index")
