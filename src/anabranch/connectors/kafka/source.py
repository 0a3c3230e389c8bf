"""Read Kafka topics. Partitions are assigned by us, and offsets lie in our store."""

import contextlib
import math
import time
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any, Literal

from anabranch.base.errors import ReadError, UnavailableError, UsageError
from anabranch.connectors.following import Follower, PollResult, Positions, Share, TrackRecords
from anabranch.connectors.kafka.client import (
    REQUEST_TIMEOUT,
    KafkaClient,
    KafkaSettings,
    check_topic,
    library,
)
from anabranch.connectors.kafka.formats import DECODERS, Format, KafkaMessage, choose
from anabranch.connectors.source import BATCH, BatchSource, Place, SourceBatch

TopicPartition = tuple[str, int]
_RANGE = 250_000
"""Offsets in one partition of a batch job."""
_DISCOVER_EVERY, _DISCOVER_TIMEOUT, _REPORT_EVERY = 2.0, 3.0, 0.5
_DEFAULTS = {
    "isolation.level": "read_committed",
    "auto.offset.reset": "error",
    "fetch.wait.max.ms": 50,  # other requests wait behind a fetch
    "fetch.queue.backoff.ms": 10,
}


class KafkaSource(BatchSource[Any]):
    """The messages of topics. See `ab.read_kafka` for the options."""

    polled = True

    def __init__(
        self,
        topics: str | Iterable[str],
        *,
        brokers: str | list[str] | None = None,
        format: Format = "json",
        messages: bool = False,
        key_format: Format = "bytes",
        follow: bool | None = None,
        start: Literal["earliest", "latest"] = "earliest",
        group: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        given = [topics] if isinstance(topics, str) else topics
        self.topics = list(dict.fromkeys(map(check_topic, given)))
        if not self.topics:
            raise UsageError("read_kafka was given an empty list of topics.")
        if start not in ("earliest", "latest"):
            raise UsageError(f'start must be "earliest" or "latest", not {start!r:.60}.')
        self.settings = KafkaSettings(
            brokers, config, {"enable.auto.commit", "enable.partition.eof"}
        )
        self.endless, self.spreads, self.start = follow, follow is not False, start
        self.group = group or self.settings.given.get("group.id")
        self._value = choose("format", format, DECODERS)
        self._key = choose("key_format", key_format, DECODERS) if messages else None

    def __str__(self) -> str:
        return f"read_kafka({', '.join(self.topics)})"

    def partitions(self) -> list[tuple[TopicPartition, int, int]]:
        with contextlib.closing(_Consumer(self, "anabranch")) as consumer:
            tracks, missing = consumer.tracks(REQUEST_TIMEOUT)
            if missing:
                raise ReadError(missing)
            spans = [(track, *consumer.span(track)) for track in tracks]
        return [
            (track, start, min(start + _RANGE, high))
            for track, low, high in spans
            for start in range(high if self.start == "latest" else low, high, _RANGE)
        ]

    def size(self, partition: tuple[TopicPartition, int, int]) -> int:
        return (partition[2] - partition[1]) * 200

    def batches(
        self, partition: tuple[TopicPartition, int, int]
    ) -> Iterator[SourceBatch | ReadError]:
        track, start, stop = partition
        with contextlib.closing(_Consumer(self, "anabranch")) as consumer:
            consumer.assign(track, start, stop)
            while consumer.behind:
                pieces = consumer.take(BATCH, REQUEST_TIMEOUT)
                if not pieces:
                    consumer.tracks(REQUEST_TIMEOUT)  # raises if the brokers are down
                for piece in pieces:
                    yield from piece.batches

    def follower(self, share: Share, positions: Positions) -> Follower:
        return _KafkaFollower(self, share, positions)

    def decode(
        self, track: TopicPartition, messages: list[Any]
    ) -> Iterator[SourceBatch | ReadError]:
        kind, name = library().Message, f"{track[0]}, partition {track[1]}"
        if self._key is None and None in (values := list(map(kind.value, messages))):
            messages = [message for message in messages if message.value() is not None]
            values = list(map(kind.value, messages))
        results = map(self._value, values) if self._key is None else map(self._whole, messages)
        done = 0
        while done < len(messages):
            records: list[Any] = []
            error: Exception | None = None
            try:
                records.extend(results)
            except Exception as failure:
                error = failure
            yield SourceBatch(records, partial(_place, name, messages, done))
            if (done := done + len(records)) < len(messages):
                yield _unreadable(name, messages[done], error)
                done += 1

    def _whole(self, message: Any) -> KafkaMessage:
        key, value, (stamped, millis) = message.key(), message.value(), message.timestamp()
        assert self._key is not None
        return KafkaMessage(
            None if key is None else self._key(key),
            None if value is None else self._value(value),
            message.topic(),
            message.partition(),
            message.offset(),
            millis / 1000 if stamped else None,
            message.headers() or [],
        )


def _place(name: str, messages: list[Any], first: int, index: int) -> Place:
    return Place(name, messages[first + index].offset(), "offset")


def _unreadable(name: str, message: Any, cause: Exception | None) -> ReadError:
    error = ReadError(
        f"{name}, offset {message.offset()}: It cannot be decoded: {cause!r:.200}.\n"
        "Pass the topic's format=, or on_error=ab.divert(sink).",
        text=(message.value() or b"").decode(errors="backslashreplace"),
    )
    error.file, error.line = name, message.offset()
    return error


class _Consumer:
    def __init__(self, source: KafkaSource, group: str) -> None:
        self._source, self._kafka = source, library()
        self._client = KafkaClient(
            "Consumer",
            source.settings,
            _DEFAULTS,
            group_id=source.group or group,
            enable_auto_commit=False,
            enable_partition_eof=True,
        )
        self.handle = self._client.handle
        self.offsets: dict[Any, int] = {}
        self.behind: set[Any] = set()
        self._stops: dict[TopicPartition, float] = {}

    def tracks(self, seconds: float) -> tuple[list[TopicPartition], str | None]:
        """Give the partitions, and a message if a topic does not exist."""
        tracks, missing = list[TopicPartition](), None
        for topic in self._source.topics:
            found = self._ask(self.handle.list_topics, topic, seconds).topics[topic]
            if found.error and found.error.code() == found.error.TOPIC_AUTHORIZATION_FAILED:
                raise ReadError(f"The topic {topic!r} may not be read: {found.error.str()}")
            if found.error:
                missing = f"Kafka has no topic {topic!r} ({found.error.str()})."
            tracks += [(topic, number) for number in sorted(found.partitions)]
        return tracks, missing

    def span(self, track: TopicPartition) -> tuple[int, int]:
        ask = self.handle.get_watermark_offsets
        low, high = self._ask(ask, self._kafka.TopicPartition(*track), REQUEST_TIMEOUT)
        return low, high

    def assign(self, track: TopicPartition, offset: int, stop: float = math.inf) -> None:
        self.offsets[track], self._stops[track] = offset, stop
        if offset < stop:
            self.behind.add(track)
            self.handle.incremental_assign([self._kafka.TopicPartition(*track, offset)])

    def take(self, count: int, seconds: float) -> list[TrackRecords]:
        kind, messages = self._kafka.Message, self.handle.consume(count, 0)
        if not messages and (first := self.handle.poll(seconds)) is not None:
            messages = [first, *self.handle.consume(count, 0)]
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
            if self.offsets[track] < (stop := self._stops[track]):
                # The end of a partition may lie beyond its last record, at a transaction's marker.
                following = run[-1].offset() + (not at_end)
                self.offsets[track] = int(min(following, stop))
                if at_end or following >= stop:
                    self.behind.discard(track)
                else:
                    self.behind.add(track)
                run = [m for m in run if m.offset() < stop] if following > stop else run
                runs.setdefault(track, []).extend(() if at_end else run)
        decode = self._source.decode
        return [TrackRecords(t, self.offsets[t], list(decode(t, run))) for t, run in runs.items()]

    def close(self) -> None:
        self.handle.close()

    def _ask(self, request: Any, about: Any, seconds: float) -> Any:
        try:
            if (answer := request(about, timeout=seconds)) is not None:
                return answer
            failure: object = "it timed out"
        except self._kafka.KafkaException as error:
            failure = error
        if not self.offsets:
            self.handle.poll(0)  # runs the error callback
        raise self._client.unavailable(failure)

    def _check_error(self, track: TopicPartition, error: Any) -> None:
        """Raise, unless it only says that the partition has no more for now."""
        if error.code() == error._PARTITION_EOF:  # noqa: SLF001
            return
        reason = self._source.settings.clean(error.str())
        if error.code() == error._AUTO_OFFSET_RESET:  # noqa: SLF001
            raise ReadError(
                f"{track[0]}, partition {track[1]} no longer has offset {self.offsets[track]:,}: "
                f"retention has deleted it, or the topic was made anew ({reason}).\nTo go on from "
                'what is left: config={"auto.offset.reset": "earliest"}.'
            )
        transient = (error._TRANSPORT, error.UNKNOWN_TOPIC_OR_PART, error._UNKNOWN_PARTITION)  # noqa: SLF001
        if error.retriable() or error.code() in transient:
            raise UnavailableError(f"Kafka cannot serve {self._source} now: {reason}")
        raise ReadError(f"{self._source} cannot be read: {reason}")


class _KafkaFollower(Follower):
    def __init__(self, source: KafkaSource, share: Share, positions: Positions) -> None:
        self._source, self._share = source, share
        self._stored = {track: offset for track, (offset, _) in positions.items()}
        self._ids: dict[Any, str] = {track[0]: id for track, (_, id) in positions.items() if id}  # type: ignore[index]
        self._admin = KafkaClient("AdminClient", source.settings, {}).handle
        self._consumer = _Consumer(source, f"anabranch-{share.job}")
        self._discover_at = self._report_at = 0.0
        self._missing: str | None = None
        self._committed: dict[Hashable, int] = {}
        self._reported: dict[Hashable, int] = {}

    def poll(self, count: int, seconds: float) -> PollResult:
        consumer, bounded = self._consumer, self._source.endless is False
        pieces = self._discover_tracks() if time.monotonic() >= self._discover_at else []
        pieces += consumer.take(count, 0 if pieces else seconds)
        pieces = [p._replace(position=(p.position, self._ids.get(p.track[0]))) for p in pieces]  # type: ignore[index]
        return PollResult(
            pieces, list(consumer.behind), bounded and not consumer.behind, self._missing
        )

    def committed(self) -> None:
        self._committed = dict(self._consumer.offsets)
        if time.monotonic() >= self._report_at:
            self._report()

    def close(self) -> None:
        self._report()
        self._consumer.close()

    def _discover_tracks(self) -> list[TrackRecords]:
        consumer, source, first = self._consumer, self._source, not self._discover_at
        tracks, self._missing = consumer.tracks(_DISCOVER_TIMEOUT)
        if self._missing and source.endless is False:
            raise ReadError(self._missing)
        self._check_ids(sorted({topic for topic, _ in tracks}))
        pieces = []
        for track in tracks if first or source.endless is not False else ():
            if track not in consumer.offsets and self._share.has(track):
                low, high = consumer.span(track)
                # A partition that appears later is read whole, whatever `start` says.
                fresh = high if source.start == "latest" and first and not self._stored else low
                stop = high if source.endless is False else math.inf
                consumer.assign(track, self._stored.get(track, fresh), stop)
                pieces.append(TrackRecords(track, consumer.offsets[track]))
        self._discover_at = time.monotonic() + _DISCOVER_EVERY
        return pieces

    def _check_ids(self, topics: list[str]) -> None:
        """A topic that is made anew has the old offsets, but another id."""
        kafka = library()
        asked = kafka.TopicCollection(topics)
        found = (
            self._admin.describe_topics(asked, request_timeout=_DISCOVER_TIMEOUT) if topics else {}
        )
        for topic, description in found.items():
            with contextlib.suppress(kafka.KafkaException):
                id = str(description.result().topic_id)
                if self._ids.setdefault(topic, id) != id:
                    raise ReadError(
                        f"The topic {topic!r} has been made anew, so this job's offsets mean "
                        "nothing.\nTo read it from its start, give the source a new name."
                    )

    def _report(self) -> None:
        """Tell the group, for lag monitors. We never read these offsets back."""
        if self._committed != self._reported:
            kafka, self._reported = library(), self._committed
            self._report_at = time.monotonic() + _REPORT_EVERY
            offsets = [kafka.TopicPartition(*track, at) for track, at in self._committed.items()]  # type: ignore[misc]
            with contextlib.suppress(kafka.KafkaException):
                self._consumer.handle.commit(offsets=offsets, asynchronous=True)
