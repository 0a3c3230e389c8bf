"""The owner's side: admit clients, connect them to hosts, and run their requests."""

import contextlib
import os
import pickle
import platform
import secrets
import socket
import ssl
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from anabranch.base.errors import StoreError
from anabranch.base.extras import import_extra
from anabranch.base.failures import Failure
from anabranch.vats.attaching import addresses, greeting, tunnel
from anabranch.vats.attaching.greeting import Contact
from anabranch.vats.core.messages import Placement
from anabranch.vats.scope import MAX_MESSAGE, Scope
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import StorePlace

MAX_CLIENTS = 256
FORGET_SECONDS = 60.0
"""The answers for a client that has no connection are kept for this long."""
LONGEST_REQUEST = 2 * MAX_MESSAGE
_MOST_GREETINGS = 64


class Served(Protocol):
    """What the listener needs of the owner."""

    def layout(self) -> tuple[int, Placement]: ...

    def attach(self, client: int, host: int, layout: int, connection: socket.socket) -> None:
        """It takes the socket, and closes it if that layout has ended."""

    def run_request(self, function: Callable[..., Any], *args: Any) -> Any: ...


class Listener:
    def __init__(
        self,
        place: StorePlace,
        store: StoreConnection,
        epoch: int,
        port: tuple[str, int] | None,
        owner: Served,
    ) -> None:
        self._place, self._store, self._owner = place, store, owner
        self._lock, self._closed = threading.Lock(), False
        self._listeners: dict[socket.socket, ssl.SSLContext | None] = {}
        self._greeting: dict[socket.socket, float] = {}
        """The connections that have not proved who they are, with the time by which they must."""
        self._open: dict[socket.socket, int] = {}
        """The connections for requests, with their clients."""
        self._absent_since: dict[int, float] = {}
        address = certificate = None
        if port is not None:
            import_extra("cryptography", "web")
            from anabranch.base.system.certificates import self_signed

            context, signed = self_signed(secrets.randbits(255) + 1)
            listener, address = addresses.listen_on_port(*port)
            self._listeners[listener], certificate = context, tunnel.digest_of(signed.der)
        listener, path = addresses.listen_locally(place, epoch)
        self._listeners[listener] = None
        own = secrets.token_hex(32), greeting.version(), platform.node()
        self._contact = Contact(epoch, *own, path, address, certificate)
        _listeners.add(self)

    def start(self) -> None:
        with self._store.reading() as store:
            store.set_setting("contact", self._contact)
        for listener in self._listeners:
            _in_a_thread(self._accept, listener)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for own in (*self._listeners, *self._greeting, *self._open):
                _shut_down(own)
            for listener in self._listeners:
                listener.close()
        addresses.remove_socket(self._place, self._contact.path)

    def leave_to_parent(self) -> None:
        for own in (*self._listeners, *self._greeting, *self._open):
            own.close()

    def tidy(self) -> None:
        """End greetings that are overdue, and remove clients that have long had no connection."""
        now = time.monotonic()
        with self._lock:
            present = set(self._open.values())
            for connection in [own for own, until in self._greeting.items() if until < now]:
                _shut_down(connection)
        with contextlib.suppress(StoreError), self._store.reading() as store:
            absent = store.clients() - present
            self._absent_since = {client: self._absent_since.get(client, now) for client in absent}
            for client, since in self._absent_since.items():
                if now > since + FORGET_SECONDS:
                    store.remove_client(client)

    def _accept(self, listener: socket.socket) -> None:
        while not self._closed:
            try:
                connection, _ = listener.accept()
            except OSError:
                time.sleep(0.05)  # it is closed, or the process has no descriptors left
                continue
            with self._lock:
                if len(self._greeting) >= _MOST_GREETINGS:  # the oldest is likely junk
                    _shut_down(oldest := next(iter(self._greeting)))
                    del self._greeting[oldest]
                handle = connection.dup()  # it stays valid when TLS wraps the other
                self._greeting[handle] = time.monotonic() + greeting.SECONDS
            _in_a_thread(self._serve, connection, handle, self._listeners[listener])

    def _serve(
        self, connection: socket.socket, handle: socket.socket, context: ssl.SSLContext | None
    ) -> None:
        with contextlib.ExitStack() as closing, contextlib.suppress(OSError, StoreError):
            try:
                closing.enter_context(connection).settimeout(None)
                if context is not None:
                    connection = closing.enter_context(tunnel.as_server(connection, context))
                said = greeting.admit(connection, self._contact, self._digest_for)
            finally:
                with self._lock:
                    self._greeting.pop(handle, None)
                    handle.close()
            if said.get("host") is None:
                self._take_requests(connection, said["client"])
            else:
                greeting.say(connection)
                self._owner.attach(said["client"], said["host"], said["layout"], connection.dup())

    def _digest_for(self, client: int) -> str | None:
        with self._store.reading() as store:
            return store.client_digest(client)

    def _take_requests(self, connection: socket.socket, client: int) -> None:
        with self._lock:
            is_full = len({*self._open.values(), client}) > MAX_CLIENTS
            if self._closed or is_full:
                too_many = f"it has {MAX_CLIENTS} attached processes already"
                greeting.say(connection, full="it is closing" if self._closed else too_many)
                return
            self._open[connection] = client
        try:
            layout, placement = self._owner.layout()
            greeting.say(connection, layout=layout, placement=placement)
            while True:
                answer = self._answer(greeting.receive(connection, LONGEST_REQUEST))
                if self._closed:  # the client will ask the next owner
                    return
                greeting.send(connection, answer)
        finally:
            with self._lock:
                del self._open[connection]

    def _answer(self, request: bytes) -> bytes:
        scope = Scope(self._place.home)
        try:
            return scope.dumps((True, self._owner.run_request(*scope.loads(request))))
        except Exception as error:
            return pickle.dumps((False, Failure.of(error, scope)))


def _shut_down(connection: socket.socket) -> None:
    """End whatever another thread is waiting for on it."""
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _in_a_thread(target: Callable[..., None], *args: Any) -> None:
    threading.Thread(target=target, args=args, name="anabranch-listener", daemon=True).start()


def _leave_to_parent() -> None:
    for listener in _listeners:
        listener.leave_to_parent()


_listeners: weakref.WeakSet[Listener] = weakref.WeakSet()
os.register_at_fork(after_in_child=_leave_to_parent)
