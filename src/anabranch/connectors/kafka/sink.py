"""Write to a Kafka topic in transactions.

A live job commits each batch's number in the batch's own transaction, as the offset of a consumer
group that stands for the writer. Opening a writer fences its earlier instance, and ends any
transaction that was left open, so the number that it then reads is final.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.base.errors import BadRecordError, UnavailableError, UsageError, WriteError
from anabranch.connectors.kafka.avro import AvroEncoder, with_id
from anabranch.connectors.kafka.batch import KafkaTransaction
from anabranch.connectors.kafka.client import (
    REQUEST_TIMEOUT,
    KafkaClient,
    KafkaSettings,
    check_topic,
    library,
    log,
)
from anabranch.connectors.kafka.encoding import MessageEncoder
from anabranch.connectors.kafka.formats import ENCODERS, Format, choose
from anabranch.connectors.kafka.producer import EncodedMessage, TransactionalProducer
from anabranch.connectors.kafka.registry import Registry, RegistryRefusal, RegistrySpec
from anabranch.connectors.kafka.topics import TopicAdmin, TopicLimits
from anabranch.connectors.numbered import NumberedAppender, comes_next
from anabranch.connectors.sink import Appender, Divert, check_divert
from anabranch.connectors.transaction import TransactionalSink
from anabranch.shipping.bindings import freeze

_LIVE_TRANSACTION = 60.0
"""The seconds that a live job's transaction may take at first."""
_LIMITS_TIMEOUT = 3.0
_ROLES = ("key", "value")


class KafkaSink(TransactionalSink[Any]):
    """Writes `value(record)`, by default the record, under `key(record)`. None is written as null.

    It is exactly-once for a reader with `isolation.level=read_committed`. Transactional ids and
    the groups that hold the batch numbers start with `prefix`. `headers(record)` gives a dict or
    pairs. With the format "avro", the schema is `schema`, or that of the value's class.
    """

    # A sink that an earlier release has pickled lacks these.
    _headers: Callable[[Any], Any] | None = None
    _registry: Registry | None = None

    def __init__(
        self,
        topic: str,
        *,
        brokers: str | list[str] | None = None,
        key: Callable[[Any], Any] | None = None,
        value: Callable[[Any], Any] | None = None,
        format: Format = "json",
        key_format: Format = "text",
        headers: Callable[[Any], Any] | None = None,
        registry: RegistrySpec | None = None,
        schema: Any = None,
        key_schema: Any = None,
        prefix: str = "anabranch",
        config: Mapping[str, Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        self.on_error = check_divert(on_error)
        self.topic, self.prefix = check_topic(topic), prefix
        self.settings = KafkaSettings(brokers, config, {"transactional.id", "enable.idempotence"})
        self._parts = [
            (key and freeze(key, "key"), _encoder("key_", key_format, key_schema)),
            (value and freeze(value, "value"), _encoder("", format, schema)),
        ]
        self._headers = headers and freeze(headers, "headers")
        self._registry = Registry(registry) if "avro" in (format, key_format) else None

    @functools.cached_property
    def _ids(self) -> dict[tuple[str, str], int]:
        return {}

    def __str__(self) -> str:
        return f"kafka({self.topic})"

    def begin(self) -> KafkaTransaction:
        self.register_schemas()
        limits = self.limits()
        producer = self.producer(os.urandom(12).hex(), limits)
        return KafkaTransaction(producer, self.encoder(limits), self.with_ids)

    def appender(self) -> Appender[Any]:
        return _KafkaAppender(self)

    def limits(self) -> TopicLimits | None:
        with contextlib.closing(TopicAdmin(self.settings)) as admin:
            return admin.limits(self.topic, _LIMITS_TIMEOUT)

    def encoder(self, limits: TopicLimits | None) -> MessageEncoder:
        parts = self._parts, self._headers
        return MessageEncoder(str(self), self.settings, *parts, limits, self.on_error)

    def register_schemas(self) -> None:
        """Register the schemas that the sink was given, so that a refusal comes before any work."""
        for role, (_, encoder) in zip(_ROLES, self._parts, strict=True):
            if isinstance(encoder, AvroEncoder) and encoder.schema is not None:
                self._id_of(role, encoder.schema)

    def with_ids(self, rows: list[EncodedMessage]) -> list[EncodedMessage]:
        """Fill in the ids of Avro schemas. A turn cannot, since it must not wait for a server."""

        def filled(row: EncodedMessage) -> EncodedMessage:
            parts = zip(_ROLES, row[:2], row[3], strict=True)
            key, value = (
                with_id(x, self._id_of(role, own)) if own else x for role, x, own in parts
            )
            return key, value, row[2]

        return [filled(row) if len(row) > 3 else row for row in rows]

    def _id_of(self, role: str, schema: str) -> int:
        if (role, schema) not in self._ids:
            if self._registry is None:
                raise WriteError(f"{self} still has Avro messages to write, and needs registry=.")
            try:
                self._ids[role, schema] = self._registry.id_of(f"{self.topic}-{role}", schema)
            except RegistryRefusal as refusal:
                raise BadRecordError(
                    f"The Avro schema for the {role}s of {self} cannot be used. {refusal}"
                ) from None
        return self._ids[role, schema]

    def producer(self, name: str, limits: TopicLimits | None) -> TransactionalProducer:
        largest = limits.max_message_bytes if limits else None
        return TransactionalProducer(self.settings, self.topic, f"{self.prefix}-{name}", largest)


def _encoder(prefix: str, format: Format, schema: Any) -> Any:
    if format == "avro":
        return AvroEncoder(f"{prefix}schema", schema)
    if schema is not None:
        raise UsageError(f'{prefix}schema= needs {prefix}format="avro".')
    return choose(f"{prefix}format", format, ENCODERS)


class _KafkaAppender(NumberedAppender):
    def __init__(self, sink: KafkaSink) -> None:
        super().__init__(sink)
        self._sink = sink
        self._limits: TopicLimits | None = None

    def start(self, first: bool) -> None:
        """Without the topic's limits, a record that is beyond them fails later, in `append`."""
        with contextlib.suppress(UnavailableError):
            self._limits = self._sink.limits()
            self._sink.register_schemas()

    def rows(self, records: Sequence[Any]) -> list[EncodedMessage]:
        return self._sink.encoder(self._limits).encode(records)

    def as_record(self, row: EncodedMessage) -> dict[str, Any]:
        key, value = (
            p.decode(errors="backslashreplace") if type(p) is bytes else p for p in row[:2]
        )
        return {"key": key, "value": value}

    def how_to_accept_loss(self, name: str, number: int) -> str:
        return f"delete the consumer group {self._sink.prefix}-{name}, and start the job again."

    def connect(self, name: str) -> "_KafkaLedger":
        return _KafkaLedger(self._sink, self._sink.producer(name, self._limits))


class _KafkaLedger:
    def __init__(self, sink: KafkaSink, producer: TransactionalProducer) -> None:
        self._sink, self._producer = sink, producer
        self._group: Any = None
        self._last: int | None = None
        self._digest = ""

    def append(self, number: int, digest: str, rows: list[EncodedMessage]) -> tuple[int, str]:
        producer, rows = self._producer, self._sink.with_ids(rows)

        def finish() -> None:
            producer.add_offsets(self._group_offset(number + 1, digest), self._group)
            producer.commit(REQUEST_TIMEOUT)

        sent = False
        while not sent:
            if producer.needs_opening():
                producer.open(_LIVE_TRANSACTION)
                self._read_last_batch()
            if self._last is not None and not comes_next(number, self._last):
                return self._last, self._digest
            sent = producer.send(rows, finish)
        if self._last is None and number:
            log.warning(
                "%s had no record of this writer's %d earlier batches. Brokers forget it after "
                "offsets.retention.minutes without a batch. If that time has not passed, they have "
                "lost those batches, or the topic was made anew.",
                *(self._sink, number),
            )
        self._last, self._digest = number, digest
        return number, digest

    def close(self) -> None:
        self._producer.close()

    def _read_last_batch(self) -> None:
        own = {"group_id": self._producer.name, "enable_auto_commit": False}
        # Under read_committed, the answer waits for a commit that is still being completed.
        group = KafkaClient(
            "Consumer", self._sink.settings, {}, **own, isolation_level="read_committed"
        )
        with contextlib.closing(group), self._producer.naming_errors():
            (found,) = group.handle.committed(self._group_offset(), timeout=REQUEST_TIMEOUT)
            if found.error:
                raise library().KafkaException(found.error)
            self._last = found.offset - 1 if found.offset > 0 else None
            self._digest = str(found.metadata)
            self._group = group.handle.consumer_group_metadata()

    def _group_offset(self, *details: object) -> list[Any]:
        return [library().TopicPartition(self._sink.topic, 0, *details)]
