"""POST to a web-key. The key is sent only once the server has proved who it is.

No proxy is used, and no redirect followed.
"""

import base64
import collections
import functools
import hashlib
import http.client
import json
import os
import ssl
from typing import Any

from anabranch.base.errors import UnavailableError
from anabranch.base.extras import import_extra
from anabranch.web.protocol.addresses import Base, parse_webkey
from anabranch.web.protocol.wire import MAX_ANSWER, Refusal

_Connection = http.client.HTTPConnection
_idle: dict[Base, collections.deque[_Connection]] = {}
os.register_at_fork(after_in_child=_idle.clear)


class WrongServerError(UnavailableError):
    """The server is not the one that the web-key names."""


def post(
    webkey: str, path: str, body: str, seconds: float, headers: dict[str, str] | None = None
) -> str:
    """Give the answer's text. Raises the server's `Refusal`, or `UnavailableError`.

    The request may be made twice.
    """
    base, key = parse_webkey(webkey)
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"} | (
        headers or {}
    )
    idle = _idle.setdefault(base, collections.deque(maxlen=8))
    while True:
        try:
            connection, reused = idle.pop(), True
        except IndexError:
            connection, reused = _connect(base), False
        try:
            connection.sock.settimeout(seconds)
            connection.request("POST", base.path + path, body.encode(), headers)
            response = connection.getresponse()
            data = response.read(2 * MAX_ANSWER)
            break
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if not reused or isinstance(error, TimeoutError):
                raise UnavailableError(f"{base} did not answer: {error!r}.") from None
    if response.isclosed() and connection.sock:
        idle.append(connection)
    else:
        connection.close()
    return _text_of(base, response.status, data)


def fingerprint(public_key: Any) -> str:
    """In the form of curl's --pinnedpubkey."""
    forms = import_extra("cryptography.hazmat.primitives.serialization", "web")
    data = public_key.public_bytes(forms.Encoding.DER, forms.PublicFormat.SubjectPublicKeyInfo)
    return "sha256//" + base64.b64encode(hashlib.sha256(data).digest()).decode()


def _text_of(base: Base, status: int, data: bytes) -> str:
    try:
        if status == 200:
            return data.decode()
        error = json.loads(data)["error"]
        raise Refusal(status, str(error["type"]), str(error["message"]))
    except (ValueError, LookupError, TypeError):
        raise UnavailableError(f"{base} answered {status}, and not as anabranch does.") from None


def _connect(base: Base) -> _Connection:
    scheme, host, port = base.origin
    connection = _Connection(host, port, timeout=10)
    if scheme == "https":
        context = _pinned() if base.pin else ssl.create_default_context()
        connection = http.client.HTTPSConnection(host, port, timeout=10, context=context)
    try:
        connection.connect()
    except ssl.SSLCertVerificationError as error:
        raise WrongServerError(
            f"The certificate of {base} is not trusted: {error.verify_message}. For an authority "
            "of your own, set SSL_CERT_FILE."
        ) from None
    except (OSError, UnicodeError) as error:
        raise UnavailableError(f"{base} cannot be reached: {error}.") from None
    connection.auto_open = 0  # a new socket would not have been checked
    if base.pin:
        x509 = import_extra("cryptography.x509", "web")
        shown = x509.load_der_x509_certificate(connection.sock.getpeercert(True))  # type: ignore[union-attr]
        if fingerprint(shown.public_key()) != base.pin:
            connection.close()
            raise WrongServerError(
                f"The server at {base} does not have the fingerprint in the web-key, so nothing "
                "was sent. It is another server, or has lost its secret."
            )
    return connection


@functools.cache
def _pinned() -> ssl.SSLContext:
    """The fingerprint takes the place of an authority."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
