"""What a cluster needs from wherever its hosts run."""

import socket
from typing import Protocol

from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Packet
from anabranch.vats.hosts.runner import Meters
from anabranch.vats.status import HostInfo


class ClientTransport(Protocol):
    """How a client reaches the hosts."""

    def start(self, client: Client) -> None: ...

    def send(self, packet: Packet) -> None:
        """Pass a packet on, or lose it. Called under the client's lock, so it must not block."""

    def wait_for_work(self, seconds: float) -> None:
        """Wait until `step` may have something to do. Only the background thread calls this."""

    def step(self, seconds: float) -> None:
        """Wait that long at most for something to do, and do it. One thread at a time."""

    def wake(self) -> None:
        """End the waiting in `wait_for_work` and `step`."""

    def stop(self, seconds: float) -> None:
        """Give the hosts that long for their last commits, and end them. `start` may follow."""


class Fleet(ClientTransport, Protocol):
    """The hosts, as the owner sees them. They hand their packets and notices to the client."""

    lost_store: Exception | None
    """Set once another owner has taken the store."""

    def default_hosts(self) -> int: ...

    def attach(self, client: int, host: int, connection: socket.socket) -> bool:
        """Give a host its own connection to an attached client, if that can be done."""

    def check(self, name: str, code: object) -> None:
        """Raise `ShippingError` if the code cannot reach the hosts."""

    def refresh(self) -> None:
        """Return once no host runs code that has since been defined or supplied anew."""

    def share_log_levels(self) -> None:
        """Tell the hosts if the levels of this process's loggers have changed."""

    def has_new_code(self) -> bool:
        """Has code that a host was missing been defined since this was last asked?"""

    def hosts(self) -> list[HostInfo]: ...

    def blocker(self, host: int) -> str | None:
        """Say what stops a host until somebody mends it."""

    def meters(self) -> list[Meters]: ...

    def close(self) -> None: ...
