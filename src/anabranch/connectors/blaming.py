"""Decide whether an error is a record's fault, or one that passes if the job waits."""

import contextlib
import errno
from collections.abc import Iterator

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
