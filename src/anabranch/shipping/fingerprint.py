"""Tell whether two processes run the same program."""

import contextlib
import hashlib
import sys
from pathlib import Path

from anabranch.base.usercode import calling_line
from anabranch.shipping.module_sources import users_modules


def program_fingerprint() -> str:
    """It covers the script, the user's modules, and the folder of the code that called us, since
    that may be installed like a library."""
    caller = Path(calling_line().rpartition(":")[0])
    is_in_a_package = caller.with_name("__init__.py").exists()
    files = {caller, *(caller.parent.rglob("*.py") if is_in_a_package else ())}
    files.update(map(Path, users_modules(with_neighbours=False).values()))
    files.add(Path(getattr(sys.modules["__main__"], "__file__", None) or caller))
    digests = set()
    for file in files:
        with contextlib.suppress(OSError):
            digests.add(hashlib.sha256(file.read_bytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()
