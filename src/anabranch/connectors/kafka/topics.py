"""Ask the brokers about topics: their partitions, offsets and limits.

It has a connection of its own, because a broker stops reading from one that is over its quota.
"""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from anabranch.base import retrying
from anabranch.base.errors import ReadError
from anabranch.connectors.kafka.client import (
    REQUEST_TIMEOUT,
    KafkaClient,
    KafkaSettings,
    admin_library,
    library,
)

TopicPartition = tuple[str, int]
Offsets = dict[TopicPartition, int]
NO_ID = "A" * 22
"""The id of every topic, on brokers older than 2.8."""


class TopicListing(NamedTuple):
    partitions: list[TopicPartition]
    ids: dict[str, str]
    missing: str | None
    """A message, if a topic does not exist."""


class TopicLimits(NamedTuple):
    max_message_bytes: int
    compacted: bool


class TopicAdmin:
    def __init__(self, settings: KafkaSettings) -> None:
        self._client = KafkaClient("AdminClient", settings, {})
        self._handle, self._kafka = self._client.handle, library()

    def listing(self, topics: list[str], seconds: float = REQUEST_TIMEOUT) -> TopicListing:
        self._client.run_callbacks()
        asked = self._kafka.TopicCollection(topics)
        partitions, ids, missing = list[TopicPartition](), {}, None
        for topic, answer in self._handle.describe_topics(asked, request_timeout=seconds).items():
            try:
                found = answer.result()
            except self._kafka.KafkaException as failure:
                error = failure.args[0]
                if error.code() == error.TOPIC_AUTHORIZATION_FAILED:
                    raise ReadError(f"The topic {topic!r} may not be read: {error.str()}") from None
                if error.code() != error.UNKNOWN_TOPIC_OR_PART:
                    raise self._unavailable(error) from None
                missing = f"Kafka has no topic {topic!r} ({error.str()})."
            else:
                ids[topic] = str(found.topic_id)
                partitions += sorted((topic, partition.id) for partition in found.partitions)
        self._client.reports.error = None
        return TopicListing(partitions, ids, missing)

    def starts(self, partitions: Iterable[TopicPartition]) -> Offsets:
        return self._offsets(partitions, admin_library().OffsetSpec.earliest, "READ_UNCOMMITTED")

    def ends(self, partitions: Iterable[TopicPartition]) -> Offsets:
        return self._offsets(partitions, admin_library().OffsetSpec.latest, "READ_UNCOMMITTED")

    def readable_ends(self, partitions: Iterable[TopicPartition]) -> Offsets:
        """Give where each partition's oldest open transaction begins, or else its end."""
        level = self._client.settings.given.get("isolation.level", "read_committed")
        return self._offsets(partitions, admin_library().OffsetSpec.latest, level.upper())

    def offsets_at(self, partitions: Iterable[TopicPartition], milliseconds: int) -> Offsets:
        """Give each partition's first message of that time or later, or else its end."""
        ends = self.readable_ends(partitions)
        at_time = partial(admin_library().OffsetSpec.for_timestamp, milliseconds)
        found = self._offsets(ends, at_time, "READ_UNCOMMITTED")
        return {track: found[track] if found[track] >= 0 else ends[track] for track in ends}

    def limits(self, topic: str, seconds: float) -> TopicLimits | None:
        """Give None if the brokers do not say, as when we may not describe the topic's settings."""
        resource = admin_library().ConfigResource("topic", topic)
        with contextlib.suppress(self._kafka.KafkaException, KeyError):
            (answer,) = self._handle.describe_configs([resource], request_timeout=seconds).values()
            found = {name: entry.value for name, entry in answer.result().items()}
            return TopicLimits(
                int(found["max.message.bytes"]), "compact" in found["cleanup.policy"]
            )
        return None

    def close(self) -> None:
        self._client.close()

    def _offsets(
        self, partitions: Iterable[TopicPartition], which: Callable[[], Any], isolation: str
    ) -> Offsets:
        asked = {self._kafka.TopicPartition(*partition): which() for partition in partitions}
        if not asked:
            return {}
        options: Mapping[str, Any] = {
            "isolation_level": self._kafka.IsolationLevel[isolation],
            "request_timeout": REQUEST_TIMEOUT,
        }
        for _ in retrying.HOST.attempts(REQUEST_TIMEOUT / 2):  # a new leader refuses at first
            try:
                answers = self._handle.list_offsets(asked, **options)
                return {(p.topic, p.partition): a.result().offset for p, a in answers.items()}
            except self._kafka.KafkaException as error:
                failure = error.args[0]
        raise self._unavailable(failure)

    def _unavailable(self, error: object) -> Exception:
        self._client.run_callbacks()
        return self._client.unavailable(error)
