"""Send messages to one topic in a transaction, and tell apart the ways in which that fails.

Brokers abort a transaction whose time limit runs out, and nothing else ends a dead producer's.
Until then, readers see nothing that follows it. So the limit is short at first, and a transaction
that was too slow for it, as under a quota, is sent again with a longer one.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import BadRecordError, UnavailableError, WriteError
from anabranch.connectors.kafka.client import (
    REQUEST_TIMEOUT,
    KafkaClient,
    KafkaSettings,
    library,
    reason_of,
)

EncodedMessage = tuple[Any, ...]
"""A key and a value, each bytes or None. A third item is its headers, and a fourth the Avro schemas
of the key and the value, whose ids are yet to be filled in."""
_DEFAULTS = {
    "partitioner": "murmur2_random",  # as Java clients route keys
    "retry.backoff.ms": 10,
    "delivery.report.only.error": True,
}
_LONGEST = 900.0
"""The seconds of the longest transaction that brokers allow by default."""
_WITHIN_TRANSACTION = ("message.timeout.ms", "delivery.timeout.ms", "socket.timeout.ms")
"""Settings that the client wants to be no longer than the transaction's limit."""
_TOO_LARGE = ("MSG_SIZE_TOO_LARGE", "RECORD_LIST_TOO_LARGE")
_ABORTED = ("_FENCED", "INVALID_TXN_STATE")
"""The only answers to a commit which prove that it did not happen."""
_HINTS = {
    "AUTHORIZATION": "Grant access to the topic, and to the transactional ids and groups that "
    "start with prefix=.",
    "INVALID_TRANSACTION_TIMEOUT": 'Set "transaction.timeout.ms" in config= to the brokers\' '
    "transaction.max.timeout.ms.",
    "INVALID_TIMESTAMP": "Check this machine's clock.",
    "POLICY": "Ask the brokers' administrator.",
}


class UnknownOutcomeError(UnavailableError):
    """A commit was sent, and may or may not have happened."""


class _SendAgain(Exception):
    """The transaction has failed, and may succeed with the settings as they are now."""


class TransactionalProducer:
    """Opening it ends any transaction that an earlier producer of the same name has left open."""

    def __init__(
        self, settings: KafkaSettings, topic: str, name: str, max_message_bytes: int | None
    ) -> None:
        self._settings, self._topic, self.name = settings, topic, name
        self._batch_bytes = int(settings.given.get("batch.size", 1_000_000))
        """A topic's max.message.bytes also limits the batches that the client makes of messages."""
        if max_message_bytes is not None:
            self._batch_bytes = min(self._batch_bytes, max_message_bytes)
        self._client: KafkaClient | None = None
        self._seconds, self._began, self._in_transaction = 0.0, 0.0, False

    def open(self, seconds: float) -> None:
        """`seconds` is the least time limit for a transaction, unless the user has set one."""
        self.close()
        given, seconds = self._settings.given, max(seconds, self._seconds)
        least = max(int(given.get(name, 0)) for name in _WITHIN_TRANSACTION)
        millis = int(given.get("transaction.timeout.ms", max(least, 1000 * min(seconds, _LONGEST))))
        self._seconds = millis / 1000
        self._client = KafkaClient(
            "Producer",
            self._settings,
            _DEFAULTS,
            transactional_id=self.name,
            transaction_timeout_ms=millis,
            batch_size=self._batch_bytes,
        )
        with self.naming_errors():
            listed = self._handle.list_topics(self._topic, timeout=REQUEST_TIMEOUT / 2)
            error = listed.topics[self._topic].error
            if error and error.code() != error.LEADER_NOT_AVAILABLE:
                raise WriteError(
                    f"The topic {self._topic!r} cannot be written: {error.str()}.\n"
                    "Create it, or grant access to it."
                )
            self._handle.init_transactions(3 * REQUEST_TIMEOUT)
        self._open_client.reports.error = None

    def needs_opening(self) -> bool:
        """Also after a lost connection, as the brokers may have come back with older data."""
        if self._client is None:
            return True
        self._client.run_callbacks()
        return self._client.reports.error is not None

    def send(self, rows: Iterable[EncodedMessage], finish: Callable[[], None]) -> bool:
        """Send the rows in a new transaction, and call `finish` to end it.

        Give False if it has been aborted, and may succeed once the producer is opened again.
        """
        try:
            with self.naming_errors():
                self._produce(rows)
                self._flush()
                finish()
        except _SendAgain:
            self.close()
            return False
        finally:
            self._began = 0.0
        return True

    def add_offsets(self, offsets: list[Any], group: Any) -> None:
        self._handle.send_offsets_to_transaction(offsets, group, REQUEST_TIMEOUT)

    def commit(self, patience: float) -> None:
        """A commit that times out goes on in the client, and asking again gives its outcome."""
        self._in_transaction = False  # it is too late to abort
        for _ in retrying.STORE.attempts(patience):
            try:
                self._handle.commit_transaction(min(patience, REQUEST_TIMEOUT))
                return
            except library().KafkaException as failure:
                error = failure.args[0]
                if error.name() in _ABORTED:
                    raise
                if not error.retriable():
                    break
        self._open_client.run_callbacks()
        raise UnknownOutcomeError(str(self._open_client.unavailable(error)))

    def abort(self) -> None:
        self._handle.abort_transaction(REQUEST_TIMEOUT)
        self._in_transaction = False

    def close(self) -> None:
        if self._client is None:
            return
        if self._in_transaction:
            with contextlib.suppress(library().KafkaException, UnavailableError):
                self._handle.purge(blocking=False)
                self._handle.abort_transaction(1.0)
        self._client.close()
        self._client, self._in_transaction = None, False

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        try:
            yield
        except library().KafkaException as error:
            raise self._explain(error.args[0]) from None

    @property
    def _open_client(self) -> KafkaClient:
        assert self._client is not None
        return self._client

    @property
    def _handle(self) -> Any:
        return self._open_client.handle

    def _produce(self, rows: Iterable[EncodedMessage]) -> None:
        produce, topic = self._handle.produce, self._topic
        self._handle.begin_transaction()
        self._began, self._in_transaction = time.monotonic(), True
        for row in rows:
            send = partial(produce, headers=row[2]) if len(row) > 2 else produce
            try:
                send(topic, row[1], row[0])
            except BufferError:
                self._flush()
                send(topic, row[1], row[0])

    def _flush(self) -> None:
        """Wait while messages are being taken, or a broker has said that it makes us wait."""
        reports = self._open_client.reports
        left, since = len(self._handle), time.monotonic()
        while (now := self._handle.flush(0.2)) or reports.undelivered:
            if now < left:
                left, since = now, time.monotonic()
            stalled = time.monotonic() > max(since, reports.throttled_until) + REQUEST_TIMEOUT
            if reports.undelivered or stalled or self._is_expired():
                raise self._explain("it takes no messages")

    def _is_expired(self) -> bool:
        return bool(self._began) and time.monotonic() >= self._began + self._seconds

    def _explain(self, error: Any) -> Exception:
        """Give what to raise for a transaction that has certainly not been committed."""
        client = self._open_client
        client.run_callbacks()
        if client.reports.undelivered:
            with contextlib.suppress(library().KafkaException):
                self._handle.flush(1.0)  # for the reports on the rest of their batch
        failed, refusal = client.reports.undelivered, f"kafka({self._topic}) refuses"
        sizes = [size for cause, size in failed if cause.name() in _TOO_LARGE]
        if len(sizes) > 1 and max(*sizes, 1) < self._batch_bytes:  # each may fit by itself
            self._batch_bytes = max(1, min(self._batch_bytes, sum(sizes)) // 2)
            return _SendAgain()
        causes = {cause.name(): cause for cause, _ in failed}
        causes.setdefault(getattr(error, "name", str)(), error)  # `error` may be plain text
        for name, cause in causes.items():
            reason = self._settings.clean(reason_of(cause))
            if name in _TOO_LARGE:
                hint = "Raise the topic's max.message.bytes, or pass on_error=ab.divert(sink)."
                return BadRecordError(f"{refusal} a record: {reason}\n{hint}")
            if name == "INVALID_RECORD":
                hint = "A compacted topic needs a key. Pass key=, or on_error=ab.divert(sink)."
                return BadRecordError(f"{refusal} a record: {reason}\n{hint}")
            for word, hint in _HINTS.items():
                if word in name:
                    return WriteError(f"{refusal} the records: {reason}\n{hint}")
        return self._too_slow() if self._is_expired() else client.unavailable(error)

    def _too_slow(self) -> Exception:
        if self._seconds < _LONGEST and "transaction.timeout.ms" not in self._settings.given:
            self._seconds *= 4
            return _SendAgain()
        return UnavailableError(
            f"kafka({self._topic}) did not take the records within {self._seconds:g} s, the limit "
            'of a transaction. Raise the client\'s quota, or else "transaction.timeout.ms" in '
            "config=, which the brokers' transaction.max.timeout.ms must allow."
        )
