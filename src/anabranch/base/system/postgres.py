"""Connect to PostgreSQL, and turn its errors into ours, without the connection's secrets."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.base.errors import Error, UnavailableError, UsageError
from anabranch.base.extras import import_extra
from anabranch.base.text import without

TableName = str | tuple[str, str]
_DEFAULTS = {
    "application_name": "anabranch",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_PASSING = ("08", "25006", "40", "53", "55P03", "57")
"""Lost connections, a standby, deadlocks, full disks, locks and shutdowns."""
_LONGEST_NAME = 63


def library() -> Any:
    return import_extra("psycopg", "postgres")


def quoted(*parts: str) -> str:
    """Give an identifier as SQL, for a statement that is run with parameters."""
    for part in parts:
        if not isinstance(part, str) or not 0 < len(part.encode()) <= _LONGEST_NAME or "\0" in part:
            raise UsageError(f"A name in PostgreSQL has 1 to 63 bytes, and no NUL: {part!r:.80}.")
    return ".".join('"{}"'.format(part.replace('"', '""').replace("%", "%%")) for part in parts)


def table_parts(table: TableName) -> Sequence[str]:
    parts = table.split(".", 1) if isinstance(table, str) else table
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= 2:
        raise UsageError(f'A table is "name", "schema.name" or a pair, not {table!r:.60}.')
    if "://" in ".".join(map(str, parts)) or "password=" in ".".join(map(str, parts)):
        raise UsageError("The connection string comes first, and then the table.")
    quoted(*parts)
    return parts


class PostgresServer:
    def __init__(self, url: str) -> None:
        psycopg = library()
        try:
            self._options = psycopg.conninfo.conninfo_to_dict(url)
        except (psycopg.Error, TypeError, AttributeError):
            self._options = None
        options = self._options
        # An unescaped @ or / in a password leaves pieces of it in the host, port or database.
        if options is None or not _is_plausible(options):
            raise UsageError(
                "The connection string cannot be parsed, and is not shown, since it may hold a "
                "password.\nWrite postgresql://user:password@host/database, with any @, / or % in "
                "the password escaped as in a URL, and only options that libpq knows."
            )

    def __repr__(self) -> str:
        return "<PostgreSQL>"

    @property
    def address(self) -> str:
        """Its URL, with no user or password."""
        host, port, name = (self._options.get(part, "") for part in ("host", "port", "dbname"))
        return f"postgresql://{host}{f':{port}' if port else ''}/{name}"

    def connect(self, **options: Any) -> Any:
        return library().connect(**(_DEFAULTS | self._options | options))

    @contextlib.contextmanager
    def naming_errors(self, kind: type[Error], what: str) -> Iterator[None]:
        psycopg = library()
        try:
            yield
        except psycopg.Error as error:
            secrets = (self._options.get(name) for name in ("password", "sslpassword"))
            reason = without(str(error), secrets).strip()
            state = error.sqlstate or ("08" if isinstance(error, psycopg.OperationalError) else "")
            if state.startswith(_PASSING):
                reason = " ".join(reason.split())
                how = "refuses" if re.search("FATAL|read-only", reason) else "does not answer"
                raise UnavailableError(f"PostgreSQL {how}: {reason}") from None
            raise kind(f"{what}: {reason}") from None


def _is_plausible(options: dict[str, Any]) -> bool:
    port = str(options.get("port", "")).replace(",", "")
    stray = "@" in options.get("host", "").lstrip("@") + options.get("dbname", "")
    return not stray and (not port or port.isdigit()) and "://" not in options.get("dbname", "")
