"""A real PgBouncer on loopback, in front of a test's PostgreSQL."""

import os
import shutil

from data_servers import PASSWORD, Server
from servers import debian_program, free_ports, listening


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
        self.launch([debian_program("pgbouncer"), "settings.ini"])
        self.wait_until(lambda: listening(self.port))
