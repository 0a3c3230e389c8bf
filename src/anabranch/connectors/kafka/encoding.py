"""Turn records into messages, and refuse at once those that are known not to fit."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from anabranch.base.errors import BadRecordError
from anabranch.base.text import shown_record
from anabranch.connectors.blaming import calling_user_code
from anabranch.connectors.kafka.avro import AvroEncoder
from anabranch.connectors.kafka.client import KafkaSettings
from anabranch.connectors.kafka.producer import EncodedMessage
from anabranch.connectors.kafka.topics import TopicLimits
from anabranch.connectors.sink import Divert

MessagePart = tuple[Callable[[Any], Any] | None, Callable[[Any], Any] | AvroEncoder]
"""For the key or the value: the function that picks it from a record, and its format."""
_OVERHEAD = 100
"""More than the bytes that the protocol adds to a key and a value."""


class MessageEncoder:
    def __init__(
        self,
        shown: str,
        settings: KafkaSettings,
        parts: Sequence[MessagePart],
        headers: Callable[[Any], Any] | None,
        limits: TopicLimits | None,
        on_error: Divert | None,
    ) -> None:
        self._shown, self._parts, given = shown, parts, settings.given
        self._headers, self.limits, self.on_error = headers, limits, on_error
        self._largest = int(given.get("message.max.bytes", 1_000_000)) - _OVERHEAD
        codec = given.get("compression.type", given.get("compression.codec", "none"))
        self.compresses = codec != "none"
        """If so, only the broker can tell whether a large message is too large for the topic."""

    def encode(self, records: Sequence[Any]) -> list[EncodedMessage]:
        ((key_of, key_bytes), (value_of, value_bytes)), limits = self._parts, self.limits
        needs_key, fits = limits is not None and limits.compacted, self._largest
        if limits is not None:
            fits = min(fits, limits.max_message_bytes - _OVERHEAD)
        rows: list[EncodedMessage] = []
        has_avro = isinstance(key_bytes, AvroEncoder) or isinstance(value_bytes, AvroEncoder)
        with calling_user_code(self.on_error):
            for record in records:
                key, value = key_of and key_of(record), value_of(record) if value_of else record
                headers = self._headers and self._headers(record)
                try:
                    key, key_schema = _encoded(key, key_bytes)
                    value, value_schema = _encoded(value, value_bytes)
                    row: EncodedMessage = key, value
                    if has_avro:
                        row += _header_pairs(headers), (key_schema, value_schema)
                    elif headers:
                        row += (_header_pairs(headers),)
                    if headers or len(key or b"") + len(value or b"") > fits:
                        self._check_size(row, limits)
                    if needs_key and key is None:
                        raise ValueError("it has no key, and the topic is compacted")
                except (TypeError, ValueError, RecursionError) as error:
                    problem = f"cannot be written to {self._shown}: {error}"
                    raise BadRecordError(f"The record {shown_record(record)} {problem}.") from error
                rows.append(row)
        return rows

    def _check_size(self, row: EncodedMessage, limits: TopicLimits | None) -> None:
        if (size := sum(_part_sizes(row))) > self._largest:
            raise ValueError(f"it takes {size:,} bytes, above message.max.bytes in config=")
        if limits and not self.compresses and (size := stored_size(row)) > limits.max_message_bytes:
            raise ValueError(
                f"it takes {size:,} bytes, which is too large for the topic's max.message.bytes "
                f"of {limits.max_message_bytes:,}"
            )


def stored_size(row: EncodedMessage) -> int:
    """Give the bytes of a batch with only this message, to which a topic's limit applies."""
    sizes = _part_sizes(row)
    record = 4 + sum(size + _length_size(size) for size in sizes)  # flags, time, offset, headers
    return 61 + _length_size(record) + record


def _part_sizes(row: EncodedMessage) -> list[int]:
    in_headers = (
        (part for name, value in row[2] for part in (name.encode(), value)) if row[2:] else ()
    )
    return [len(part or b"") for part in (row[0], row[1], *in_headers)]


def _encoded(part: Any, format: Any) -> tuple[bytes | None, str | None]:
    """Give its bytes, and its schema if it is Avro."""
    if part is None:
        return None, None
    if type(format) is AvroEncoder:
        return format.encode(part)
    data = format(part)
    return data if type(data) is bytes else _as_bytes(data), None


def _header_pairs(headers: Any) -> list[tuple[str, bytes | None]]:
    pairs = []
    for name, value in headers.items() if isinstance(headers, Mapping) else headers or ():
        if not isinstance(name, str) or "\0" in name or not isinstance(value, str | bytes | None):
            raise TypeError(f"the header {name!r} needs a text for a name, and text, bytes or None")
        pairs.append((str.__str__(name), _as_bytes(value)))
    return pairs


def _length_size(length: int) -> int:
    """A length is stored with a sign bit, seven bits to a byte."""
    return length.bit_length() // 7 + 1


def _as_bytes(part: Any) -> bytes | None:
    """For what a user's format= returns."""
    if part is None:
        return None
    return part.encode() if isinstance(part, str) else memoryview(part).tobytes()
