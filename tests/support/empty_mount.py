"""Run a command while an empty FUSE file system of some type is mounted.

    python empty_mount.py TYPE FOLDER COMMAND...

Run it in a mount namespace of its own, which takes the mount away at the end.
"""

import ctypes
import errno
import os
import stat
import struct
import subprocess
import sys
import threading

LOOKUP, GETATTR, INIT = 1, 3, 26
ANSWERS = {
    INIT: struct.pack("=4I2HI", 7, 22, 0, 0, 0, 0, 4096),
    GETATTR: struct.pack("=16xQ52xII20x", 1, stat.S_IFDIR | 0o755, 2),
}


def serve(device):
    while True:
        _, operation, request = struct.unpack_from("=IIQ", os.read(device, 1 << 20))
        body = ANSWERS.get(operation, b"")
        error = 0 if body else errno.ENOENT if operation == LOOKUP else errno.ENOSYS
        os.write(device, struct.pack("=IiQ", 16 + len(body), -error, request) + body)


def main(kind, folder, *command):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0"
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"server:/", os.fsencode(folder), f"fuse.{kind}".encode(), 0, options.encode()):
        sys.exit(f"mount: {os.strerror(ctypes.get_errno())}")
    threading.Thread(target=serve, args=(device,), daemon=True).start()
    return subprocess.call(command)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
