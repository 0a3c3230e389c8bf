"""Give equal keys the same hash, in every process and after every restart.

`stable_hash` avoids hash() of strings, which Python salts per process, and pickled bytes, which
differ between equal values. It does use hash() of numbers: the language defines it, on 64-bit
builds, to be the same for equal numbers of any type. Changing the mapping strands saved state.
"""

import dataclasses
import enum
import math
import numbers
import struct
import sys
import types
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from xxhash import xxh3_64_intdigest as _digest

from anabranch.base.errors import UnroutableKeyError
from anabranch.base.extras import if_imported

NAN = math.nan
PLAIN = frozenset({str, int, bytes, bool, type(None)})
"""Types whose values are always routable and are never NaN."""

_pack = struct.Struct("<q").pack
_NAN_HASH = _digest(b"nan", 1)
_NONE_HASH = _digest(b"none", 1)
_with_nan: dict[object, object] = {}


def stable_hash(key: object) -> int:
    """Give 64 well-mixed bits that are the same for equal keys."""
    return _hasher(type(key))(key)


def stable_hashes(keys: list[Any]) -> list[int]:
    """`stable_hash` of each key, without a Python call for each where all are str or int."""
    kinds = set(map(type, keys))
    if kinds == {int}:
        return list(map(_digest, map(_pack, map(hash, keys))))
    if kinds == {str}:
        try:
            return list(map(_digest, map(str.encode, keys)))
        except UnicodeEncodeError:
            pass
    return list(map(stable_hash, keys))


def fingerprint(value: Any) -> int:
    """Hash any value so that equal ones agree, as their pickles need not. What cannot be a key is
    left out, unless it has a method `_fingerprint`."""
    try:
        return _fingerprint(value)
    except RecursionError:
        return 0


def _fingerprint(value: Any) -> int:
    if isinstance(value, dict):
        return stable_hash(frozenset(map(_fingerprint, value.items())))
    if isinstance(value, list | tuple):
        return stable_hash(tuple(map(_fingerprint, value)))
    own = getattr(type(value), "_fingerprint", None)
    try:
        return stable_hash(value if own is None else own(value))
    except UnroutableKeyError:
        return 0


def canonical(key: Any) -> Any:
    """Give the key with each NaN in it replaced by `math.nan`, so that a dict finds it again.

    Raises `UnroutableKeyError` for a key that `stable_hash` would refuse.
    """
    kind = type(key)
    if kind in PLAIN or (kind is tuple and PLAIN.issuperset(map(type, key))):
        return key
    hasher = _hasher(kind)
    if hasher is _number or hasher is _datetime:
        return key if key == key else NAN
    if hasher is _tuple or hasher is _frozenset:
        parts = _replaced(key)
        if parts is None:
            return key
        return tuple.__new__(kind, parts) if hasher is _tuple else frozenset(parts)
    if hasher is _dataclass:
        parts = [canonical(part) for part in _compared(key)]
        if any(map(_holds_nan, parts)):
            # A dataclass that holds a NaN may be unequal to its copies, so one stands for all.
            return _with_nan.setdefault((kind, *parts), key)
    return key


def canonical_all(keys: list[Any]) -> list[Any]:
    return keys if PLAIN.issuperset(map(type, keys)) else list(map(canonical, keys))


def _replaced(parts: Any) -> list[Any] | None:
    replaced = list(map(canonical, parts))
    return None if all(new is old for new, old in zip(replaced, parts, strict=True)) else replaced


def _holds_nan(key: Any) -> bool:
    if isinstance(key, tuple | frozenset):
        return any(map(_holds_nan, key))
    if _hasher(type(key)) is _dataclass:
        return any(_holds_nan(canonical(part)) for part in _compared(key))
    return key is NAN


def _find_hasher(kind: type) -> Callable[[Any], int]:
    if kind is type(None):
        return lambda _: _NONE_HASH
    if issubclass(kind, type):
        return lambda key: _join(b"class", [_text(key.__qualname__)])
    if issubclass(kind, numbers.Number) and not _is(kind, "numpy", "timedelta64"):
        return _number
    if _is(kind, "numpy", "bool_"):
        return _number
    if kind.__hash__ is None:
        raise _refusal(kind, "it is mutable", "a tuple of its values")
    for module, name, hasher in _BY_BASE:
        if _is(kind, module, name):
            if _own_equality(kind):
                raise _refusal(kind, "it defines its own equality", f"a plain {name}")
            return hasher
    if issubclass(kind, enum.Enum):
        return _enum
    params = getattr(kind, "__dataclass_params__", None)
    if params and params.frozen and params.eq and not _own_equality(kind):
        return _dataclass
    raise _refusal(
        kind,
        "its equal values cannot be recognised in another process",
        "a string, a number, a tuple of its fields or a plain frozen dataclass",
    )


_hasher: Callable[[type], Callable[[Any], int]] = lru_cache(maxsize=1024)(_find_hasher)


def _is(kind: type, module: str, name: str) -> bool:
    """Test for a subclass without importing: a key's own module is always loaded."""
    return issubclass(kind, if_imported(module, name))


def _own_equality(kind: type) -> bool:
    """Was `__eq__` written by hand, outside the standard library?"""
    equal: object = kind.__eq__
    return (
        isinstance(equal, types.FunctionType)
        and not equal.__code__.co_qualname.startswith("__create_fn__")  # made by @dataclass
        and equal.__module__.partition(".")[0] not in sys.stdlib_module_names
    )


def _refusal(kind: type, reason: str, instead: str) -> UnroutableKeyError:
    return UnroutableKeyError(
        f"A value of type {kind.__qualname__} cannot be a key: {reason}.\nUse {instead} as the key."
    )


def _join(tag: bytes, hashes: Iterable[int]) -> int:
    parts = tuple(hashes)
    return _digest(tag + struct.pack(f"<{len(parts)}Q", *parts), 1)


def _text(key: str) -> int:
    return _digest(str.encode(key, "utf-8", "surrogatepass"))


def _number(key: Any) -> int:
    return _digest(_pack(hash(key))) if key == key else _NAN_HASH


def _tuple(key: tuple[object, ...]) -> int:
    return _join(b"tuple", map(stable_hash, key))


def _frozenset(key: frozenset[object]) -> int:
    return _join(b"set", sorted(set(map(stable_hash, key))))


def _enum(key: enum.Enum) -> int:
    member = _number(key.value) if isinstance(key, enum.Flag) else _text(key.name)
    return _join(b"enum", [_text(type(key).__name__), member])


def _compared(key: Any) -> list[object]:
    return [getattr(key, field.name) for field in dataclasses.fields(key) if field.compare]


def _dataclass(key: object) -> int:
    return _join(b"dataclass", [_text(type(key).__name__), *map(stable_hash, _compared(key))])


def _time_of_day(key: Any, days: int) -> int:
    seconds = ((days * 24 + key.hour) * 60 + key.minute) * 60 + key.second
    # Like Python's own hash, ignore `fold`: two times that differ only in it are equal.
    offset = (key.replace(fold=0) if key.fold else key).utcoffset()
    micros: int = seconds * 1_000_000 + key.microsecond - (_microseconds(offset) if offset else 0)
    return _join(b"time", [_number(micros)])


def _datetime(key: Any) -> int:
    return _time_of_day(key, key.toordinal()) if key == key else _NAN_HASH


def _microseconds(span: Any) -> int:
    return int((span.days * 86_400 + span.seconds) * 1_000_000 + span.microseconds)


_BY_BASE: list[tuple[str, str, Callable[[Any], int]]] = [
    ("builtins", "str", _text),
    ("builtins", "bytes", lambda key: _digest(key, 2)),
    ("builtins", "tuple", _tuple),
    ("builtins", "frozenset", _frozenset),
    ("datetime", "datetime", _datetime),
    ("datetime", "date", lambda key: _join(b"date", [key.toordinal()])),
    ("datetime", "time", lambda key: _time_of_day(key, 0)),
    ("datetime", "timedelta", lambda key: _join(b"span", [_number(_microseconds(key))])),
    ("uuid", "UUID", lambda key: _digest(key.bytes, 3)),
    ("pathlib", "PurePosixPath", lambda key: _text(str(key))),
    ("ipaddress", "IPv4Address", lambda key: _digest(key.packed, 4)),
    ("ipaddress", "IPv6Address", lambda key: _digest(key.packed, 4)),
]
