"""Ask when a file was made. That tells a renamed file from a new one that reuses its inode."""

import ctypes
import os
import struct

_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800
_STATX_SIZE, _BTIME_OFFSET = 256, 80
_statx = getattr(ctypes.CDLL(None), "statx", None)  # Python has no call for it on Linux


def birth_time(descriptor: int) -> int:
    """Give nanoseconds since 1970, or 0 if the file system does not keep that time."""
    if _statx is None:
        return int(getattr(os.fstat(descriptor), "st_birthtime", 0) * 1e9)
    answer = ctypes.create_string_buffer(_STATX_SIZE)
    failed = _statx(descriptor, b"", _AT_EMPTY_PATH, _STATX_BTIME, answer)
    if failed or not struct.unpack_from("I", answer)[0] & _STATX_BTIME:
        return 0
    seconds, nanoseconds = struct.unpack_from("qI", answer, _BTIME_OFFSET)
    return int(seconds * 1_000_000_000 + nanoseconds)
