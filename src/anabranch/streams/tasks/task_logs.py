"""Collect what a task logs on a cluster's worker, so that it can go to the program in the report.

The worker may be shared with other programs. So its loggers are changed only while tasks run.
"""

import contextlib
import logging
import os
import platform
import threading
from collections.abc import Iterator
from typing import NamedTuple, Self

from anabranch.base.system import logs

MOST_LINES = 1000
"""Of one task."""


class LogSettings(NamedTuple):
    process: tuple[str, int]
    """The program's."""
    levels: logs.Levels

    @classmethod
    def here(cls) -> Self:
        return cls(_this_process(), logs.levels())


class _Collector(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._tasks: dict[int, list[logs.LogLine]] = {}
        """By the thread that runs each."""
        self._earlier_levels: logs.Levels = {}
        self._changing = threading.Lock()

    def begin(self, levels: logs.Levels, lines: list[logs.LogLine]) -> None:
        """A logger to which the worker has given a level keeps that."""
        with self._changing:
            self._tasks[threading.get_ident()] = lines
            logging.root.addHandler(self)
            for name, level in levels.items():
                logger = logging.getLogger(name)
                if level != logger.level and not (name and logger.level):
                    self._earlier_levels.setdefault(name, logger.level)
                    logger.setLevel(level)

    def end(self) -> None:
        with self._changing:
            del self._tasks[threading.get_ident()]
            if not self._tasks:
                logging.root.removeHandler(self)
                logs.set_levels(self._earlier_levels)
                self._earlier_levels.clear()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if (lines := self._lines_of_this_thread()) is None:
                self._handle_as_before(record)
            elif len(lines) < MOST_LINES:
                lines.append(logs.LogLine(logs.fields_of(record), ()))
            elif len(lines) == MOST_LINES:
                text = f"A task has logged over {MOST_LINES:,} lines. The rest are left out."
                last = logging.LogRecord("anabranch", logging.WARNING, "", 0, text, None, None)
                lines.append(logs.LogLine(logs.fields_of(last), ()))
        except Exception:
            self.handleError(record)

    def _lines_of_this_thread(self) -> list[logs.LogLine] | None:
        """The threads of `map_async` log to any task that is running."""
        tasks = self._tasks.copy()
        if threading.get_ident() in tasks:
            return tasks[threading.get_ident()]
        is_ours = threading.current_thread().name.startswith("anabranch")
        return next(iter(tasks.values()), None) if is_ours else None

    def _handle_as_before(self, record: logging.LogRecord) -> None:
        """Python prints a warning that has no handler, but not while this one is there."""
        others = logs.handled_by(record.name, besides=self)
        if not others and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


_collector = _Collector()


@contextlib.contextmanager
def collecting(settings: LogSettings | None) -> Iterator[list[logs.LogLine]]:
    """The list stays empty where lines already reach the program in another way."""
    lines: list[logs.LogLine] = []
    if settings is None or settings.process == _this_process() or logs.is_forwarding():
        yield lines
        return
    _collector.begin(settings.levels, lines)
    try:
        yield lines
    finally:
        _collector.end()


def _this_process() -> tuple[str, int]:
    return platform.node(), os.getpid()
