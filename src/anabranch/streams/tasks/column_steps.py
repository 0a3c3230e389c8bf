"""Run a loop's leading `map` and `filter` steps on a batch in columns."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from anabranch.columns.evaluating import evaluate, passing
from anabranch.columns.functions.expressions import Expression, Untranslatable
from anabranch.columns.functions.translating import translate
from anabranch.columns.library import Declined
from anabranch.columns.records import Columns
from anabranch.connectors.source import Place, SourceBatch, batch_of
from anabranch.streams.plan import FilterStep, RecordStep


def translate_step(step: RecordStep) -> Expression:
    return translate(step.function, as_test=isinstance(step, FilterStep))


class ColumnSteps:
    def __init__(self, steps: Sequence[RecordStep]) -> None:
        self._steps: list[tuple[bool, Expression]] | None
        try:
            self._steps = [(isinstance(step, FilterStep), translate_step(step)) for step in steps]
        except Untranslatable:  # a module may differ between the client and a worker
            self._steps = None

    def run(self, batch: Any) -> SourceBatch | None:
        """Give None if the batch must go through the user's functions."""
        if self._steps is None:
            return None
        records, locate = batch
        try:
            for is_filter, expression in self._steps:
                if not records:
                    break
                if not is_filter:
                    records = Columns(evaluate(expression, records), len(records))
                elif (kept := passing(expression, records)).count < len(records):
                    records, locate = records.selected(kept), partial(_among, locate, kept.rows)
        except Declined:
            return None
        return batch_of(records, locate)

    @staticmethod
    def as_rows(batch: Any) -> Iterator[SourceBatch]:
        for start, rows in batch.records.lists():
            yield SourceBatch(rows, partial(_after, batch.locate, start))


def _among(locate: Callable[[int], Place | None], rows: Any, index: int) -> Place | None:
    return locate(rows[index].as_py())


def _after(locate: Callable[[int], Place | None], start: int, index: int) -> Place | None:
    return locate(start + index)
