"""The ASGI app.

A malformed request is refused before its key is looked at. Any other error is given only for a key
that works, so that a caller cannot tell an unknown key from a revoked one.
"""

import asyncio
import logging
import re
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from anabranch.base.errors import StuckError, TimedOutError, UsageError
from anabranch.vats import verbs
from anabranch.vats.core.messages import timed_out
from anabranch.vats.core.pending import set_awaited_vat
from anabranch.vats.owner import Owner
from anabranch.vats.references import (
    Method,
    Promise,
    Ref,
    caller_of,
    home_of,
    ping,
    require_public,
    vat_of,
)
from anabranch.web.channels.incoming import check_request
from anabranch.web.channels.keys import Grant, Hook, check_allowed, reference_from
from anabranch.web.protocol import wire
from anabranch.web.protocol.addresses import digest_of, parse_allowed, parse_base, parse_webkey
from anabranch.web.protocol.once import once_for
from anabranch.web.protocol.secret import seal, unseal
from anabranch.web.protocol.wire import Refusal
from anabranch.web.server.directory import directory_of
from anabranch.web.server.requests import AsgiMessage, RateLimiter, Receive, payload_of, read_body

log = logging.getLogger("anabranch")
ANSWER_SECONDS, MAX_WAITING, RATE = 120.0, 10_000, 1000
Headers = dict[bytes, bytes]
_USAGE = 'POST call/METHOD with "Authorization: Bearer KEY" and {"args": [...], "kwargs": {...}}.'
_MORE_HEADERS = {
    401: [(b"www-authenticate", b"Bearer")],
    405: [(b"allow", b"POST")],
    429: [(b"retry-after", b"1")],
}
_PAGE = b"""<!doctype html>
<html lang="en"><meta charset="utf-8"><title>A web-key</title>
<h1>This address is a web-key</h1>
<p>It lets a program call one object of an anabranch cluster. Opening it here has called nothing.
<p>The end of the address is a secret: whoever has it can make those calls. Do not pass it on.
<p>To make a call: <code>anabranch call ADDRESS METHOD</code>, or <code>ab.connect(address)</code>
in Python. An address with <code>/hook/</code> in it takes a POST instead.
</html>
"""
_PAGE_HEADERS = [
    (b"content-type", b"text/html; charset=utf-8"),
    (b"content-length", b"%d" % len(_PAGE)),
    (b"content-security-policy", b"default-src 'none'"),
    (b"referrer-policy", b"no-referrer"),
]


class App:
    """Serves a cluster's web-keys. `url` is where clients reach it, with the path of its mount.

    `allow` lists the addresses to which the cluster may follow web-keys that callers send it.
    `rate` is the requests a second for each key, or None.
    """

    def __init__(
        self,
        cluster: Owner,
        url: str,
        *,
        allow: Iterable[str] = (),
        rate: float | None = RATE,
        _pin: str | None = None,
        _port: int = 0,
    ) -> None:
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise UsageError(f"rate is a number of requests a second, or None, not {rate!r}.")
        self._base, self._allowed = parse_base(url, _pin), parse_allowed(allow)
        self._directory = directory_of(cluster)
        self._limiter = RateLimiter(rate)
        self._waiting: set[Any] = set()
        """The tasks of the requests that have no answer yet."""
        self._is_closing = False
        self._cluster, self.url = cluster, str(self._base)
        seal("")  # so that a missing extra or a weak secret raises now
        verbs.wait(self._directory.gateway.announce(self._base, self._allowed, _port))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.url}>"

    def webkey(self, ref: Ref[Any], *, name: str | None = None) -> str:
        """Give a new secret URL for the reference, or the one that it has under this name."""
        return self._base.webkey(self._directory.issue(Grant(ref), name))

    def webhook(
        self,
        ref: Ref[Any],
        method: str,
        *,
        name: str | None = None,
        once: str | None = None,
        raw: bool = False,
    ) -> str:
        """Give a secret URL at which a POST calls `method(payload)`; with `raw`, `method(body,
        headers)`. `once` names the sender's header that is the same for a repeated delivery."""
        if not isinstance(method, str) or not method.isidentifier():
            raise UsageError(f"webhook takes a method's name, not {method!r:.60}.")
        require_public(method)
        grant = Grant(ref, Hook(method, once and once.lower(), bool(raw)))
        return f"{self.url}hook/{self._directory.issue(grant, name)}"

    def revoke(self, url: str) -> bool:
        """End a web-key or a webhook, and the keys given in its answers. Say if it was in use."""
        hook = re.search(r"/hook/([\da-f]{40})$", str(url))
        return self._directory.withdraw(digest_of(hook[1] if hook else parse_webkey(url)[1]))

    async def __call__(
        self, scope: AsgiMessage, receive: Receive, send: Callable[[AsgiMessage], Awaitable[None]]
    ) -> None:
        if scope["type"] != "http":
            return
        if _is_from_a_browser(scope):
            await send({"type": "http.response.start", "status": 200, "headers": _PAGE_HEADERS})
            await send({"type": "http.response.body", "body": _PAGE})
            return
        self._waiting.add(task := asyncio.current_task())
        try:
            status, text = await self._answer(scope, receive)
        except Refusal as refusal:
            status, text = refusal.status, wire.dump({"error": refusal.error})
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and not self._is_closing:
                raise
            if not (isinstance(error, StuckError) or self._cluster.closed or self._is_closing):
                log.exception("A web request failed.")
            message = "The cluster cannot answer now. The call may have run, or may yet."
            status = 503
            text = wire.dump({"error": {"type": "UnavailableError", "message": message}})
        finally:
            self._waiting.discard(task)
        body = text.encode() + b"\n"
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        headers += _MORE_HEADERS.get(status, ())
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: AsgiMessage, receive: Receive) -> tuple[int, str]:
        path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        route, _, rest = path.lstrip("/").partition("/")
        headers: Headers = dict(scope["headers"])
        if route == "hook":
            key = rest
            _hide_from_access_log(scope, key)
        else:
            scheme, _, key = headers.get(b"authorization", b"").decode("latin-1").partition(" ")
            key = key.strip() if scheme.lower() == "bearer" else ""
        if route not in ("call", "calls", "hook"):
            raise Refusal(404, "UsageError", _USAGE)
        if scope["method"] != "POST":
            raise Refusal(405, "UsageError", _USAGE)
        if len(self._waiting) > MAX_WAITING:
            raise Refusal(429, "UnavailableError", "Too many requests are waiting.")
        self._limiter.admit(digest := digest_of(key))
        body = await read_body(headers, receive)
        if route == "calls":
            check_request(request := wire.parse(body))
            grant = await self._grant(digest, scope, is_webhook=False)
            return await self._channel_request(digest, grant, request)
        if route == "hook":
            return 200, await self._hook(digest, scope, headers, body)
        return 200, await self._call(digest, scope, headers, wire.check_method(rest), body)

    async def _channel_request(self, digest: bytes, grant: Grant, request: Any) -> tuple[int, str]:
        """If the vat is on hold, the answer says so. The calls stay, and may yet be answered."""

        def accept(request: Any) -> Promise[Any]:
            sealed = seal(wire.dump(request))
            return self._directory.gateway.accept(digest, sealed, self._base, self._allowed)

        answer = accept(request)
        if not request["lasting"] and home_of(grant.ref) == self._directory.home:
            set_awaited_vat(answer, vat_of(grant.ref))
        try:
            status, text = await answer
        except StuckError:
            status, text = await accept(request | {"wait": 0})
            if status == 200:
                return status, unseal(text).removesuffix("}") + ',"stuck":true}'
        return status, unseal(text)

    async def _call(
        self, digest: bytes, scope: AsgiMessage, headers: Headers, method: str, body: bytes
    ) -> str:
        written = wire.call_in(wire.parse(body) if body.strip() else {})
        digests: list[bytes] = []
        args, kwargs = wire.decode_call(*written, self._reference_reader(digests.append))
        if len(digests) > wire.MAX_REFERENCES:
            raise wire.bad_request(f"A call may have at most {wire.MAX_REFERENCES:,} references.")
        once = once_for(digest, _header(headers, "idempotency-key"), method, written)
        ref = (await self._grant(digest, scope, is_webhook=False)).ref
        if digests:
            read = self._reference_reader((await self._directory.gateway.as_arguments(digests)).get)
            try:
                args, kwargs = wire.decode_call(
                    *written, lambda webkey: check_allowed(read(webkey), self._allowed)
                )
            except Refusal:
                await self._value_of(ping(ref), ref)
                raise
        return await self._result(Method(ref, method, once)(*args, **kwargs), ref, digest)

    async def _hook(self, digest: bytes, scope: AsgiMessage, headers: Headers, body: bytes) -> str:
        ref, hook, *_ = await self._grant(digest, scope, is_webhook=True)
        assert hook is not None
        try:
            key = _header(headers, hook.once or "idempotency-key")
            compared_body = body.hex() if key and not hook.once else None
            once = once_for(digest, key, hook.method, compared_body)
            named = {name.decode("latin-1"): v.decode("latin-1") for name, v in headers.items()}
            args = (body, named) if hook.raw else (payload_of(body, headers),)
        except Refusal:
            await self._value_of(ping(ref), ref)
            raise
        try:
            value = await self._value_of(Method(ref, hook.method, once)(*args), ref)
        except Refusal as refusal:
            if refusal.status == 403:
                refusal.error["message"] = f"This webhook's object has no method {hook.method}."
            raise
        return f'{{"result":{wire.encode_result(value, lambda ref: None)}}}'

    async def _grant(self, digest: bytes, scope: AsgiMessage, is_webhook: bool) -> Grant:
        if (grant := self._directory.cached(digest)) is None:
            address, *_ = scope.get("client") or [None]
            self._limiter.admit(address)  # limits the guessing of keys
            grant = await self._directory.look_up(digest)
        if grant is None or is_webhook != (grant.hook is not None):
            raise wire.unknown_key()
        return grant

    def _reference_reader(self, look_up: Callable[[bytes], Any]) -> Callable[[Any], Ref[Any]]:
        return lambda webkey: reference_from(webkey, look_up, self._directory.home, self._base)

    async def _value_of(self, promise: Promise[Any], ref: Ref[Any]) -> Any:
        try:
            await caller_of(promise).driver.arrival(promise, ANSWER_SECONDS)
        except StuckError:
            raise
        except TimedOutError:
            raise Refusal(504, "TimedOutError", timed_out(ANSWER_SECONDS)) from None
        try:
            return await promise
        except Exception as error:
            if self._cluster.closed:
                raise
            raise wire.refusal_for(error, ref) from None

    async def _result(self, promise: Promise[Any], ref: Ref[Any], digest: bytes) -> str:
        value = await self._value_of(promise, ref)
        refs: list[Ref[Any]] = []
        text = wire.encode_result(value, refs.append)
        if refs:
            webkeys = unseal(await self._directory.gateway.webkeys(refs, self._base, digest))
            webkey_by_ref = dict(zip(refs, webkeys.split(), strict=True))
            text = wire.encode_result(value, webkey_by_ref.get)
        return f'{{"result":{text}}}'


def _is_from_a_browser(scope: AsgiMessage) -> bool:
    """Is it a web-key or a webhook that someone has opened? Its key is not looked at."""
    path: str = scope["path"].removeprefix(scope.get("root_path", "")).lstrip("/")
    wants_a_page = b"text/html" in dict(scope["headers"]).get(b"accept", b"")
    if scope["method"] != "GET" or not wants_a_page or path.partition("/")[0] not in ("", "hook"):
        return False
    _hide_from_access_log(scope, path.partition("/")[2])
    return True


def _hide_from_access_log(scope: AsgiMessage, key: str) -> None:
    """Take a webhook's key off the path, which a server's access log reads after the answer."""
    scope["path"] = scope["path"].removesuffix(key)
    scope["raw_path"] = scope["path"].encode()


def _header(headers: Headers, name: str) -> str | None:
    value = headers.get(name.encode())
    return None if value is None else value.decode("latin-1")
