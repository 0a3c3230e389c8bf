"""The web-keys that a cluster has issued, by their hashes.

A key that may be asked for again is made from a stored random salt and the secret, so the store
alone never gives it.
"""

import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.base.stored import HasOldFields
from anabranch.vats import verbs
from anabranch.vats.authority.proxies import revocable
from anabranch.vats.containers import Dict
from anabranch.vats.core.messages import NOWHERE
from anabranch.vats.references import Promise, Ref
from anabranch.web.client.references import WebRef, base_of, is_foreign, webkey_of
from anabranch.web.protocol import wire
from anabranch.web.protocol.addresses import Base, Origin, digest_of, parse_webkey
from anabranch.web.protocol.secret import derive


class Hook(NamedTuple):
    method: str
    once: str | None
    """The header that identifies a delivery."""
    raw: bool


class Grant(NamedTuple):
    ref: Ref[Any]
    hook: Hook | None = None
    parent: bytes | None = None
    """The hash of the key in whose answer it was given."""
    gated: bool = True
    """Whether, as an argument, it becomes a revocable proxy. A key that a vat sent by itself needs
    none, because the owner never had it and so cannot withdraw it."""


class Keys(HasOldFields):
    def __init__(self) -> None:
        self.grants: Dict[bytes, Grant] = Dict()
        self._salts: Dict[tuple[str, Grant], bytes] = Dict()
        self._proxies: Dict[bytes, tuple[Ref[Any], Ref[Any]]] = Dict()

    def issue(self, grant: Grant, name: str | None) -> str:
        """Under a name, the same grant gets the same key until that is withdrawn."""
        salt = None if name is None else self._salts.get((name, grant))
        if salt is None or digest_of(key := _key_from(salt)) not in self.grants:
            key = _key_from(salt := secrets.token_bytes(20))
            if grant.parent is None or grant.parent in self.grants:
                self.grants[digest_of(key)] = grant
            if name is not None:
                self._salts[name, grant] = salt
        return key

    def webkey(self, ref: Ref[Any], base: Base, name: str, parent: bytes | None) -> str:
        if isinstance(ref, WebRef):
            return webkey_of(ref)
        gated = parent is not None and parent in self.grants and self.grants[parent].gated
        return base.webkey(self.issue(Grant(ref, None, parent, gated), name))

    def as_argument(self, digest: bytes) -> Ref[Any] | None:
        """Give what one of our keys becomes in a call: a reference that ends with the key."""
        if (grant := self.grants.get(digest)) is None or grant.hook:
            return None
        if grant.gated and digest not in self._proxies:
            self._proxies[digest] = revocable(grant.ref)
        return self._proxies[digest][0] if grant.gated else grant.ref

    def withdraw(self, digest: bytes) -> Promise[list[Any]]:
        """Withdraw a key, and those that were given in its answers.

        The first item of the result says whether the key existed.
        """
        known, gone = digest in self.grants, {digest}
        for own, grant in list(self.grants.items()):  # a parent comes before its children
            if own in gone or grant.parent in gone:
                gone.add(own)
                del self.grants[own]
        proxies = [self._proxies.pop(own) for own in sorted(gone) if own in self._proxies]
        return verbs.gather([known, *(revoker.revoke() for _, revoker in proxies)])


def _key_from(salt: bytes) -> str:
    return derive("key", salt)[:20].hex()


def reference_from(
    webkey: Any, look_up: Callable[[bytes], Ref[Any] | None], home: str, own: Base | None
) -> Ref[Any]:
    """One of our own keys becomes a local reference. If it is unknown, that leads nowhere."""
    try:
        base, key = parse_webkey(webkey)
    except UsageError as error:
        raise wire.bad_request(f'In {{"@": ...}}: {error}') from None
    if ref := look_up(digest_of(key)):
        return ref
    is_ours = own is not None and (base.origin, base.path) == (own.origin, own.path)
    return Ref(home, NOWHERE) if is_ours else WebRef(webkey, foreign=True)


def check_allowed(ref: Ref[Any], allowed: list[Origin]) -> Ref[Any]:
    """Give the reference back, unless an outsider chose its address and that is not allowed."""
    if isinstance(ref, WebRef) and is_foreign(ref):
        origin = base_of(ref).origin
        if not origin.is_among(allowed):
            message = f"The cluster that was sent a web-key of {origin} lacks that in allow=."
            raise wire.Refusal(403, "PermissionError", message)
    return ref
