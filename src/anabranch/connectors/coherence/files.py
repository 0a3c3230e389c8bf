"""coherence://HOST:PORT/CACHE/PATH as a file system, so that a cache can be an engine's `storage`.

CACHE has an entry for each file, which is written last, and CACHE-data its pieces in base64.
"""

import base64
import io
import os
from typing import Any

from fsspec import AbstractFileSystem

from anabranch.base.errors import UsageError
from anabranch.connectors.coherence.cache import Cache
from anabranch.connectors.coherence.values import decode, encode
from anabranch.connectors.files.ranged import RangedFile

_PIECE = 512 * 1024


class CoherenceFiles(AbstractFileSystem):  # type: ignore[misc]
    protocol = "coherence"

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        if entry := _entry(path := self._strip_protocol(path)):
            return {"name": path, "size": entry["size"], "type": "file"}
        if _below(path):
            return {"name": path, "size": 0, "type": "directory"}
        raise FileNotFoundError(path)

    def exists(self, path: str, **options: Any) -> bool:
        """Unlike fsspec's own, these two raise if the cache cannot be reached."""
        return bool(_entry(path := self._strip_protocol(path)) or _below(path))

    def isdir(self, path: str) -> bool:
        return bool(_below(self._strip_protocol(path)))

    def ls(self, path: str, detail: bool = True, **options: Any) -> list[Any]:
        path = self._strip_protocol(path)
        names = sorted({f"{path}/{rest.partition('/')[0]}" for rest in _below(path)})
        return list(map(self.info, names)) if detail else names

    def makedirs(self, path: str, exist_ok: bool = False) -> None:
        """A folder is only a part of its files' names."""

    def mv(self, source: str, target: str, **options: Any) -> None:
        if (entry := _entry(source := self._strip_protocol(source))) is None:
            raise FileNotFoundError(source)
        _publish(self._strip_protocol(target), entry)
        files, _, name = _locate(source)
        files.remove_all([encode(name)])

    def rm(self, path: str, recursive: bool = False, **options: Any) -> None:
        path = self._strip_protocol(path)
        for file in [path, *(f"{path}/{rest}" for rest in _below(path) if recursive)]:
            _publish(file, None)

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode == "wb":
            return io.BufferedWriter(_CacheWriter(path), _PIECE)
        if (entry := _entry(path)) is None:
            raise FileNotFoundError(path)
        return io.BufferedReader(_CacheReader(path, entry), _PIECE)


def _locate(path: str) -> tuple[Cache, Cache, str]:
    address, cache, name = [*path.split("/", 2), "", ""][:3]
    if not cache:
        raise UsageError(f"Write coherence://HOST:PORT/CACHE, not coherence://{path}.")
    return Cache(cache, address), Cache(f"{cache}-data", address), name


def _entry(path: str) -> Any:
    files, _, name = _locate(path)
    return next(map(decode, files.get_all([encode(name)]).values()), None)


def _below(path: str) -> list[str]:
    files, _, name = _locate(path)
    prefix, names = f"{name}/" if name else "", map(decode, files.keys())
    return [n.removeprefix(prefix) for n in names if isinstance(n, str) and n.startswith(prefix)]


def _piece(id: str, number: int) -> bytes:
    return encode(f"{id}-{number}")


def _publish(path: str, entry: Any) -> None:
    old, (files, data, name) = _entry(path), _locate(path)
    if entry:
        files.put_all([(encode(name), encode(entry))])
    elif old:
        files.remove_all([encode(name)])
    if old:
        data.remove_all([_piece(old["id"], n) for n in range(-(-old["size"] // _PIECE))])


class _CacheWriter(io.RawIOBase):
    def __init__(self, path: str) -> None:
        self._path, self._id, self._size, self._rest = path, os.urandom(8).hex(), 0, bytearray()

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size + len(self._rest)

    def write(self, data: Any) -> int:
        self._rest += data
        while len(self._rest) >= _PIECE:
            self._put()
        return len(data)

    def close(self) -> None:
        if not self.closed:
            super().close()
            if self._rest:
                self._put()
            _publish(self._path, {"id": self._id, "size": self._size})

    def _put(self) -> None:
        piece, self._rest[:_PIECE] = self._rest[:_PIECE], b""
        entry = _piece(self._id, self._size // _PIECE), b'"%b"' % base64.b64encode(piece)
        _locate(self._path)[1].put_all([entry])
        self._size += len(piece)


class _CacheReader(RangedFile):
    def __init__(self, path: str, entry: Any) -> None:
        super().__init__(entry["size"])
        self._path, self._id = path, entry["id"]

    def fetch(self, start: int, size: int) -> bytes:
        number, offset = divmod(start, _PIECE)
        if not (found := _locate(self._path)[1].get_all([_piece(self._id, number)])):
            raise FileNotFoundError(self._path)
        return base64.b64decode(decode(*found.values()))[offset : offset + size]
