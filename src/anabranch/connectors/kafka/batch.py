"""A batch job's write: the messages wait in a temporary file, and go in one transaction at the end.

A transaction that was open for the whole job would need a long time limit, and would hold up the
topic's readers for that long if the job were killed. Every job has a transactional id of its own,
so that none ends another's transaction.
"""

import marshal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

from anabranch.base import retrying
from anabranch.base.errors import UnavailableError, WriteError
from anabranch.base.sizes import MB
from anabranch.connectors.kafka.encoding import MessageEncoder, stored_size
from anabranch.connectors.kafka.producer import (
    EncodedMessage,
    TransactionalProducer,
    UnknownOutcomeError,
)

_SHORTEST, _BYTES_A_SECOND = 20.0, 5 * MB
"""The transaction's first time limit is these seconds, and the time to send at this rate."""
_PATIENCE = 45.0
"""The seconds for which brokers may be down at the end, before the job's work is given up."""


class KafkaTransaction:
    def __init__(
        self,
        producer: TransactionalProducer,
        encoder: MessageEncoder,
        with_ids: Callable[[list[EncodedMessage]], list[EncodedMessage]],
    ) -> None:
        self._with_ids = with_ids
        self._producer, self._encoder, limits = producer, encoder, encoder.limits
        self._largest_accepted = limits.max_message_bytes if limits else 0
        self._keyless_is_checked = limits is not None
        self._sizes: list[int] = []
        try:
            producer.open(_SHORTEST)  # so that a missing topic or permission shows before the work
        finally:
            producer.close()
        self._file = tempfile.SpooledTemporaryFile(8 * MB)  # noqa: SIM115

    def write(self, records: Sequence[Any]) -> None:
        encoder = self._encoder
        rows = self._with_ids(encoder.encode(records))
        if encoder.on_error and (encoder.limits is None or encoder.compresses):
            self._try_doubtful(rows)
        self._sizes.append(self._file.write(marshal.dumps(rows, 2)))

    def commit(self) -> None:
        if not self._sizes:
            return
        producer, give_up_at = self._producer, None
        for _ in retrying.CONNECTOR.attempts():
            try:
                producer.open(_SHORTEST + sum(self._sizes) / _BYTES_A_SECOND)
                if producer.send(self._rows(), lambda: producer.commit(_PATIENCE)):
                    return
            except UnknownOutcomeError as error:
                raise WriteError(
                    f"The commit was sent, and its outcome is unknown: the topic may have all of "
                    f"the records, or none. {error}\nBefore you run the job again, look at the "
                    "topic, or run `kafka-transactions.sh describe --transactional-id "
                    f"{producer.name}`."
                ) from None
            except UnavailableError as error:
                give_up_at = give_up_at or time.monotonic() + _PATIENCE
                if time.monotonic() >= give_up_at:
                    error.add_note("None of the records has been committed.")
                    raise

    def close(self) -> None:
        self._producer.close()
        self._file.close()

    def _rows(self) -> Iterator[EncodedMessage]:
        self._file.seek(0)
        return chain.from_iterable(marshal.loads(self._file.read(size)) for size in self._sizes)

    def _try_doubtful(self, rows: list[EncodedMessage]) -> None:
        """At the commit it is too late to divert. So send now what only the broker can judge,
        in a transaction that is then aborted."""
        doubtful = [
            row
            for row in rows
            if stored_size(row) > self._largest_accepted
            or (row[0] is None and not self._keyless_is_checked)
        ]
        if not doubtful:
            return
        try:
            self._producer.open(_SHORTEST)
            while not self._producer.send(doubtful, self._producer.abort):
                self._producer.open(_SHORTEST)
        finally:
            self._producer.close()
        self._keyless_is_checked |= any(key is None for key, _ in doubtful)
        if not self._encoder.compresses:
            self._largest_accepted = max(self._largest_accepted, *map(stored_size, doubtful))
