"""A server's own certificate. Its key comes from the secret and the store, so that the fingerprint
in its web-keys outlasts restarts and moves, with nothing more to keep."""

import os
import ssl

from anabranch.base.errors import UsageError
from anabranch.base.system.certificates import self_signed
from anabranch.web.protocol.addresses import fingerprint
from anabranch.web.protocol.secret import derive

Path = str | os.PathLike[str]


def own_context(identity: bytes) -> tuple[ssl.SSLContext, str]:
    """Give a context with the server's own certificate, and the fingerprint of its key."""
    private_value = int.from_bytes(derive("tls", identity)) // 2 + 1
    context, certificate = self_signed(private_value)
    return context, fingerprint(certificate.public_key)


def users_context(certificate: Path, private_key: Path | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, private_key, b"")
    except OSError as error:
        raise UsageError(
            f"{certificate} and its private key cannot be used: {error}.\nBoth must be PEM files "
            "that belong together, and the key must have no password."
        ) from None
    return context
