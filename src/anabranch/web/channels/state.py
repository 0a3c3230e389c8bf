"""What the two ends of channels read of the gateway that holds them."""

from typing import Protocol

from anabranch.web.channels.keys import Keys
from anabranch.web.protocol.addresses import Base, Origin


class GatewayState(Protocol):
    keys: Keys
    base: Base | None
    """Where the cluster is served, or None if it never was."""
    allowed: list[Origin]
    """The addresses to which it may follow web-keys that callers send it."""
