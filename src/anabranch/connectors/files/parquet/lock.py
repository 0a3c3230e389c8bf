"""A lock among the writers of a folder, made of plain files so that it works on S3 too.

A writer puts a file beside the folder, and has the lock if it then sees no other writer's. A writer
that is killed keeps the lock until its batch is tried again, which the job always does.
"""

import contextlib
import random
import re
import time
from collections.abc import Iterator

from anabranch.base.errors import UnavailableError
from anabranch.base.system.locations import Location

_PATIENCE = 5
"""Seconds to wait, after which the job reports the wait and tries again."""


class FolderLock:
    def __init__(self, folder: Location) -> None:
        self._folder, self._prefix = folder, f".{folder.name}.lock-"

    @contextlib.contextmanager
    def held(self, writer: int) -> Iterator[None]:
        own, deadline = self._file(writer), time.monotonic() + _PATIENCE
        try:
            while True:
                own.open("wb").close()
                if not (others := [file for file in self._files() if file != own]):
                    break
                own.remove()
                if time.monotonic() > deadline:
                    raise UnavailableError(
                        f"Another writer is giving the files in {self._folder} a wider schema. "
                        f"If there is no such writer any more, remove {others[0]}."
                    )
                # The pause is random, so that two writers do not collide again and again.
                time.sleep(random.SystemRandom().uniform(0.005, 0.1))
            yield
        finally:
            own.remove()

    def release(self, writer: int) -> None:
        if (own := self._file(writer)).exists():
            own.remove()

    def clear(self) -> None:
        for file in self._files():
            file.remove()

    def _file(self, writer: int) -> Location:
        return self._folder.parent / f"{self._prefix}{writer}"

    def _files(self) -> list[Location]:
        parent, pattern = self._folder.parent, re.compile(re.escape(self._prefix) + r"\d+")
        return [parent / name for name in parent.children() if pattern.fullmatch(name)]
