"""What durable data needs of a disk: that it is on this machine, and survives a power cut."""

import errno
import fcntl
import os
import re
import sys
from pathlib import Path

_NO_FULL_SYNC = (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY)
_NETWORK = re.compile(
    r"nfs4?|cifs|smb3|smbfs|afpfs|webdav|afs|ceph|lustre|gpfs|beegfs|panfs|pvfs2|wekafs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|juicefs|seaweedfs|rclone|s3fs|gcsfuse|goofys)"
)
"""The names that Linux and macOS give to network file systems. A virtual machine's shared folder
(9p, virtiofs) is not among them, since some sandboxes have no other kind."""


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


def network_file_system(path: str) -> str | None:
    """Give the type, such as "nfs4", if the absolute path is on one. It need not exist yet."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    kind = _type_on_macos(path) if sys.platform == "darwin" else _type_on_linux(path)
    return kind if _NETWORK.fullmatch(kind) else None


def _type_on_linux(path: str) -> str:
    device = os.stat(path).st_dev
    try:
        mounts = Path("/proc/self/mountinfo").read_bytes()
    except OSError:
        return ""
    for fields in map(bytes.split, mounts.splitlines()):
        if fields[2] == b"%d:%d" % (os.major(device), os.minor(device)):
            return os.fsdecode(fields[fields.index(b"-") + 1])
    return ""


def _type_on_macos(path: str) -> str:
    import ctypes

    libc = ctypes.CDLL(None)
    # On Intel, the plain name is that of an older call with another layout.
    statfs = getattr(libc, "statfs$INODE64", None) or libc.statfs
    result = ctypes.create_string_buffer(4096)  # a struct statfs, which has f_fstypename at byte 72
    if statfs(os.fsencode(path), result):
        return ""
    return os.fsdecode(result.raw[72:88].partition(b"\0")[0])
