"""The one vat of a cluster that knows about the web. No web-key leads to it."""

import secrets
from typing import Any

from anabranch.base.stored import HasOldFields
from anabranch.vats.core.vat import Interceptor
from anabranch.vats.references import Once, Promise, Ref
from anabranch.web.channels.incoming import IncomingChannels
from anabranch.web.channels.keys import Grant, Keys
from anabranch.web.channels.outgoing import OutgoingChannels
from anabranch.web.protocol.addresses import Base, Origin
from anabranch.web.protocol.secret import seal


class Gateway(Interceptor, HasOldFields):
    """Answers are stored until they are acknowledged, so a key in an answer is encrypted."""

    _pauses_on_failure = True

    def __init__(self) -> None:
        self.keys = Keys()
        self._outgoing = OutgoingChannels(self)
        self._incoming = IncomingChannels(self)
        self._identity = secrets.token_bytes(16)
        self._port = 0
        self.base: Base | None = None
        self.allowed: list[Origin] = []

    def recall(self) -> tuple[bytes, int]:
        """Give what makes this store's TLS key its own, and the port that was last used."""
        return self._identity, self._port

    def announce(self, base: Base, allowed: list[Origin], port: int) -> None:
        """Note where the cluster is now served. Port 0 keeps the one that was last used."""
        self.base, self.allowed = base, allowed
        self._port = port or self._port

    def issue(self, grant: Grant, name: str | None) -> bytes:
        return seal(self.keys.issue(grant, name))

    def webkeys(self, refs: list[Ref[Any]], base: Base, parent: bytes) -> bytes:
        return seal(" ".join(self.keys.webkey(ref, base, "", parent) for ref in refs))

    def look_up(self, digest: bytes) -> Grant | None:
        return dict.get(self.keys.grants, digest)

    def as_arguments(self, digests: list[bytes]) -> dict[bytes, Ref[Any] | None]:
        return {digest: self.keys.as_argument(digest) for digest in digests}

    def withdraw(self, digest: bytes) -> Promise[list[Any]]:
        return self.keys.withdraw(digest)

    def accept(self, digest: bytes, body: bytes, base: Base, allowed: list[Origin]) -> Any:
        return self._incoming.accept(digest, body, base, allowed)

    def _intercepts(self, number: Any) -> bool:
        return type(number) is tuple

    def _intercept(
        self, number: Any, name: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        return self._outgoing.call(number, name, arguments, once)
