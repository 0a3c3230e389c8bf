"""The administrator's object. It keeps promises of its vats, so nothing waits for a maker."""

import os
import re
import zlib
from functools import partial
from typing import Any

import anabranch as ab
from anabranch.pubsub.subscribers import Batcher
from anabranch.pubsub.topics import EventReceiver, Topic, destroy


class Admin:
    """Its vats come from `maker`, and its files go in `folder`. Adding what is there finds it."""

    def __init__(self, maker: ab.Ref[Any], folder: str | os.PathLike[str]) -> None:
        self._maker, self._folder, self._files = maker, os.path.abspath(folder), 0
        self._topics: ab.Dict[str, dict[str, Any]] = ab.Dict()
        self._subscribers: ab.Dict[str, dict[str, Any]] = ab.Dict()

    def add_topic(self, topic: str) -> ab.Promise[None]:
        if _name(topic) not in self._topics:
            file = self._file("topic", topic)
            vat = self._spawn(topic, Topic, topic, file)
            self._topics[topic] = {"vat": vat, "file": file, "publishers": {}, "subscribers": []}
        return ab.when(self._topics[topic]["vat"], _nothing, partial(_forget, self._topics, topic))

    def remove_topic(self, topic: str) -> ab.Promise[None]:
        """Its publishers and its archive's readers go too. The file stays."""
        found = _find(self._topics, topic, "topic")
        del self._topics[topic]
        ended = [ab.when(receiver, ab.destroy) for receiver in found["publishers"].values()]
        return ab.when(ab.gather([found["vat"], *ended]), _close)

    def add_publisher(self, topic: str, publisher: str) -> Any:
        """Answer with the publisher's `EventReceiver`."""
        found = _find(self._topics, topic, "topic")
        publishers = found["publishers"]
        if _name(publisher) not in publishers:
            publishers[publisher] = self._spawn(topic, EventReceiver, found["vat"], publisher)
        return publishers[publisher]

    def remove_publisher(self, topic: str, publisher: str) -> ab.Promise[None]:
        publishers = _find(self._topics, topic, "topic")["publishers"]
        _find(publishers, publisher, "publisher")
        return ab.when(publishers.pop(publisher), ab.destroy)

    def add_subscriber(
        self, subscriber: str, batch_size: int = 1, batch_seconds: float = 1, push: Any = None
    ) -> Any:
        """Answer with its `SubscriberAgent`. With `push`, events go to `push.receive(events)`."""
        if push is not None and not isinstance(push, ab.Ref):
            raise ab.UsageError('push is a reference: in JSON, {"@": WEBKEY}.')
        if _name(subscriber) not in self._subscribers:
            valid_seconds = isinstance(batch_seconds, int | float) and 0 <= batch_seconds <= 86400
            if type(batch_size) is not int or batch_size < 1 or not valid_seconds:
                raise ab.UsageError("batch_size is at least 1, and batch_seconds 0 to 86,400.")
            file = self._file("subscriber", subscriber)
            vat = self._spawn(subscriber, Batcher, file, batch_size, batch_seconds, push)
            self._subscribers[subscriber] = {"vat": vat, "file": file}
        agent = self._subscribers[subscriber]["vat"].agent(push)
        return ab.when(agent, None, partial(_forget, self._subscribers, subscriber))

    def remove_subscriber(self, subscriber: str) -> ab.Promise[None]:
        """Its subscriptions go too. The file of its deliveries stays."""
        vat = _find(self._subscribers, subscriber, "subscriber")["vat"]
        topics = [t for t, found in self._topics.items() if subscriber in found["subscribers"]]
        ended = [self.unsubscribe(topic, subscriber) for topic in topics]
        del self._subscribers[subscriber]
        return ab.when(ab.gather([vat, *ended]), _close)

    def subscribe(self, topic: str, subscriber: str, replay: bool = False) -> ab.Promise[None]:
        """With `replay`, the subscriber gets the topic's archive first."""
        found = _find(self._topics, topic, "topic")
        batcher = _find(self._subscribers, subscriber, "subscriber")["vat"]
        found["subscribers"] = sorted({*found["subscribers"], subscriber})
        return _change_in_order(found, batcher, partial(_subscribe, subscriber, replay))

    def unsubscribe(self, topic: str, subscriber: str) -> ab.Promise[None]:
        found = _find(self._topics, topic, "topic")
        _find(dict.fromkeys(found["subscribers"]), subscriber, f"subscriber of {topic!r} named")
        found["subscribers"].remove(subscriber)
        return _change_in_order(found, None, partial(_unsubscribe, subscriber))

    def archive(self, topic: str) -> Any:
        """Answer with a new read-only reference to the topic's events, and its revoker."""
        return _find(self._topics, topic, "topic")["file"].read_only()

    def audit(self, subscriber: str) -> Any:
        """The same, for all that was delivered to a subscriber."""
        return _find(self._subscribers, subscriber, "subscriber")["file"].read_only()

    def listing(self) -> dict[str, Any]:
        topics = {
            name: {"publishers": list(found["publishers"]), "subscribers": found["subscribers"]}
            for name, found in self._topics.items()
        }
        return {"topics": topics, "subscribers": list(self._subscribers)}

    def _file(self, kind: str, name: str) -> ab.Promise[Any]:
        """The number keeps a name that is used again, or an older file, apart."""
        slug, path = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:60], ""
        while not path or os.path.exists(path):
            self._files += 1
            path = os.path.join(self._folder, f"{kind}-{slug}-{self._files}.jsonl")
        return self._spawn(name, ab.FarFile, path)

    def _spawn(self, name: str, cls: type, *args: Any) -> ab.Promise[Any]:
        """The vats of one topic, or of one subscriber, share a host, and so their commits."""
        ready = ab.gather([self._maker.hosts(), *args])
        return ab.when(ready, partial(_spawn, self._maker, name, cls))


def _change_in_order(topic: dict[str, Any], batcher: Any, change: Any) -> ab.Promise[None]:
    """Changes of subscriptions reach the topic in order, even while a batcher is being made."""
    changed = ab.when(ab.gather([topic["vat"], batcher, topic.get("changed")]), change)
    topic["changed"] = ab.when(changed, None, _nothing)
    return changed


def _spawn(maker: ab.Ref[Any], name: str, cls: type, ready: list[Any]) -> Any:
    hosts, *args = ready
    name_hash = zlib.crc32(ascii(name).encode())
    return maker.spawn(cls, *args, host=hosts[name_hash % len(hosts)])


def _subscribe(subscriber: str, replay: bool, refs: list[Any]) -> Any:
    return refs[0].subscribe(subscriber, refs[1], replay)


def _unsubscribe(subscriber: str, refs: list[Any]) -> Any:
    return refs[0].unsubscribe(subscriber)


def _close(refs: list[Any]) -> ab.Promise[None]:
    return ab.when(refs[0].close(), partial(destroy, refs[0]))


def _nothing(result: object) -> None:
    return None


def _forget(table: dict[str, Any], name: str, error: Exception) -> None:
    table.pop(name, None)
    raise error


def _name(name: object) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= 200:
        raise ab.UsageError(f"A name is a string of 1 to 200 characters, not {name!r:.60}.")
    return name


def _find(table: dict[str, Any], name: str, what: str) -> Any:
    if _name(name) not in table:
        raise ab.UsageError(f"There is no {what} {name!r}.")
    return table[name]
