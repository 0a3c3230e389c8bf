"""`ab.serve`: the app on uvicorn, in a thread of the cluster's process."""

import contextlib
import os
import platform
import socket
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

from anabranch.base.errors import UsageError
from anabranch.base.extras import import_extra
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.web.protocol.addresses import Origin, is_loopback
from anabranch.web.server.app import RATE, App, log
from anabranch.web.server.directory import directory_of

_FINISH_SECONDS = 1.0


class _ServeOptions(NamedTuple):
    """The arguments of `serve`."""

    host: str
    port: int
    url: str | None
    tls: bool
    certificate: str | os.PathLike[str] | None
    private_key: str | os.PathLike[str] | None
    allow: Iterable[str]
    rate: float | None


class Server(App):
    """The app, with the thread that serves it on a socket that is already listening."""

    def __init__(
        self,
        cluster: Owner,
        url: str,
        listener: socket.socket,
        context: Any,
        pin: str | None,
        options: _ServeOptions,
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self.options, self._listener = options, listener
        super().__init__(
            cluster, url, allow=options.allow, rate=options.rate, _pin=pin, _port=self.port
        )
        self._uvicorn = uvicorn_for(self, context)
        self._thread = threading.Thread(
            target=self._uvicorn.run, args=([listener],), name="anabranch-server", daemon=True
        )
        self._thread.start()
        cluster.servers.append(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop listening. Requests get a second to finish, and the web-keys stay good."""
        self._uvicorn.should_exit = True
        self._thread.join(_FINISH_SECONDS)
        self._is_closing = True  # the rest get a 503, before uvicorn would log them as errors
        for task in list(self._waiting):
            with contextlib.suppress(RuntimeError):  # its loop has closed
                task.get_loop().call_soon_threadsafe(task.cancel)
        self._thread.join()
        self._listener.close()  # an old uvicorn does not, if it is stopped while it starts
        with contextlib.suppress(ValueError):
            self._cluster.servers.remove(self)


def serve(
    cluster: Owner,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    url: str | None = None,
    tls: bool = False,
    certificate: str | os.PathLike[str] | None = None,
    private_key: str | os.PathLike[str] | None = None,
    allow: Iterable[str] = (),
    rate: float | None = RATE,
) -> Server:
    """Serve the cluster's web-keys in the background, until it or the server is closed.

    Port 0 is the one that this store last had, or else a free one. An earlier server of the
    cluster gives way if it has the port that is named, or was started with the same arguments, as
    when a notebook's cell is run again.

    Beyond loopback, or with `tls`, it speaks TLS: with the `certificate`, or with its own. `url` is
    the address for web-keys to carry, where that differs. For `allow` and `rate`, see `App`.
    """
    import_extra("uvicorn", "web")
    import_extra("cryptography", "web")
    from anabranch.web.server.tls import own_context, users_context

    if private_key and not certificate:
        raise UsageError("private_key= needs its certificate=.")
    identity, last_port = verbs.wait(directory_of(cluster).gateway.recall())
    context = pin = None
    if certificate:
        context = users_context(certificate, private_key)
    elif tls or not is_loopback(host):
        context, pin = own_context(identity)
    allow = allow if isinstance(allow, str) else list(allow)
    options = _ServeOptions(host, port, url, tls, certificate, private_key, allow, rate)
    for earlier in cluster.servers[:]:
        has_the_port = (earlier.options.host, earlier.port) == (host, port)
        if has_the_port or earlier.options == options:
            earlier.close()
            last_port = earlier.port
    if any(other.port == last_port for other in cluster.servers):
        last_port = 0
    listener = _listen(host, port, last_port)
    try:
        port = listener.getsockname()[1]
        name = platform.node() if host in ("0.0.0.0", "::", "") else host
        url = url or str(Origin("https" if context else "http", name, port))
        return Server(cluster, url, listener, context, pin, options)
    except BaseException:
        listener.close()
        raise


def uvicorn_for(app: Any, context: Any = None) -> Any:
    """It parses with h11, which bounds a request's headers, and keeps no access log, which would
    show the keys of webhooks."""
    uvicorn = import_extra("uvicorn", "web")
    quiet = {"log_config": None, "access_log": False, "server_header": False}
    plain = {"http": "h11", "ws": "none", "lifespan": "off", "proxy_headers": False}
    config = uvicorn.Config(app, interface="asgi3", timeout_graceful_shutdown=2, **quiet, **plain)
    config.load()
    config.ssl = context
    return uvicorn.Server(config)


def _listen(host: str, port: int, last_port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    if port == 0 and last_port:
        with contextlib.suppress(UsageError):
            return _listen(host, last_port, 0)
        log.warning("Port %d is taken, so web-keys that carry it will not lead here.", last_port)
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        raise UsageError(f"Cannot listen on port {port!r} of {host}: {error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
