"""The reference to a deployed program.

In the process that deployed it, a call goes straight to its first worker, which saves the commit
that passing through the controller would take. Transactions and `ab.once` calls must pass through
it. So that one caller's calls keep their order, those that follow them take the same way.
"""

import contextlib
import itertools
import threading
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any

from anabranch.base.errors import TimedOutError
from anabranch.programs.runtime.batches import divide, merge_outcomes, part_of, send_call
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
    promise_id,
    require_public,
)
from anabranch.vats.scope import thread
from anabranch.vats.supplies import by_home, supplied

_CALLS_AFTER_A_TRANSACTION = 20
"""After a transaction, this many calls of guarded methods also go through the controller, which can
run them without opening the gates."""
_FIRST_PAUSE, _PAUSE_EVERY, _PAUSE_SECONDS = 200, 2000, 0.02


class Routes:
    """Shared by the references to one service. Callers wait while a deployment holds `lock`."""

    def __init__(self) -> None:
        self.lock, self._turns = threading.RLock(), itertools.count()
        self.supply: ProgramCode | None = None
        self.is_never_direct = False
        """In a shared cluster another process may rescale the service, or run other code."""
        self.workers: list[Ref[Any]] = []
        self._indirect: deque[int] = deque()
        """The promises of calls that went through the controller, and may be unanswered."""
        self._last_was_direct = False
        self._following = 0
        """How many more guarded calls follow the last transaction."""
        self._detours = 0
        """How many calls in a row have gone through the controller only to keep their order."""

    def send(
        self, method: Method, name: str, is_once: bool, args: Any, kwargs: Any
    ) -> Promise[Any]:
        if self.is_never_direct:
            return Method.__call__(method, *args, **kwargs)
        with self.lock:
            if (supply := self.supply) is None:
                return Method.__call__(method, *args, **kwargs)
            is_indirect = is_once
            if name in supply.graph.guarded:
                is_atomic = supply.graph.methods[name].transaction is not None
                is_indirect |= is_atomic or self._following > 0
                self._following = _CALLS_AFTER_A_TRANSACTION if is_atomic else self._following - 1
            if is_indirect:
                self._detours = 0
            elif not (self._indirect and self._could_overtake()):
                self._last_was_direct = True
                return send_call(supply.router, self.workers, next(self._turns), name, args, kwargs)
            if self._last_was_direct:
                self._let_direct_calls_start(supply)
            answer = Method.__call__(method, *args, **kwargs)
            self._indirect.append(promise_id(answer))
            if len(self._indirect) % 1024 == 0:
                self._has_unanswered()
            return answer

    def _client(self) -> Any:
        return caller_for(self.workers[0])

    def _could_overtake(self) -> bool:
        """Is a call through the controller still unanswered, so that a direct one could pass it?

        That would always be so for a caller that never pauses, so now and then this waits briefly.
        """
        self._detours += 1
        if self._detours % _PAUSE_EVERY == _FIRST_PAUSE:
            with contextlib.suppress(TimedOutError):
                self._client().driver.block(lambda: not self._has_unanswered(), 0, _PAUSE_SECONDS)
        return self._has_unanswered()

    def _has_unanswered(self) -> bool:
        pending, indirect = self._client().pending, self._indirect
        while indirect and indirect[0] not in pending:
            indirect.popleft()
        if len(indirect) > 2 * len(pending) + 1024:  # the first is slow
            self._indirect = deque(filter(pending.__contains__, indirect))
        return bool(self._indirect)

    def _let_direct_calls_start(self, supply: ProgramCode) -> None:
        if (client := self._client()).pending:
            client.wait_until_committed()
            if supply.graph.guarded:  # they may be waiting at a gate
                Ref[Any](client.home, supply.controller).open_gates()
        self._last_was_direct = False


class Service(Ref[Any]):
    """The reference that `deploy` gives. It is pickled as a plain reference."""

    __slots__ = ("_controller", "_routes", "_service")

    def __init__(self, entry: Ref[Any], controller: Ref[Any], name: str, routes: Routes) -> None:
        super().__init__(home_of(entry), *address_of(entry))
        self._controller, self._service, self._routes = controller, name, routes

    def __getattr__(self, name: str) -> "ServiceMethod":
        require_public(name)
        if self._routes.supply is not None and not self._routes.is_never_direct:
            self._routes.supply.router[name]  # raises if there is no such method
        return ServiceMethod(self, name, self._controller, self._service)

    def _method_once(self, name: str, once: Any) -> Method:
        return _RoutedMethod(self, name, once)

    def _destroy(self) -> Promise[None]:
        return delete(self._controller, self._routes)


def delete(controller: Ref[Any], routes: Routes) -> Promise[None]:
    with routes.lock:
        routes.supply = None
        return controller.delete()


class _RoutedMethod(Method):
    __slots__ = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Promise[Any]:
        if not isinstance(self._target, Service) or thread.scope is not None:
            return super().__call__(*args, **kwargs)
        routes = self._target._routes  # noqa: SLF001
        return routes.send(self, self._name, self._once is not None, args, kwargs)


class ServiceMethod(_RoutedMethod):
    __slots__ = ("_controller", "_service")

    def __init__(self, entry: Ref[Any], name: str, controller: Ref[Any], service: str) -> None:
        super().__init__(entry, name)
        self._controller, self._service = controller, service

    def __reduce__(self) -> tuple[Any, ...]:
        return ServiceMethod, (self._target, self._name, self._controller, self._service)

    def call_all(self, calls: Sequence[Any], wanted: bool) -> Promise[list[CallOutcome]]:
        caller: Any = caller_for(self._controller)
        with caller:
            if caller.in_turn or supply_name(self._service) in by_home[caller.home]:
                supply: ProgramCode = supplied(supply_name(self._service))
                router, sender = supply.router, getattr(caller, "id", 0)
                workers, stamp, parts = divide(router, self._name, calls, supply.count, sender)
            else:  # only the store's owner has the code, so the controller divides them
                workers, stamp, parts = (
                    bytes(len(calls)),
                    None,
                    [(0, part_of(self._name, [*calls]))],
                )
        answers = self._controller.feed(self._name, stamp, parts, wanted)
        return verbs.when(answers, partial(merge_outcomes, workers))
