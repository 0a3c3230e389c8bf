"""A real PgBouncer on loopback, in front of a test's PostgreSQL."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from data_servers import PASSWORD, Server
from servers import ROOT, fetching, free_ports, listening, unavailable


@fetching("pgbouncer")
def _program():
    """From the PATH, or else unpacked from the system's packages, since conda-forge has none.

    That needs no root, and installs nothing.
    """
    folder = ROOT / ".cache" / "pgbouncer"
    if found := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin"):
        return found, {}
    if not folder.exists():
        if not shutil.which("apt-get"):
            unavailable("this needs `pgbouncer` on the PATH, or apt-get to fetch it")
        with tempfile.TemporaryDirectory(dir=folder.parent) as work:
            for part in ("lists", "archives"):
                Path(work, part, "partial").mkdir(parents=True)
            settings = [f"Dir::State::Lists={work}/lists", f"Dir::Cache={work}"]
            settings += [f"Dir::Cache::Archives={work}/archives", "Debug::NoLocking=1"]
            apt = ["apt-get", "--yes", *(f"--option={setting}" for setting in settings)]
            download = ["install", "--download-only", "--no-install-recommends", "pgbouncer"]
            for command in (["update"], download):
                done = subprocess.run([*apt, *command], capture_output=True, text=True, check=False)
                if done.returncode:
                    unavailable(f"apt-get could not fetch PgBouncer: {done.stderr[-500:]}")
            for package in Path(work, "archives").glob("*.deb"):
                subprocess.run(["dpkg-deb", "--extract", package, f"{work}/root"], check=True)
            Path(work, "root").rename(folder)
    libraries = ":".join(map(str, folder.glob("usr/lib/*-linux-*")))
    return folder / "usr/sbin/pgbouncer", {"LD_LIBRARY_PATH": libraries}


class PgBouncer(Server):
    """`url(mode)` leads to the database `postgres` through a pool of that mode."""

    def __init__(self, postgres, **settings):
        self._postgres, self._settings = postgres, settings

    def url(self, mode):
        return f"postgresql://tester:{PASSWORD}@127.0.0.1:{self.port}/{mode}"

    def prepare(self):
        (self.port,) = free_ports(1)
        server = f"host=127.0.0.1 port={self._postgres.port} dbname=postgres"
        modes = ("session", "transaction", "statement")
        settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "md5",
            "auth_file": "users",
            **self._settings,
        }
        if not os.geteuid():
            settings["user"] = "nobody"  # it refuses to run as root
            shutil.chown(self.folder, "nobody")
        lines = ["[databases]", *(f"{mode} = {server} pool_mode={mode}" for mode in modes)]
        lines += ["[pgbouncer]", *(f"{name} = {value}" for name, value in settings.items())]
        (self.folder / "settings.ini").write_text("\n".join(lines) + "\n")
        (self.folder / "users").write_text(f'"tester" "{PASSWORD}"\n')

    def start(self):
        program, environment = _program()
        self.launch([program, "settings.ini"], env=os.environ | environment)
        self.wait_until(lambda: listening(self.port))
