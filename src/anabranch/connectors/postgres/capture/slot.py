"""A job's replication slot and its publication. Both are named after the source's token."""

from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import ReadError, UnavailableError
from anabranch.base.system.postgres import PostgresServer, library, quoted
from anabranch.connectors.postgres.capture import catalog
from anabranch.connectors.postgres.capture.catalog import Table

_OLDEST_SERVER = 130000
_SLOT = """
    SELECT confirmed_flush_lsn - '0/0', wal_status, active_pid FROM pg_replication_slots
    WHERE slot_name = %s AND database = current_database()"""
_PUBLICATION = """
    SELECT pubinsert AND pubupdate AND pubdelete AND pubtruncate, pubviaroot
    FROM pg_publication WHERE pubname = %s"""
_PUBLISHED = """
    SELECT format('%%I.%%I', schemaname, tablename)::regclass::oid, to_jsonb(own)
    FROM pg_publication_tables AS own WHERE pubname = %s"""
_START_AFRESH = (
    "Give the source a new name. It then starts with the rows that exist, so give a sink that "
    "keeps a copy a new name and an empty table too."
)


def slot_name(token: str) -> str:
    return f"anabranch_{token}"


def replication_connection(server: PostgresServer) -> Any:
    return server.connect(autocommit=True, prepare_threshold=None, replication="database")


def check_server(server: PostgresServer, connection: Any) -> None:
    if connection.info.server_version < _OLDEST_SERVER:
        raise ReadError("Change capture needs PostgreSQL 13 or newer.")
    level, is_standby, may_replicate, user = connection.execute(
        "SELECT current_setting('wal_level'), pg_is_in_recovery(), rolreplication OR rolsuper, "
        "quote_ident(rolname) FROM pg_roles WHERE rolname = current_user"
    ).fetchone()
    if is_standby:
        raise UnavailableError("PostgreSQL is a standby, and change capture needs the primary.")
    if level != "logical":
        raise ReadError(
            f"Change capture needs wal_level = logical, and the server has {level}.\nRun ALTER "
            "SYSTEM SET wal_level = logical, and restart the server."
        )
    if not may_replicate:
        try:
            replication_connection(server).close()  # a hosted server has a role of its own for it
        except library().OperationalError as error:
            raise ReadError(
                f"The user may not read PostgreSQL's log: {server.reason_of(error)}\n"
                f"Run: ALTER ROLE {user} REPLICATION"
            ) from None


class Slot:
    """`publication` is the user's own. Without one, the slot has a publication of its name."""

    def __init__(self, connection: Any, token: str, publication: str | None) -> None:
        self._connection, self.name = connection, slot_name(token)
        self.publication, self._is_ours = publication or self.name, publication is None

    def published(self, tables: list[Table]) -> set[int]:
        """Give the oids in the publication. Raise if it would send only some of their changes."""
        found = self._connection.execute(_PUBLICATION, [self.publication]).fetchone()
        details = dict(self._connection.execute(_PUBLISHED, [self.publication]).fetchall())
        for table in () if self._is_ours else tables:
            if problem := self._problem(table, found, details.get(table.oid)):
                raise ReadError(
                    f"The publication {self.publication!r} {problem}.\nHave it made like this: "
                    + self._creation(tables).replace("%%", "%")
                )
        return set(details)

    def _problem(self, table: Table, found: Any, details: dict[str, Any] | None) -> str | None:
        if found is None:
            return "does not exist"
        if not found[0]:
            return "does not publish all of insert, update, delete and truncate"
        if table.is_partitioned and not found[1]:
            return "lacks publish_via_partition_root"
        if details is None:
            return f"does not have the table {table.name}"
        names = {name for name, _ in catalog.columns_of(self._connection, table)}
        if details.get("rowfilter") or not names <= set(details.get("attnames", names)):
            return f"leaves out rows or columns of {table.name}"
        return None

    def publish(self, tables: list[Table], *, is_new: bool) -> None:
        """Give our own publication exactly these tables. It must be older than the slot."""
        if not self._is_ours or self.published(tables) == {table.oid for table in tables}:
            return
        exists = self._connection.execute(_PUBLICATION, [self.publication]).fetchone()
        if not (exists or is_new):
            raise ReadError(
                f"The publication {self.publication} has been dropped, so changes may be lost.\n"
                + _START_AFRESH
            )
        for table in tables:
            catalog.check_identity(self._connection, table)
        listed = ", ".join(table.sql for table in tables)
        altering = f"ALTER PUBLICATION {quoted(self.publication)} SET TABLE {listed}"
        try:
            self._connection.execute(altering if exists else self._creation(tables), ())
        except library().errors.InsufficientPrivilege as error:
            wanted = self._creation(tables).replace(quoted(self.publication), "my_changes")
            raise ReadError(
                f"The user may not publish these tables: {error}.\nHave their owner run "
                f'{wanted.replace("%%", "%")}, and pass publication="my_changes".'
            ) from None

    def _creation(self, tables: list[Table]) -> str:
        listed = ", ".join(table.sql for table in tables)
        return (
            f"CREATE PUBLICATION {quoted(self.publication)} FOR TABLE {listed} "
            "WITH (publish_via_partition_root = true)"
        )

    def create(self) -> int:
        """Give its place in the WAL. It waits for the transactions that are writing."""
        self._take_over()
        if self._state() is None:
            create = "SELECT pg_create_logical_replication_slot(%s, 'pgoutput')"
            self._connection.execute(create, [self.name])
        return int(self._state()[0])

    def check(self, lsn: int) -> None:
        """Raise unless the slot can still send all that comes after this place."""
        self._take_over()
        state = self._state()
        if state is None or state[1] == "lost":
            why = "max_slot_wal_keep_size was exceeded" if state else "dropped, or a failover"
            raise ReadError(
                f"The replication slot {self.name} is lost ({why}), and with it the changes that "
                f"this job has yet to read.\n{_START_AFRESH}"
            )
        if state[0] > lsn:
            raise ReadError(
                f"The replication slot {self.name} is further on than this job. The store is an "
                "older copy, or something else has read from the slot.\nPut back the newer store. "
                f"Otherwise: {_START_AFRESH}"
            )
        if self.end_of_wal() < lsn:
            raise ReadError(
                "PostgreSQL has lost commits that this job has read, as after a restore.\n"
                + _START_AFRESH
            )

    def end_of_wal(self) -> int:
        query = "SELECT pg_current_wal_flush_lsn() - '0/0'"
        return int(self._connection.execute(query).fetchone()[0])

    def lag(self) -> int | None:
        state = self._state()
        return None if state is None or state[0] is None else self.end_of_wal() - int(state[0])

    def drop(self) -> None:
        self._take_over()
        if self._state() is not None:
            self._connection.execute("SELECT pg_drop_replication_slot(%s)", [self.name])
        if self._connection.execute(_PUBLICATION, [self.name]).fetchone():
            self._connection.execute(f"DROP PUBLICATION {quoted(self.name)}", ())

    def _state(self) -> Any:
        return self._connection.execute(_SLOT, [self.name]).fetchone()

    def _take_over(self) -> None:
        """The server may not have noticed yet that the slot's last reader is gone."""
        for _ in retrying.LOCK.attempts(5):
            if (state := self._state()) is None or state[2] is None:
                return
            self._connection.execute("SELECT pg_terminate_backend(%s)", [state[2]])
        raise UnavailableError(f"The replication slot {self.name} is in use by process {state[2]}.")
