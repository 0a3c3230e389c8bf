"""Load vats outside any host, to look at them."""

import contextlib
import math
import types
from collections.abc import Iterator
from typing import Any

from anabranch.vats.core import messages as m
from anabranch.vats.core.context import HostContext
from anabranch.vats.core.loaded import LoadedVats
from anabranch.vats.core.names import find, unpack
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.core.records import Incarnation, Limits
from anabranch.vats.core.stand_ins import stand_in_for
from anabranch.vats.core.vat import Vat
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.scope import thread
from anabranch.vats.store.tables import Store
from anabranch.vats.supplies import CodeName, Supplies, by_home


class _AnyCode(Supplies):
    """Stands in for the code of jobs and services, so that their workers can be loaded."""

    def __missing__(self, name: CodeName) -> Any:
        newest = {"number": math.inf, "next_worker": math.inf, "routed": lambda routes: None}
        return types.SimpleNamespace(cls=stand_in_for("", name[0].rpartition(".")[2]), **newest)


class VatReader:
    """Loads vats as a host would, `migrate` included, but never runs a turn or commits."""

    def __init__(self, store: Store, home: str) -> None:
        self._store, self._home = store, home
        self._context = HostContext(
            Incarnation(home, 0, m.Placement(1, lenient=True), 0, 1, 0, "", ""),
            store,
            CLOCK,
            Limits(),
        )
        self._context.is_only_reading = True

    @contextlib.contextmanager
    def load(self, id: int) -> Iterator[Vat | None]:
        """Give None if it is gone, or not yet made. Raises `Undo` or `MissingCode` with the reason
        if a host would put it on hold. The vat is the thread's scope meanwhile."""
        context, outer, supplies = self._context, thread.scope, by_home.get(self._home)
        if supplies is None:
            by_home[self._home] = _AnyCode()
        try:
            with self._store.database.snapshot():
                row = self._store.vat(id)
                if row and not row.born:
                    unpack(row.state, context) if row.state else find(row.class_name)
                vat = LoadedVats(context).wake(id) if row and row.born else None
                if hold := context.group.holds.get(id):
                    raise Undo(hold.reason)
                yield vat
        finally:
            thread.scope = outer
            context.begin(1)
            if supplies is None:
                del by_home[self._home]
