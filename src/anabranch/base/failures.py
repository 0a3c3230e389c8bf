"""Carry an exception to another process with its type, attributes, causes and traceback.

Pickle alone drops the traceback and the causes, and fails on an exception whose constructor
differs from its `args`.
"""

import ast
import contextlib
import copyreg
import opcode
import traceback
import types
from dataclasses import dataclass
from typing import Any, Protocol, cast

from anabranch.base.errors import Error
from anabranch.base.usercode import is_ours

_MAX_CAUSES = 10


class Serializer(Protocol):
    def dumps(self, records: object, /) -> bytes: ...
    def loads(self, data: bytes, /) -> Any: ...


@dataclass
class Failure:
    """An exception as plain data."""

    summary: str
    notes: list[str]
    frames: list[tuple[str, int, str]]
    whole: bytes | None
    """The pickled exception, if unpickling it gives the same type and text."""
    parts: bytes | None
    """Its pickled class, `args` and attributes, to rebuild it without its constructor."""
    cause: "Failure | None"
    explicit_cause: bool

    @classmethod
    def of(cls, error: BaseException, codec: Serializer, depth: int = 0) -> "Failure":
        def portable(value: object) -> object:
            return value if _copy(value, codec) is not None else repr(value)

        alone = _without_tblib(error)
        copy = _copy(alone, codec)
        faithful = type(copy) is type(error) and _text(copy) == _text(error)
        attributes = {name: portable(value) for name, value in vars(error).items()}
        parts = (type(error), tuple(map(portable, error.args)), attributes)
        cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
        return cls(
            summary=f"{type(error).__qualname__}: {_text(error)}",
            notes=list(getattr(error, "__notes__", ())),
            frames=[
                (frame.f_code.co_filename, line or 1, frame.f_code.co_name)
                for frame, line in traceback.walk_tb(error.__traceback__)
            ],
            whole=codec.dumps(alone) if faithful else None,
            parts=codec.dumps(parts) if _copy(parts, codec) else None,
            cause=cls.of(cause, codec, depth + 1) if cause and depth < _MAX_CAUSES else None,
            explicit_cause=error.__cause__ is not None,
        )

    def exception(self, codec: Serializer) -> BaseException:
        error = self._rebuild(codec)
        if self.notes:
            error.__notes__ = self.notes
        if self.cause and self.explicit_cause:
            error.__cause__ = self.cause.exception(codec)
        elif self.cause:
            error.__context__ = self.cause.exception(codec)
        trace = None
        for file, line, function in reversed(self.frames):
            if not is_ours(file) or trace is None:
                trace = types.TracebackType(trace, *_frame(file, line, function), line)
        return error.with_traceback(trace)

    def _rebuild(self, codec: Serializer) -> BaseException:
        with contextlib.suppress(Exception):
            if self.whole:
                return cast(BaseException, codec.loads(self.whole))
            if self.parts:
                kind, args, attributes = codec.loads(self.parts)
                error: BaseException = kind.__new__(kind, *args)
                error.args = args
                vars(error).update(attributes)
                return error
        return Error(f"{self.summary}\n(Its class could not be brought back from the worker.)")


class _OwnReduction:
    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> str | tuple[Any, ...]:
        return self._error.__reduce__()


def _without_tblib(error: BaseException) -> object:
    """Importing Dask makes tblib pickle all exceptions. Such a pickle needs tblib to be read, and
    reading it keeps the caller's variables alive until the garbage collector runs."""
    reducer = copyreg.dispatch_table.get(type(error))
    is_tblibs = getattr(reducer, "__module__", None) == "tblib.pickling_support"
    return _OwnReduction(error) if is_tblibs else error


def _copy(value: object, codec: Serializer) -> Any:
    """Pickle and unpickle it. None means that this failed, so the value None gives ()."""
    try:
        return codec.loads(codec.dumps(value)) if value is not None else ()
    except Exception:
        return None


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<unprintable>"


def _frame(file: str, line: int, function: str) -> tuple[types.FrameType, int]:
    """Make a frame, and the offset of an instruction, that a traceback shows as this place.

    It is that of a generator that never runs, so it does not keep its callers' variables alive.
    """
    expression = ast.parse("lambda: (yield)", mode="eval")
    for node in ast.walk(expression):  # no columns, or a traceback would underline the wrong ones
        vars(node).update(lineno=line, end_lineno=line, col_offset=-1, end_col_offset=-1)
    generate = eval(compile(expression, file, "eval"), {})
    generate.__code__ = generate.__code__.replace(co_name=function, co_qualname=function)
    return generate().gi_frame, generate.__code__.co_code[::2].index(
        opcode.opmap["YIELD_VALUE"]
    ) * 2
