"""Decide whether an error is a record's fault, or one that passes if the job waits."""

import contextlib
import errno
import pickle
from collections.abc import Iterator

from anabranch.base import stored
from anabranch.base.errors import BadRecordError, UnavailableError
from anabranch.connectors.sink import Divert


@contextlib.contextmanager
def calling_user_code(on_error: Divert | None) -> Iterator[None]:
    """For a sink's `key=` and the like: with `on_error`, an exception is the record's fault."""
    try:
        yield
    except Exception as error:
        if on_error is None or isinstance(error, BadRecordError) or is_temporary(error):
            raise
        raise BadRecordError from error


def pickled_records(records: object, sink: object) -> bytes:
    """For an appender's `encode`: what cannot be pickled is a record's fault."""
    try:
        return stored.dumps(records)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise BadRecordError(
            f"A record cannot be kept until it is written to {sink}: {error}.\n"
            "Convert it to a dict of plain values in a map step."
        ) from error


@contextlib.contextmanager
def writing_committed_records() -> Iterator[None]:
    """For an appender's `append`: tell the user that editing the steps cannot mend a refusal."""
    try:
        yield
    except BadRecordError as error:
        raise BadRecordError(
            f"{error}\nThis record has already passed the job's steps, so only the sink's "
            "on_error=ab.divert(...) gets the job past it."
        ) from None


def is_temporary(error: BaseException) -> bool:
    """Should a live job wait and try again? It does for a server that is down, or a full disk."""
    if isinstance(error, UnavailableError):
        return True
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
            return True
        cause = cause.__cause__
    return False
