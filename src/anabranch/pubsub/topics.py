"""From a publisher to the batchers. An event travels as its line of the archive."""

import json
from functools import partial
from typing import Any

import anabranch as ab

MAX_EVENT, MAX_DEPTH = 256 * 1024, 32


class EventReceiver:
    """One publisher's right to publish to one topic."""

    def __init__(self, topic: ab.Ref["Topic"], name: str) -> None:
        self._topic, self._name = topic, name
        self._count, self._last = 0, "null"

    def publish(self, data: Any) -> ab.Promise[int]:
        """Answer with the event's number in its topic."""
        return self.publish_all([data])

    def publish_all(self, events: list[Any]) -> ab.Promise[int]:
        """Take all or none. Answer with the number of the last."""
        if not isinstance(events, list | tuple):
            raise ab.UsageError("publish_all takes a list of events.")
        texts = list(map(_as_json, events))
        numbered = self._topic.post(self._name, texts)
        self._count += len(texts)
        self._last = texts[-1] if texts else self._last
        return numbered

    def last(self) -> dict[str, Any]:
        """Say how many events it has taken, and the last, for a publisher that lost an answer."""
        return {"count": self._count, "data": json.loads(self._last)}


class Topic:
    def __init__(self, name: str, archive: ab.Ref[ab.FarFile]) -> None:
        self._name, self._archive = name, archive
        self._count = self._length = 0
        """The events in the archive, and its bytes."""
        self._serial = 0
        self._subscriptions: dict[str, Subscription] = {}

    def post(self, publisher: str, texts: list[str]) -> int:
        head = json.dumps({"topic": self._name, "publisher": publisher, "time": ab.now()})[:-1]
        numbered = enumerate(texts, self._count + 1)
        lines = [f'{head}, "number": {number}, "data": {text}}}' for number, text in numbered]
        if lines:
            data = "\n".join([*lines, ""]).encode()
            self._archive.append(data, wait=False)
            self._count += len(lines)
            self._length += len(data)
            for subscription in self._subscriptions.values():
                if subscription.replayed is None:
                    subscription.batcher.take(lines)
        return self._count

    def subscribe(self, name: str, batcher: ab.Ref[Any], replay: bool) -> None:
        if name not in self._subscriptions:
            self._serial += 1
            self._subscriptions[name] = Subscription(batcher, self._serial)
            self._replay(name, self._serial, {"lines": [], "next": 0 if replay else self._length})

    def unsubscribe(self, name: str) -> None:
        self._subscriptions.pop(name, None)

    def close(self) -> ab.Promise[None]:
        return ab.when(self._archive.length(), partial(destroy, self._archive))

    def _replay(self, name: str, serial: int, read: dict[str, Any]) -> None:
        """New events come from the archive too, until it has caught up."""
        if (subscription := self._subscriptions.get(name)) and subscription.serial == serial:
            subscription.batcher.take(read["lines"])
            subscription.replayed = read["next"] if read["next"] < self._length else None
            if subscription.replayed is not None:
                ab.when(self._archive.lines(read["next"]), partial(self._replay, name, serial))


class Subscription:
    """One subscriber's right to one topic's events. It lives in the topic's vat."""

    def __init__(self, batcher: ab.Ref[Any], serial: int) -> None:
        self.batcher, self.serial = batcher, serial
        self.replayed: int | None = None
        """Its offset in the archive, while it is catching up."""


def destroy(ref: ab.Ref[Any], result: object) -> ab.Promise[None]:
    return ab.destroy(ref)


def _as_json(data: Any) -> str:
    try:
        text = json.dumps(data, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ab.UsageError(f"An event must be plain JSON: {error}.") from None
    may_be_deep = text.count("[") + text.count("{") > MAX_DEPTH
    if len(text) > MAX_EVENT or (may_be_deep and _depth(data) > MAX_DEPTH):
        raise ab.UsageError(f"An event has at most {MAX_EVENT:,} bytes and {MAX_DEPTH} levels.")
    return text


def _depth(data: Any) -> int:
    items = data.values() if isinstance(data, dict) else data
    return 1 + max(map(_depth, items), default=0) if isinstance(data, dict | list | tuple) else 0
