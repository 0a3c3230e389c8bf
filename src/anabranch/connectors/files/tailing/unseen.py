"""Find what is left of files that came and went while the job was not looking."""

import contextlib
import fnmatch
import os
from collections.abc import Iterable, Iterator

from anabranch.connectors.files.tailing.names import logs_named_by, uncompressed_name


def unseen_files(
    patterns: Iterable[tuple[str, str]], known: set[str], written_after: int, changed_after: int
) -> Iterator[tuple[str, int]]:
    """Give each file that is a compressed or rotated form of a name that would match, but is not
    among the `known` paths, with the time at which it got its name.

    They are not read, since one may be a backup of files that were.
    """
    for folder, pattern in patterns:
        with contextlib.suppress(OSError):
            for name in os.listdir(folder):
                path = os.path.join(folder, name)
                if path not in known and _could_come_from(name, pattern):
                    with contextlib.suppress(OSError):
                        found = os.stat(path)
                        if found.st_mtime_ns > written_after and found.st_ctime_ns > changed_after:
                            yield path, found.st_ctime_ns


def _could_come_from(name: str, pattern: str) -> bool:
    if name.startswith((".", "_")) or fnmatch.fnmatchcase(name, pattern):
        return False
    origins = [uncompressed_name(name), *(log for log, numbered in logs_named_by(name) if numbered)]
    return any(fnmatch.fnmatchcase(origin, pattern) for origin in origins)
