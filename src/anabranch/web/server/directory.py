"""The server's view of the web-keys. Another process may revoke one, so the cache is brief."""

import time
import weakref
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.vats import verbs
from anabranch.vats.core.messages import GATEWAY
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref
from anabranch.web.channels.keys import Grant
from anabranch.web.protocol.secret import unseal

_CACHED, _CACHED_SECONDS = 100_000, 1.0
_directories: weakref.WeakKeyDictionary[Owner, "Directory"] = weakref.WeakKeyDictionary()


def directory_of(cluster: Owner) -> "Directory":
    if not isinstance(cluster, Owner):
        raise UsageError(f"Expected an ab.Cluster, not {cluster!r:.60}.")
    return _directories.setdefault(cluster, Directory(cluster.open_client().home))


class Directory:
    def __init__(self, home: str) -> None:
        self.home, self.gateway = home, Ref[Any](home, GATEWAY)
        self._cache: dict[bytes, Grant] = {}
        self._cached_until = 0.0

    def cached(self, digest: bytes) -> Grant | None:
        if (now := time.monotonic()) > self._cached_until:
            self._cache, self._cached_until = {}, now + _CACHED_SECONDS
        return self._cache.get(digest)

    async def look_up(self, digest: bytes) -> Grant | None:
        cache = self._cache  # a withdrawal replaces it, and so drops what is on its way
        grant: Grant | None = await self.gateway.look_up(digest)
        if len(cache) > _CACHED:
            cache.clear()
        if grant:
            cache[digest] = grant
        return grant

    def issue(self, grant: Grant, name: str | None) -> str:
        if not isinstance(grant.ref, Ref):
            raise UsageError(f"A web-key is for a reference, not {grant.ref!r:.80}.")
        if name is not None and not isinstance(name, str):
            raise UsageError(f"name is a string, not {name!r:.80}.")
        return unseal(verbs.wait(self.gateway.issue(grant, name and f"named {name}")))

    def withdraw(self, digest: bytes) -> bool:
        try:
            return bool(verbs.wait(self.gateway.withdraw(digest))[0])
        finally:
            self._cache = {}
