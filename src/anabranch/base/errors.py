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


class BadRecordError(WriteError):
    """A sink cannot take one of the records that it was given, so `on_error=` can divert it.

    Without `index`, none of them has been written. With it, that record is the one at fault, and
    those before it have been written.
    """

    def __init__(self, message: str = "", *, index: int | None = None) -> None:
        super().__init__(message)
        self.index = index


class OutputExistsError(WriteError, FileExistsError):
    """The output is already there, and `overwrite=True` was not given."""


class UnavailableError(Error, ConnectionError):
    """A source or a sink cannot be reached now. A live job waits, and tries again."""


class DivertLimitError(Error):
    """More records were diverted than `ab.divert(limit=)` allows."""


class CollectionError(Error, LookupError):
    """A collection that does not exist, or no longer does."""


class CompileError(Error):
    """Code that cannot be translated faithfully. It has `file`, `line` and `text`."""

    file: str
    line: int
    text: str


class AtomicityWarning(UserWarning):
    """A method of a program is cut between a read and a write that depends on it."""


class TransactionLimitError(Error):
    """An atomic method has used too many keys or bytes, or too much time. It changed nothing."""


class EngineError(Error):
    """An engine cannot be found, started or reached."""


class WorkerLostError(EngineError):
    """A task's worker died on every attempt."""


class StoreError(Error):
    """The store cannot be opened, read or written."""


class DamagedStoreError(StoreError):
    """The store, or one vat's state in it, is not as it was written."""


class StoreVersionError(StoreError):
    """The store was written by a newer anabranch."""


class StoreInUseError(StoreError):
    """The store already has an owner."""


class UnknownMethodError(Error, AttributeError):
    """A call of a method that is private, or that the object does not have."""


class NoSuchVatError(Error, LookupError):
    """A call of a vat or an object that was destroyed, or whose constructor failed."""


class RevokedError(NoSuchVatError):
    """A call on a reference that was revoked, or on a web-key that is not known."""


class RemoteError(Error):
    """An error from behind a web-key that has no class here. `type` is its name."""

    type = "Error"


class MessageTooLargeError(Error, ValueError):
    """Arguments or a result above the limit for one message."""


class PoisonError(Error):
    """A call or an effect that kept killing its host. It changed no state."""


class StateError(Error):
    """A call that left its vat in a state that cannot be saved. It changed nothing."""


class AliasError(Error, AssertionError):
    """A value that is shared with an entry of state, where the two cannot stay one."""


class TimedOutError(Error, TimeoutError):
    """A promise did not resolve in time. The call may have run, or may yet."""


class CancelledError(Error):
    """A promise, or the method that was waiting for it, was cancelled with `ab.cancel`."""


class StuckError(TimedOutError):
    """A promise cannot resolve until something is mended. The call is not cancelled."""


class MissingExtraError(Error, ImportError):
    """A feature needs a package that is not installed."""
