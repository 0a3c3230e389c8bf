"""Carry this cluster's calls on web-keys. A part of the gateway, so all of it is durable."""

from functools import partial
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import UsageError
from anabranch.base.stored import HasOldFields
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.core.names import unpack
from anabranch.vats.core.outcomes import refusal
from anabranch.vats.references import Once, Promise, Ref
from anabranch.vats.scope import thread
from anabranch.web.channels.keys import check_allowed, reference_from
from anabranch.web.channels.state import GatewayState
from anabranch.web.client.references import WebRef, _web_ref, base_of, is_foreign, webkey_of
from anabranch.web.protocol import wire
from anabranch.web.protocol.channel import CALLED, Answer, Channel, call_text, exchange, value_of
from anabranch.web.protocol.secret import seal, unseal

_WAIT = 0.1
"""An effect's threads are few, so late answers are polled for, not waited for."""
_RETRIES = 5
"""After this many retries a new effect is started, so that the pauses between them stay short."""


class _OutgoingChannel:
    def __init__(self) -> None:
        self.channel = Channel(lasting=True)
        self.busy = False
        """Whether a request is on its way."""
        self.round = 0
        """Counts the requests, so that a timer from before the last one does nothing."""
        self.pause = 0.0
        """The seconds to wait before asking again for late answers."""


class OutgoingChannels(HasOldFields):
    def __init__(self, gateway: GatewayState) -> None:
        self._gateway = gateway
        self._channels: Dict[bytes, _OutgoingChannel] = Dict()
        """By sealed web-key."""

    def call(self, number: Any, method: str, arguments: bytes, once: Once | None) -> Promise[Any]:
        sealed, _ = number
        args, kwargs = unpack(arguments, thread.scope)
        try:
            check_allowed(_web_ref(*number), self._gateway.allowed)
        except wire.Refusal as denied:
            raise wire.error_from(denied.error) from None
        text = call_text(args, kwargs, partial(self._webkey, sealed))
        if sealed not in self._channels:
            self._channels[sealed] = _OutgoingChannel()
        answer, resolver = verbs.promise()
        outgoing = self._channels[sealed]
        outgoing.channel.add(method, text, once, (resolver, number), seal)
        outgoing.pause = 0.0
        self._send(sealed, outgoing.round)
        return answer

    def _webkey(self, receiver: bytes, ref: Ref[Any]) -> str:
        if isinstance(ref, WebRef):
            return webkey_of(ref)
        if (base := self._gateway.base) is None:
            raise UsageError(f"{ref!r} can go to another cluster only once this one is served.")
        return self._gateway.keys.webkey(ref, base, receiver.hex(), None)

    def _send(self, sealed: bytes, round: int) -> None:
        outgoing = self._channels[sealed]
        if not outgoing.busy and round == outgoing.round:
            outgoing.busy, outgoing.round = True, round + 1
            head, calls = outgoing.channel.request(_WAIT)
            sent = verbs.effect(call_web_key, sealed, head, calls, retries=_RETRIES)
            verbs.when(sent, partial(self._on_response, sealed, head), partial(self._go_on, sealed))

    def _on_response(self, sealed: bytes, head: dict[str, Any], text: bytes) -> None:
        outgoing = self._channels[sealed]
        waiting = len(outgoing.channel.unsent) + len(outgoing.channel.awaited)
        response = wire.parse(unseal(text))
        for (resolver, number), answer in outgoing.channel.take(head, response):
            self._settle(resolver, number, answer)
        moved = len(outgoing.channel.unsent) + len(outgoing.channel.awaited) < waiting
        outgoing.pause = 0.0 if moved else retrying.WEB_ANSWER.longer(outgoing.pause)
        self._go_on(sealed)

    def _go_on(self, sealed: bytes, error: Exception | None = None) -> None:
        outgoing = self._channels[sealed]
        outgoing.busy = False
        if not outgoing.channel.awaited:
            return
        has_new_calls = outgoing.channel.unsent and outgoing.pause < 0.1
        if outgoing.pause and not has_new_calls:
            verbs.after(outgoing.pause, self._send, sealed, outgoing.round)
        else:
            self._send(sealed, outgoing.round)

    def _settle(self, resolver: Ref[Any], number: Any, answer: Answer) -> None:
        try:
            reference = partial(self._reference, _web_ref(*number))
            resolver.resolve(value_of(answer, reference))
        except Exception as error:
            if answer.get("refused") or answer.get("error") == wire.unknown_key().error:
                refusal(error, thread.scope.id, number)
            resolver.reject(error.with_traceback(None))

    def _reference(self, called: WebRef, webkey: Any) -> Ref[Any]:
        """An answer may lead back to the address that gave it. Any other must be allowed."""
        if webkey == CALLED:
            return called
        gateway = self._gateway
        ref = reference_from(webkey, gateway.keys.as_argument, thread.scope.home, gateway.base)
        if isinstance(ref, WebRef) and base_of(ref).origin == base_of(called).origin:
            return WebRef(webkey_of(ref), is_foreign(called))
        return ref


def call_web_key(sealed: bytes, head: dict[str, Any], calls: list[bytes]) -> bytes:
    """The effect that makes one request. Its arguments and result are stored, so encrypted."""
    response = exchange(unseal(sealed), head, map(unseal, calls))
    return seal(wire.dump(response))
