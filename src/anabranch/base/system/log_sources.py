"""Say in each log record which vat, step or effect has made it. That becomes its `threadName`."""

import contextlib
import functools
import logging
import sys
import types
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

STEPS_BY_LINE = "_anabranch_steps_by_line"
"""A global of a fused loop: for each line number, the name of the step that the line belongs to."""
_named_source: ContextVar[str | None] = ContextVar("source", default=None)
"""For users' code that runs in a task or a thread of ours. It comes before any other source."""


@contextlib.contextmanager
def logging_as(source: str) -> Iterator[None]:
    name_records_by(running_step)
    token = _named_source.set(source)
    try:
        yield
    finally:
        _named_source.reset(token)


@functools.cache
def name_records_by(find_source: Callable[[], str | None]) -> None:
    """Where several such functions find a source, the longest name is taken."""
    if not _finders:
        logging.setLogRecordFactory(functools.partial(_make_record, logging.getLogRecordFactory()))
    _finders.append(find_source)


_finders: list[Callable[[], str | None]] = []


def _make_record(
    make: Callable[..., logging.LogRecord], /, *args: Any, **kwargs: Any
) -> logging.LogRecord:
    record = make(*args, **kwargs)
    if source := _named_source.get() or max((find() or "" for find in _finders), key=len):
        record.threadName = source
    return record


def running_step() -> str | None:
    """Find it on the stack, so that it costs a step nothing until it logs."""
    frame: types.FrameType | None = sys._getframe()  # noqa: SLF001
    while frame is not None:
        steps = frame.f_globals.get(STEPS_BY_LINE)
        if steps is not None and (name := steps[frame.f_lineno or 0]):
            return f"step {name}"
        frame = frame.f_back
    return None
