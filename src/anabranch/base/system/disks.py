"""What a disk promises: that written bytes survive a power cut."""

import errno
import fcntl
import os

_NO_FULL_SYNC = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)


def sync(descriptor: int) -> None:
    """Make an open file, or a folder's entries, survive a power cut.

    On macOS, fsync leaves the data in the drive's own cache, and F_FULLFSYNC empties that.
    """
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in _NO_FULL_SYNC:  # some file systems, such as SMB, have only fsync
                raise
    os.fsync(descriptor)
