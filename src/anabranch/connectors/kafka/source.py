"""Read Kafka topics. Partitions are assigned by us, and offsets lie in our store."""

import contextlib
import datetime
import math
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal

from anabranch.base import retrying
from anabranch.base.errors import ReadError, UnavailableError, UsageError
from anabranch.connectors.following import Follower, PollResult, Positions, Share, TrackRecords
from anabranch.connectors.kafka.avro import AvroDecoder
from anabranch.connectors.kafka.client import (
    REQUEST_TIMEOUT,
    KafkaSettings,
    check_topic,
    library,
    log,
)
from anabranch.connectors.kafka.consumer import PartitionConsumer
from anabranch.connectors.kafka.formats import DECODERS, Format, KafkaMessage, choose
from anabranch.connectors.kafka.registry import Registry, RegistrySpec
from anabranch.connectors.kafka.topics import NO_ID, Offsets, TopicAdmin, TopicPartition
from anabranch.connectors.source import BATCH, BatchSource, Place, SourceBatch

Start = Literal["earliest", "latest"] | datetime.datetime | float
_RANGE = 250_000
"""A batch job cuts a Kafka partition into ranges of this many offsets."""
_DISCOVER_EVERY, _DISCOVER_TIMEOUT, _REPORT_EVERY = 2.0, 3.0, 0.5
_TRANSACTION_NOTICE, _TRANSACTION_WAIT = 3.0, 90.0
"""The seconds after which waiting for an open transaction is reported, and a batch job gives up.
By default, brokers abort a dead producer's transaction within 70."""
_START_AT_ENDS = "start at the ends"
"""A track that a reader has until it has found the offsets that `start` stands for."""


class KafkaSource(BatchSource[Any]):
    """The messages of topics. See `ab.read_kafka` for the options."""

    polled = True

    start_time: int | None = None  # a source that an earlier release has pickled lacks it

    def __init__(
        self,
        topics: str | Iterable[str],
        *,
        brokers: str | list[str] | None = None,
        format: Format = "json",
        messages: bool = False,
        key_format: Format = "bytes",
        follow: bool | None = None,
        start: Start = "earliest",
        registry: RegistrySpec | None = None,
        group: str | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        given = [topics] if isinstance(topics, str) else topics
        self.topics = list(dict.fromkeys(map(check_topic, given)))
        if not self.topics:
            raise UsageError("read_kafka was given an empty list of topics.")
        self.start_time = _milliseconds(start)
        self.settings = KafkaSettings(
            brokers, config, {"enable.auto.commit", "enable.partition.eof"}
        )
        self.endless, self.spreads, self.start = follow, follow is not False, start
        self.group = group or self.settings.given.get("group.id")
        self._value = _decoder("format", format, registry)
        self._key = _decoder("key_format", key_format, registry) if messages else None
        """None if a record is only the message's value."""

    def __str__(self) -> str:
        return f"read_kafka({', '.join(self.topics)})"

    def partitions(self) -> list[tuple[TopicPartition, int, int]]:
        with contextlib.closing(TopicAdmin(self.settings)) as admin:
            tracks, _, missing = admin.listing(self.topics)
            if missing:
                raise ReadError(missing)
            if self.start == "latest":
                return []
            ends = admin.ends(tracks)
            _wait_for_transactions(admin, ends)
            starts = self.first_offsets(admin, tracks)
        return [
            (track, start, min(start + _RANGE, ends[track]))
            for track in tracks
            for start in range(starts[track], ends[track], _RANGE)
        ]

    def first_offsets(self, admin: TopicAdmin, tracks: Iterable[TopicPartition]) -> Offsets:
        """Give the offsets that `start` stands for now."""
        if self.start_time is not None:
            return admin.offsets_at(tracks, self.start_time)
        return admin.readable_ends(tracks) if self.start == "latest" else admin.starts(tracks)

    def size(self, partition: tuple[TopicPartition, int, int]) -> int:
        return (partition[2] - partition[1]) * 200

    def batches(
        self, partition: tuple[TopicPartition, int, int]
    ) -> Iterator[SourceBatch | ReadError]:
        (track, start, stop), warned = partition, False
        with contextlib.closing(self.consumer("anabranch")) as consumer:
            consumer.assign(track, start, stop)
            while consumer.behind:
                if runs := consumer.take(BATCH, REQUEST_TIMEOUT):
                    yield from self.decode(track, runs[track])
                    continue
                if not warned and (trouble := consumer.quota_trouble()):
                    log.warning("%s", trouble)
                    warned = True
                with contextlib.closing(TopicAdmin(self.settings)) as admin:
                    end = admin.ends([track])[track]  # raises if the brokers are down
                if end < stop:
                    raise ReadError(
                        f"{track[0]}, partition {track[1]} now ends at offset {end:,}, before the "
                        f"{stop:,} that it had. The brokers have lost messages, or the topic was "
                        "made anew.\nRun the job again to read what is left."
                    )

    def consumer(self, default_group: str) -> PartitionConsumer:
        return PartitionConsumer(self.settings, self.group or default_group, str(self))

    def first_positions(self, shares: Sequence[Share]) -> list[Positions]:
        """Only here does `start` count. A partition that has no position is read whole."""
        if self.start == "earliest":
            return [{} for _ in shares]
        try:
            with contextlib.closing(TopicAdmin(self.settings)) as admin:
                tracks, ids, _ = admin.listing(self.topics, _DISCOVER_TIMEOUT)
                ends = self.first_offsets(admin, tracks)
        except (UnavailableError, ReadError):  # the readers will wait, and say why
            return [{_START_AT_ENDS: True} for _ in shares]
        return [{t: (ends[t], ids[t[0]]) for t in tracks if share.has(t)} for share in shares]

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
                if isinstance(failure, UnavailableError):  # the schema registry is down
                    raise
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


def _decoder(argument: str, format: Format, registry: RegistrySpec | None) -> Any:
    return (
        AvroDecoder(Registry(registry)) if format == "avro" else choose(argument, format, DECODERS)
    )


def _milliseconds(start: Start) -> int | None:
    if start in ("earliest", "latest"):
        return None
    seconds: Any = start
    if isinstance(start, datetime.datetime) and start.tzinfo is not None:
        seconds = start.timestamp()
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < 1e11:
        raise UsageError(
            'start must be "earliest", "latest", a datetime with a time zone, or seconds since '
            f"1970, not {start!r:.60}."
        )
    return -(-round(seconds * 1_000_000) // 1000)


def _place(name: str, messages: list[Any], first: int, index: int) -> Place:
    return Place(name, messages[first + index].offset(), "offset")


def _unreadable(name: str, message: Any, cause: Exception | None) -> ReadError:
    error = ReadError(
        f"{name}, offset {message.offset()}: It cannot be decoded: {cause!r:.400}.\n"
        "Pass the topic's format=, or on_error=ab.divert(sink).",
        text=(message.value() or b"").decode(errors="backslashreplace"),
    )
    error.file, error.line = name, message.offset()
    return error


def _wait_for_transactions(admin: TopicAdmin, ends: Offsets) -> None:
    """An open transaction hides all that follows its first message, committed or not."""
    notice_at = time.monotonic() + _TRANSACTION_NOTICE
    for _ in retrying.HOST.attempts(_TRANSACTION_WAIT):
        held = [(t, at) for t, at in admin.readable_ends(ends).items() if at < ends[t]]
        if not held:
            return
        if time.monotonic() >= notice_at:
            log.warning("%s Waiting up to %.0f s.", _held_back(*held[0]), _TRANSACTION_WAIT)
            notice_at = math.inf
    raise ReadError(
        f"{_held_back(*held[0])}\nRun the job again when it has ended; `kafka-transactions.sh "
        "describe-producers` shows whose it is. To read uncommitted and aborted messages too: "
        'config={"isolation.level": "read_uncommitted"}.'
    )


def _held_back(track: TopicPartition, offset: int) -> str:
    return (
        f"{track[0]}, partition {track[1]} cannot be read from offset {offset:,} on, because a "
        "producer's transaction is still open there."
    )


class _KafkaFollower(Follower):
    """A position is the next offset, and the topic's id."""

    def __init__(self, source: KafkaSource, share: Share, positions: Positions) -> None:
        self._source, self._share = source, share
        stored: dict[Any, Any] = dict(positions)
        self._starts_at_ends = stored.pop(_START_AT_ENDS, False)
        self._stored: Offsets = {track: offset for track, (offset, _) in stored.items()}
        self._ids = {track[0]: id for track, (_, id) in stored.items() if id not in (None, NO_ID)}
        with contextlib.ExitStack() as stack:
            self._admin = stack.enter_context(contextlib.closing(TopicAdmin(source.settings)))
            self._consumer = source.consumer(f"anabranch-{share.job}")
            stack.pop_all()
        self._discover_at = self._report_at = 0.0
        self._missing: str | None = None
        self._committed: Offsets = {}
        self._reported: Offsets = {}

    def poll(self, count: int, seconds: float) -> PollResult:
        consumer, bounded = self._consumer, self._source.endless is False
        pieces = self._discover_tracks() if time.monotonic() >= self._discover_at else []
        for track, messages in consumer.take(count, 0 if pieces else seconds).items():
            batches = list(self._source.decode(track, messages))
            pieces.append(TrackRecords(track, self._position(track), batches))
        behind: list[Hashable] = list(consumer.behind)
        return PollResult(pieces, behind, bounded and not behind, self._trouble())

    def committed(self) -> None:
        self._committed = dict(self._consumer.offsets)
        if time.monotonic() >= self._report_at:
            self._report()

    def close(self) -> None:
        self._admin.close()
        self._report()
        self._consumer.close()

    def _position(self, track: TopicPartition) -> tuple[int, str | None]:
        return self._consumer.offsets[track], self._ids.get(track[0])

    def _trouble(self) -> str | None:
        for track, since in self._consumer.held_since.items():
            if time.monotonic() >= since + _TRANSACTION_NOTICE:
                return _held_back(track, self._consumer.offsets[track])
        return self._missing or self._consumer.quota_trouble()

    def _discover_tracks(self) -> list[TrackRecords]:
        admin, bounded = self._admin, self._source.endless is False
        tracks, ids, self._missing = admin.listing(self._source.topics, _DISCOVER_TIMEOUT)
        if self._missing and bounded:
            raise ReadError(self._missing)
        self._check_ids(ids)
        new = [t for t in tracks if t not in self._consumer.offsets and self._share.has(t)]
        if bounded and self._discover_at:  # it reads only the partitions that it found first
            new = []
        first = partial(self._source.first_offsets, admin)
        find_starts: Callable[[Any], Offsets] = first if self._starts_at_ends else admin.starts
        starts = find_starts(t for t in new if t not in self._stored) | self._stored
        stops = admin.ends(new) if bounded else {}
        for track in new:
            self._consumer.assign(track, starts[track], stops.get(track, math.inf))
        pieces = [TrackRecords(track, self._position(track)) for track in new]
        if self._starts_at_ends:
            self._starts_at_ends = False
            pieces.append(TrackRecords(_START_AT_ENDS, None, last=True))
        self._discover_at = time.monotonic() + _DISCOVER_EVERY
        return pieces

    def _check_ids(self, ids: dict[str, str]) -> None:
        """A topic that is made anew has the old offsets, but another id."""
        for topic, id in ids.items():
            if id != NO_ID and self._ids.setdefault(topic, id) != id:
                raise ReadError(
                    f"The topic {topic!r} has been made anew, so this job's offsets mean "
                    "nothing.\nTo read it from its start, give the source a new name."
                )

    def _report(self) -> None:
        if self._committed != self._reported:
            self._reported, self._report_at = self._committed, time.monotonic() + _REPORT_EVERY
            self._consumer.report(self._committed)
