"""Find and make vats that have a name. Only the store's owner makes them, so names are unique."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager

from anabranch.base.errors import UsageError
from anabranch.vats.core.client import Client
from anabranch.vats.core.pending import is_settled
from anabranch.vats.spawning import MAX_NAME
from anabranch.vats.store.tables import Store

Named = tuple[int, str]
"""A vat's id, and the name of its class."""


class Names:
    def __init__(
        self, client: Client, reading: Callable[[], AbstractContextManager[Store]]
    ) -> None:
        self._client, self._reading, self._lock = client, reading, threading.RLock()
        self._unwritten: dict[str, Named] = {}
        """Names whose vats are on their way to the store."""

    def find(self, name: str) -> Named | None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME or not _is_text(name):
            raise UsageError(
                f"A vat's name is a string of 1 to {MAX_NAME:,} characters, without NUL or lone "
                f"surrogates, not {name!r:.80}."
            )
        for destroying in list(self._client.destroying.values()):
            self._client.driver.block(functools.partial(is_settled, destroying), 0)
        if found := self._unwritten.get(name):
            return found
        with self._reading() as store:
            return store.named(name)

    def find_or_create(
        self, name: str, class_name: str, pack_call: Callable[[], bytes], host: str | None
    ) -> Named:
        """Give the vat of this name, or a new one, without waiting until the store has that."""
        client = self._client
        with self._lock:
            if found := self.find(name):
                return found
            vat = client.create(name, class_name, pack_call(), host)
            if (creating := client.creating.get(vat)) is not None:
                self._unwritten[name] = vat, class_name
                client.listen(creating, lambda _: self._unwritten.pop(name, None))
        return vat, class_name


def _is_text(name: str) -> bool:
    return "\0" not in name and name.encode(errors="replace").decode() == name
