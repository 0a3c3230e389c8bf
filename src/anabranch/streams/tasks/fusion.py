"""Fuse a stage's steps and its outlet into one loop, as one would write it by hand.

Records pass through one at a time, so laziness and the order of side effects are those of the
plain loop. Nothing is recorded for errors on the way: the failing line of the loop names the step,
its variables hold the record, and the position of the input's iterator gives the origin.

A batch in columns goes through the leading steps that are translated, and enters the loop after
them. If they decline it, it enters at the top, as rows.
"""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, compress, islice, repeat, takewhile
from operator import length_hint
from typing import Any

from anabranch.base.dataframes import dataframe_name, refuse_dataframe
from anabranch.base.drop import DROP
from anabranch.base.errors import ShippingError
from anabranch.columns.library import Declined
from anabranch.connectors.source import BATCH, ColumnBatch, Place, SourceBatch, sliced
from anabranch.streams.collecting.code import Code
from anabranch.streams.plan import (
    FilterStep,
    FlatMapStep,
    MapBatchesStep,
    MapStep,
    PeekStep,
    ReadTimeStep,
    RecordStep,
    StatefulMapStep,
    WatchTimeStep,
    check_pair,
)
from anabranch.streams.tasks.context import TaskContext
from anabranch.streams.tasks.outlet import EnoughError, Outlet
from anabranch.streams.tasks.rebatching import Rebatch
from anabranch.streams.windows import NUMBER, read_time

_MOST_NESTED_LOOPS = 10  # Python compiles at most 20 nested blocks
_UNPACED_RECORDS = 16 * BATCH


class Loop:
    def __init__(
        self,
        steps: Sequence[RecordStep],
        outlet: Outlet,
        context: TaskContext,
        in_columns: Sequence[bool] = (),
    ) -> None:
        """`in_columns` says of each step, and then of the outlet, whether it takes columns."""
        cut = _first_cut(steps)
        self._ahead = 1 if outlet.may_stop else sys.maxsize
        """The most records to take at once in columns. Before a limit it grows from 1."""
        self._next: Rebatch | None = None
        if cut < len(steps):
            batches = first if isinstance(first := steps[cut], MapBatchesStep) else None
            after = cut + bool(batches)
            rest = Loop(steps[after:], outlet, context, in_columns[after:])
            outlet = self._next = Rebatch(context, first.label, batches, self.position, rest)
        self._outlet, self._context = outlet, context
        self._leading = steps[: len(list(takewhile(bool, in_columns[:cut])))]
        """The steps that are tried on columns."""
        self._ends_in_columns = len(self._leading) == cut and any(in_columns[cut : cut + 1])
        self._needs_leading = [True]
        self._batch: SourceBatch = SourceBatch([])
        self._rest: Iterator[Any] = iter(())
        self._ticks = chain.from_iterable(self._strides())
        """Gives True without end, and calls the outlet's `relieve` after each `stride`."""
        self._code = code = Code()
        code.add(f"room = {_UNPACED_RECORDS}\nchecked = list")
        code.enter("for record in records:")
        if self._leading:
            with code.block(f"if {code.carry(self._needs_leading)}:"):
                code.add(f"record = {self._emit_steps(steps, 0, len(self._leading))}")
        record = self._emit_steps(steps, len(self._leading), cut)
        code.blame = (outlet.label, record)
        outlet.emit(code, record)
        self._run, self._blames = code.compile("records")

    def begin_partition(self) -> None:
        for hook in self._code.on_partition:
            hook(self._context.partition)
        if self._next:
            self._next.loop.begin_partition()

    def feed(self, batch: SourceBatch) -> bool:
        """Say whether all that was planned to be done in columns was."""
        if not isinstance(batch, ColumnBatch):
            self._feed_rows(batch, needs_leading=True)
            return False
        start, is_as_planned = 0, True
        while start < len(batch.records):
            is_as_planned &= self._feed_columns(sliced(batch, start, self._ahead))
            start, self._ahead = start + self._ahead, min(2 * self._ahead, sys.maxsize)
        return is_as_planned

    def _feed_columns(self, batch: SourceBatch) -> bool:
        done = self._column_steps.run(batch)
        if done and self._ends_in_columns and self._outlet_takes(done):
            self._batch, self._rest = batch, iter(())
            return True
        for rows in self._column_steps.as_rows(done or batch):
            self._feed_rows(rows, needs_leading=not done)
        self._batch, self._rest = batch, iter(())
        return bool(done) and not self._ends_in_columns

    @cached_property
    def _column_steps(self) -> Any:
        from anabranch.streams.tasks.column_steps import ColumnSteps

        return ColumnSteps(self._leading)

    def _outlet_takes(self, batch: SourceBatch) -> bool:
        with self._context.blaming(self._outlet.label):
            try:
                if batch.records:
                    self._outlet.take_columns(batch)
            except Declined:
                return False
        return True

    def _feed_rows(self, batch: SourceBatch, needs_leading: bool) -> None:
        if not batch.records:
            return
        with self._context.blaming(self._outlet.label):
            self._outlet.before_rows()
        self._needs_leading[0] = needs_leading
        self._batch, self._rest = batch, iter(batch.records)
        stride = self._outlet.stride
        while left := length_hint(self._rest):
            self._take(self._rest if left <= stride else islice(self._rest, stride))

    def feed_part(self, batch: SourceBatch, part: Callable[[Iterator[Any]], Iterable[Any]]) -> None:
        """Feed only the records that `part` takes from the start of the batch."""
        self._batch, self._rest = batch, iter(batch.records)
        self._take(part(self._rest))

    def _take(self, records: Iterable[Any]) -> None:
        try:
            self._run(records)
        except EnoughError:
            self._code.check_awaited()
            raise
        except Exception as error:
            self._blame(error)
            raise
        with self._context.blaming(self._outlet.label):
            self._outlet.relieve()

    def end_partition(self) -> None:
        with self._context.blaming(self._outlet.label):
            self._outlet.end_partition()
        self._code.check_awaited()

    def let_go(self) -> None:
        """Forget the last batch. Records are freed faster while they are still in the cache."""
        self._batch, self._rest = SourceBatch([]), iter(())

    def position(self) -> tuple[SourceBatch, int]:
        """Give the input record that is passing through."""
        return self._batch, len(self._batch.records) - length_hint(self._rest) - 1

    def place(self) -> Place | None:
        batch, index = self.position()
        return batch.locate(index)

    def _strides(self) -> Iterator[Iterator[bool]]:
        while True:
            yield repeat(True, self._outlet.stride)
            with self._context.blaming(self._outlet.label):
                self._outlet.relieve()

    def _emit_steps(self, steps: Sequence[RecordStep], start: int, stop: int) -> str:
        """Give the variable that holds their output."""
        record = "record"
        for index, step in enumerate(steps[start:stop], start):
            self._code.blame = (step.label, record)
            passed_on = isinstance(step, MapStep) and index < len(steps) - 1
            if isinstance(step, WatchTimeStep):
                self._emit_watching(step, record)
            elif step.timed:
                record = self._emit_timed(step, record, passed_on)
            else:
                record = self._emit(step, record, is_last=index == stop - 1, passed_on=passed_on)
        return record

    def _emit_timed(self, step: RecordStep, timed: str, passed_on: bool) -> str:
        """The step gets the bare record, and its outputs get that record's time."""
        code = self._code
        code.blame = (step.label, f"{timed}[2]")
        result = self._emit(step, code.let(f"{timed}[2]"), is_last=False, passed_on=passed_on)
        if isinstance(step, FilterStep | PeekStep):
            return timed
        return code.let(f"({timed}[0], {timed}[1], {result})")

    def _emit_watching(self, step: WatchTimeStep, timed: str) -> None:
        code, newest = self._code, [-math.inf]
        self._context.report.newest.append((step.label, step.clocks, newest))
        variable = code.carry(newest)
        with code.block(f"if {timed}[0] > {variable}:"):
            if step.max_ahead is not None:
                with code.block(
                    f"if {timed}[0] > {code.bind(time.time)}() + {code.bind(step.max_ahead)}:"
                ):
                    code.add(f"{code.bind(self._context.set_aside)}({code.bind(step)}, {timed}[2])")
                    code.add("continue")
            code.add(f"{variable} = {timed}[0]")

    def _emit(self, step: RecordStep, record: str, is_last: bool, passed_on: bool) -> str:
        """Write one step, and give the variable that holds its output."""
        code, result = self._code, self._code.variable()
        if isinstance(step, StatefulMapStep):
            statements = _stateful(code, step, record, result)
            record = f"{record}[1]"
            code.blame = (step.label, record)
        elif isinstance(step, ReadTimeStep):
            statements = _reading_time(code, step, record, result)
        elif isinstance(step, FlatMapStep) and step.on_error:  # all of a record's outputs, or none
            statements = f"""\
{result} = {code.call(step.function, record)}
if type({result}) is checked or not {code.bind(dataframe_name)}(type({result})):
    {result} = list({result})"""
        elif isinstance(step, FilterStep):
            statements = f"if not {code.call(step.function, record)}: continue"
        else:
            statements = f"{result} = {code.call(step.function, record, passed_on=passed_on)}"
        if step.on_error:
            with code.block("try:"):
                code.add(statements)
            with code.block("except Exception as error:"):
                code.add(f"{code.bind(self._divert)}({code.bind(step)}, error, {record})\ncontinue")
        else:
            code.add(statements)
        if isinstance(step, FlatMapStep):
            return self._emit_inner_loop(result, is_last)
        return record if isinstance(step, FilterStep | PeekStep) else result

    def _emit_inner_loop(self, items: str, is_last: bool) -> str:
        """Write the loop over the items that `flat_map` gives for one record.

        There may be any number. Unless they are a short list, they are read in step with `_ticks`,
        which calls the outlet's `relieve` after each `stride` of them.
        """
        code, item = self._code, self._code.variable()
        with code.block(f"if type({items}) is not list or (room := room - len({items})) < 0:"):
            refuse = code.bind(refuse_dataframe)
            code.add(f"if type({items}) is not checked: checked = {refuse}({items})")
            code.add(f"{items} = {code.bind(compress)}({items}, {code.bind(self._ticks)})")
        if is_last and (take_all := self._outlet.emit_all(code, items)):
            blame, code.blame = code.blame, (self._outlet.label, items)
            with code.block("else:"):
                code.add(f"{take_all}\ncontinue")
            code.blame = blame
        code.enter(f"for {item} in {items}:")
        return item

    def _divert(self, step: RecordStep, error: Exception, record: object) -> None:
        assert step.on_error is not None
        if error is self._code.refusal:
            raise error
        self._context.divert(step.on_error, step.label, error, record, self.place())

    def _blame(self, error: Exception) -> None:
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code is not self._run.__code__:
            trace = trace.tb_next
        blame = trace and self._blames[trace.tb_lineno or 0]
        if trace and blame and not isinstance(error, ShippingError):
            record = eval(blame[1], {}, trace.tb_frame.f_locals)
            self._context.blame_record(error, blame[0], record, self.place())


def _first_cut(steps: Sequence[RecordStep]) -> int:
    """Give the index of the first step that needs a new loop, or else the number of steps."""
    loops = 0
    for index, step in enumerate(steps):
        loops += isinstance(step, FlatMapStep)
        if isinstance(step, MapBatchesStep) or loops > _MOST_NESTED_LOOPS:
            return index
    return len(steps)


def _stateful(code: Code, step: StatefulMapStep, pair: str, result: str) -> str:
    """The input is (key, record). A key never spans partitions, so each starts with no state."""
    states: dict[Any, Any] = {}
    code.on_partition.append(lambda _: states.clear())
    table, key, both = code.bind(states), code.variable(), code.variable()
    held, drop = code.variable(), code.bind(DROP)
    state = f"{code.call(step.initial)} if {held} is {drop} else {held}"
    return f"""\
{key} = {pair}[0]
{held} = {table}.get({key}, {drop})
{both} = {code.call(step.function, state, f"{pair}[1]")}
if type({both}) is not tuple or len({both}) != 2: {code.bind(check_pair)}({both})
{table}[{key}], {result} = {both}"""


def _reading_time(code: Code, step: ReadTimeStep, record: str, result: str) -> str:
    """`x - x == 0` is a quick test that a float is finite."""
    value, read = code.variable(), code.bind(partial(read_time, zone=step.zone))
    return f"""\
{value} = {code.call(step.function, record)}
if type({value}) is int or (type({value}) is float and {value} - {value} == 0):
    {result} = {value}, {NUMBER}, {record}
else:
    {result} = *{read}({value}), {record}"""
