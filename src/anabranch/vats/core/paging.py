"""Give a vat's large containers their pages: read from the store, written with the group."""

import contextlib
import logging
import math
import pickle
from collections.abc import Collection
from typing import Any

from anabranch.base.errors import DamagedStoreError, StoreError
from anabranch.base.sizes import MB, format_size
from anabranch.base.stored import MissingCode
from anabranch.vats.containers import LargeDict
from anabranch.vats.containers.large.segments import Pickled, Sizes, Versions, are_plain
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.migration import migrate, version_of
from anabranch.vats.core.names import class_name, find, unpack
from anabranch.vats.core.outcomes import StoreAway, Undo
from anabranch.vats.core.records import Notice
from anabranch.vats.references import Promise
from anabranch.vats.scope import Pickler, thread

_PAGE = 3950
"""With its checksum, a page fits one of SQLite's, and two fit one of PostgreSQL's."""
_SHARD, _BATCH = 4 * MB, 16 * MB
_LARGEST_PAGE = 900 * MB


class VatPages:
    """Implements `Pages`. Its methods run with the vat as the thread's scope."""

    def __init__(self, vat: int, context: HostContext) -> None:
        self._vat, self._context = vat, context
        memory = context.limits.memory
        self.has_budget = memory is not None
        if memory is None:
            self.sizes = Sizes(_PAGE, _SHARD, math.inf, _BATCH)
        else:
            shard = min(_SHARD, memory // 16)
            self.sizes = Sizes(min(_PAGE, shard // 2), shard, memory / 3, min(_BATCH, memory // 8))
        self.largest_value = (
            _LARGEST_PAGE if memory is None else min(max(memory, MB), _LARGEST_PAGE)
        )
        self._outdated: dict[Versions, dict[type, int]] = {}

    def expect(self, size: int) -> None:
        self._context.expected_bytes += size

    def read(self, numbers: Collection[int]) -> dict[int, bytes]:
        """What it raises passes through the user's `except Exception`."""
        unwritten = self._context.group.pages
        found = {n: unwritten[n] for n in numbers if n in unwritten} if unwritten else {}
        try:
            found.update(self._context.store.pages([n for n in numbers if n not in found]))
        except DamagedStoreError as error:
            raise Undo("a page of its state cannot be read") from error
        except StoreError as error:
            raise StoreAway from error
        return found

    def write(self, table: int, pages: list[bytes]) -> int:
        first, group = self._context.take_page_numbers(len(pages)), self._context.group
        group.pages.update(enumerate(pages, first))
        group.segments.append((first, first + len(pages) - 1, self._vat, table or first))
        return first

    def delete(self, first: int, last: int) -> None:
        self._context.group.merged.append((first, last))

    def dumps(self, page: object) -> bytes:
        return bytes(thread.scope.dumps(page))

    def loads(self, data: bytes) -> Any:
        try:
            return pickle.loads(data)
        except Exception:
            return _loads_or_pause(data)

    def pickle_values(self, values: list[Any]) -> Pickled:
        pickler = _ValuePickler()
        dumps: Any = pickle.dumps if are_plain(values) else pickler.dumps
        pickles: list[bytes | None] = list(map(dumps, values))
        has_large = max(map(len, filter(None, pickles)), default=0) > self.largest_value
        for index, data in enumerate(pickles) if has_large else ():
            if data is not None and len(data) > self.largest_value:
                pickles[index] = None
                text = f"{self.too_large(thread.scope)}. It stays in memory, beyond the budget."
                self._context.notices.append(Notice(logging.ERROR, text, once=True))
        return Pickled(pickles, tuple(sorted(pickler.versions.items())), pickler.has_containers)

    def too_large(self, vat: object) -> str:
        limit = format_size(self.largest_value)
        return f"A value in the state of {vat} is larger than {'memory=' * self.has_budget}{limit}"

    def load_values(self, pickles: list[bytes], versions: Versions) -> list[Any]:
        try:
            values = list(map(pickle.loads, pickles))
        except Exception:
            values = list(map(_loads_or_pause, pickles))
        if self.is_outdated(versions):
            migrate(values, self._outdated[versions])
        return values

    def is_outdated(self, versions: Versions) -> bool:
        if versions not in self._outdated:
            outdated = self._outdated[versions] = {}
            for name, version in versions:
                with contextlib.suppress(MissingCode):  # no value may be left that needs it
                    if version_of(cls := find(name)) != version:
                        outdated[cls] = version
        return bool(self._outdated[versions])


def _loads_or_pause(data: bytes) -> Any:
    try:
        return unpack(data, thread.scope)
    except Exception as error:
        raise Undo("an entry of its state cannot be unpickled") from error


class _ValuePickler(Pickler):
    def __init__(self) -> None:
        super().__init__()
        self.versions: dict[str, int] = {}
        self.has_containers = False
        self._heap = thread.scope.heap
        self._classes: set[type] = set()

    def dumps(self, value: object) -> bytes | None:
        """Give None if a copy could not stand in for it. If it cannot be pickled at all, the
        commit says why."""
        try:
            self.dump(value)
            return self.file.getvalue()
        except Exception:
            return None
        finally:
            self.clear_memo()
            self.file.seek(0)
            self.file.truncate()

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, type):
            if thing not in self._classes:
                self._classes.add(thing)
                self.versions[class_name(thing)] = version_of(thing)
        elif isinstance(thing, Promise) or self._heap.number_of(thing) is not None:
            raise pickle.PicklingError("it has a number in its vat")
        elif isinstance(thing, Container):
            if isinstance(thing, LargeDict):
                raise pickle.PicklingError("it has pages of its own")
            self.has_containers = True
            return thing.__reduce__()
        return super().reducer_override(thing)
