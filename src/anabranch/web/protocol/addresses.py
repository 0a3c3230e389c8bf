"""The form of a web-key, and the addresses that one may lead to. No error here shows a key."""

import base64
import hashlib
import ipaddress
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.base.extras import import_extra

_ADDRESS = (
    r"(?P<scheme>https?)://(?P<host>[\w.-]{1,253}|\[[\da-f:.]{2,45}\])(?::(?P<port>\d{1,5}|\*))?"
)
_BASE = _ADDRESS + r"(?P<path>/[\w.~%/-]{0,1000})?"
_WEBKEY = re.compile(
    _BASE + r"#(?P<key>[\da-f]{40})(?::(?P<pin>sha256//[\w+/]{43}=))?", re.ASCII | re.IGNORECASE
)


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int
    """In a list of allowed ones, 0 is any."""

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{self.scheme}://{host}:{self.port}"

    def is_among(self, allowed: Iterable["Origin"]) -> bool:
        return self in allowed or self._replace(port=0) in allowed


class Base(NamedTuple):
    """Where a server is, and the fingerprint of its own TLS key, if it has one."""

    origin: Origin
    path: str
    pin: str | None

    def __str__(self) -> str:
        return f"{self.origin}{self.path}"

    def webkey(self, key: str) -> str:
        return f"{self}#{key}" + (f":{self.pin}" if self.pin else "")


def parse_webkey(url: object) -> tuple[Base, str]:
    found = _WEBKEY.fullmatch(url.strip()) if isinstance(url, str) else None
    if found is None or found["port"] == "*":
        raise UsageError(
            "That is not a web-key. One looks like http://127.0.0.1:8000/#KEY, with a KEY of 40 "
            "hex digits. Copy all of it."
        )
    return _base(found, found["pin"]), found["key"].lower()


def parse_base(url: object, pin: str | None) -> Base:
    found = re.fullmatch(_BASE, url, re.ASCII | re.IGNORECASE) if isinstance(url, str) else None
    if found is None or found["port"] == "*":
        raise UsageError(
            f'url= is where clients reach it, as "https://example.com/x/", not {url!r}.'
        )
    return _base(found, pin)


def parse_allowed(addresses: Iterable[str]) -> list[Origin]:
    origins = []
    for address in [addresses] if isinstance(addresses, str) else addresses:
        bare = str(address).partition("#")[0]
        if not (found := re.fullmatch(_BASE, bare, re.ASCII | re.IGNORECASE)):
            raise UsageError(f'allow= takes addresses such as "https://shop:8443", not {bare!r}.')
        origins.append(_origin(found))
    return origins


def digest_of(key: str) -> bytes:
    """A key is random, so a plain hash hides it."""
    return hashlib.sha256(key.encode()).digest()


def fingerprint(public_key: Any) -> str:
    """Give the pin of a server's TLS key, in the form of curl's --pinnedpubkey."""
    forms = import_extra("cryptography.hazmat.primitives.serialization", "web")
    data = public_key.public_bytes(forms.Encoding.DER, forms.PublicFormat.SubjectPublicKeyInfo)
    return "sha256//" + base64.b64encode(hashlib.sha256(data).digest()).decode()


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _origin(found: re.Match[str]) -> Origin:
    scheme = found["scheme"].lower()
    port = (found["port"] or ("443" if scheme == "https" else "80")).replace("*", "0")
    if int(port) > 65535:
        raise UsageError(f"There is no port {port}.")
    return Origin(scheme, found["host"].lower().strip("[]"), int(port))


def _base(found: re.Match[str], pin: str | None) -> Base:
    origin = _origin(found)
    if origin.scheme == "http" and (pin or not is_loopback(origin.host)):
        raise UsageError(f"{origin} would carry a web-key in the clear. Use https.")
    return Base(origin, (found["path"] or "").rstrip("/") + "/", pin)
