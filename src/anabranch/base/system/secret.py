"""The user's secret, which is kept outside every store."""

import contextlib
import functools
import os
import secrets
import tempfile
from pathlib import Path

from anabranch.base.errors import UsageError
from anabranch.base.system import disks
from anabranch.base.system.home import user_folder
from anabranch.base.system.locations import Location

VARIABLE, _SHORTEST = "ANABRANCH_SECRET", 32


def secret() -> str:
    return _checked(os.environ.get(VARIABLE) or _from_file(user_folder()))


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
                disks.sync(draft.fileno())
                with contextlib.suppress(FileExistsError):  # another process was first
                    os.link(draft.name, path)
            Location(os.path.abspath(folder)).sync()
        return path.read_text().strip()
    except OSError as error:
        raise UsageError(f"{path} cannot hold the secret: {error}. Set {VARIABLE}.") from None
