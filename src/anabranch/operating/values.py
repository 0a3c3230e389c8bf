"""Turn state into data that JSON can hold, whatever its classes."""

import dataclasses
import enum
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from anabranch.base.text import without_web_keys
from anabranch.vats.containers import List, Matrix
from anabranch.vats.core.stand_ins import StandIn
from anabranch.vats.references import Promise, Ref

_DEEPEST = 40
_SHORT_DEPTH, _SHORT_ITEMS, _SHORT_TEXT = 8, 20, 300


def as_data(value: Any, *, short: bool) -> Any:
    """If `short`, long texts and collections are cut, and say so."""
    return _Converter(short).convert(value, _SHORT_DEPTH if short else _DEEPEST)


def attributes_of(thing: Any) -> dict[str, Any]:
    if isinstance(thing, StandIn):
        if len(thing.parts) == 1 and isinstance(thing.parts[0], dict):
            return thing.parts[0]
        return {"value": thing.parts} if thing.parts else {}
    slots = (name for cls in type(thing).__mro__ for name in vars(cls).get("__slots__", ()))
    found = {
        name: getattr(thing, name) for name in slots if name[:2] != "__" and hasattr(thing, name)
    }
    return found | getattr(thing, "__dict__", {})


def items_of(value: Any) -> Iterator[tuple[Any, Any]] | None:
    return iter(value.items()) if isinstance(value, Mapping | Matrix) else None


class _Converter:
    def __init__(self, short: bool) -> None:
        self._most = _SHORT_ITEMS if short else None
        self._open: set[int] = set()

    def convert(self, value: Any, depth: int) -> Any:
        if value is None or type(value) in (bool, int):
            return value if value is None or abs(value) < 10**300 else "a huge number"
        if type(value) is float:
            return value if math.isfinite(value) else repr(value)
        if isinstance(value, str):
            return self._text(value)
        if depth == 0 or id(value) in self._open:
            return f"... a {type(value).__name__}"
        self._open.add(id(value))
        try:
            return self._composite(value, depth - 1)
        finally:
            self._open.discard(id(value))

    def _composite(self, value: Any, depth: int) -> Any:
        if isinstance(value, Promise):
            return "a promise"
        if isinstance(value, Ref | enum.Enum | type):
            return self._text(repr(value))
        if (items := items_of(value)) is not None:
            return self._mapping(items, len(value), depth)
        if isinstance(value, list | tuple | set | frozenset | List):
            shown = [self.convert(item, depth) for item in itertools.islice(value, self._most)]
            return shown + [f"... and {len(value) - len(shown):,} more"] * (len(shown) < len(value))
        has_own_text = any("__repr__" in vars(cls) for cls in type(value).__mro__[:-1])
        if isinstance(value, StandIn) or dataclasses.is_dataclass(value) or not has_own_text:
            attributes = attributes_of(value)
            return {"class": type(value).__name__} | self._mapping(
                attributes.items(), len(attributes), depth
            )
        return self._text(repr(value))

    def _mapping(self, items: Iterable[tuple[Any, Any]], count: int, depth: int) -> dict[str, Any]:
        shown: dict[str, Any] = {}
        for key, item in itertools.islice(items, self._most):
            name = self._text(key if type(key) is str else repr(key))
            while name in shown:  # as 1 and "1" would
                name += f" ({type(key).__name__})"
            shown[name] = self.convert(item, depth)
        return shown | ({"...": f"and {count - len(shown):,} more"} if len(shown) < count else {})

    def _text(self, text: str) -> str:
        text = without_web_keys(text)
        is_cut = self._most is not None and len(text) > _SHORT_TEXT
        return f"{text[:_SHORT_TEXT]}... ({len(text):,} characters)" if is_cut else text
