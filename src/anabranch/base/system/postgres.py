"""Connect to PostgreSQL, and turn its errors into ours, without the connection's secrets."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

from anabranch.base.errors import Error, UnavailableError, UsageError
from anabranch.base.extras import import_extra
from anabranch.base.text import without

TableArgument = str | tuple[str, str]
_DEFAULTS = {
    "application_name": "anabranch",
    "client_encoding": "UTF8",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "tcp_user_timeout": 30_000,
}
_TRANSIENT_STATES = ("08", "25006", "25P03", "25P04", "40", "53", "55P03", "57")
"""Lost connections, a standby, timeouts, deadlocks, full disks, locks and shutdowns."""
_TIMEOUTS = {
    "statement_timeout": 0,
    "idle_in_transaction_session_timeout": 90600,
    "idle_session_timeout": 140000,
    "transaction_timeout": 170000,
}
"""Each with the first version of the server that has it."""
_DURABLE = (
    "SELECT set_config('synchronous_commit', 'on', {}) "
    "WHERE current_setting('synchronous_commit') = 'off'"
)
_LONGEST_NAME = 63


def library() -> Any:
    return import_extra("psycopg", "postgres")


def quoted(*parts: str) -> str:
    """Give an identifier as SQL, for a statement that is run with parameters."""
    for part in parts:
        if not isinstance(part, str) or not 0 < len(part.encode()) <= _LONGEST_NAME or "\0" in part:
            raise UsageError(f"A name in PostgreSQL has 1 to 63 bytes, and no NUL: {part!r:.80}.")
    return ".".join('"{}"'.format(part.replace('"', '""').replace("%", "%%")) for part in parts)


def table_parts(table: TableArgument) -> Sequence[str]:
    parts = table.split(".", 1) if isinstance(table, str) else table
    if not isinstance(parts, list | tuple) or not 1 <= len(parts) <= 2:
        raise UsageError(f'A table is "name", "schema.name" or a pair, not {table!r:.60}.')
    if "://" in ".".join(map(str, parts)) or "password=" in ".".join(map(str, parts)):
        raise UsageError("The connection string comes first, and then the table.")
    quoted(*parts)
    return parts


def timeouts(connection: Any) -> list[str]:
    """Name the settings by which the server ends a statement or a session that takes long."""
    return [name for name, since in _TIMEOUTS.items() if connection.info.server_version >= since]


def durable_commits(*, local: bool) -> str:
    """Give SQL after which a commit is on disk before it is acknowledged."""
    return _DURABLE.format(local)


def backend_of(connection: Any) -> int:
    return int(connection.execute("SELECT pg_backend_pid()", prepare=False).fetchone()[0])


def is_pooled(connection: Any) -> bool:
    """A pooler such as PgBouncer greets its client with a process id of its own making."""
    return bool(backend_of(connection) != connection.info.backend_pid)


def is_transient(error: Any) -> bool:
    """Is this error of psycopg's transient, so that a retry may succeed?"""
    state = error.sqlstate or ("08" if isinstance(error, library().OperationalError) else "")
    return state.startswith(_TRANSIENT_STATES)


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

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PostgresServer) and self._options == other._options

    def __hash__(self) -> int:
        return hash(self.address)

    @property
    def address(self) -> str:
        """Its URL, with no user or password."""
        host, port, name = (self._options.get(part, "") for part in ("host", "port", "dbname"))
        return f"postgresql://{host}{f':{port}' if port else ''}/{name}"

    def connect(self, **options: Any) -> Any:
        return library().connect(**(_DEFAULTS | self._options | options))

    def begin(self, connection: Any, mode: str, *statements: str) -> None:
        """Begin a transaction on a connection in autocommit, and run the statements in it.

        A job takes as long as its steps do, so the server's timeouts are lifted, except for those
        in the connection's own `options`. Only the transaction is changed, since behind a pooler
        the session is shared with others.
        """
        own = connection.info.options.replace("-", "_")
        lifted = [f"SET LOCAL {name} = 0" for name in timeouts(connection) if name not in own]
        script = [f"BEGIN ISOLATION LEVEL {mode}", *lifted, *statements]
        connection.execute("; ".join(script), prepare=False)

    def reason_of(self, error: Exception) -> str:
        secrets = (self._options.get(name) for name in ("password", "sslpassword"))
        return without(str(error), secrets).strip()

    @contextlib.contextmanager
    def naming_errors(self, kind: type[Error], what: str) -> Iterator[None]:
        psycopg = library()
        try:
            yield
        except psycopg.Error as error:
            reason = self.reason_of(error)
            if "statement pooling" in reason:
                reason += ".\nSet PgBouncer's pool_mode to session or transaction."
            elif is_transient(error):
                reason = " ".join(reason.split())
                how = "refuses" if re.search("FATAL|read-only", reason) else "does not answer"
                raise UnavailableError(f"PostgreSQL {how}: {reason}") from None
            raise kind(f"{what}: {reason}") from None


def _is_plausible(options: dict[str, Any]) -> bool:
    port = str(options.get("port", "")).replace(",", "")
    stray = "@" in options.get("host", "").lstrip("@") + options.get("dbname", "")
    return not stray and (not port or port.isdigit()) and "://" not in options.get("dbname", "")
