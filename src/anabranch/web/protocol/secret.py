"""What is made from the secret: keys, and encrypted text.

Stores hold what `seal` gives, so changing a purpose or a cipher here strands them.
"""

import functools
import hmac
from typing import Any

from anabranch.base.extras import import_extra
from anabranch.base.stored import MissingCode
from anabranch.base.system.home import user_folder
from anabranch.base.system.secret import VARIABLE, secret


def derive(purpose: str, data: bytes = b"") -> bytes:
    return hmac.digest(secret().encode(), purpose.encode() + b"\0" + data, "sha256")


def seal(text: str) -> bytes:
    """Encrypt. Equal texts give equal results, so an unchanged state pickles as before."""
    return bytes(_cipher(derive("seal")).encrypt(b"." + text.encode(), None))


def unseal(sealed: bytes) -> str:
    """Under another secret the vat sleeps, as it does without its code, and nothing is lost."""
    cipher, refused = _cipher(derive("seal")), import_extra("cryptography.exceptions", "web")
    try:
        return str(cipher.decrypt(sealed, None)[1:].decode())
    except refused.InvalidTag:
        raise MissingCode(
            f"A web-key was stored under another secret. Set {VARIABLE} to that one, or put its "
            f"file back at {user_folder()}/secret."
        ) from None


@functools.cache
def _cipher(key: bytes) -> Any:
    return import_extra("cryptography.hazmat.primitives.ciphers.aead", "web").AESSIV(key)
