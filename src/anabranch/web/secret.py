"""The secret that is kept outside the store, and what is made from it.

Stores hold what `seal` gives, so changing a purpose or a cipher here strands them.
"""

import contextlib
import functools
import hmac
import os
import secrets
import tempfile
from pathlib import Path
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.extras import import_extra
from anabranch.base.home import user_folder
from anabranch.vats.core.names import MissingCode

VARIABLE, _SHORTEST = "ANABRANCH_SECRET", 32


def secret() -> str:
    return _checked(os.environ.get(VARIABLE) or _from_file(user_folder()))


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


def _checked(text: str) -> str:
    if len(text) < _SHORTEST:
        raise UsageError(
            f"{VARIABLE}, or the file {user_folder()}/secret, must have at least {_SHORTEST} "
            "random characters. Make them with `openssl rand -hex 32`."
        )
    return text


@functools.cache
def _from_file(folder: str) -> str:
    path = Path(folder, "secret")
    try:
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=folder) as draft:
                print(secrets.token_hex(32), file=draft, flush=True)
                os.fsync(draft.fileno())
                with contextlib.suppress(FileExistsError):  # another process was first
                    os.link(draft.name, path)
            os.fsync(descriptor := os.open(folder, os.O_RDONLY))
            os.close(descriptor)
        return path.read_text().strip()
    except OSError as error:
        raise UsageError(f"{path} cannot hold the secret: {error}. Set {VARIABLE}.") from None
