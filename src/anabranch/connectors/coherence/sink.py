"""Write to a cache. It has no commit, so a write that is repeated goes to the same keys."""

import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from anabranch.connectors.blaming import calling_user_code
from anabranch.connectors.coherence.cache import Cache
from anabranch.connectors.coherence.values import encode
from anabranch.connectors.sink import Appender, Divert, Sink, Writer, check_divert, task_number
from anabranch.shipping.bindings import freeze


class CoherenceSink(Sink[Any]):
    """Puts `value(record)`, by default the record, under `key(record)`, or under a key of ours."""

    def __init__(
        self,
        cache: str,
        *,
        address: str | None = None,
        key: Callable[[Any], Any] | None = None,
        value: Callable[[Any], Any] | None = None,
        on_error: Divert | None = None,
    ) -> None:
        self.on_error = check_divert(on_error)
        self._cache = Cache(cache, address)
        self._key, self._value = key and freeze(key, "key"), value and freeze(value, "value")

    def __str__(self) -> str:
        return f"coherence({self._cache.name})"

    def begin(self) -> str:
        self._cache.check()
        return os.urandom(6).hex()

    def writer(self, ticket: str) -> Writer[Any]:
        return _CoherenceWriter(self, ticket)

    def commit(self, ticket: str, receipts: list[Any]) -> None:
        """The writers have already put every entry."""

    def appender(self) -> Appender[Any]:
        return _CoherenceAppender(self)

    def put_entries(self, entries: Iterable[tuple[bytes, bytes]]) -> None:
        self._cache.put_all(entries)

    def encode_entries(
        self, records: Sequence[Any], prefix: str, first: int
    ) -> list[tuple[bytes, bytes]]:
        keys = (
            map(self._key, records)
            if self._key
            else (f"{prefix}-{number:012}" for number in range(first, first + len(records)))
        )
        values = map(self._value, records) if self._value else records
        with calling_user_code(self.on_error):
            return list(zip(map(encode, keys), map(encode, values), strict=True))


class _CoherenceWriter(Writer[Any]):
    def __init__(self, sink: CoherenceSink, ticket: str) -> None:
        self._sink, self._ticket, self._count = sink, ticket, 0

    def write(self, records: Sequence[Any]) -> None:
        prefix = f"{self._ticket}-{task_number.get():06}"
        self._sink.put_entries(self._sink.encode_entries(records, prefix, self._count))
        self._count += len(records)

    def close(self) -> None:
        return None


class _CoherenceAppender(Appender[Any]):
    def __init__(self, sink: CoherenceSink) -> None:
        self._sink = sink

    def encode(self, records: Sequence[Any], memo: Any) -> tuple[bytes, Any]:
        prefix, count = memo or (os.urandom(6).hex(), 0)
        entries = self._sink.encode_entries(records, prefix, count)
        return pickle.dumps(entries, 5), (prefix, count + len(records))

    def append(self, writer: int, number: int, pieces: list[bytes], position: Any) -> None:
        self._sink.put_entries(entry for piece in pieces for entry in pickle.loads(piece))
