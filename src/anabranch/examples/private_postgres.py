"""A PostgreSQL server for the length of an example, on a socket in a temporary folder."""

import contextlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import anabranch as ab


@contextlib.contextmanager
def private_postgres() -> Iterator[str]:
    """Give its connection string. It listens on no port."""
    on_debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
    if not (pg_ctl := shutil.which("pg_ctl") or (on_debian and on_debian[-1])):
        raise ab.UsageError("This needs PostgreSQL's pg_ctl on the PATH, or --postgres URL.")
    as_user: dict[str, Any] = {} if os.geteuid() else {"user": "nobody"}  # it refuses root
    with tempfile.TemporaryDirectory() as folder:

        def control(*arguments: str) -> None:
            command = [str(pg_ctl), "--pgdata", f"{folder}/data", *arguments]
            subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL, **as_user)

        if as_user:
            shutil.chown(folder, **as_user)
        control("init", "-o", "--username=example --auth=trust --encoding=UTF8 --no-locale")
        control("start", "-l", f"{folder}/log", "-o", f"-h '' -k '{folder}' --wal_level=logical")
        try:
            yield f"host={folder} user=example dbname=postgres"
        finally:
            control("stop", "--mode=immediate")
