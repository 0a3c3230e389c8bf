"""POST to a web-key. The key is sent only once the server has proved who it is.

No proxy is used, and no redirect followed.
"""

import json

from anabranch.base.errors import UnavailableError
from anabranch.web.protocol.addresses import Base, parse_webkey
from anabranch.web.protocol.wire import MAX_ANSWER, Refusal


class WrongServerError(UnavailableError):
    """The server is not the one that the web-key names."""


def post(
    webkey: str, path: str, body: str, seconds: float, headers: dict[str, str] | None = None
) -> str:
    """Give the answer's text. Raises the server's `Refusal`, or `UnavailableError`.

    The request may be made twice.
    """
    from anabranch.web.protocol import connections

    base, key = parse_webkey(webkey)
    all_headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    all_headers.update(headers or {})
    try:
        status, data = connections.post(
            base, path, body.encode(), all_headers, seconds, 2 * MAX_ANSWER
        )
    except connections.ConnectFailed as reason:
        raise UnavailableError(f"{base} cannot be reached: {reason}.") from None
    except connections.RequestFailed as reason:
        raise UnavailableError(f"{base} did not answer: {reason}.") from None
    except connections.CertificateNotTrusted as reason:
        raise WrongServerError(
            f"The certificate of {base} is not trusted: {reason}. For an authority of your own, "
            "set SSL_CERT_FILE."
        ) from None
    except connections.PinMismatch:
        raise WrongServerError(
            f"The server at {base} does not have the fingerprint in the web-key, so nothing was "
            "sent. It is another server, or has lost its secret."
        ) from None
    return _text_of(base, status, data)


def _text_of(base: Base, status: int, data: bytes) -> str:
    try:
        if status == 200:
            return data.decode()
        error = json.loads(data)["error"]
        raise Refusal(status, str(error["type"]), str(error["message"]))
    except (ValueError, LookupError, TypeError):
        raise UnavailableError(f"{base} answered {status}, and not as anabranch does.") from None
