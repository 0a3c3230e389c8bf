"""The tables. A change here, or to anything pickled into them, needs a new `FORMAT`."""

import re

from anabranch.base.errors import StoreVersionError

FORMAT = 2

_FORMAT_1 = """
CREATE TABLE cluster (
    epoch INTEGER NOT NULL, hosts INTEGER NOT NULL, owner INTEGER NOT NULL,
    refused INTEGER NOT NULL);
INSERT INTO cluster VALUES (0, 0, 0, 0);

CREATE TABLE hosts (
    host INTEGER PRIMARY KEY, epoch INTEGER NOT NULL, commits INTEGER NOT NULL,
    running INTEGER NOT NULL, attempts TEXT NOT NULL);

CREATE TABLE lanes (
    host INTEGER, peer INTEGER, sent INTEGER NOT NULL, received INTEGER NOT NULL,
    PRIMARY KEY (host, peer)) WITHOUT ROWID;

CREATE TABLE batches (
    host INTEGER, peer INTEGER, first INTEGER NOT NULL, last INTEGER, data BLOB NOT NULL,
    PRIMARY KEY (host, peer, last));

CREATE TABLE vats (
    vat INTEGER PRIMARY KEY, name TEXT, class TEXT NOT NULL, born INTEGER NOT NULL,
    generation INTEGER NOT NULL, summary BLOB, state BLOB NOT NULL);
CREATE UNIQUE INDEX vats_by_name ON vats (name) WHERE name IS NOT NULL;

CREATE TABLE changes (
    vat INTEGER, generation INTEGER, number INTEGER, data BLOB NOT NULL,
    PRIMARY KEY (vat, generation, number));

CREATE TABLE promises (
    vat INTEGER, number INTEGER, pending INTEGER NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (vat, number));

CREATE TABLE timers (
    vat INTEGER, number INTEGER, host INTEGER NOT NULL, due REAL NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (vat, number));
CREATE INDEX timers_by_due ON timers (host, due, vat, number);

CREATE TABLE effects (
    vat INTEGER, number INTEGER, host INTEGER NOT NULL, key TEXT NOT NULL, name TEXT NOT NULL,
    due REAL NOT NULL, retries INTEGER NOT NULL, failures INTEGER NOT NULL,
    running INTEGER NOT NULL, blame INTEGER NOT NULL, error TEXT NOT NULL, data BLOB NOT NULL,
    PRIMARY KEY (vat, number));
CREATE INDEX effects_by_due ON effects (host, running, due, vat, number);

CREATE TABLE once (
    vat INTEGER, key TEXT, answered REAL, data BLOB NOT NULL, PRIMARY KEY (vat, key));
CREATE INDEX once_by_age ON once (answered);

CREATE TABLE holds (
    vat INTEGER PRIMARY KEY, host INTEGER NOT NULL, state TEXT NOT NULL, reason TEXT NOT NULL,
    cause BLOB);

CREATE TABLE held (
    number INTEGER PRIMARY KEY AUTOINCREMENT, vat INTEGER NOT NULL, host INTEGER NOT NULL,
    data BLOB NOT NULL);
CREATE INDEX held_by_host ON held (host, number);
"""


_FORMAT_2 = """
CREATE TABLE names (name TEXT PRIMARY KEY);

CREATE TABLE pages (number INTEGER PRIMARY KEY, data BLOB NOT NULL);

CREATE TABLE segments (
    first INTEGER PRIMARY KEY, last INTEGER NOT NULL, vat INTEGER NOT NULL,
    container INTEGER NOT NULL);
CREATE INDEX segments_by_vat ON segments (vat, container);

CREATE TABLE methods (
    vat INTEGER, number INTEGER, name TEXT NOT NULL, label TEXT NOT NULL, place TEXT NOT NULL,
    since REAL NOT NULL, trouble TEXT NOT NULL, data BLOB NOT NULL, PRIMARY KEY (vat, number));

ALTER TABLE effects ADD COLUMN queue TEXT NOT NULL DEFAULT '';
ALTER TABLE effects ADD COLUMN slot INTEGER NOT NULL DEFAULT 0;
UPDATE effects SET queue = name, slot = vat & 1023;
DROP INDEX effects_by_due;
CREATE INDEX effects_by_queue ON effects (host, running, queue, due, vat, number);

CREATE TABLE rates (queue TEXT PRIMARY KEY, due REAL NOT NULL);

CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT NOT NULL);

CREATE TABLE clients (address INTEGER PRIMARY KEY, digest TEXT NOT NULL);

CREATE TABLE moved_lanes (
    client INTEGER, layout INTEGER, host INTEGER, received INTEGER NOT NULL,
    PRIMARY KEY (client, layout, host));

ALTER TABLE effects ADD COLUMN started REAL NOT NULL DEFAULT 0;
ALTER TABLE effects ADD COLUMN origin TEXT NOT NULL DEFAULT '';
ALTER TABLE effects ADD COLUMN trace TEXT NOT NULL DEFAULT '';
CREATE INDEX effects_failing ON effects (vat) WHERE error <> '';
CREATE INDEX methods_on_hold ON methods (vat) WHERE trouble <> '';
CREATE INDEX vats_deployed ON vats (vat) WHERE SUBSTR(name, 1, 4) IN ('job ', 'prog');

CREATE TABLE errors (
    vat INTEGER PRIMARY KEY, at REAL NOT NULL, method TEXT NOT NULL, summary TEXT NOT NULL,
    failed INTEGER NOT NULL, data BLOB NOT NULL);
CREATE INDEX errors_failed ON errors (vat) WHERE failed = 1;

CREATE TABLE skipped (vat INTEGER, at REAL, entry TEXT NOT NULL, PRIMARY KEY (vat, at));
"""

ADDED_IN = {2: _FORMAT_2}
"""The statements that make each later format of the one before."""


def tables(format: int) -> str:
    return _FORMAT_1 + "".join(ADDED_IN[later] for later in range(2, format + 1))


def require_readable(version: int, home: str | None) -> None:
    if version > FORMAT:
        raise StoreVersionError(
            f"The store in {home} has format {version}, and this anabranch reads up to {FORMAT}. "
            "Nothing was changed. Upgrade anabranch."
        )


def table_names(format: int) -> list[str]:
    return names_in(tables(format))


def names_in(statements: str) -> list[str]:
    return re.findall(r"CREATE TABLE (\w+)", statements)


def blob_columns(format: int) -> list[tuple[str, str]]:
    """Give the (table, column) of each place that holds pickles."""
    return [
        (table, column)
        for table, columns in re.findall(r"CREATE TABLE (\w+) ([^;]*)", tables(format))
        for column in re.findall(r"(\w+) BLOB", columns)
    ]
