"""How the bytes of a Kafka key or value become a Python value, and back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError
from anabranch.connectors.files.jsonl import from_json, to_json
from anabranch.shipping.bindings import freeze

Format = str | Callable[[Any], Any]


class KafkaMessage(NamedTuple):
    """A record of `read_kafka(messages=True)`. `timestamp` is in seconds since 1970."""

    key: Any
    value: Any
    topic: str
    partition: int
    offset: int
    timestamp: float | None
    headers: list[tuple[str, bytes | None]]


def _read_json(data: bytes) -> Any:
    return from_json(data.decode())


def _write_json(value: Any) -> bytes:
    return to_json(value).encode("utf-8", "backslashreplace")


def _write_text(value: Any) -> bytes:
    if isinstance(value, str):  # str() of a (str, Enum) would give its class and name
        return value.encode()
    return value if isinstance(value, bytes) else str(value).encode()


def _write_bytes(value: Any) -> bytes:
    return memoryview(value).tobytes()


DECODERS: dict[str, Any] = {"json": _read_json, "text": bytes.decode, "bytes": bytes}
ENCODERS: dict[str, Any] = {"json": _write_json, "text": _write_text, "bytes": _write_bytes}


def choose(argument: str, given: Format, known: dict[str, Any]) -> Any:
    if callable(given):
        return freeze(given, argument)
    if not isinstance(given, str) or given not in known:
        raise UsageError(
            f'{argument} must be "json", "text", "bytes", "avro" or a function, not {given!r:.60}.'
        )
    return known[given]
