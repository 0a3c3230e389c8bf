"""Where an owner listens: always on a Unix socket, and on a port only if it is told to."""

import contextlib
import os
import platform
import re
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from anabranch.base.errors import UsageError
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.sqlite import FILE

_LONGEST_PATH, _BACKLOG = 100, 512


def parse_listen(listen: str | None) -> tuple[str, int] | None:
    found = re.fullmatch(r"\[?(.+?)\]?:(\d{1,5})", listen) if isinstance(listen, str) else None
    if listen is not None and (found is None or int(found[2]) > 65535):
        raise UsageError(f'listen= takes an address and a port, as "10.0.0.5:0", not {listen!r}.')
    return found and (found[1], int(found[2]))


def listen_on_port(host: str, port: int) -> tuple[socket.socket, tuple[str, int]]:
    """Give the socket, and the address by which other machines reach it."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise UsageError(f"Cannot listen on port {port} of {host}: {error}.") from None
    name = platform.node() if host in ("0.0.0.0", "::") else host
    return listener, (name, listener.getsockname()[1])


def listen_locally(place: StorePlace, epoch: int) -> tuple[socket.socket, str]:
    """Give the socket and its path. In a folder it has the permissions of the store's file."""
    if place.is_shared:  # on Linux a name that starts with NUL is no file, and goes with its socket
        folder = "\0" if sys.platform == "linux" else tempfile.gettempdir() + os.sep
        path = f"{folder}anabranch-{secrets.token_hex(8)}"
    else:
        path = f"owner-{epoch}.socket"
        for old in Path(place.home).glob("owner-*.socket"):
            old.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    try:
        with _short(place, path) as short:
            listener.bind(short)
        if not place.is_shared:
            store, own = os.stat(os.path.join(place.home, FILE)), os.path.join(place.home, path)
            os.chmod(own, store.st_mode & 0o666)
            with contextlib.suppress(PermissionError):
                os.chown(own, -1 if os.geteuid() else store.st_uid, store.st_gid)
        listener.listen(_BACKLOG)
    except BaseException:
        listener.close()
        raise
    return listener, path


def remove_socket(place: StorePlace, path: str) -> None:
    if not path.startswith("\0"):
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(place.home, path))


def connect_locally(place: StorePlace, path: str, seconds: float) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(seconds)
        with _short(place, path) as short:
            connection.connect(short)
    except BaseException:
        connection.close()
        raise
    return connection


@contextlib.contextmanager
def _short(place: StorePlace, path: str) -> Iterator[str]:
    """A socket's path can have only about 100 bytes. Linux has a short name for any open folder."""
    whole = path if place.is_shared else os.path.join(place.home, path)
    if len(os.fsencode(whole)) <= _LONGEST_PATH or sys.platform != "linux":
        yield whole
        return
    folder = os.open(place.home, os.O_RDONLY)
    try:
        yield f"/proc/self/fd/{folder}/{path}"
    finally:
        os.close(folder)
