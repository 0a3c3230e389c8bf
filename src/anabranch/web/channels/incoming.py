"""The receiving end of channels. A part of the gateway: a call's number and its sending commit
together, and its answer is kept until the caller has taken it."""

import itertools
from functools import partial
from typing import Any

from anabranch.base.errors import Error
from anabranch.base.stored import HasOldFields
from anabranch.vats import verbs
from anabranch.vats.containers import Dict
from anabranch.vats.references import PING, Method, Promise, Ref, ping
from anabranch.vats.scope import thread
from anabranch.web.channels.keys import check_allowed, reference_from
from anabranch.web.channels.state import GatewayState
from anabranch.web.protocol import wire
from anabranch.web.protocol.addresses import Base, Origin
from anabranch.web.protocol.channel import CALLED, MAX_CALLS, OUT_OF_STEP
from anabranch.web.protocol.once import once_for
from anabranch.web.protocol.secret import seal, unseal

MAX_CHANNELS = 10_000
"""The most channels to one web-key."""
MAX_OPEN = 10_000
"""The most calls of one channel whose answers have not been taken."""
_FORGOTTEN_AFTER = 600.0
ChannelName = tuple[bytes, str]
"""The hash of the key, and the caller's name for the channel."""
Response = tuple[int, bytes]
"""A status, and sealed JSON."""


class _IncomingChannel(HasOldFields):
    def __init__(self, target: Ref[Any]) -> None:
        self.target = target
        self.received = self.running = 0
        """How many calls have arrived, and how many of them have no answer yet."""
        self.used_at = verbs.now()
        self.answers: Dict[str, tuple[bool, bytes]] = Dict()
        """By the call's id: whether it says that the key is revoked, and its sealed JSON."""
        self.arrival: tuple[Promise[Any], Ref[Any]] | None = None


class IncomingChannels(HasOldFields):
    def __init__(self, gateway: GatewayState) -> None:
        self._gateway = gateway
        self._channels: Dict[ChannelName, _IncomingChannel] = Dict()
        self._counts: Dict[bytes, int] = Dict()

    def accept(self, digest: bytes, body: bytes, base: Base, allowed: list[Origin]) -> Any:
        """Give a `Response`, or a promise of one. The body has passed `check_request`."""
        request = wire.parse(unseal(body))
        grant = self._gateway.keys.grants.get(digest)
        if grant is None:
            return _response(wire.unknown_key())
        name = digest, request["channel"]
        channel = self._channels.get(name)
        skips_calls = request["first"] > (channel.received if channel else 0) + 1
        polls_unknown_channel = channel is None and not request["calls"]
        if skips_calls or polls_unknown_channel:
            return _refuse_if_key_works(grant.ref, wire.Refusal(409, *OUT_OF_STEP.values()))
        if channel is None:
            if self._counts.get(digest, 0) >= MAX_CHANNELS:
                message = f"A web-key can have at most {MAX_CHANNELS:,} callers at a time."
                return _refuse_if_key_works(
                    grant.ref, wire.Refusal(429, "UnavailableError", message)
                )
            channel = self._channels[name] = _IncomingChannel(grant.ref)
            self._counts[digest] = self._counts.get(digest, 0) + 1
            if not request["lasting"]:
                verbs.after(_FORGOTTEN_AFTER, self._expire, name)
        channel.used_at = verbs.now()
        for id in request["taken"]:
            channel.answers.pop(id, None)
        room = max(0, MAX_OPEN - channel.running - len(channel.answers))
        repeated = channel.received + 1 - request["first"]
        for call in request["calls"][repeated : repeated + room]:
            channel.received += 1
            channel.running += 1
            self._start(name, channel.target, call, base, allowed)
        if channel.answers or not channel.running or not request["wait"]:
            return self._respond(name)
        channel.arrival = channel.arrival or verbs.promise()
        respond = partial(self._respond, name)
        return verbs.when(verbs.timeout(channel.arrival[0], request["wait"]), respond, respond)

    def _start(
        self, name: ChannelName, target: Ref[Any], call: Any, base: Base, allowed: Any
    ) -> None:
        def reference(webkey: Any) -> Ref[Any]:
            found = reference_from(webkey, self._gateway.keys.as_argument, thread.scope.home, base)
            return check_allowed(found, allowed)

        failed = partial(self._failed, name, call["id"], target)
        try:
            method = PING if call["method"] == PING else wire.check_method(call["method"])
            written = wire.call_in(call, "id", "method", "once")
            once = once_for(name[0], call.get("once"), method, written)
            args, kwargs = wire.decode_call(*written, reference)
            answer = Method(target, method, once)(*args, **kwargs)
        except wire.Refusal as refusal:
            verbs.when(ping(target), partial(self._refuse, name, call["id"], refusal), failed)
        except Error as error:
            failed(error)
        else:
            verbs.when(answer, partial(self._succeeded, name, call["id"], target, base), failed)

    def _succeeded(
        self, name: ChannelName, id: str, target: Ref[Any], base: Base, value: Any
    ) -> None:
        def webkey(ref: Ref[Any]) -> str:
            return CALLED if ref == target else self._gateway.keys.webkey(ref, base, "", name[0])

        try:
            self._keep(name, id, f'"result":{wire.encode_result(value, webkey)}')
        except wire.Refusal as refusal:
            self._refuse(name, id, refusal)

    def _failed(self, name: ChannelName, id: str, target: Ref[Any], error: Exception) -> None:
        self._refuse(name, id, wire.refusal_for(error, target))

    def _refuse(
        self, name: ChannelName, id: str, refusal: wire.Refusal, alive: None = None
    ) -> None:
        text = wire.dump({"error": refusal.error, "refused": refusal.status in (401, 403)})
        self._keep(name, id, text[1:-1], refusal.status == 401)

    def _keep(self, name: ChannelName, id: str, text: str, revoked: bool = False) -> None:
        if channel := self._channels.get(name):
            channel.running -= 1
            channel.answers[id] = revoked, seal(f'{{"id":{wire.dump(id)},{text}}}')
            if channel.arrival:
                channel.arrival[1].resolve()
                channel.arrival = None

    def _respond(self, name: ChannelName, waited: object = None) -> Response:
        if (channel := self._channels.get(name)) is None:
            return _response(wire.Refusal(409, *OUT_OF_STEP.values()))
        # Calls that passed before a revocation get their answers first.
        if (
            channel.answers
            and not channel.running
            and all(revoked for revoked, _ in channel.answers.values())
        ):
            return _response(wire.unknown_key())
        answers, room = [], wire.MAX_BODY
        for _, sealed in itertools.islice(channel.answers.values(), MAX_CALLS):
            answers.append(unseal(sealed))
            if (room := room - len(sealed)) < 0:
                break
        more = wire.dump(bool(channel.running) or len(answers) < len(channel.answers))
        text = f'{{"received":{channel.received},"more":{more},"answers":[{",".join(answers)}]}}'
        return 200, seal(text)

    def _expire(self, name: ChannelName) -> None:
        if (left := self._channels[name].used_at + _FORGOTTEN_AFTER - verbs.now()) > 0:
            verbs.after(left, self._expire, name)
        else:
            del self._channels[name]
            self._counts[name[0]] -= 1


def check_request(request: Any) -> None:
    match request:
        case {
            "channel": str(channel),
            "lasting": bool(),
            "first": int(first),
            "calls": list(calls),
            "taken": list(taken),
            "wait": int(wait) | float(wait),
        } if (
            first > 0
            and 0 <= wait <= 30
            and max(len(calls), len(taken)) <= MAX_CALLS
            and all(isinstance(call, dict) and "method" in call for call in calls)
            and all(map(_is_id, [channel, *taken, *(call.get("id") for call in calls)]))
        ):
            wire.decode(request, None, wire.MAX_DEPTH + 4)
        case _:
            raise wire.bad_request("That is not a channel's request. Use /call/METHOD.")


def _is_id(text: object) -> bool:
    return isinstance(text, str) and len(text) <= 64


def _response(refusal: wire.Refusal, alive: None = None) -> Response:
    return refusal.status, seal(wire.dump({"error": refusal.error}))


def _refuse_if_key_works(target: Ref[Any], refusal: wire.Refusal) -> Promise[Response]:
    """The holder of a revoked key must learn no more than that of an unknown one."""
    return verbs.when(ping(target), partial(_response, refusal), partial(_dead, target))


def _dead(target: Ref[Any], error: Exception) -> Response:
    return _response(wire.refusal_for(error, target))
