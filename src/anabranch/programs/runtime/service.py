"""The reference to a deployed program. In the process that deployed it, a call goes straight to its
first worker, which saves the commit that passing through the controller would take."""

import itertools
import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from anabranch.programs.runtime.batches import divide, merge_outcomes
from anabranch.programs.runtime.loading import ProgramCode, supply_name
from anabranch.vats import verbs
from anabranch.vats.bulk import CallOutcome
from anabranch.vats.references import (
    Method,
    Promise,
    Ref,
    address_of,
    caller_for,
    home_of,
    require_public,
)
from anabranch.vats.scope import thread
from anabranch.vats.supplies import supplied


class Routes:
    """Shared by the references to one service. Callers wait while a deployment holds `lock`."""

    def __init__(self) -> None:
        self.lock, self.turns = threading.RLock(), itertools.count()
        self.supply: ProgramCode | None = None
        self.workers: list[Ref[Any]] = []


class Service(Ref[Any]):
    """The reference that `deploy` gives. It is pickled as a plain reference."""

    __slots__ = ("_controller", "_routes", "_service")

    def __init__(self, entry: Ref[Any], controller: Ref[Any], name: str, routes: Routes) -> None:
        super().__init__(home_of(entry), *address_of(entry))
        self._controller, self._service, self._routes = controller, name, routes

    def __getattr__(self, name: str) -> "ServiceMethod":
        require_public(name)
        if self._routes.supply is not None:
            self._routes.supply.router[name]  # raises if there is no such method
        return ServiceMethod(self, name, self._controller, self._service)


class ServiceMethod(Method):
    __slots__ = ("_controller", "_service")

    def __init__(self, entry: Ref[Any], name: str, controller: Ref[Any], service: str) -> None:
        super().__init__(entry, name)
        self._controller, self._service = controller, service

    def __reduce__(self) -> tuple[Any, ...]:
        return ServiceMethod, (self._target, self._name, self._controller, self._service)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Promise[Any]:
        if not isinstance(self._target, Service) or thread.scope is not None:
            return super().__call__(*args, **kwargs)
        routes = self._target._routes  # noqa: SLF001
        with routes.lock:
            if routes.supply is None:
                return super().__call__(*args, **kwargs)
            count, turn = len(routes.workers), next(routes.turns)
            (worker,), stamp = routes.supply.router.route(
                self._name, [args], kwargs, count, 0, turn
            )
            return routes.workers[worker].call(self._name, stamp, args, kwargs)

    def call_all(self, calls: Sequence[Any], wanted: bool) -> Promise[list[CallOutcome]]:
        caller: Any = caller_for(self._controller)
        with caller:
            supply: ProgramCode = supplied(supply_name(self._service))
            sender = getattr(caller, "id", 0)
            workers, stamp, parts = divide(supply.router, self._name, calls, supply.count, sender)
        answers = self._controller.feed(self._name, stamp, parts, wanted)
        return verbs.when(answers, partial(merge_outcomes, workers))
