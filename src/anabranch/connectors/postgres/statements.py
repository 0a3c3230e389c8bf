"""The SQL that applies one row to a table."""

import functools
from collections.abc import Sequence

from anabranch.base.system.postgres import quoted


@functools.lru_cache(256)
def statement_for(
    action: str, table: tuple[str, ...], names: tuple[str, ...], key: tuple[str, ...]
) -> tuple[str, list[int]]:
    """Give the statement, and for each of its parameters the index of the row's value.

    "insert" is an upsert if there is a key. "update" keeps the columns that the row lacks, and
    inserts a row that is not there. "move" is an update whose last values are the old key.
    """
    target, same_key = quoted(*table), " AND ".join(f"{quoted(name)} = %s" for name in key)
    if action == "truncate":  # TRUNCATE would shut readers out, and needs a right of its own
        return f"DELETE FROM {target}", []
    if action == "delete":
        return f"DELETE FROM {target} WHERE {same_key}", list(range(len(key)))
    own = names[: -len(key)] if action == "move" else names
    everything = list(range(len(own)))
    changed = [index for index in everything if action == "move" or own[index] not in key]
    insert = f"INSERT INTO {target} ({', '.join(map(quoted, own))}) OVERRIDING SYSTEM VALUE"
    values = ", ".join(["%s"] * len(own))
    if action == "insert" or not changed:
        return f"{insert} VALUES ({values}){_on_conflict(own, key)}", everything
    old_key = range(len(own), len(names)) if action == "move" else map(own.index, key)
    settings = ", ".join(f"{quoted(own[index])} = %s" for index in changed)
    statement = (
        f"WITH _updated AS (UPDATE {target} SET {settings} WHERE {same_key} RETURNING 1) "
        f"{insert} SELECT {values} WHERE NOT EXISTS (SELECT FROM _updated){_on_conflict(own, key)}"
    )
    return statement, [*changed, *old_key, *everything]


def _on_conflict(names: Sequence[str], key: Sequence[str]) -> str:
    if not key:
        return ""
    others = [quoted(name) for name in names if name not in key]
    action = "UPDATE SET " + ", ".join(f"{name} = excluded.{name}" for name in others)
    return f" ON CONFLICT ({', '.join(map(quoted, key))}) DO {action if others else 'NOTHING'}"
