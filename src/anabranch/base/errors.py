"""The errors that anabranch raises itself. Errors of user code keep their own type.

Each takes its message as the only positional argument, so that it survives pickling.
"""


class Error(Exception):
    """The base of every error that anabranch raises."""


class UsageError(Error, ValueError):
    """A call that cannot work as written."""


class EmptyError(Error, ValueError):
    """A result that needs at least one record was asked of none."""


class UnroutableKeyError(Error, TypeError):
    """A key for which equal values cannot be sent to the same place."""


class ShippingError(Error):
    """A function, a captured object or a record cannot travel between processes."""


class ReadError(Error):
    """Input that cannot be read. `file`, `line` and `text` are set where they are known."""

    def __init__(
        self,
        message: str,
        *,
        file: str | None = None,
        line: int | None = None,
        text: str | None = None,
    ) -> None:
        if file is not None:
            message = f"{file}: {message}" if line is None else f"{file}, line {line}: {message}"
        super().__init__(message)
        self.file, self.line, self.text = file, line, text


class WriteError(Error):
    """Output that cannot be written. What was there before is unchanged."""


class OutputExistsError(WriteError, FileExistsError):
    """The output is already there, and `overwrite=True` was not given."""


class DivertLimitError(Error):
    """More records were diverted than `ab.divert(limit=)` allows."""


class CollectionError(Error, LookupError):
    """A collection that does not exist, or no longer does."""


class EngineError(Error):
    """An engine cannot be found, started or reached."""


class WorkerLostError(EngineError):
    """A task's worker died on every attempt."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""


def require_count(name: str, value: object, minimum: int) -> None:
    """Refuse an argument that is not a whole number of at least `minimum`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < minimum:
        raise UsageError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
