"""Values and errors as JSON. Nothing from the web is unpickled, or names a class to import.

A reference is {"@": WEBKEY}, and bytes are {"@bytes": BASE64}. A user's dict of just that shape
gets one more @ on the wire.
"""

import base64
import builtins
import contextlib
import dataclasses
import datetime
import decimal
import enum
import json
import math
import os
import re
import uuid
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NoReturn

from anabranch.base import errors
from anabranch.base.errors import NoSuchVatError, RemoteError, UnknownMethodError, UsageError
from anabranch.base.sizes import MB
from anabranch.vats.core.outcomes import is_refusal
from anabranch.vats.references import Ref
from anabranch.vats.scope import MAX_MESSAGE

MAX_BODY, MAX_DEPTH, MAX_REFERENCES = 1 * MB, 64, 1000
"""The limits of a request. An answer may be deeper, and as large as `MAX_ANSWER`."""
MAX_ANSWER = MAX_MESSAGE // 2
_TAG = re.compile("@+(bytes)?")
_SIMPLE = frozenset({str, int, bool, type(None)})


class Refusal(Exception):
    """An answer that is not a result."""

    def __init__(self, status: int, kind: str, message: str) -> None:
        super().__init__(status, kind, message)
        self.status, self.error = status, {"type": kind, "message": message}


def unknown_key() -> Refusal:
    return Refusal(401, "RevokedError", "This web-key is unknown, or was revoked.")


def bad_request(message: str) -> Refusal:
    return Refusal(400, "UsageError", message)


def refusal_for(error: Exception, target: Ref[Any]) -> Refusal:
    """Give what a web client may know of a broken promise: no traceback, notes or causes."""
    if is_refusal(error, target) and isinstance(error, NoSuchVatError):
        return unknown_key()
    if is_refusal(error, target) and isinstance(error, UnknownMethodError):
        return Refusal(403, "UnknownMethodError", str(error))
    kind = error.type if isinstance(error, RemoteError) else type(error).__name__
    is_key = isinstance(error, KeyError) and len(error.args) == 1
    return Refusal(422, kind, str(error.args[0] if is_key else error)[:10_000])


def error_from(described: Mapping[str, Any]) -> Exception:
    """Python's own classes and ours come back as themselves."""
    kind, message = str(described["type"]), str(described["message"])
    cls = vars(errors).get(kind) or vars(builtins).get(kind)
    if isinstance(cls, type) and issubclass(cls, Exception) and not kind.startswith("Stop"):
        with contextlib.suppress(TypeError):
            return cls(message)
    error = RemoteError(f"{kind}: {message}")
    error.type = kind
    return error


def parse(body: bytes | str) -> Any:
    try:
        return json.loads(body)
    except RecursionError:
        raise _too_deep() from None
    except ValueError as error:
        raise bad_request(f"The body is not JSON: {error}.") from None


dump = json.JSONEncoder(separators=(",", ":")).encode


def decode(value: Any, reference: Callable[[Any], Any] | None, depth: int = MAX_DEPTH) -> Any:
    """Without a function that makes a `reference` of a web-key, the value is only checked."""
    if type(value) in _SIMPLE:
        return value
    if type(value) is float:
        if not math.isfinite(value):
            raise bad_request("JSON has no NaN or infinity, and no number that large.")
        return value
    if depth <= 0:
        raise _too_deep()
    if type(value) is list:
        return [decode(item, reference, depth - 1) for item in value]
    if reference and len(value) == 1 and _TAG.fullmatch(tag := next(iter(value))):
        if tag == "@":
            return reference(value[tag])
        if tag == "@bytes":
            return _bytes(value[tag])
        return {tag[1:]: decode(value[tag], reference, depth - 1)}
    return {key: decode(item, reference, depth - 1) for key, item in value.items()}


def encode(value: Any, webkey: Callable[[Ref[Any]], Any], depth: int = MAX_DEPTH) -> Any:
    """Give what `dump` takes, or raise `UsageError`."""
    if type(value) in _SIMPLE:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _not_json(f"{value}")
    if isinstance(value, enum.Enum):
        return encode(value.value, webkey, depth)
    if isinstance(value, str | int):
        return value
    if depth <= 0:
        _not_json("a value that is nested so deeply")
    if isinstance(value, Ref):
        return {"@": webkey(value)}
    if isinstance(value, bytes | bytearray):
        return {"@bytes": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        items = {_key(key): encode(item, webkey, depth - 1) for key, item in value.items()}
        if len(items) < len(value):
            _not_json("keys that differ only in their type")
        if len(items) == 1 and _TAG.fullmatch(tag := next(iter(items))):
            return {f"@{tag}": items[tag]}
        return items
    if isinstance(value, Sequence | Set):
        return [encode(item, webkey, depth - 1) for item in value]
    return encode(_plainer(value), webkey, depth)


def _plainer(value: Any) -> Any:
    if isinstance(value, type):  # for a maker
        return value.__name__
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if hasattr(type(value), "tolist") and type(plain := value.tolist()) is not type(value):
        return plain
    return _not_json(f"a {type(value).__qualname__}")


def _key(key: Any) -> str:
    if isinstance(key, tuple | frozenset | bytes | Ref):
        _not_json(f"a key that is a {type(key).__qualname__}")
    plain = encode(key, str)
    return plain if isinstance(plain, str) else dump(plain)


def _bytes(text: Any) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except (TypeError, ValueError):
        raise bad_request('"@bytes" takes base64.') from None


def _not_json(what: str) -> NoReturn:
    raise UsageError(f"JSON cannot carry {what}. Use plain data, bytes and references.")


def _too_deep() -> Refusal:
    return bad_request(f"A value may be nested at most {MAX_DEPTH} deep.")


def call_in(body: Any, *extra: str) -> tuple[list[Any], dict[str, Any]]:
    """Give the arguments of a request, still to be decoded."""
    if isinstance(body, dict) and body.keys() <= {"args", "kwargs", *extra}:
        args, kwargs = body.get("args", []), body.get("kwargs", {})
        if isinstance(args, list) and isinstance(kwargs, dict):
            return args, kwargs
    raise bad_request('The body must be like {"args": [1, 2], "kwargs": {"name": "x"}}.')


def decode_call(args: Any, kwargs: Any, reference: Callable[[Any], Any]) -> tuple[Any, Any]:
    return (
        [decode(value, reference) for value in args],
        {name: decode(value, reference) for name, value in kwargs.items()},
    )


def check_method(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier() or len(name) > 200:
        raise bad_request("A method's name is a Python name of at most 200 characters.")
    if name.startswith("_"):
        raise Refusal(403, "UnknownMethodError", f"{name} is private.")
    return name


def encode_result(value: Any, webkey: Callable[[Ref[Any]], Any]) -> str:
    try:
        if len(text := dump(encode(value, webkey, 3 * MAX_DEPTH))) > MAX_ANSWER:
            raise UsageError(f"It is above {MAX_ANSWER // MB} MB.")
    except Exception as error:
        message = f"The call has run, but its result cannot be sent. {error}"
        raise Refusal(500, "ShippingError", message) from None
    return text
