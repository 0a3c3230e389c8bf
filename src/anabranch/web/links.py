"""Carry this cluster's calls on web-keys. A part of the office, so all of it is durable."""

from functools import partial
from typing import TYPE_CHECKING, Any

from anabranch.base.errors import UsageError
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import refusal
from anabranch.vats.references import Once, Promise, Ref
from anabranch.vats.scope import thread
from anabranch.web import wire
from anabranch.web.channel import CALLED, Answer, Channel, call_text, exchange, value_of
from anabranch.web.far import Far, _far
from anabranch.web.keys import check_allowed, reference_from
from anabranch.web.secret import seal, unseal

if TYPE_CHECKING:
    from anabranch.web.office import Office

_WAIT, _LONGEST_PAUSE = 0.1, 2.0
"""An effect's threads are few, so late answers are polled for, not waited for."""
_RETRIES = 5
"""Then the effect is made anew, which keeps its pauses short."""


class _Link:
    def __init__(self) -> None:
        self.channel, self.busy, self.round, self.pause = Channel(lasting=True), False, 0, 0.0


class Links:
    def __init__(self, office: "Office") -> None:
        self._office = office
        self._links: Dict[bytes, _Link] = Dict()
        """By sealed web-key."""

    def call(self, number: Any, method: str, arguments: bytes, once: Once | None) -> Promise[Any]:
        sealed, (args, kwargs) = number[0], unpack(arguments, thread.scope)
        try:
            check_allowed(_far(*number), self._office.allowed)
        except wire.Refusal as denied:
            raise wire.error_from(denied.error) from None
        text = call_text(args, kwargs, partial(self._webkey, sealed))
        if sealed not in self._links:
            self._links[sealed] = _Link()
        answer, resolver = verbs.promise()
        (link := self._links[sealed]).channel.add(method, text, once, (resolver, number), seal)
        link.pause = 0.0
        self._send(sealed, link.round)
        return answer

    def _webkey(self, receiver: bytes, ref: Ref[Any]) -> str:
        if isinstance(ref, Far):
            return ref._webkey
        if (base := self._office.base) is None:
            raise UsageError(f"{ref!r} can go to another cluster only once this one is served.")
        return self._office.keys.webkey(ref, base, receiver.hex(), None)

    def _send(self, sealed: bytes, round: int) -> None:
        link = self._links[sealed]
        if not link.busy and round == link.round:
            link.busy, link.round = True, round + 1
            head, calls = link.channel.request(_WAIT)
            sent = verbs.effect(call_web_key, sealed, head, calls, retries=_RETRIES)
            verbs.when(sent, partial(self._heard, sealed, head), partial(self._go_on, sealed))

    def _heard(self, sealed: bytes, head: dict[str, Any], text: bytes) -> None:
        link = self._links[sealed]
        waiting = len(link.channel.unsent) + len(link.channel.awaited)
        for (resolver, number), answer in link.channel.take(head, wire.parse(unseal(text))):
            self._settle(resolver, number, answer)
        moved = len(link.channel.unsent) + len(link.channel.awaited) < waiting
        link.pause = 0.0 if moved else min(1.25 * link.pause + 0.01, _LONGEST_PAUSE)
        self._go_on(sealed)

    def _go_on(self, sealed: bytes, error: Exception | None = None) -> None:
        link = self._links[sealed]
        link.busy = False
        if link.pause and link.channel.awaited and not (link.channel.unsent and link.pause < 0.1):
            verbs.after(link.pause, self._send, sealed, link.round)
        elif link.channel.awaited:
            self._send(sealed, link.round)

    def _settle(self, resolver: Ref[Any], number: Any, answer: Answer) -> None:
        try:
            resolver.resolve(value_of(answer, partial(self._reference, _far(*number))))
        except Exception as error:
            if answer.get("refused") or answer.get("error") == wire.unknown_key().error:
                refusal(error, thread.scope.id, number)
            resolver.reject(error.with_traceback(None))

    def _reference(self, called: Far, webkey: Any) -> Ref[Any]:
        """An answer may lead back to the address that gave it. Any other must be allowed."""
        if webkey == CALLED:
            return called
        office = self._office
        ref = reference_from(webkey, office.keys.as_argument, thread.scope.home, office.base)
        if isinstance(ref, Far) and ref._base.origin == called._base.origin:
            return Far(ref._webkey, called._foreign)
        return ref


def call_web_key(sealed: bytes, head: dict[str, Any], calls: list[bytes]) -> bytes:
    """Stores name this function."""
    return seal(wire.dump(exchange(unseal(sealed), head, map(unseal, calls))))
