"""A reference that is a web-key."""

import functools
import os
import threading
from typing import Any

from anabranch.vats.core.messages import GATEWAY
from anabranch.vats.references import FAR, Caller, Ref
from anabranch.web.protocol.addresses import Base, parse_webkey
from anabranch.web.protocol.secret import seal, unseal

_client_lock = threading.Lock()


def connect(webkey: str) -> Ref[Any]:
    """Give a reference to what a web-key leads to. Nothing is sent until it is called."""
    return WebRef(webkey, foreign=False)


class WebRef(Ref[Any]):
    """In a cluster its calls go to the gateway, with the sealed web-key as the object's number."""

    __slots__ = ("_base", "_foreign", "_webkey")

    def __init__(self, webkey: str, foreign: bool) -> None:
        self._home, self._vat = FAR, GATEWAY
        self._base, key = parse_webkey(webkey)
        self._webkey = self._base.webkey(key)
        self._foreign = foreign
        """Whether an outsider chose its address, which must then be an allowed one."""

    @property
    def _number(self) -> Any:  # type: ignore[override]
        return seal(self._webkey), self._foreign

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WebRef) and self._webkey == other._webkey

    def __hash__(self) -> int:
        return hash(self._webkey)

    def _fingerprint(self) -> Any:
        return self._webkey

    def __repr__(self) -> str:
        return f"<Ref to a web-key of {self._base}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return _web_ref, self._number

    def _other_caller(self) -> Caller:
        with _client_lock:
            return _client_of(os.getpid())


@functools.lru_cache(maxsize=1000)
def _web_ref(sealed: bytes, foreign: bool) -> WebRef:
    return WebRef(unseal(sealed), foreign)


@functools.cache
def _client_of(process: int) -> Caller:
    """Each process has one, made at its first call from outside a vat."""
    from anabranch.web.client.calling import WebClient

    return WebClient(connect, _webkey_if_any)


# Any public attribute of a reference would be taken for a remote method, so these read its parts.


def webkey_of(ref: WebRef) -> str:
    return ref._webkey  # noqa: SLF001


def base_of(ref: WebRef) -> Base:
    return ref._base  # noqa: SLF001


def is_foreign(ref: WebRef) -> bool:
    return ref._foreign  # noqa: SLF001


def _webkey_if_any(target: object) -> str | None:
    return target._webkey if isinstance(target, WebRef) else None  # noqa: SLF001
