"""Call the function of `map_batches`, and with `on_error`, find the records at fault in a batch.

When the function raises, its results for the batch are lost, except those that it has yielded. So
the records of a failed batch are given to it again in parts. A record is left out of those only if
its result is known to have been yielded.
"""

import contextlib
import pickle
import types
from collections.abc import Callable, Iterator
from itertools import pairwise
from operator import length_hint
from typing import Any

from anabranch.base.awaiting import UNAWAITED, unawaited_error
from anabranch.base.dataframes import dataframe_name, refuse_dataframe
from anabranch.base.errors import UsageError
from anabranch.connectors.source import Place
from anabranch.streams.plan import MapBatchesStep
from anabranch.streams.tasks.context import TaskContext

_SHOWN = 13
"""One more record than a note shows, so that it ends in dots."""


class _WatchedList(list[Any]):
    """A list that can tell how far the last loop over it has come."""

    _loop: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self._loop = super().__iter__()
        return self._loop

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self[:],)

    @property
    def taken(self) -> int:
        return 0 if self._loop is None else len(self) - length_hint(self._loop)


def map_batch(
    step: MapBatchesStep, batch: Any, context: TaskContext, place: Callable[[], Place | None]
) -> Any:
    """With a format, the batch and the result may be in columns."""
    if step.format and not (step.timed or step.on_error):
        try:
            return step.function(batch)
        except Exception as error:
            context.blame_record(error, step.label, list(batch[:_SHOWN]), place())
            raise
    records = [timed[2] for timed in batch] if step.timed else batch
    outputs: list[Any] = []
    for start, count, results in _calls(step, records, context, place):
        if step.timed:
            with context.blaming(step.label):
                results = _with_times(batch[start : start + count], results)
        outputs += results
    return outputs


def _with_times(batch: list[Any], results: list[Any]) -> list[Any]:
    if len(results) != len(batch):
        raise UsageError(
            f"map_batches gave {len(results):,} results for {len(batch):,} records, so their times "
            "are not known.\nGive one result for each record, in order, and filter or flatten them "
            "in the next step. Or call with_time after this step."
        )
    return [(time, form, x) for (time, form, _), x in zip(batch, results, strict=True)]


def _calls(
    step: MapBatchesStep, batch: list[Any], context: TaskContext, place: Callable[[], Place | None]
) -> Iterator[tuple[int, int, list[Any]]]:
    """Give (index of the first record, number of records, their results), in order."""
    pending = [(0, batch)]
    while pending:
        start, records = pending.pop()
        given = _WatchedList(records) if step.on_error else records
        saved = _saved(records) if step.on_error else None
        results: list[Any] = []
        one_by_one = True
        try:
            returned = step.function(given)
            kind: type = type(returned)
            if isinstance(given, _WatchedList) and kind is types.GeneratorType:
                for result in returned:
                    results.append(result)
                    one_by_one = one_by_one and given.taken == len(results)
            elif kind not in UNAWAITED and not dataframe_name(kind):
                results = list(returned)
        except Exception as error:
            if step.on_error is None:
                context.blame_record(error, step.label, records, place())
                raise
            records = pickle.loads(saved) if saved else records
            if len(records) == 1:
                context.divert(step.on_error, step.label, error, records[0], place())
                continue
            assert isinstance(given, _WatchedList)
            done = len(results) if one_by_one and given.taken == len(results) + 1 else 0
            if done:
                yield start, done, results
            cuts = _cuts(done, 0 if step.format else given.taken, len(records))
            parts = [(start + a, records[a:b]) for a, b in pairwise(cuts)]
            pending += [part for part in reversed(parts) if part[1]]
            continue
        if kind in UNAWAITED or dataframe_name(kind):  # no record is at fault, so none is diverted
            with context.blaming(step.label):
                refuse_dataframe(returned)
                raise unawaited_error(returned)
        yield start, len(records), results


def _cuts(done: int, taken: int, size: int) -> list[int]:
    """A loop that stopped in mid-batch points to the suspect. Otherwise try the halves."""
    if done or 0 < taken < size:
        return [done, taken - 1, taken, size]
    return [0, size // 2, size]


def _saved(records: list[Any]) -> bytes | None:
    """The function may change records before it fails, and must not change them twice."""
    with contextlib.suppress(Exception):  # not every record pickles
        return pickle.dumps(records, 5)
    return None
