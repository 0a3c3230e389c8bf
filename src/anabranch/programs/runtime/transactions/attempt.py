"""One run of one call. It works on objects of its own, so it changes nothing until it is committed.

It is also the thread's scope, and keeps back the calls and effects that the method sends.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

from anabranch.base.errors import UsageError
from anabranch.programs.runtime.looking_ahead import Missing
from anabranch.programs.runtime.transactions.entries import (
    MAX_BYTES,
    too_much,
)
from anabranch.vats.core.paging import VatPages
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import Once, Promise, Ref
from anabranch.vats.scope import Scope


class Attempt(Scope):
    """One object serves for call after call."""

    in_turn = True

    def __init__(self, vat: Vat) -> None:
        super().__init__(vat.home)
        self._vat, self.heap, self.now = vat, vat.heap, vat.now
        self.largest_value = VatPages(vat.id, vat.host).largest_value
        self.begin(0)

    def begin(self, look_ahead: int) -> None:
        self.is_missing = False
        self.look_ahead = look_ahead
        """How many more items a loop may try, once a key is missing."""
        self.refusal: Exception | None = None
        self.sends: list[Callable[[], object]] = []
        self.has_used_the_vat = False
        self.bytes_sent = 0

    def miss(self) -> NoReturn:
        self.is_missing = True
        raise Missing

    def refuse(self, error: Exception) -> NoReturn:
        """Fail the call, whatever its own handlers would do."""
        self.refusal, self.look_ahead = self.refusal or error, 0
        self.miss()

    def call(
        self, target: Ref[Any] | Promise[Any], method: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        if not isinstance(target, Ref):
            self.no_promises()
        return self._send(partial(self._vat.call, target, method, arguments, once), len(arguments))

    def effect(self, name: str, call: bytes, *args: Any, **kwargs: Any) -> Promise[Any]:
        return self._send(partial(self._vat.effect, name, call, *args, **kwargs), len(call))

    def _send(self, send: Callable[[], object], size: int) -> Promise[Any]:
        self.has_used_the_vat = True
        self.sends.append(send)
        self.bytes_sent += size + 100
        if self.bytes_sent > MAX_BYTES:
            self.refuse(too_much("Its calls and effects are too large"))
        return Promise(self, 0)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.no_promises()

    def no_promises(self) -> NoReturn:
        self.has_used_the_vat = True
        raise UsageError(
            "An atomic method can send calls and effects, but cannot use or return their promises, "
            "set a timer or spawn a vat.\n"
            "Call a vat that does it. The call leaves after the commit."
        )
