"""Fetch messages from the partitions that we assign, each from one offset up to another."""

import contextlib
import math
import time
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from anabranch.base.errors import ReadError, UnavailableError
from anabranch.connectors.kafka.client import REQUEST_TIMEOUT, KafkaClient, KafkaSettings, library
from anabranch.connectors.kafka.topics import Offsets, TopicPartition

_DEFAULTS = {
    "isolation.level": "read_committed",
    "auto.offset.reset": "error",
    "fetch.wait.max.ms": 50,  # other requests wait behind a fetch
    "fetch.queue.backoff.ms": 10,
}
_THROTTLE_NOTICE = 30.0
"""The seconds of being throttled without getting a message, after which that is reported."""


class PartitionConsumer:
    def __init__(self, settings: KafkaSettings, group: str, shown: str) -> None:
        self._shown, self._kafka = shown, library()
        self._client = KafkaClient(
            "Consumer",
            settings,
            _DEFAULTS,
            group_id=group,
            enable_auto_commit=False,
            enable_partition_eof=True,
        )
        self._handle = self._client.handle
        self._stops: dict[TopicPartition, float] = {}
        self._served_at = time.monotonic()
        """When it last got a message, or was not being throttled."""
        self.offsets: Offsets = {}
        self.behind: set[TopicPartition] = set()
        """The partitions that have more to give now, or have not reached their stop."""
        self.held_since: dict[TopicPartition, float] = {}
        """The partitions that give no more before their stop, as behind an open transaction."""

    def assign(self, track: TopicPartition, offset: int, stop: float = math.inf) -> None:
        self.offsets[track], self._stops[track] = offset, stop
        if offset != stop:  # beyond the stop, the broker says that there is no such offset
            self.behind.add(track)
            self._handle.incremental_assign([self._kafka.TopicPartition(*track, offset)])

    def take(self, count: int, seconds: float) -> dict[TopicPartition, list[Any]]:
        """Give the messages of each partition whose offset may have moved."""
        kind, messages = self._kafka.Message, self._handle.consume(count, 0)
        if not messages and (first := self._handle.poll(seconds)) is not None:
            messages = [first, *self._handle.consume(count, 0)]
        if messages or time.monotonic() > self._client.reports.throttled_until + REQUEST_TIMEOUT:
            self._served_at = time.monotonic()
        faults = map(bool, map(kind.error, messages))
        kinds = zip(map(kind.topic, messages), map(kind.partition, messages), faults, strict=True)
        runs: dict[TopicPartition, list[Any]] = {}
        done = 0
        for (topic, number, at_end), same in groupby(kinds):
            track = (topic, number)
            run = messages[done : done + len(list(same))]
            done += len(run)
            for message in run if at_end else ():
                self._check_error(track, message.error())
            if (stop := self._stops[track]) == math.inf or track in self.behind:
                # The end of a partition may lie beyond its last record, at a transaction's marker.
                following = run[-1].offset() + (not at_end)
                self._advance(track, following, at_end)
                run = [m for m in run if m.offset() < stop] if following > stop else run
                runs.setdefault(track, []).extend(() if at_end else run)
        return runs

    def quota_trouble(self) -> str | None:
        if time.monotonic() < self._served_at + _THROTTLE_NOTICE:
            return None
        return (
            f"Kafka throttles {self._shown}, and gives it no messages. A broker never sends a "
            "batch of messages that is larger than the quota allows in 10 s. If this lasts, raise "
            "the client's consumer_byte_rate."
        )

    def report(self, offsets: Mapping[TopicPartition, int]) -> None:
        """Tell the group, for lag monitors. We never read these offsets back."""
        listed = [self._kafka.TopicPartition(*track, at) for track, at in offsets.items()]
        with contextlib.suppress(self._kafka.KafkaException):
            self._handle.commit(offsets=listed, asynchronous=True)

    def close(self) -> None:
        self._client.close()

    def _advance(self, track: TopicPartition, following: int, at_end: bool) -> None:
        stop = self._stops[track]
        self.offsets[track] = int(min(following, stop))
        self.held_since.pop(track, None)
        if following >= stop or (at_end and stop == math.inf):
            self.behind.discard(track)
        else:
            self.behind.add(track)
            if at_end:
                self.held_since[track] = time.monotonic()

    def _check_error(self, track: TopicPartition, error: Any) -> None:
        """Raise, unless it only says that the partition has no more for now."""
        if error.code() == error._PARTITION_EOF:  # noqa: SLF001
            return
        reason = self._client.settings.clean(error.str())
        if error.code() == error._AUTO_OFFSET_RESET:  # noqa: SLF001
            raise ReadError(
                f"{track[0]}, partition {track[1]} no longer has offset {self.offsets[track]:,}: "
                "retention has deleted it, the brokers have lost it, or the topic was made anew "
                f"({reason}).\nTo go on from what is left: "
                'config={"auto.offset.reset": "earliest"}.'
            )
        transient = (error._TRANSPORT, error.UNKNOWN_TOPIC_OR_PART, error._UNKNOWN_PARTITION)  # noqa: SLF001
        if error.retriable() or error.code() in transient:
            raise UnavailableError(f"Kafka cannot serve {self._shown} now: {reason}")
        raise ReadError(f"{self._shown} cannot be read: {reason}")
