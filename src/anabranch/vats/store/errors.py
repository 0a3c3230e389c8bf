"""Write what operators look at: each vat's last error, and the records that they have skipped."""

import pickle

from anabranch.vats.core.records import Commit
from anabranch.vats.store.database import Cursor, seal
from anabranch.vats.store.rows import as_text

_LONGEST_SUMMARY, _LARGEST_FAILURE = 500, 1 << 16
_WRITE = """INSERT INTO errors VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (vat) DO UPDATE
    SET at = excluded.at, method = excluded.method, summary = excluded.summary,
        failed = excluded.failed, data = excluded.data
    WHERE excluded.failed >= errors.failed"""
"""An error that a caller has heard of does not hide one that ended the vat's work."""


def write_errors(sql: Cursor, commit: Commit) -> None:
    for vat, method in commit.recovered:
        sql.execute(
            "UPDATE errors SET failed = 0 WHERE vat = ? AND failed = 1 AND ? IN (method, '')",
            (vat, method),
        )
    for vat, (at, method, failed, failure) in commit.errors.items():
        summary = as_text(pickle.loads(failure).summary[:_LONGEST_SUMMARY])
        data = seal(failure if len(failure) <= _LARGEST_FAILURE else b"")
        sql.execute(_WRITE, (vat, at, method, summary, int(failed), data))
    for row in commit.skipped:
        sql.execute("INSERT INTO skipped VALUES (?, ?, ?) ON CONFLICT DO NOTHING", row)
