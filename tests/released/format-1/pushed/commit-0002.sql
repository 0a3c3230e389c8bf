-- Kept for Controller before its constructor
CREATE TABLE cluster (
    epoch INTEGER NOT NULL, hosts INTEGER NOT NULL, owner INTEGER NOT NULL,
    refused INTEGER NOT NULL);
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
PRAGMA application_id = 1634623842;
PRAGMA user_version = 1;
PRAGMA journal_mode = wal;
BEGIN;
INSERT INTO cluster VALUES(2,1,1,0);
INSERT INTO hosts VALUES(0,2,1,1,'');
INSERT INTO lanes VALUES(0,-1,1,1);
INSERT INTO batches VALUES(0,-1,1,1,X'8005951e000000000000005d94284b014affffffff4b004b004b0188430480054e2e9486947494612e9419379633eeebd6');
INSERT INTO vats VALUES(1099511628800,'job pushed','anabranch.flows.controller:Controller',0,0,NULL,X'8005953c000000000000008c1a616e616272616e63682e666c6f77732e636f6e74726f6c6c6572948c0a436f6e74726f6c6c65729493948c067075736865649485947d9487942e95a6cf7ae28010af');
DELETE FROM sqlite_sequence;
COMMIT;
