"""Read an ASGI request within the limits."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any
from urllib.parse import parse_qs

from anabranch.base.sizes import format_size
from anabranch.web.protocol import wire

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
BODY_SECONDS = 30.0
_BUCKETS = 100_000


class RateLimiter:
    """Lets each sender make `rate` requests a second, and as many at once."""

    def __init__(self, rate: float | None) -> None:
        self._rate = rate
        self._full_at: dict[Any, float] = {}

    def admit(self, sender: Any) -> None:
        if self._rate is None:
            return
        now = time.monotonic()
        full_at = max(self._full_at.get(sender, -math.inf), now)
        if full_at > now + max(0, 1 - 1 / self._rate) + 1e-6:
            message = f"The limit is {self._rate:g} requests a second. Try again shortly."
            raise wire.Refusal(429, "UnavailableError", message)
        if len(self._full_at) > _BUCKETS:
            self._full_at.clear()
        self._full_at[sender] = full_at + 1 / self._rate


async def read_body(headers: dict[bytes, bytes], receive: Receive) -> bytes:
    declared = headers.get(b"content-length", b"")
    if declared.isdigit() and (len(declared) > 20 or int(declared) > wire.MAX_BODY):
        raise _too_large()
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            while True:
                message = await receive()
                if message["type"] != "http.request":
                    raise wire.bad_request("The body was cut short.")
                body += message.get("body", b"")
                if len(body) > wire.MAX_BODY:
                    raise _too_large()
                if not message.get("more_body"):
                    return bytes(body)
    except TimeoutError:
        raise wire.Refusal(408, "TimedOutError", "The body came too slowly.") from None


def payload_of(body: bytes, headers: dict[bytes, bytes]) -> Any:
    """Give a webhook's body as JSON's values, a form's fields, text or bytes."""
    kind = headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
    is_form = kind == b"application/x-www-form-urlencoded"
    if kind.endswith(b"json") or (is_form and body.lstrip()[:1] in (b"{", b"[")):  # as curl -d
        return wire.decode(wire.parse(body), None) if body.strip() else None
    try:
        if not is_form:
            return body.decode()
        fields = parse_qs(body.decode(), keep_blank_values=True, errors="strict")
        return {name: values if values[1:] else values[0] for name, values in fields.items()}
    except UnicodeDecodeError:
        return body


def _too_large() -> wire.Refusal:
    message = f"A body may have at most {format_size(wire.MAX_BODY)}."
    return wire.Refusal(413, "MessageTooLargeError", message)
