"""Code that has no importable name, such as a workflow with its lambdas.

The running program supplies it under a name, and the store holds only that name. A vat that needs
it sleeps until it is supplied.
"""

from collections.abc import Callable
from typing import Any

from anabranch.vats.core.names import NotSupplied
from anabranch.vats.scope import thread

CodeName = tuple[str, ...]
"""Its first part says what it is, for a message: "the workflow 'ads'"."""
NOT_DEPLOYED = "has not been deployed since the cluster started."


class Supplies(dict[CodeName, Any]):
    fetch: Callable[[CodeName], Any] | None = None
    """In a host process: asks the owner, which also says what it has withdrawn, or gives None."""

    def __missing__(self, name: CodeName) -> Any:
        if self.fetch is None or (answer := self.fetch(name)) is None:
            raise NotSupplied(f"{name[0]} {NOT_DEPLOYED}")
        code, withdrawn = answer
        for old in withdrawn:
            self.pop(old, None)
        return self.setdefault(name, code)


by_home: dict[str, Supplies] = {}


def supplied(name: CodeName) -> Any:
    """In a turn or an effect: give the code of that name."""
    return by_home[thread.scope.home][name]
