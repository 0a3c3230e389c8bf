"""Carry packets over connected sockets without ever blocking. Packets may be lost.

The owner makes the sockets and hands them out, so a host listens on nothing.
"""

import contextlib
import os
import pickle
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from anabranch.base.sizes import KB, MB
from anabranch.vats.core.messages import Packet

_HEADER = struct.Struct("<Qqq")
"""The length of a packet's data, and its `acknowledged` and `first`."""
_NOTE = -1
"""In place of `first`, it marks what `tell` sent."""
_READ_SIZE = 64 * KB
_MAX_BACKLOG = 32 * MB
"""Beyond this, what waits for a stalled peer is mostly repeats, and more is dropped."""


class PeerSockets:
    """A socket for each peer. All methods but `wake` are for one thread at a time."""

    def __init__(self, me: int) -> None:
        self.me = me
        self._sockets: dict[int, _PeerSocket] = {}
        self._by_descriptor: dict[int, _PeerSocket] = {}
        self._watched: list[int] = []
        self.on_loss: Callable[[], object] = lambda: None
        """Called when a socket is gone."""
        self._wake_read, self._wake_write = os.pipe()
        for descriptor in (self._wake_read, self._wake_write):
            os.set_blocking(descriptor, False)
        self.interest: dict[int, int] = {}
        self.watch(self._wake_read)

    def watch(self, descriptor: int) -> None:
        """Have `Poller.wait` return for input on another descriptor too."""
        self._watched.append(descriptor)
        self._update_interest()

    def attach(self, peer: int, connected: socket.socket) -> None:
        self.detach(peer)
        self._sockets[peer] = _PeerSocket(peer, connected)
        self._update_interest()

    def detach(self, peer: int) -> None:
        if connection := self._sockets.pop(peer, None):
            self._update_interest()
            connection.socket.close()
            self.on_loss()

    def has(self, peer: int) -> bool:
        return peer in self._sockets

    def send(self, packet: Packet) -> None:
        self._send(*packet[1:])

    def tell(self, peer: int, note: object) -> None:
        """Send something that is not part of the protocol."""
        self._send(peer, 0, _NOTE, pickle.dumps(note))

    def wake(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self._wake_write, b"!")

    def read(self, ready: list[tuple[int, int]]) -> list[Any]:
        """Give the packets, and the (peer, note) of what was told, that have come in."""
        arrived: list[Any] = []
        for descriptor, events in ready:
            if connection := self._by_descriptor.get(descriptor):
                try:
                    if events & select.POLLOUT and connection.flush():
                        self._update_interest()
                    if events != select.POLLOUT:
                        connection.read(self.me, arrived)
                except OSError:
                    self.detach(connection.peer)
            elif descriptor == self._wake_read:
                with contextlib.suppress(BlockingIOError):
                    os.read(self._wake_read, 4096)
        return arrived

    def finish(self, peer: int) -> None:
        """Wait a moment for a peer to take what is left for it."""
        if connection := self._sockets.get(peer):
            connection.socket.settimeout(2)
            with contextlib.suppress(OSError):
                connection.flush()

    def close(self) -> None:
        for peer in list(self._sockets):
            self.detach(peer)
        os.close(self._wake_read)
        os.close(self._wake_write)

    def _send(self, peer: int, acknowledged: int, first: int, data: bytes) -> None:
        connection = self._sockets.get(peer)
        if connection is None or connection.backlog > _MAX_BACKLOG:
            return
        idle = not connection.backlog
        header = _HEADER.pack(len(data), acknowledged, first)
        connection.backlog += len(header) + len(data)
        connection.unsent += (header, data) if len(data) > _READ_SIZE else (header + data,)
        try:
            if idle and not connection.flush():
                self._update_interest()
        except OSError:
            self.detach(peer)

    def _update_interest(self) -> None:
        self._by_descriptor = {
            connection.socket.fileno(): connection for connection in self._sockets.values()
        }
        self.interest = dict.fromkeys(self._watched, select.POLLIN) | {
            descriptor: select.POLLIN | (select.POLLOUT if connection.backlog else 0)
            for descriptor, connection in self._by_descriptor.items()
        }
        self.wake()


class Poller:
    """Waits on the sockets. Each thread that does so needs its own.

    Waking a core that has gone to sleep takes about as long as a commit. So if the last wait ended
    within `spin` seconds, the next one polls for that long before it sleeps.
    """

    def __init__(self, sockets: PeerSockets, spin: float = 0.0) -> None:
        self._sockets, self._spin, self._was_quick = sockets, spin, False
        self._interest: dict[int, int] | None = None

    def wait(self, seconds: float) -> list[tuple[int, int]]:
        if self._interest is not self._sockets.interest:
            self._interest, self._poll = self._sockets.interest, select.poll()
            for descriptor, events in self._interest.items():
                self._poll.register(descriptor, events)
        start = time.monotonic()
        while self._was_quick and time.monotonic() < start + min(self._spin, seconds):
            if ready := self._poll.poll(0):
                return ready
            os.sched_yield()
        ready = self._poll.poll(seconds * 1000)
        self._was_quick = time.monotonic() < start + self._spin
        return ready


class _PeerSocket:
    def __init__(self, peer: int, connected: socket.socket) -> None:
        self.peer, self.socket = peer, connected
        connected.setblocking(False)
        connected.set_inheritable(False)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 * MB)
        self.unsent: deque[bytes | memoryview] = deque()
        self.backlog = 0
        self._partial = bytearray()

    def flush(self) -> bool:
        """Send what the socket will take. Give True if nothing is left."""
        try:
            while self.unsent:
                frame = self.unsent[0]
                sent = self.socket.send(frame)
                self.backlog -= sent
                if sent == len(frame):
                    self.unsent.popleft()
                else:
                    self.unsent[0] = memoryview(frame)[sent:]
        except BlockingIOError:
            return False
        return True

    def read(self, me: int, arrived: list[Any]) -> None:
        buffer = self._partial
        for _ in range(128):  # a limit, so that one busy peer cannot starve the rest
            try:
                chunk = self.socket.recv(_READ_SIZE)
            except BlockingIOError:
                return
            if not chunk:
                raise ConnectionResetError
            buffer += chunk
            while len(buffer) >= _HEADER.size:
                size, acknowledged, first = _HEADER.unpack_from(buffer)
                if len(buffer) < _HEADER.size + size:
                    break
                data = bytes(memoryview(buffer)[_HEADER.size : _HEADER.size + size])
                del buffer[: _HEADER.size + size]
                if first == _NOTE:
                    arrived.append((self.peer, pickle.loads(data)))
                else:
                    arrived.append(Packet(self.peer, me, acknowledged, first, data))
            if len(chunk) < _READ_SIZE:
                return
