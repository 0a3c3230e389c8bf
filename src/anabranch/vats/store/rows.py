"""Put values into the store's columns, and take them out."""

import pickle
from typing import Any

from anabranch.vats.store.database import Cursor, seal, unseal


def replace_row(
    sql: Cursor, table: str, vat: int, key: Any, rest: Any, column: str = "number"
) -> None:
    sql.execute(f"DELETE FROM {table} WHERE vat = ? AND {column} = ?", (vat, key))
    if rest:
        sql.execute(f"INSERT INTO {table} VALUES (?, ?{', ?' * len(rest)})", (vat, key, *rest))


def dump(value: object) -> bytes:
    return seal(pickle.dumps(value, 5))


def load(blob: bytes, what: str) -> Any:
    return pickle.loads(unseal(blob, what))


def as_text(text: str) -> str:
    """An error's text may hold what a database refuses: lone surrogates, or NUL."""
    return text[:4000].encode(errors="backslashreplace").decode().replace("\0", "\\0")
