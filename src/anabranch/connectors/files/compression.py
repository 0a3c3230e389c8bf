"""Pack and unpack gzip, bz2, xz and zstd.

A reader goes by a file's first bytes, and a sink by the end of its name. In each format, archives
laid end to end are one archive, so a live job can add to a compressed file.
"""

import importlib
import io
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any

from anabranch.base.extras import import_extra
from anabranch.base.sizes import KB
from anabranch.base.system.locations import Location

CHUNK = 64 * KB
MAGIC_LENGTH = 10
"""`compression_of` needs this many bytes, if the file has them."""

_SUFFIXES = {"gz": "gzip", "bz2": "bz2", "xz": "xz", "zst": "zstd", "zstd": "zstd"}
_MAGIC = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh\d(1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|P\*M\x18\x04\0\0\0",  # pzstd puts a skippable frame first
}


class DamagedArchiveError(Exception):
    """The compressed data stops early or is corrupt."""


def compression_of(head: bytes) -> str | None:
    """Name the compression of a file that starts with these bytes."""
    return next((name for name, magic in _MAGIC.items() if re.match(magic, head)), None)


def suffix_compression(location: Location) -> str | None:
    """Name the compression that the end of a file's name promises."""
    return _SUFFIXES.get(location.name.rpartition(".")[2].lower())


def library_for(compression: str) -> Any:
    """Give the module, or raise MissingExtraError."""
    if compression == "zstd":
        module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        return import_extra(module, "zstd")
    return importlib.import_module("lzma" if compression == "xz" else compression)


def packed(data: bytes, compression: str) -> bytes:
    """Give the data as one whole archive."""
    archive: bytes = library_for(compression).compress(data, **_packing_options(compression))
    return archive


def empty_archive(compression: str) -> bytes:
    """Give an archive of nothing, which has the same bytes each time."""
    if compression != "gzip":
        return packed(b"", compression)
    library_for("gzip").GzipFile(mode="wb", fileobj=(file := io.BytesIO()), mtime=0).close()
    return file.getvalue()


def packing_into(file: IO[bytes], compression: str) -> IO[bytes]:
    """Give a file that compresses into `file`. Closing it ends the archive, but not `file`."""
    writer: IO[bytes] = library_for(compression).open(file, "wb", **_packing_options(compression))
    writer.write(b"")  # or an empty zstd archive would have no frame
    return writer


def unpacked(file: IO[bytes], compression: str) -> Iterator[bytes]:
    """Give the content in pieces of at most `CHUNK` bytes, or as much as precedes any damage."""
    library = library_for(compression)
    damage = [getattr(library, name, EOFError) for name in ("LZMAError", "ZstdError")]
    try:
        if compression == "gzip":
            yield from iter(partial(library.open(file).read1, CHUNK), b"")
        else:
            yield from _streams(file, _decompressor_maker(library, compression))
        if not file.tell():
            raise EOFError("the file is empty")
    except (EOFError, OSError, zlib.error, *damage) as error:
        if getattr(error, "errno", None):  # the storage failed, not the data
            raise
        raise DamagedArchiveError(f"The archive is cut off or damaged here ({error}).") from error


def _packing_options(compression: str) -> dict[str, Any]:
    if compression != "zstd":
        return {}
    # The other formats always have a checksum. Without one, damage can pass for data.
    return {"options": {library_for("zstd").CompressionParameter.checksum_flag: 1}}


def _decompressor_maker(library: Any, compression: str) -> Callable[[], Any]:
    if compression == "zstd":
        window = library.DecompressionParameter.window_log_max  # `zstd --long` needs it raised
        return partial(library.ZstdDecompressor, options={window: window.bounds()[1]})
    return partial(library.LZMADecompressor if compression == "xz" else library.BZ2Decompressor)


def _streams(file: IO[bytes], make_decompressor: Callable[[], Any]) -> Iterator[bytes]:
    """Unpack streams laid end to end. Python's own readers take a damaged later stream for
    trailing rubbish, and silently stop there."""
    data = b""
    while data := data or file.read(CHUNK):
        if not (data := data.lstrip(b"\0")):  # padding
            continue
        decompressor = make_decompressor()
        while not decompressor.eof:
            if decompressor.needs_input and not (data := data or file.read(CHUNK)):
                raise EOFError("it ends in the middle of a stream")
            yield decompressor.decompress(data, CHUNK)
            data = b""
        data = decompressor.unused_data
