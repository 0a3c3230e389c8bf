"""Set up urllib3's connection pools so that a web-key reaches only the server that it names.

A pool serves one server and one pin. It is used directly, without a `PoolManager`, so it knows of
no proxy. Only `transport` imports this module, at its first request, because urllib3 is slow to
import.
"""

import functools
import os
import ssl
import threading
from typing import Any, cast

from urllib3 import HTTPConnectionPool, HTTPSConnectionPool, Retry
from urllib3.connection import HTTPConnection, HTTPSConnection
from urllib3.exceptions import HTTPError
from urllib3.util import SKIP_HEADER

from anabranch.base.extras import import_extra
from anabranch.web.protocol.addresses import Base, fingerprint

_CONNECT_SECONDS = 10
_MAX_IDLE = 64
"""More than the threads that use a pool at once, since urllib3 warns when one is full."""
_NO_RETRIES = Retry(total=False, redirect=False)


# These are not OSErrors, so urllib3 passes them on as they are. The text of each is its reason.


class ConnectFailed(Exception):
    """There was no connection, so nothing was sent."""


class CertificateNotTrusted(Exception):
    """No authority vouches for the server, so nothing was sent."""


class PinMismatch(Exception):
    """The server has another public key than the web-key names, so nothing was sent."""


class RequestFailed(Exception):
    """The request may have arrived, but no answer came."""


class _CurrentRequest(threading.local):
    """urllib3 does not say whether a request that failed had a new connection or a kept one."""

    connected = False


_current = _CurrentRequest()


def post(
    base: Base, path: str, body: bytes, headers: dict[str, str], seconds: float, max_bytes: int
) -> tuple[int, bytes]:
    """Give the status, and at most `max_bytes` of the answer.

    The server may close a kept connection just as it is used. The request is then made again.
    """
    while True:
        _current.connected = False
        try:
            response = _pool_for(base, os.getpid()).urlopen(
                "POST",
                base.path + path,
                body,
                headers | {"User-Agent": SKIP_HEADER},
                retries=_NO_RETRIES,
                redirect=False,
                timeout=seconds,
                preload_content=False,
                decode_content=False,  # a compressed answer could grow beyond the limit
            )
            try:
                return response.status, response.read(max_bytes)
            finally:
                response.close()  # a connection that was read to the end is already in the pool
        except HTTPError as error:
            cause = _cause_of(error)
            if _current.connected or not _may_be_stale(cause):
                raise RequestFailed(repr(cause)) from None


def _cause_of(error: BaseException) -> BaseException:
    """Give the error of the socket, or of `http.client`, that urllib3 has wrapped."""
    while isinstance(error, HTTPError) and error.__cause__:
        error = error.__cause__
    wrapped = (argument for argument in error.args if isinstance(argument, BaseException))
    return next(wrapped, error)


def _may_be_stale(cause: BaseException) -> bool:
    return not isinstance(cause, TimeoutError | HTTPError)


@functools.cache
def _pool_for(base: Base, process: int) -> HTTPConnectionPool:
    """A forked process must not use its parent's connections."""
    scheme, host, port = base.origin
    if scheme == "http":
        return _PlainPool(host, port, maxsize=_MAX_IDLE)
    return _TlsPool(host, port, maxsize=_MAX_IDLE, pin=base.pin)


class _PlainConnection(HTTPConnection):
    """urllib3 opens every socket through `connect`, also when it reopens a dropped connection."""

    def connect(self) -> None:
        _current.connected = True
        request_seconds, self.timeout = self.timeout, _CONNECT_SECONDS
        try:
            super().connect()
        except ssl.SSLCertVerificationError as error:
            raise CertificateNotTrusted(error.verify_message) from None
        except (OSError, UnicodeError, HTTPError) as error:
            raise ConnectFailed(str(_cause_of(error))) from None
        self.timeout = request_seconds
        self.sock.settimeout(request_seconds)


class _TlsConnection(_PlainConnection, HTTPSConnection):
    """A pin takes the place of an authority.

    urllib3's `assert_fingerprint` cannot check it: that hashes the whole certificate, which a
    server signs anew at each start.
    """

    def __init__(self, *args: Any, pin: str | None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._pin = pin

    def connect(self) -> None:
        if self._pin is None:
            self.ssl_context = ssl.create_default_context()
            super().connect()
            return
        self.ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.ssl_context.check_hostname = False
        self.cert_reqs = ssl.CERT_NONE
        try:
            super().connect()
            if self._servers_pin() != self._pin:
                raise PinMismatch
        except BaseException:
            self.close()
            raise
        self.is_verified = True

    def _servers_pin(self) -> str:
        x509 = import_extra("cryptography.x509", "web")
        shown = cast(ssl.SSLSocket, self.sock).getpeercert(binary_form=True)
        return fingerprint(x509.load_der_x509_certificate(shown).public_key())


class _PlainPool(HTTPConnectionPool):
    ConnectionCls = _PlainConnection


class _TlsPool(HTTPSConnectionPool):
    ConnectionCls = _TlsConnection
