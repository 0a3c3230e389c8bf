"""Make a certificate for a server whose clients know it by a digest. It needs `cryptography`."""

import datetime
import os
import ssl
import tempfile
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


class Certificate(NamedTuple):
    der: bytes
    public_key: ec.EllipticCurvePublicKey


def self_signed(private_value: int) -> tuple[ssl.SSLContext, Certificate]:
    key = ec.derive_private_key(private_value, ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "anabranch")])
    since, until = datetime.datetime(2000, 1, 1), datetime.datetime(9999, 12, 31)
    draft = x509.CertificateBuilder(name, name, key.public_key(), 1, since, until)
    signed, context = draft.sign(key, hashes.SHA256()), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    pem, password = serialization.Encoding.PEM, os.urandom(32).hex().encode()
    encryption = serialization.BestAvailableEncryption(password)
    with tempfile.NamedTemporaryFile() as file:  # ssl reads only files
        file.write(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, encryption))
        file.write(signed.public_bytes(pem))
        file.flush()
        context.load_cert_chain(file.name, None, password)
    return context, Certificate(signed.public_bytes(serialization.Encoding.DER), key.public_key())
