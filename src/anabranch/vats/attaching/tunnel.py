"""TLS, behind a plain socket that can be polled, and handed to a host.

The owner makes a certificate of its own at each start, and clients find its digest in the store.
"""

import contextlib
import hashlib
import select
import socket
import ssl
import threading

from anabranch.base.sizes import KB

_CHUNK = 256 * KB
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


def as_client(connection: socket.socket, certificate: str | None) -> socket.socket:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    secure = context.wrap_socket(connection)
    if digest_of(secure.getpeercert(binary_form=True) or b"") != certificate:
        secure.close()
        raise ConnectionError("what listens there is not the store's owner")
    return _behind_a_plain_socket(secure)


def as_server(connection: socket.socket, context: ssl.SSLContext) -> socket.socket:
    return _behind_a_plain_socket(context.wrap_socket(connection, server_side=True))


def digest_of(certificate: bytes) -> str:
    return hashlib.sha256(certificate).hexdigest()


def _behind_a_plain_socket(secure: ssl.SSLSocket) -> socket.socket:
    secure.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    secure.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 5}.items():
        if hasattr(socket, name):  # a machine that vanishes closes nothing
            secure.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    inner, outer = socket.socketpair()
    threading.Thread(target=_pump, args=(secure, inner), name="anabranch-tls", daemon=True).start()
    return outer


def _pump(secure: ssl.SSLSocket, plain: socket.socket) -> None:
    """One thread serves both ways, since a TLS connection is not for two at once."""
    other = {secure: plain, plain: secure}
    unsent = dict.fromkeys(other, b"")
    with secure, plain, contextlib.suppress(OSError):
        for end in other:
            end.setblocking(False)
        while True:
            poller = select.poll()
            for end in other:
                reads, writes = not unsent[other[end]], bool(unsent[end])
                if reads or writes:
                    poller.register(end, select.POLLIN * reads | select.POLLOUT * writes)
            poller.poll(0 if secure.pending() and not unsent[plain] else None)
            for source, target in other.items():
                with contextlib.suppress(*_WOULD_BLOCK):
                    unsent[target] = unsent[target] or source.recv(_CHUNK)
                    if not unsent[target]:
                        return
                    unsent[target] = unsent[target][target.send(unsent[target]) :]
