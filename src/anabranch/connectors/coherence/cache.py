"""A NamedCache, with keys and values as JSON text.

The client's own serializer builds whatever Python class a value names, so it is not used.
"""

import functools
import os
import threading
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from anabranch.base.errors import UnavailableError, UsageError
from anabranch.base.extras import import_extra

DEFAULT_ADDRESS = "localhost:1408"
_MARK, _FORMAT = b"\x15", "anabranch"
_CONNECT_SECONDS, _REQUEST_SECONDS, _LISTING_SECONDS = 5, 60, 900
_BYTES_AT_ONCE = 1 << 20
_THREAD = "anabranch-coherence"
_starting = threading.Lock()


class Cache:
    def __init__(self, name: str, address: str | None) -> None:
        if not isinstance(name, str) or not name:
            raise UsageError(f"A cache's name is a string, not {name!r:.60}.")
        self.name = name
        self.address = address or os.environ.get("COHERENCE_SERVER_ADDRESS") or DEFAULT_ADDRESS
        import_extra("coherence", "coherence")

    def keys(self) -> list[bytes]:
        async def list_all(cache: Any) -> list[bytes]:
            async with _library().request_timeout(seconds=_LISTING_SECONDS):
                return await _all(await cache.keys(by_page=True))

        return list(self._run(list_all))

    def get_all(self, keys: Iterable[bytes]) -> dict[bytes, bytes]:
        async def get(cache: Any) -> dict[bytes, bytes]:
            return {entry.key: entry.value for entry in await _all(await cache.get_all(set(keys)))}

        return dict(self._run(get))

    def put_all(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        """In pieces, since gRPC limits a message. A later entry of a key wins."""
        piece, size = dict[bytes, bytes](), 0
        for key, value in entries:
            if piece and size + len(key) + len(value) > _BYTES_AT_ONCE:
                self._run(lambda cache, piece=piece: cache.put_all(piece))  # type: ignore[misc]
                piece, size = {}, 0
            piece[key], size = value, size + len(key) + len(value)
        if piece:
            self._run(lambda cache: cache.put_all(piece))

    def remove_all(self, keys: Iterable[bytes]) -> None:
        async def remove(cache: Any) -> None:
            for key in keys:
                await cache.remove(key)

        self._run(remove)

    def check(self) -> None:
        self._run(lambda cache: cache.is_empty())

    def _run(self, work: Callable[[Any], Awaitable[Any]]) -> Any:
        import asyncio

        with _starting:
            loop, sessions = _background(os.getpid())

        async def run() -> Any:
            if self.address not in sessions:
                sessions[self.address] = asyncio.create_task(_connect(self.address))
            connecting = sessions[self.address]
            try:
                return await work(await (await connecting).get_cache(self.name))
            except (Exception, asyncio.CancelledError) as error:
                if sessions.get(self.address) is connecting:
                    del sessions[self.address]
                reason = " ".join(str(error).split())[:400] or "the connection was lost"
                raise UnavailableError(
                    f"The Coherence cache {self.name!r} at {self.address} cannot be used: {reason}"
                    "\nCheck address=, and that a member runs the gRPC proxy with coherence-json."
                ) from None

        return asyncio.run_coroutine_threadsafe(run(), loop).result()


async def _all(answers: Any) -> list[Any]:
    """The client's iterator holds one answer, and loses it if the next arrives first. So each is
    taken as it is decoded."""
    if (decoder := getattr(answers, "_transformer", None)) is None:  # the older protocol is safe
        return [answer async for answer in answers]
    found, transform = list[Any](), decoder.transform
    decoder.transform = lambda response: found.append(transform(response))
    async for _ in answers:
        pass
    return found


@functools.cache
def _background(process: int) -> tuple[Any, dict[str, Any]]:
    """Give the event loop, and the sessions by address. A forked process needs its own."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name=_THREAD, daemon=True).start()
    return loop, {}


class _RawSerializer:
    format = "json"

    def serialize(self, text: bytes) -> bytes:
        return _MARK + text

    def deserialize(self, data: bytes) -> bytes:
        return data.removeprefix(_MARK) or b"null"


@functools.cache
def _library() -> Any:
    """Its registry of serializers empties itself at each use, so ours is put before it."""
    import logging

    coherence = import_extra("coherence", "coherence")
    logging.getLogger("coherence").addFilter(_filter_log)
    registry = coherence.serialization.SerializerRegistry
    theirs = registry.serializer
    registry.serializer = staticmethod(
        lambda name: _RawSerializer() if name == _FORMAT else theirs(name)
    )
    return coherence


def _filter_log(record: Any) -> bool:
    """When a connection breaks, the client logs that in a loop that never yields. End it there."""
    import asyncio

    if record.threadName == _THREAD and "unexpected error from proxy" in record.getMessage():
        _background(os.getpid())[1].clear()
        for task in asyncio.all_tasks():
            task.cancel()
        raise asyncio.CancelledError
    return bool(record.threadName != _THREAD)


async def _connect(address: str) -> Any:
    import asyncio

    coherence = _library()
    secure = "COHERENCE_TLS_CERTS_PATH" in os.environ
    options = coherence.Options(
        request_timeout_seconds=_REQUEST_SECONDS,
        ser_format=_FORMAT,
        channel_options=[("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)],
        tls_options=coherence.TlsOptions(enabled=True) if secure else None,
    )
    # Its constructor prefers the address in the environment.
    options._address = address  # noqa: SLF001
    return await asyncio.wait_for(coherence.Session.create(options), _CONNECT_SECONDS)
