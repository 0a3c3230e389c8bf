"""An attached client's connections. A thread makes them again when a host or the owner is lost."""

import contextlib
import logging
import platform
import secrets
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

from anabranch.base.errors import (
    Error,
    StoreError,
    StoreVersionError,
    StuckError,
    UnavailableError,
    UsageError,
)
from anabranch.vats.attaching import addresses, greeting, tunnel
from anabranch.vats.attaching.greeting import Contact, Refused
from anabranch.vats.attaching.listener import FORGET_SECONDS, LONGEST_REQUEST
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Placement
from anabranch.vats.hosts.client_sockets import ClientSockets
from anabranch.vats.scope import Scope
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.tables import Store

_POLL_SECONDS, _RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.5, 0.02, 0.25
_SILENT_SECONDS = 1.5
_NO_OWNER = "no process has it open with ab.Cluster"


class Link(ClientSockets):
    """Implements `ClientTransport`. `patience` is for how long anything waits for an owner."""

    def __init__(self, place: StorePlace, store: StoreConnection, patience: float) -> None:
        self._place, self._store, self._patience = place, store, patience
        self._secret = secrets.token_hex(32)
        self.epoch = 0
        """The client's epoch, or 0 until it is registered in the store."""
        self.placement, self._layout = Placement(1), 0
        self._contact: Contact | None = None
        self._adopted: Contact | None = None
        """The owner whose hosts the sockets lead to."""
        self._presence: socket.socket | None = None
        """An unused connection. While it is open, the owner keeps this client's answers."""
        self._idle: list[socket.socket] = []
        """Connections for requests that are free to be used again."""
        self._lost_at: float | None = time.monotonic()
        self._trouble = _NO_OWNER
        self._woken, self._closed = threading.Event(), False
        self._thread = threading.Thread(
            target=self._stay_connected, name="anabranch-link", daemon=True
        )
        self.on_loss: Callable[[], object] = lambda: None

    @property
    def is_connected(self) -> bool:
        return self._lost_at is None

    def find_owner(self, meanwhile: Callable[[], object]) -> None:
        """Wait for the first owner, which gives `epoch` and `placement`."""
        deadline = time.monotonic() + self._patience
        while True:
            try:
                self._layout, self.placement = self._reach_owner()
                return
            except StoreVersionError:
                raise
            except (OSError, StoreError, Refused) as error:
                self._trouble = str(error)
                if not self._is_worth_waiting() or time.monotonic() >= deadline:
                    raise StoreError(self._explained()) from None
            time.sleep(_RETRY_SECONDS * 2)
            meanwhile()

    def start(self, client: Client) -> None:
        self.client = client
        self._open_sockets(client.address)
        self._sockets.on_loss = self._woken.set
        self._thread.start()

    def stop(self, seconds: float) -> None:
        self._closed = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()
            with self.client.lock:
                self._sockets.close()
        self.leave_to_parent()
        if self.epoch:
            with contextlib.suppress(StoreError), self._store.reading() as store:
                store.remove_client(-self.epoch)

    def leave_to_parent(self) -> None:
        """Close the connections by which the owner knows that this client lives."""
        idle, self._idle, presence, self._presence = self._idle, [], self._presence, None
        for connection in filter(None, [*idle, presence]):
            connection.close()

    def raise_if_lost(self) -> None:
        if (since := self._lost_at) is not None and time.monotonic() > since + self._patience:
            raise StuckError(f"{self._explained()}\nIt keeps trying. This call may yet run.")

    def request(self, function: Callable[..., Any], *args: Any, repeats: bool = True) -> Any:
        """Have the owner run `function(its cluster, *args)`. If it dies, the next one does.

        Without `repeats`, give None if no answer comes.
        """
        scope = Scope(self._place.home)
        data = scope.pack((function, *args), "A request to the store's owner", "request")
        while (answer := self._try_request(data)) is None:
            if self._closed:
                raise UsageError("The cluster is closed.")
            self.raise_if_lost()
            self._woken.set()
            if not repeats:
                return None
            time.sleep(_RETRY_SECONDS)
        succeeded, result = scope.loads(answer)
        if not succeeded:
            raise result.exception(scope)
        return result

    def _try_request(self, data: bytes) -> bytes | None:
        if (contact := self._contact) is None:
            return None

        def give_up_if_replaced() -> None:
            if self._contact != contact or self._closed:
                raise ConnectionError

        with contextlib.ExitStack() as closing, contextlib.suppress(OSError, Refused):
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = self._connect(contact)[0]
            closing.enter_context(connection).settimeout(greeting.SECONDS)
            greeting.send(connection, data)
            connection.settimeout(_POLL_SECONDS)
            answer = greeting.receive(connection, LONGEST_REQUEST, give_up_if_replaced)
            closing.pop_all()
            self._idle.append(connection)
            return answer
        return None

    def _is_worth_waiting(self) -> bool:
        """Waiting does not help a user who may not use the store."""
        return not any(why in self._trouble for why in ("ermission denied", "readonly database"))

    def _explained(self) -> str:
        waited = time.monotonic() - (self._lost_at or time.monotonic())
        return (
            f"The owner of the store in {self._place.home} cannot be reached, after "
            f"{waited:.0f} s: {self._trouble.rstrip('.')}."
        )

    # Connecting

    def _stay_connected(self) -> None:
        while not self._closed:
            self._woken.clear()
            try:
                self._reconnect()
                self._lost_at = None
            except (OSError, Error) as error:
                if not isinstance(error, StoreError) or not self._has_all_hosts():
                    self._lost_at, self._trouble = self._lost_at or time.monotonic(), str(error)
                    self.on_loss()
                lost_for = time.monotonic() - (self._lost_at or 0)
                time.sleep(min(max(_RETRY_SECONDS, lost_for / 20), _LONGEST_RETRY_SECONDS))
            else:
                if self._woken.wait(_POLL_SECONDS):
                    time.sleep(_RETRY_SECONDS)

    def _has_all_hosts(self) -> bool:
        return all(map(self._sockets.has, range(self.placement.hosts)))

    def _reconnect(self) -> None:
        if self._adopted is not None and self._has_all_hosts() and self._is_presence_open():
            # A frozen owner keeps its connections, but may have been replaced.
            with self._store.reading() as store:
                if store.owner_epoch() == self._adopted.epoch:
                    return
        before = self._adopted
        layout, placement = self._reach_owner()
        contact = self._contact
        assert contact is not None
        if (before, self._layout, -self.client.address) != (contact, layout, self.epoch):
            self._adopt(layout, placement)
            self._adopted = contact
        for host in range(placement.hosts):
            if not self._sockets.has(host):
                connection = self._connect(contact, host=host, layout=layout)[0]
                with self.client.lock:
                    self._sockets.attach(host, connection)
                    self.client.greet(host)

    def _is_presence_open(self) -> bool:
        with contextlib.suppress(OSError):
            try:
                return self._presence is not None and bool(self._presence.recv(1))
            except BlockingIOError:
                return True
        return False

    def _adopt(self, layout: int, placement: Placement) -> None:
        client = self.client
        with self._store.reading() as store:
            received = store.moved_lanes(client.address, self._layout)
        with client.lock:
            self._replace_sockets()
            if -client.address != self.epoch:
                self._sockets.me = -self.epoch
                client.start_afresh(self.epoch, placement, _forgotten())
            elif layout != self._layout:
                client.relocate(placement, {host: (count, []) for host, count in received.items()})
            self._layout, self.placement = layout, placement
        client.driver.wake()

    def _replace_sockets(self) -> None:
        for host in range(self.placement.hosts):
            self._sockets.detach(host)

    def _reach_owner(self) -> tuple[int, Placement]:
        with self._store.reading() as store:
            found = store.setting("contact") if store.database.format > 1 else None
        if found is None or self._place.owner_info() is None:
            self._store.close()  # an owner may create or upgrade it
            raise ConnectionError(_NO_OWNER)
        contact = Contact(*found)
        if contact.version != greeting.version() and self._is_listening(contact):
            raise greeting.other_version(contact.version, greeting.version())
        self._register()
        presence, answer = self._connect(contact)
        presence.setblocking(False)
        self.leave_to_parent()
        self._contact, self._presence = contact, presence
        return answer["layout"], Placement(*answer["placement"])

    def _is_listening(self, contact: Contact) -> bool:
        """The contact is the last owner's until a new one has started."""
        with contextlib.suppress(OSError), self._open(contact):
            return True
        return False

    def _register(self) -> None:
        with self._store.reading() as store:
            if not self.epoch or store.client_digest(-self.epoch) is None:
                if self.epoch:
                    logging.getLogger("anabranch").warning("%s", _forgotten())
                self.epoch = store.add_client(greeting.digest_of(self._secret))

    def _connect(self, contact: Contact, **fields: object) -> tuple[socket.socket, dict[str, Any]]:
        connection = self._open(contact)
        try:
            connection.settimeout(greeting.SECONDS)
            answer = greeting.greet(connection, contact, -self.epoch, self._secret, **fields)
            if "full" in answer:
                raise ConnectionError(answer["full"])
        except BaseException:
            connection.close()
            raise
        return connection, answer

    def _open(self, contact: Contact) -> socket.socket:
        is_near = contact.machine == platform.node() or not self._place.is_shared
        try:
            if is_near:
                return addresses.connect_locally(self._place, contact.path, greeting.SECONDS)
        except (ConnectionError, FileNotFoundError):  # containers may have the same name
            if contact.address is None:
                raise
        if contact.address is None:
            raise ConnectionError(
                f"it runs on {contact.machine}, and listens only there. Open it with "
                'listen="ADDRESS:PORT"'
            )
        host, port = contact.address
        connection = socket.create_connection((host, port), greeting.SECONDS)
        return tunnel.as_client(connection, contact.certificate)


def _forgotten() -> UnavailableError:
    return UnavailableError(
        f"This process was cut off from the store's owner for over {FORGET_SECONDS:g} s, and its "
        "answers were dropped. A call that was under way may have run, or not."
    )


def is_silent(place: StorePlace, store: Store) -> bool:
    """Does the owner take connections, and not answer? If it cannot be reached, that is unknown."""
    if (found := store.setting("contact")) is None:
        return False
    try:
        with addresses.connect_locally(place, Contact(*found).path, _SILENT_SECONDS) as connection:
            greeting.probe(connection)
    except (TimeoutError, BlockingIOError):  # the second, once its backlog is full
        return True
    except OSError:
        return False
    return False
