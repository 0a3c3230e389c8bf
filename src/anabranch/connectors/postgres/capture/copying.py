"""Copy the rows of tables in the order of their keys, so that a copy can be taken up again."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any, cast

from anabranch.base.errors import UnavailableError
from anabranch.base.system.postgres import PostgresServer, library, quoted
from anabranch.connectors.postgres.capture import catalog
from anabranch.connectors.postgres.capture.catalog import KeyColumn, Table
from anabranch.connectors.postgres.capture.decoding import Encoded, Relation, decoded, decoder_for
from anabranch.connectors.postgres.capture.loading import SETTINGS
from anabranch.connectors.postgres.capture.slot import replication_connection
from anabranch.connectors.postgres.capture.stream import CopyOut

TextKey = tuple[str, ...]
"""A row's key, in PostgreSQL's text."""
_REWRITTEN = """
    SELECT 1 FROM pg_class
    WHERE (oid = %(id)s OR oid IN (SELECT relid FROM pg_partition_tree(%(id)s::oid::regclass)))
        AND nullif(relfilenode, 0) IS DISTINCT FROM pg_relation_filenode(oid)"""


class CopySnapshot:
    """With `at_wal`, it has exactly the transactions that were committed before `lsn`."""

    def __init__(
        self, server: PostgresServer, names: Mapping[str, Sequence[str]], *, at_wal: bool
    ) -> None:
        self.connection = server.connect(autocommit=True, prepare_threshold=None)
        try:
            self._begin(server, names, at_wal)
        except BaseException:
            self.close()
            raise

    def _begin(
        self, server: PostgresServer, names: Mapping[str, Sequence[str]], at_wal: bool
    ) -> None:
        catalog.find_tables(self.connection, names)  # for its clearer errors
        self.lsn, statements = 0, [f"SET LOCAL {setting}" for setting in SETTINGS]
        listed = ", ".join(quoted(*parts) for parts in names.values()).replace("%%", "%")
        statements.append(f"LOCK TABLE {listed} IN ACCESS SHARE MODE")
        with contextlib.ExitStack() as stack:
            if at_wal:  # only a new slot gives a snapshot with its place. This one ends here.
                exporter = stack.enter_context(contextlib.closing(replication_connection(server)))
                slot = f"anabranch_copy_{os.urandom(8).hex()}"
                create = (
                    f"CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT"
                )
                _, place, name, _ = exporter.execute(create).fetchone()
                high, low = place.split("/")
                self.lsn = int(high, 16) << 32 | int(low, 16)
                statements.insert(0, f"SET TRANSACTION SNAPSHOT {library().sql.quote(name)}")
            server.begin(self.connection, "REPEATABLE READ, READ ONLY", *statements)
        self.tables = {table.name: table for table in catalog.find_tables(self.connection, names)}
        for table in self.tables.values():
            if self.connection.execute(_REWRITTEN, {"id": table.oid}).fetchone():
                raise UnavailableError(f"{table.name} was rewritten just as it was to be copied.")

    def copy(self, table: Table, after: TextKey | None) -> tuple[Relation, CopyOut]:
        """Begin to copy the rows whose keys come after that one."""
        columns = catalog.columns_of(self.connection, table)
        query = f"SELECT {', '.join(quoted(name) for name, _ in columns)} FROM {table.sql}"
        key = ", ".join(map(quoted, table.key_names))
        if after is not None:
            query += f" WHERE ({key}) > ({', '.join(_as_key('%s', own) for own in table.key)})"
        query += f" ORDER BY {key}" if key else ""
        command = (
            library()
            .ClientCursor(self.connection)
            .mogrify(f"COPY ({query}) TO STDOUT", after or ())
        )
        relation = Relation(table.name, columns, table.key_names, table.unique, is_copied=True)
        return relation, CopyOut(self.connection, command)

    def of_copied_rows(
        self, changes: list[Encoded], table: Table, last: TextKey
    ) -> list[Encoded] | None:
        """Keep, of this table's changes, those to the rows up to the key `last`.

        An update that moves a row past that key becomes a delete, and one that moves a row before
        it an insert. Give None if that cannot be done.
        """
        keys: dict[int, tuple[Any, Any]] = {}
        for index, (relation, data) in enumerate(changes):
            if relation is not None and relation.name == table.name:
                if relation.key != table.key_names:
                    return None
                change = decoder_for(relation, True).change(cast(bytes, data))
                old = change.before and tuple(map(change.before.get, relation.key))
                keys[index] = old or change.key, change.key
        distinct = list({key for pair in keys.values() for key in pair})
        is_copied = dict(zip(distinct, self._are_copied(table, distinct, last), strict=True))
        kept: list[Encoded] = []
        for index, record in enumerate(changes):
            was_in, is_in = map(is_copied.get, keys[index]) if index in keys else (True, True)
            if was_in and is_in:
                kept.append(record)
            elif was_in or is_in:
                (change,), decoder = decoded([record]), decoder_for(record[0])
                if is_in and len(change.after or ()) < len(decoder.table.columns):
                    return None
                insert = decoder.make("insert", None, change.after)
                kept.append(
                    (None, insert if is_in else decoder.make("delete", change.before, None))
                )
        return kept

    def _are_copied(self, table: Table, keys: list[TextKey], last: TextKey) -> list[bool]:
        """Only the server knows how keys are ordered."""
        names = [f"part{index}" for index in range(len(last))]
        own = ", ".join(map(_as_key, names, table.key))
        bound = ", ".join(_as_key("%s", column) for column in table.key)
        query = (
            f"SELECT ({own}) <= ({bound}) FROM unnest({', '.join(['%s::text[]'] * len(last))}) "
            f"WITH ORDINALITY AS keys({', '.join(names)}, place) ORDER BY place"
        )
        values = [*last, *map(list, zip(*keys, strict=True))]
        return [answer for (answer,) in self.connection.execute(query, values)] if keys else []

    def close(self) -> None:
        self.connection.close()


def _as_key(text: str, column: KeyColumn) -> str:
    collation = f" COLLATE {column.collation}" if column.collation else ""
    return f"{text}::" + f"{column.type}{collation}".replace("%", "%%")
