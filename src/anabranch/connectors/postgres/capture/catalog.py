"""Look up the tables to capture, and refuse those whose changes cannot be captured."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.base.errors import ReadError
from anabranch.base.system.postgres import quoted
from anabranch.connectors.postgres.capture.loading import type_name

_TABLE = """
    SELECT oid, oid::regclass::text, relkind, relpersistence, relreplident,
        has_table_privilege(oid, 'SELECT'), row_security_active(oid), current_user
    FROM pg_class WHERE oid = to_regclass(%s)"""
_KEY = """
    SELECT attname, format_type(atttypid, atttypmod), nullif(attcollation, 0)::regcollation::text
    FROM pg_index JOIN pg_class ON pg_class.oid = indrelid,
        unnest(indkey::int2[]) WITH ORDINALITY AS part(number, place), pg_attribute
    WHERE indrelid = %s AND attrelid = indrelid AND attnum = number AND place <= indnkeyatts
        AND indimmediate AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
    ORDER BY place"""
_UNIQUE = """
    SELECT array(SELECT attname::text FROM pg_attribute
        WHERE attrelid = indrelid AND attnum = ANY((indkey::int2[])[0:indnkeyatts - 1]))
    FROM pg_index WHERE indrelid = %s AND indisunique AND indimmediate AND indisvalid
        AND indpred IS NULL AND indexprs IS NULL ORDER BY indexrelid"""
_NUMBERS = """
    SELECT attname, attnum FROM pg_attribute
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped"""
_COLUMNS = """
    SELECT attname, atttypid, atttypmod FROM pg_attribute
    WHERE attrelid = %s AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum"""
_ODD_PARTITION = """
    SELECT relid::text FROM pg_partition_tree(%s::oid::regclass) JOIN pg_class ON oid = relid
    WHERE isleaf AND (relreplident <> %s OR relpersistence <> 'p' OR relkind <> 'r')"""
_BASE_TYPE = """
    WITH RECURSIVE chain(id, modifier, depth) AS (
        SELECT %s::oid, %s::int, 0
        UNION ALL SELECT typbasetype, greatest(modifier, typtypmod), depth + 1
        FROM chain JOIN pg_type ON oid = id WHERE typtype = 'd')
    SELECT id, modifier FROM chain ORDER BY depth DESC LIMIT 1"""
_FILLED = """
    SELECT attname FROM pg_attribute WHERE attrelid = %s AND attname = ANY(%s)
        AND (atthasdef OR atthasmissing OR attnotnull OR attidentity <> '')"""
_FIRST_USER_OID = 10_000


class KeyColumn(NamedTuple):
    name: str
    type: str
    collation: str | None


class Table(NamedTuple):
    name: str
    """As the user has spelled it."""
    oid: int
    sql: str
    """For a statement with parameters. It leaves out tables that inherit from this one."""
    is_partitioned: bool
    identity: str
    """The first letter of its replica identity."""
    key: list[KeyColumn]
    unique: tuple[tuple[str, ...], ...]

    @property
    def key_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.key)


def find_tables(connection: Any, names: Mapping[str, Sequence[str]]) -> list[Table]:
    tables = [_find_table(connection, name, parts) for name, parts in names.items()]
    if len({table.oid for table in tables}) < len(tables):
        raise ReadError(f"Two of {list(names)} are the same table.")
    return tables


def _find_table(connection: Any, name: str, parts: Sequence[str]) -> Table:
    if not (found := connection.execute(_TABLE, [quoted(*parts) % ()]).fetchone()):
        raise ReadError(
            f"There is no table {name!r}.\nNames are taken as they are spelled, capitals included."
        )
    oid, shown, kind, persistence, identity, may_read, has_policies, user = found
    if kind not in "rp" or persistence != "p":
        raise ReadError(
            f"{shown} is a view, or a foreign, temporary or unlogged table. PostgreSQL does not "
            "log its changes."
        )
    if not may_read:
        raise ReadError(f"The user may not read {shown}.\nRun: GRANT SELECT ON {shown} TO {user}")
    if has_policies:
        raise ReadError(
            f"Row-level security hides rows of {shown}, but would not hide their changes.\n"
            f"Run: ALTER ROLE {user} BYPASSRLS"
        )
    key = [KeyColumn(*row) for row in connection.execute(_KEY, [oid])]
    sql = f"{'' if kind == 'p' else 'ONLY '}{quoted(*parts)}"
    unique = tuple(tuple(names) for (names,) in connection.execute(_UNIQUE, [oid]))
    return Table(name, oid, sql, kind == "p", identity, key, unique)


def check_identity(connection: Any, table: Table) -> None:
    """Once it is published, PostgreSQL would refuse the updates of a table without an identity."""
    if table.identity == "n" or (table.identity != "f" and not table.key):
        raise ReadError(
            f"{table.name} has no primary key that PostgreSQL can use to say which row was "
            f"changed.\nAdd one, or run: ALTER TABLE {table.name} REPLICA IDENTITY FULL"
        )
    if table.is_partitioned:
        for (odd,) in connection.execute(_ODD_PARTITION, [table.oid, table.identity]):
            raise ReadError(
                f"The partition {odd} must be a logged table with the same REPLICA IDENTITY as "
                f"{table.name}. Set that with ALTER TABLE."
            )


def columns_of(connection: Any, table: Table) -> tuple[tuple[str, str], ...]:
    """Give names and types. PostgreSQL does not send generated columns."""
    return typed(connection, connection.execute(_COLUMNS, [table.oid]).fetchall())


def typed(connection: Any, columns: list[tuple[str, int, int]]) -> tuple[tuple[str, str], ...]:
    """A domain counts as its base type."""
    named = []
    for name, oid, modifier in columns:
        if oid >= _FIRST_USER_OID:
            oid, modifier = connection.execute(_BASE_TYPE, [oid, modifier]).fetchone()
        named.append((name, type_name(oid, modifier)))
    return tuple(named)


def column_numbers(connection: Any, table: Table) -> dict[str, int]:
    """A column that is dropped and added again gets a new number."""
    return dict(connection.execute(_NUMBERS, [table.oid]).fetchall())


def unseen_changes(
    connection: Any,
    table: Table,
    old: Mapping[str, str],
    new: Mapping[str, str],
    replaced: list[str],
) -> list[str]:
    """ALTER TABLE can give every row a new value, and PostgreSQL sends no change for that."""
    added = [name for name in new if name not in old]
    filled = connection.execute(_FILLED, [table.oid, added]).fetchall() if added else []
    causes = {name: "was added with a default" for (name,) in filled}
    causes |= {name: "has a new type" for name in new if old.get(name, new[name]) != new[name]}
    causes |= dict.fromkeys(replaced, "has replaced another of its name")
    texts = []
    for name, cause in causes.items():
        update = f"UPDATE {table.sql} SET {quoted(name)} = {quoted(name)}".replace("%%", "%")
        texts.append(
            f"The column {name!r} of {table.name} {cause}. PostgreSQL does not send the values "
            f"that older rows got by that. To have them sent, run: {update}"
        )
    return texts
