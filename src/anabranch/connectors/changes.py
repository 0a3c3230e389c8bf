"""A change to a row of a table, and what it asks of a sink that has a key."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from anabranch.base.errors import BadRecordError
from anabranch.connectors.rows import named_row

T = TypeVar("T")
Op = Literal["insert", "update", "delete", "truncate"]


@dataclass(slots=True)
class Change(Generic[T]):
    """An insert, update or delete of one row, or the emptying of a table."""

    op: Op
    table: str
    key: tuple[Any, ...] | None
    """The values of the row's key. For an update, they are the new ones."""
    before: T | dict[str, Any] | None
    """The old row, or only its key as a dict. None if an update has left the key as it was and
    the database does not send old rows."""
    after: T | None
    """The new row. An update may leave out fields that it has not changed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Change, (self.op, self.table, self.key, self.before, self.after)


class TableName(str):
    """A change's `table` that also knows its columns, so that a copy can get their types."""

    columns: dict[str, str]
    """Each one's type in PostgreSQL's words: "int4", "numeric(12,2)" or "text[]"."""
    key: tuple[str, ...]
    unique: tuple[tuple[str, ...], ...]
    """The sets of columns that no two rows share, even in the middle of a statement."""


class ExactText(str):
    """The database's own text for a value that Python would change, such as the date infinity."""

    __slots__ = ()


class Step(NamedTuple):
    """What a sink with a key must do for one record."""

    op: Op
    """"insert" is an upsert of a whole row. "update" keeps the fields that `row` lacks."""
    row: Mapping[str, Any]
    old_key: tuple[Any, ...] | None = None
    """For a delete, and for an update that changes the key."""


def step_for(change: Change[Any], key: Sequence[str], columns: Sequence[str] | None) -> Step:
    if change.op == "truncate":
        return Step("truncate", {})
    if change.op not in ("insert", "update", "delete"):
        raise BadRecordError(
            f"The op of {change!r:.200} is not insert, update, delete or truncate."
        )
    before = {} if change.before is None else named_row(change.before, columns)
    has_old_key = all(name in before for name in key)
    if change.op == "delete":
        if not has_old_key:
            raise _old_key_unknown(change, key)
        return Step("delete", {}, tuple(before[name] for name in key))
    after = named_row(change.after, columns)
    if change.op == "insert":
        return Step("insert", after)
    if not has_old_key:
        if _may_have_changed(change.table, key):
            raise _old_key_unknown(change, key)
        return Step("update", after)
    has_moved = any(before[name] != after.get(name) for name in key)
    if has_moved and _may_be_shared(change.table, key):
        raise BadRecordError(
            f"{change!r:.200} changes {list(key)}, which two rows of {change.table} may share for "
            "a moment, as in SET n = n + 1. The copy would lose one of them.\nUse a key that has a "
            "unique index in the source table, and is not DEFERRABLE."
        )
    return Step("update", after, tuple(before[name] for name in key) if has_moved else None)


def _may_have_changed(table: str, key: Sequence[str]) -> bool:
    """The database sends the old values only of its own key."""
    return isinstance(table, TableName) and any(
        name in table.columns and name not in table.key for name in key
    )


def _may_be_shared(table: str, key: Sequence[str]) -> bool:
    if not isinstance(table, TableName) or not table.columns.keys() >= set(key):
        return False
    return not any(set(columns) <= set(key) for columns in table.unique)


def _old_key_unknown(change: Change[Any], key: Sequence[str]) -> BadRecordError:
    return BadRecordError(
        f"{change!r:.200} does not say what {list(key)} was before, so its row cannot be found.\n"
        f"Use the source table's own key, or run ALTER TABLE {change.table} REPLICA IDENTITY FULL."
    )
