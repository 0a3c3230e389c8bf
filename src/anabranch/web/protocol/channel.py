"""The sending end of a channel, which carries calls to one web-key exactly once and in order.

It does no I/O. A vat keeps one durably, and `ab.connect` in memory. Any request may be repeated,
and several may be on their way at once.

    POST /calls  {"channel", "lasting", "first", "calls": [...], "taken": [ids], "wait"}
              -> {"received", "more", "answers": [{"id", "result" or "error"}]}

A call has a random id as well as its number, so that a store that was restored from a backup
cannot take an old answer for that of a new call.
"""

import secrets
from collections.abc import Callable, Iterable
from typing import Any

from anabranch.base.errors import MessageTooLargeError, UnavailableError
from anabranch.base.sizes import KB, format_size
from anabranch.vats.containers import Dict, List
from anabranch.vats.references import Once, Ref
from anabranch.web.protocol import transport, wire

MAX_CALLS = 500
"""The most calls in one request, and the most answers in one response."""
CALLED = ""
"""In an answer, stands for the web-key that was called, so that a proxy of it recognises it."""
_ROOM = wire.MAX_BODY - 16 * KB
Answer = dict[str, Any]


def call_text(args: Any, kwargs: Any, webkey: Callable[[Ref[Any]], str]) -> str:
    """Give the arguments as the inside of a JSON object."""
    encoded = {
        "args": [wire.encode(value, webkey) for value in args],
        "kwargs": {name: wire.encode(value, webkey) for name, value in kwargs.items()},
    }
    if len(text := wire.dump(encoded)[1:-1]) > _ROOM - 8 * KB:
        raise MessageTooLargeError(
            f"The arguments take {format_size(len(text))} as JSON, and a call on a web-key may "
            f"take just under {format_size(wire.MAX_BODY)}. Send them in pieces."
        )
    return text


class Channel:
    def __init__(self, lasting: bool) -> None:
        self._id = secrets.token_hex(16)
        self._lasting = lasting
        """Whether the other end must remember it while it is idle."""
        self._received = 0
        """How many calls the other end is known to have."""
        self.unsent: List[tuple[str, int, Any]] = List()
        """(id, size, text) of the calls that the other end is not known to have."""
        self.awaited: Dict[str, Any] = Dict()
        """What the driver gave with each call, until it is answered."""
        self._taken: list[str] = []
        """The ids of the answers that the other end may now forget."""

    def add(
        self, method: str, arguments: str, once: Once | None, token: Any, hide: Any = str
    ) -> None:
        """`token` comes back with the answer. `hide` may encrypt the text that is kept."""
        id = secrets.token_hex(8)
        head = {"id": id, "method": method, "once": once and once[0]}
        text = f"{wire.dump(head)[:-1]},{arguments}}}"
        self.unsent.append((id, len(text) + 1, hide(text)))
        self.awaited[id] = token

    def request(self, wait: float, with_calls: bool = True) -> tuple[dict[str, Any], list[Any]]:
        """Give the next request: its head, and the texts of as many calls as fit."""
        calls, room = list[Any](), _ROOM
        for _, size, text in self.unsent[: MAX_CALLS if with_calls else 0]:
            if (room := room - size) < 0 and calls:
                break
            calls.append(text)
        head = {"channel": self._id, "lasting": self._lasting, "first": self._received + 1}
        return head | {"taken": self._taken[:MAX_CALLS], "wait": wait}, calls

    def take(self, head: dict[str, Any], response: dict[str, Any]) -> list[tuple[Any, Answer]]:
        """Give the answers that are new, each with its call's token."""
        if head["channel"] != self._id:
            return []
        if "error" in response:
            return self.abandon(response["error"])
        newly_received = response["received"] - self._received
        if newly_received > len(self.unsent):
            return self.abandon(OUT_OF_STEP)
        if newly_received > 0:
            del self.unsent[:newly_received]
            self._received += newly_received
        acknowledged = set(head["taken"])
        unacknowledged = [id for id in self._taken if id not in acknowledged]
        arrived = [answer["id"] for answer in response["answers"]]
        self._taken = list(dict.fromkeys(unacknowledged + arrived))
        answers = [a for a in response["answers"] if a["id"] in self.awaited]
        answered = [(self.awaited.pop(answer["id"]), answer) for answer in answers]
        if newly_received >= 0 and not response["more"] and len(self.awaited) > len(self.unsent):
            lost = self.awaited.keys() - {id for id, _, _ in self.unsent}
            answered += [(self.awaited.pop(id), {"error": OUT_OF_STEP}) for id in sorted(lost)]
        return answered

    def abandon(self, error: dict[str, str]) -> list[tuple[Any, Answer]]:
        """Fail every call, and start afresh."""
        tokens = list(self.awaited.values())
        self.__init__(self._lasting)  # type: ignore[misc]
        return [(token, {"error": error}) for token in tokens]


OUT_OF_STEP = {
    "type": "StoreError",
    "message": "The two ends of a web-key are out of step, as when a store is restored from a "
    "backup. This call may have run, or not. Later ones start afresh.",
}


def exchange(webkey: str, head: dict[str, Any], calls: Iterable[str]) -> dict[str, Any]:
    """Give the response, or {"error"} if the channel is over. Raises `UnavailableError`."""
    body = f'{wire.dump(head)[:-1]},"calls":[{",".join(calls)}]}}'
    try:
        response = wire.parse(transport.post(webkey, "calls", body, head["wait"] + 30))
    except wire.Refusal as refusal:
        if refusal.status in (401, 409):
            return {"error": refusal.error}
        raise UnavailableError(f"{webkey.partition('#')[0]}: {refusal.error['message']}") from None
    match response:
        case {"received": int(), "more": bool(), "answers": list(answers)} if all(
            map(_is_answer, answers)
        ):
            known = {name: response[name] for name in ("received", "more", "answers")}
            return known | {"stuck": True} if response.get("stuck") is True else known
    raise UnavailableError(f"{webkey.partition('#')[0]} does not answer as anabranch does.")


def value_of(answer: Answer, reference: Callable[[Any], Any]) -> Any:
    """Give the result, or raise the error."""
    if "error" in answer:
        raise wire.error_from(answer["error"])
    try:
        return wire.decode(answer["result"], reference, 3 * wire.MAX_DEPTH)
    except wire.Refusal as refusal:
        raise wire.error_from(refusal.error) from None


def _is_answer(answer: Any) -> bool:
    match answer:
        case {"id": str(), "error": {"type": str(), "message": str()}}:
            return True
        case {"id": str(), "result": _}:
            return "error" not in answer
    return False
