"""What vats add to `shipping.on_demand`: supplied code, and references that code has captured."""

from collections.abc import Callable
from typing import Any

from anabranch.shipping import on_demand
from anabranch.shipping.on_demand import CodeServer, PickledCode, RequestedName
from anabranch.vats.references import Ref, address_of, home_of
from anabranch.vats.supplies import Supplies, by_home


class HostCode(CodeServer):
    """In the owner: the code that one incarnation of one host has."""

    def __init__(self, supplies: Supplies) -> None:
        super().__init__(supplies, _reduce_reference)
        self.lacks_modules = False
        """Set it if the host was started without modules that the owner now has."""
        self.needs_restart = False
        """Set it to have the host stop cleanly, and another start with fresh code."""

    def is_stale(self) -> bool:
        return self.lacks_modules or super().is_stale()


def check_code(name: str, code: object) -> None:
    """Raise now what would stop code from reaching the hosts."""
    on_demand.check(name, code, _reduce_reference)


def fetch_code_from(request: Callable[[RequestedName], PickledCode], home: str) -> None:
    """In a host: have `__main__` and the supplies ask the owner for the names that they lack."""
    by_home.setdefault(home, Supplies()).fetch = on_demand.fetch_from(request)


def _reduce_reference(thing: object) -> Any:
    """In a message a reference leaves out its home. In code it must keep it."""
    return (Ref, (home_of(thing), *address_of(thing))) if isinstance(thing, Ref) else NotImplemented
