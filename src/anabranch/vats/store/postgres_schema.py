"""A store in a schema of PostgreSQL. Its owner is the session that holds an advisory lock."""

import contextlib
import json
import logging
import os
import platform
import re
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import StoreError, StoreInUseError, UnavailableError, UsageError
from anabranch.base.keys import stable_hash
from anabranch.base.system.postgres import (
    PostgresServer,
    backend_of,
    durable_commits,
    is_pooled,
    timeouts,
)
from anabranch.vats.store.database import Database, Fill
from anabranch.vats.store.ownership import FROZEN_SECONDS, HOW_TO_SHARE
from anabranch.vats.store.postgres_tables import layout
from anabranch.vats.store.schema import FORMAT

# Without enable_seqscan = off, small but busy tables would get plans that scan their dead rows.
_SETTINGS = """
    SET search_path = "{}"; SET client_encoding = 'UTF8'; SET jit = off; SET enable_seqscan = off;
    SET default_transaction_isolation = 'read committed'; SET lock_timeout = 0;
    SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5;
    SET tcp_user_timeout = 15000"""
_POOL_PROBES = 5


class Schema:
    """Implements `StorePlace`."""

    is_shared, grace = True, 60.0

    def __init__(self, url: str) -> None:
        address, _, query = url.partition("?")
        options = [option for option in query.split("&") if option]
        names = [option[7:] for option in options if option.startswith("schema=")]
        self._name = names[-1] if names else "anabranch"
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", self._name):
            raise UsageError("schema= takes up to 63 small letters, digits and underscores.")
        others = "&".join(option for option in options if not option.startswith("schema="))
        self._server = PostgresServer(f"{address}?{others}" if others else address)
        self.home = f"{self._server.address}?schema={self._name}"
        self.lock = stable_hash(("anabranch", self._name)) >> 33
        self._has_sessions = False

    def own(self, *, shared: bool = False, seconds: float = 1.0) -> "_AdvisoryLock":
        return _AdvisoryLock(self, shared, seconds)

    def free_if_frozen(self) -> None:
        """The server does that, by ending the owner's idle session."""

    def create(self, fill: Fill | None = None, format: int = FORMAT) -> None:
        with self.explaining(), self.connect("anabranch") as link, link.transaction():
            found = link.execute(
                "SELECT relname::text FROM pg_namespace n LEFT JOIN pg_class c "
                "ON c.relnamespace = n.oid WHERE nspname = %s",
                [self._name],
            ).fetchall()
            if ("anabranch_format",) in found and not fill:
                return
            if any(name for (name,) in found):
                raise StoreError(f"{self.home} is not empty. Name another, with ?schema=NAME.")
            if not found:
                link.execute(f'CREATE SCHEMA "{self._name}"')
            link.execute(layout(format))
            if fill:
                from anabranch.vats.store.postgres import Styled

                fill(Styled(link.cursor()))
                link.execute(
                    "SELECT setval(pg_get_serial_sequence('held', 'number'), MAX(number)) FROM held"
                )

    def open(self, user: str = "", patience: float = 0.0) -> Database:
        # It needs psycopg, whose absence `__init__` has explained.
        from anabranch.vats.store.postgres import Postgres

        return Postgres(self, f"{self.session_name(user)}{os.urandom(4).hex()}", patience)

    def owner_info(self) -> dict[str, Any] | None:
        with self.explaining(), self.connect("anabranch") as link:
            holder = link.execute(
                "SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND granted AND objid = %s "
                "AND database = (SELECT oid FROM pg_database WHERE datname = current_database())",
                [self.lock],
            ).fetchone()
            if holder is None:
                return None
            if link.execute("SELECT to_regclass('word')").fetchone() == (None,):
                return {}
            return dict(json.loads(link.execute("SELECT word FROM word").fetchone()[0]))

    def session_name(self, user: str) -> str:
        return f"anabranch {self.lock:x} {user}"

    def connect(self, name: str) -> Any:
        link = self._server.connect(autocommit=True, application_name=name)
        try:
            self._require_sessions(link)  # first, or the settings would reach others' sessions
            lifted = [f"SET {timeout} = 0" for timeout in timeouts(link)]
            settings = [_SETTINGS.format(self._name), *lifted, durable_commits(local=False)]
            link.execute("; ".join(settings))
        except BaseException:
            link.close()
            raise
        return link

    def _require_sessions(self, link: Any) -> None:
        """Two clients must each keep a process of the server to themselves."""
        if not self._has_sessions and is_pooled(link):
            with self._server.connect(autocommit=True) as other:
                ours, theirs = set[int](), set[int]()
                for _ in range(_POOL_PROBES):
                    ours |= {backend_of(link), backend_of(link)}
                    theirs.add(backend_of(other))
            if len(ours) > 1 or len(theirs) > 1 or ours == theirs:
                raise StoreError(
                    f"The store in {self.home} is behind a pooler that shares sessions, such as "
                    "PgBouncer in transaction mode. A store's owner holds a lock in its session."
                    "\nConnect to PostgreSQL itself, or through a pool with pool_mode = session."
                )
        self._has_sessions = True

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            with self._server.naming_errors(StoreError, f"The store in {self.home} cannot be used"):
                yield
        except UnavailableError as error:
            raise StoreError(f"The store in {self.home} cannot be used. {error}") from None


class _AdvisoryLock:
    """Implements `Ownership`. A thread takes the lock again after an outage. If another owner was
    quicker, its epoch stops this one's hosts."""

    def __init__(self, schema: Schema, shared: bool, seconds: float) -> None:
        self._shared = shared
        self._schema, self._woken, self._released = schema, threading.Event(), False
        self.publish_hosts([])
        with schema.explaining():
            self._link = schema.connect(schema.session_name("owner"))
            try:
                self._take(seconds)
            except BaseException:
                self._link.close()
                raise
            if self._link.execute("SHOW fsync").fetchone() == ("off",):
                text = "%s has fsync off, so a power cut can lose or damage the store."
                logging.getLogger("anabranch").warning(text, schema.home)
        self._thread = threading.Thread(target=self._keep_lock, name="anabranch-owner", daemon=True)
        self._thread.start()
        _held.add(self)

    def publish_hosts(self, hosts: list[Any]) -> None:
        self._published = json.dumps(
            {"pid": os.getpid(), "machine": platform.node(), "hosts": hosts, "shared": self._shared}
        )
        self._woken.set()

    def show_life(self) -> None:
        """Nothing to do: the lock's own thread keeps the session active."""

    def leave_to_parent(self) -> None:
        """In a forked child, whose copy of the socket would keep the lock after its parent died."""
        with contextlib.suppress(Exception), open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), self._link.fileno(), inheritable=False)

    def release(self) -> None:
        self._released = True
        self._woken.set()
        self._thread.join(2)

    def _take(self, seconds: float) -> None:
        if self._shared and self._link.info.server_version >= 140000:
            self._link.execute(f"SET idle_session_timeout = '{FROZEN_SECONDS}s'")
        ask = "SELECT pg_try_advisory_lock(%s)"
        for _ in retrying.LOCK.attempts(seconds):
            if self._link.execute(ask, [self._schema.lock]).fetchone()[0]:
                return
        owner = self._schema.owner_info() or {}
        raise StoreInUseError(
            f"The store in {self._schema.home} is in use by process {owner.get('pid')} on "
            f"{owner.get('machine')}, and a store has one owner.\n{HOW_TO_SHARE} "
            "If its machine is lost, the store is free after 15 s."
        )

    def _keep_lock(self) -> None:
        written = None
        while not self._released:
            try:
                with self._schema.explaining():
                    if self._link.closed:
                        self._link, written = self._schema.connect("anabranch"), None
                        self._take(1)
                    if (info := self._published) == written:
                        self._link.execute("SELECT 1")
                    elif self._link.execute("SELECT to_regclass('word')").fetchone() != (None,):
                        self._link.execute("UPDATE word SET word = %s", [info])
                        written = info
            except StoreError:
                self._link.close()
            self._woken.wait(0.5)
            self._woken.clear()
        self._link.close()


def _leave_to_parent() -> None:
    for lock in _held:
        lock.leave_to_parent()


_held: weakref.WeakSet[_AdvisoryLock] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
