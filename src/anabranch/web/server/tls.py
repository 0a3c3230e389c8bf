"""A server's own certificate. Its key comes from the secret and the store, so that the fingerprint
in its web-keys outlasts restarts and moves, with nothing more to keep."""

import datetime
import os
import ssl
import tempfile

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from anabranch.base.errors import UsageError
from anabranch.web.protocol.addresses import fingerprint
from anabranch.web.protocol.secret import derive

Path = str | os.PathLike[str]


def own_context(identity: bytes) -> tuple[ssl.SSLContext, str]:
    """Give a context with the server's own certificate, and the fingerprint of its key."""
    private_value = int.from_bytes(derive("tls", identity)) // 2 + 1
    key = ec.derive_private_key(private_value, ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "anabranch")])
    since, until = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until)
    pem, password = serialization.Encoding.PEM, os.urandom(32).hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile() as file:  # ssl reads only files
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
        file.write(draft.sign(key, hashes.SHA256()).public_bytes(pem))
        file.flush()
        return users_context(file.name, None, password), fingerprint(key.public_key())


def users_context(
    certificate: Path, private_key: Path | None, password: bytes = b""
) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, private_key, password)
    except OSError as error:
        raise UsageError(
            f"{certificate} and its private key cannot be used: {error}.\nBoth must be PEM files "
            "that belong together, and the key must have no password."
        ) from None
    return context
