"""The pages of large containers, and the segments that say whose they are.

A container or a vat that goes may leave GBs of pages. Its commit only gives the segments the vat
0. Any host then deletes them, a few at a time.
"""

from collections.abc import Sequence

from anabranch.base.errors import DamagedStoreError
from anabranch.vats.core.records import Commit
from anabranch.vats.store.database import Cursor, Database, seal, unseal

_QUERIES = {
    count: f"SELECT number, data FROM pages WHERE number IN ({', '.join('?' * count)})"
    for count in (1, 16, 256)
}
"""By the number of pages asked for. There are few sizes, so that the statements stay prepared."""
_DELETED_AT_ONCE = 4000


def read_pages(database: Database, numbers: Sequence[int]) -> dict[int, bytes]:
    found = {}
    for start in range(0, len(numbers), max(_QUERIES)):
        part = numbers[start : start + max(_QUERIES)]
        count = next(count for count in _QUERIES if count >= len(part))
        for number, data in database.query(
            _QUERIES[count], *part, *[part[0]] * (count - len(part))
        ):
            found[number] = unseal(data, "a page of its state")
    if len(found) < len(numbers):
        raise DamagedStoreError(
            "The store is damaged: a page of its state is missing. Restore a backup."
        )
    return found


def write_pages(sql: Cursor, commit: Commit) -> None:
    if commit.pages:
        pages = commit.pages
        sql.executemany("INSERT INTO pages VALUES (?, ?)", zip(pages, map(seal, pages.values())))  # noqa: B905
        sql.executemany("INSERT INTO segments VALUES (?, ?, ?, ?)", commit.segments)
    if commit.merged:
        _delete(sql, commit.merged)
    for row in commit.dropped_tables:
        sql.execute("UPDATE segments SET vat = 0 WHERE vat = ? AND container = ?", row)
    if commit.destroyed:
        sql.executemany("UPDATE segments SET vat = 0 WHERE vat = ?", zip(commit.destroyed))


def delete_unowned_pages(database: Database) -> bool:
    """Delete some of them. Say if there were any."""
    segments, room = [], _DELETED_AT_ONCE
    for first, last in database.query("SELECT first, last FROM segments WHERE vat = 0 LIMIT 500"):
        if room > 0:
            segments.append((first, last))
            room -= last + 1 - first
    if segments:
        with database.transaction() as sql:
            _delete(sql, sorted(segments))  # in order, or two hosts could deadlock
    return bool(segments)


def _delete(sql: Cursor, segments: list[tuple[int, int]]) -> None:
    for first, last in segments:
        sql.execute("DELETE FROM segments WHERE first = ?", (first,))
        sql.execute("DELETE FROM pages WHERE number BETWEEN ? AND ?", (first, last))
