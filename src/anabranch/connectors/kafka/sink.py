"""Write to a Kafka topic in transactions.

A live job commits each batch's number in the batch's own transaction, as the offset of a consumer
group that stands for the writer. Opening a writer fences its earlier instance, and ends any
transaction that was left open, so the number that it then reads is final.
"""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from anabranch.base.errors import WriteError
from anabranch.base.sizes import format_size
from anabranch.connectors.kafka.client import (
    REQUEST_TIMEOUT,
    KafkaClient,
    KafkaSettings,
    check_topic,
    library,
    reason_of,
)
from anabranch.connectors.kafka.formats import ENCODERS, Format, choose
from anabranch.connectors.numbered import NumberedAppender
from anabranch.connectors.sink import Appender, Divert, check_divert
from anabranch.connectors.transaction import TransactionalSink
from anabranch.shipping.bindings import freeze

EncodedMessage = tuple[bytes | None, bytes | None]
_DEFAULTS = {
    "partitioner": "murmur2_random",  # as Java clients route keys
    "retry.backoff.ms": 10,
    "delivery.report.only.error": True,
}
_OVERHEAD = 100
_BATCH_JOB_MS = 900_000
"""The longest transaction that brokers allow by default."""
_REFUSALS = (
    "AUTHORIZATION",
    "INVALID_RECORD",
    "TOO_LARGE",
    "INVALID_TRANSACTION_TIMEOUT",
    "POLICY",
)


class KafkaSink(TransactionalSink[Any]):
    """Writes `value(record)`, by default the record, under `key(record)`. None is written as null.

    It is exactly-once for a reader with `isolation.level=read_committed`. Transactional ids and
    the groups that hold the batch numbers start with `prefix`.
    """

    def __init__(
        self,
        topic: str,
        *,
        brokers: str | list[str] | None = None,
        key: Callable[[Any], Any] | None = None,
        value: Callable[[Any], Any] | None = None,
        format: Format = "json",
        key_format: Format = "text",
        prefix: str = "anabranch",
        config: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        self.on_error = check_divert(on_error)
        self.topic, self.prefix = check_topic(topic), prefix
        self.settings = KafkaSettings(brokers, config, {"transactional.id", "enable.idempotence"})
        self._parts = [
            (key and freeze(key, "key"), choose("key_format", key_format, ENCODERS)),
            (value and freeze(value, "value"), choose("format", format, ENCODERS)),
        ]
        self._largest = int(self.settings.given.get("message.max.bytes", 1_000_000)) - _OVERHEAD

    def __str__(self) -> str:
        return f"kafka({self.topic})"

    def begin(self) -> "_Producer":
        return _Producer(self, os.urandom(12).hex(), {"transaction.timeout.ms": _BATCH_JOB_MS})

    def appender(self) -> Appender[Any]:
        return _KafkaAppender(self)

    def rows(self, records: Sequence[Any]) -> list[EncodedMessage]:
        (key_of, key_bytes), (value_of, value_bytes) = self._parts
        rows: list[EncodedMessage] = []
        for record in records:
            key, value = key_of and key_of(record), value_of(record) if value_of else record
            try:
                key = None if key is None else key_bytes(key)
                value = None if value is None else value_bytes(value)
                if (size := len(key or b"") + len(value or b"")) > self._largest:
                    raise ValueError(f"it takes {format_size(size)}, above message.max.bytes")
            except (TypeError, ValueError) as error:
                raise WriteError(
                    f"The record {record!r:.200} cannot be written to {self}: {error}."
                ) from error
            rows.append((key, value))
        return rows


class _KafkaAppender(NumberedAppender):
    def __init__(self, sink: KafkaSink) -> None:
        super().__init__(sink)
        self._sink = sink

    def rows(self, records: Sequence[Any]) -> list[EncodedMessage]:
        return self._sink.rows(records)

    def connect(self, name: str) -> "_KafkaLedger":
        return _KafkaLedger(self._sink, name)


class _Producer:
    def __init__(self, sink: KafkaSink, name: str, defaults: dict[str, Any]) -> None:
        self._sink, self.name, self._open = sink, f"{sink.prefix}-{name}", False
        self._failures: deque[Any] = deque()
        failures = self._failures
        defaults = _DEFAULTS | defaults | {"on_delivery": lambda error, _: failures.append(error)}
        self._client = KafkaClient("Producer", sink.settings, defaults, transactional_id=self.name)
        self.handle = self._client.handle
        with self.naming_errors():
            found = self.handle.list_topics(sink.topic, timeout=REQUEST_TIMEOUT / 3).topics[
                sink.topic
            ]
            if found.error and found.error.code() != found.error.LEADER_NOT_AVAILABLE:
                raise WriteError(
                    f"The topic {sink.topic!r} cannot be written: {found.error.str()}.\n"
                    "Create it, or grant access to it."
                )
            self.handle.init_transactions(3 * REQUEST_TIMEOUT)

    def write(self, records: Sequence[Any]) -> None:
        self.send(self._sink.rows(records))

    def send(self, rows: list[EncodedMessage]) -> None:
        produce, topic = self.handle.produce, self._sink.topic
        with self.naming_errors():
            if not self._open:
                self.handle.begin_transaction()
                self._open = True
            for key, value in rows:
                try:
                    produce(topic, value, key)
                except BufferError:
                    self._flush()
                    produce(topic, value, key)

    def commit(self) -> None:
        with self.naming_errors():
            if self._open:
                self._flush()
                self.handle.commit_transaction(REQUEST_TIMEOUT)
                self._open = False

    def close(self) -> None:
        if self._open:
            self.handle.purge(blocking=False)
            with contextlib.suppress(library().KafkaException):
                self.handle.abort_transaction(1.0)

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except library().KafkaException as error:
            self._raise(error.args[0])

    def _raise(self, error: Any) -> NoReturn:
        with contextlib.suppress(Exception):
            self.handle.poll(0)  # runs the error callback
        for cause in (*self._failures, error):
            if any(word in getattr(cause, "name", str)() for word in _REFUSALS):
                reason = self._sink.settings.clean(reason_of(cause))
                hint = "\nRaise the topic's max.message.bytes, or lower batch.size in config=."
                raise WriteError(
                    f"{self._sink} refuses the records: {reason}" + hint * ("LARGE" in cause.name())
                ) from None
        raise self._client.unavailable(error) from None

    def _flush(self) -> None:
        left, since = len(self.handle), time.monotonic()
        while now := self.handle.flush(0.5):
            left, since = (now, time.monotonic()) if now < left else (left, since)
            if self._failures or time.monotonic() > since + REQUEST_TIMEOUT / 2:
                self._raise("it takes no messages")


class _KafkaLedger:
    def __init__(self, sink: KafkaSink, name: str) -> None:
        self._producer = producer = _Producer(sink, name, {})
        self._topic = sink.topic
        own = {"group_id": producer.name, "enable_auto_commit": False}
        group = KafkaClient("Consumer", sink.settings, {}, **own, isolation_level="read_committed")
        with contextlib.closing(group.handle), producer.naming_errors():
            (found,) = group.handle.committed(self._group_offset(), timeout=REQUEST_TIMEOUT)
            if found.error:
                raise library().KafkaException(found.error)
            self._taken = max(0, found.offset) - 1, str(found.metadata)
            self._group = group.handle.consumer_group_metadata()

    def append(self, number: int, digest: str, rows: list[EncodedMessage]) -> tuple[int, str]:
        if self._taken[0] < number:
            producer, offset = self._producer, self._group_offset(number + 1, digest)
            producer.send(rows)
            with producer.naming_errors():
                producer.handle.send_offsets_to_transaction(offset, self._group, REQUEST_TIMEOUT)
            producer.commit()
            self._taken = number, digest
        return self._taken

    def close(self) -> None:
        self._producer.close()

    def _group_offset(self, *details: object) -> list[Any]:
        return [library().TopicPartition(self._topic, 0, *details)]
