"""A recording: a store at one commit, and the files that its program had at that moment.

It is kept as two files. NAME.sql is a dump of the store, and NAME.json has the other files.
"""

import contextlib
import dataclasses
import functools
import json
import sqlite3
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released"
_PRAGMAS = ("application_id", "user_version")


@functools.cache
def _shared(value):
    """Thousands of commits have most of their rows and files in common."""
    return value


@dataclasses.dataclass(eq=False)
class Recording:
    schema: str
    """The statements that make an empty store."""
    tables: dict[str, list[tuple]]
    files: dict[str, bytes | None]
    """By relative path. A folder is None."""

    @classmethod
    def take(cls, connection, folder):
        def query(statement):
            return list(map(_shared, connection.execute(statement)))

        parts = query("SELECT type, name, sql FROM sqlite_master WHERE sql IS NOT NULL")
        schema = [sql for _, name, sql in parts if name != "sqlite_sequence"]
        schema += [f"PRAGMA {name} = {query(f'PRAGMA {name}')[0][0]}" for name in _PRAGMAS]
        names = [name for kind, name, _ in parts if kind == "table"]
        files = {}
        for path in sorted(folder.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                data = None if path.is_dir() else _shared(path.read_bytes())
                files[str(path.relative_to(folder))] = data
        names.sort(key=lambda name: name == "sqlite_sequence")  # inserts into others change it
        tables = {name: query(f"SELECT * FROM {name}") for name in names}
        return cls(_shared(";\n".join(schema)), tables, files)

    def count(self, table, text):
        """Count how often these bytes occur in the blobs of a table."""
        values = (value for row in self.tables[table] for value in row)
        return sum(value.count(text) for value in values if isinstance(value, bytes))

    def save(self, path, comments):
        lines = [f"-- {comment}" for comment in comments]
        lines += [f"{self.schema};", "PRAGMA journal_mode = wal;", "BEGIN;"]
        for table, rows in self.tables.items():
            if table == "sqlite_sequence":
                lines.append("DELETE FROM sqlite_sequence;")
            lines += [
                f"INSERT INTO {table} VALUES({','.join(map(_literal, row))});" for row in rows
            ]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join([*lines, "COMMIT;", ""]))
        texts = {
            n: None if data is None else data.decode("latin-1") for n, data in self.files.items()
        }
        path.with_suffix(".json").write_text(json.dumps(texts, indent=0) + "\n")


def _literal(value):
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return "NULL" if value is None else repr(value)


def restore(path, store, folder):
    """Make the store and the files of the recording at `path`, in two new folders."""
    store.mkdir()
    with contextlib.closing(sqlite3.connect(store / "store.sqlite")) as database:
        database.executescript(path.read_text())
    folder.mkdir()
    for name, text in json.loads(path.with_suffix(".json").read_text()).items():
        if text is None:
            (folder / name).mkdir()
        else:
            (folder / name).write_bytes(text.encode("latin-1"))
