"""Carry what users' code logs in a child process to the handlers of the program itself."""

import logging
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.text import without_web_keys

Levels = dict[str, int]
"""Of each logger that has one of its own. The root's name is ""."""
_LONGEST = 1 << 16
_PLAIN = (str, int, float, bool, type(None))


class LogLine(NamedTuple):
    fields: dict[str, Any]
    """Those of its `LogRecord`, as plain data."""
    handled: tuple[str, ...]
    """The loggers that had handlers in the child too, since a module adds them when imported."""


def levels() -> Levels:
    loggers = [
        x for x in list(logging.root.manager.loggerDict.values()) if isinstance(x, logging.Logger)
    ]
    return {"": logging.root.level} | {
        logger.name: logger.level for logger in loggers if logger.level
    }


def set_levels(given: Levels) -> None:
    for name, level in given.items():
        logging.getLogger(name).setLevel(level)


class _Forwarder(logging.Handler):
    def __init__(self, send: Callable[[LogLine], None]) -> None:
        super().__init__()
        self._send, self._pid = send, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._pid:
                self._send(LogLine(fields_of(record), handled_by(record.name, besides=self)))
            elif logging.lastResort and record.levelno >= logging.lastResort.level:
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)


def fields_of(record: logging.LogRecord) -> dict[str, Any]:
    fields = {name: _plain(value) for name, value in vars(record).items() if name != "args"}
    fields |= {"msg": _shown(record.getMessage()), "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = _shown(logging.Formatter().formatException(record.exc_info))
    return fields


def handled_by(name: str, besides: logging.Handler) -> tuple[str, ...]:
    """Give the loggers whose handlers in this process get what the named one logs."""

    def does_something(handler: logging.Handler) -> bool:
        return handler is not besides and not isinstance(handler, logging.NullHandler)

    return tuple(x.name for x in _from_here_up(name) if any(map(does_something, x.handlers)))


def _shown(text: str) -> str:
    return without_web_keys(text[:_LONGEST])


def _plain(value: Any, depth: int = 3) -> Any:
    if type(value) in _PLAIN:
        return _shown(value) if type(value) is str else value
    if depth and type(value) is dict:
        return {str(key): _plain(item, depth - 1) for key, item in value.items()}
    if depth and type(value) in (list, tuple):
        return [_plain(item, depth - 1) for item in value]
    return _shown(str(value))


def _from_here_up(name: str) -> list[logging.Logger]:
    loggers = [logging.getLogger(name)]
    while loggers[-1].propagate and loggers[-1].parent:
        loggers.append(loggers[-1].parent)
    return loggers


def is_forwarding() -> bool:
    return any(isinstance(handler, _Forwarder) for handler in logging.root.handlers)


def forward_to(send: Callable[[LogLine], None]) -> None:
    """In the child."""
    logging.root.addHandler(_Forwarder(send))


def deliver(line: LogLine) -> None:
    """In the program."""
    record = logging.makeLogRecord(line.fields)
    if not logging.getLogger(record.name).isEnabledFor(record.levelno):
        return
    if not line.handled:
        logging.getLogger(record.name).handle(record)
        return
    for logger in _from_here_up(record.name):
        for handler in logger.handlers if logger.name not in line.handled else ():
            if record.levelno >= handler.level:
                handler.handle(record)
