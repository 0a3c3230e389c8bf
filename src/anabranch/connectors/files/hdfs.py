"""hdfs:// through hdfs-native, which speaks Hadoop's protocol itself and needs no JVM."""

import contextlib
import io
import socket
from collections.abc import Iterator
from typing import Any

from hdfs_native.fsspec import HdfsFileSystem

from anabranch.base.errors import UnavailableError
from anabranch.connectors.files.ranged import RangedFile

_BUFFER = 1 << 18


class Hdfs(HdfsFileSystem):  # type: ignore[misc]
    def __init__(self, host: str | None = None, port: int | None = None, **options: Any) -> None:
        """Check the connection first: hdfs-native would retry for minutes, and ignore Ctrl-C."""
        try:
            if host and port:
                socket.create_connection((host, port), 5).close()
        except OSError as error:
            raise UnavailableError(f"No NameNode answers at {host}:{port}: {error}.") from None
        super().__init__(host, port, **options)

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        with _as_os_errors():
            super().makedirs(path, exist_ok)

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        """Its own takes ? and # for the end of the path."""
        own = (
            "/" + path.split("/", 3)[3]
            if path.startswith("hdfs://") and path.count("/") > 2
            else path
        )
        return "/" if own.startswith("hdfs://") else own.rstrip("/") or "/"

    def mv(self, source: str, target: str, **options: Any) -> None:
        with _as_os_errors():
            super().mv(source, target, overwrite=True)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        """Its own files lack parts of Python's interface, such as what `seek` gives."""
        if mode == "wb":
            return io.BufferedWriter(_HdfsWriter(super()._open(path, mode)), _BUFFER)
        return io.BufferedReader(_HdfsReader(self.client.read(self._strip_protocol(path))), _BUFFER)


@contextlib.contextmanager
def _as_os_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:  # the NameNode's, with its Java stack
        raise OSError(str(error).partition("\\n")[0]) from None


class _HdfsReader(RangedFile):
    def __init__(self, file: Any) -> None:
        super().__init__(len(file))
        self._file = file

    def fetch(self, start: int, size: int) -> bytes:
        return bytes(self._file.read_range(start, size))


class _HdfsWriter(io.RawIOBase):
    def __init__(self, file: Any) -> None:
        self._file, self._size = file, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any) -> int:
        self._size += (size := int(self._file.write(bytes(data))))
        return size

    def close(self) -> None:
        if not self.closed:
            super().close()
            self._file.close()
