"""Convert keys and values to and from the JSON that a Coherence proxy reads as Java objects."""

import json
from typing import Any

from anabranch.base.errors import WriteError

_LARGEST = 3 << 20
_LONG = 1 << 63
"""Java's long holds the whole numbers from -_LONG to _LONG - 1."""


def encode(value: Any) -> bytes:
    try:
        if value is None:
            raise TypeError("a cache does not give it back")
        # An escaped character would become a Character in Java.
        options: Any = {"ensure_ascii": False, "allow_nan": False, "separators": (",", ":")}
        if len(text := json.dumps(_for_java(value), **options).encode()) > _LARGEST:
            raise ValueError(f"a proxy takes at most {_LARGEST:,} bytes")
        return text
    except (TypeError, ValueError, RecursionError) as error:
        raise WriteError(f"Coherence takes plain values, not {value!r:.100}: {error}.") from None


def _for_java(value: Any) -> Any:
    if isinstance(value, dict):
        if not all(isinstance(key, str) and not key.startswith("@") for key in value):
            raise TypeError("a dict's keys must be strings that do not start with @")
        if any(item is None for item in value.values()):  # a proxy leaves out such fields
            entries = [{"key": key, "value": _for_java(item)} for key, item in value.items()]
            return {"@class": "java.util.LinkedHashMap", "@ordered": True, "entries": entries}
        return {key: _for_java(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_for_java, value))
    if type(value) is int and not -_LONG <= value < _LONG:
        return {"@class": "math.BigInt", "value": str(value)}
    return value


def decode(text: bytes) -> Any:
    return json.loads(text, object_hook=_from_java)


def _from_java(fields: dict[str, Any]) -> Any:
    kind = fields.get("@class", "")
    if kind == "math.BigInt":
        return int(fields["value"])
    if kind == "math.BigDec":
        import decimal

        return decimal.Decimal(fields["value"])
    if "entries" in fields and ("map" in kind.lower() or "@ordered" in fields):
        return {as_key(entry["key"]): entry.get("value") for entry in fields["entries"]}
    return fields


def as_key(value: Any) -> Any:
    return tuple(map(as_key, value)) if isinstance(value, list) else value
