"""Convert the text of CSV cells to the types that the user asked for."""

import copy
import datetime
import decimal
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from anabranch.base.errors import UsageError
from anabranch.base.usercode import name_of
from anabranch.shipping.bindings import freeze

Converter = Callable[[str], Any]

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_FRACTIONAL = (float, decimal.Decimal)
_GROUPED = re.compile(
    r"[-+]?[1-9]\d{0,2}(?P<mark>[,.'\s])(\d\d\d?(?P=mark))*\d{3}(?P<rest>[.,]\d+)?"
)


class CellTypes:
    def __init__(self, types: Mapping[str, Converter], decimal_mark: str) -> None:
        if not isinstance(types, Mapping):
            raise UsageError(f'types must look like {{"age": int}}, not {types!r:.60}.')
        if decimal_mark not in (".", ","):
            raise UsageError(f'decimal must be "." or ",", not {decimal_mark!r}.')
        self.types = {name: freeze(kind, f"types[{name!r}]") for name, kind in types.items()}
        self._comma = decimal_mark == ","
        self._converters = [
            (name, self._converter(kind)) for name, kind in self.types.items() if kind is not str
        ]

    @property
    def converters(self) -> dict[str, Converter]:
        """For the columns that are not left as text. Each takes a stripped, non-empty cell."""
        return dict(self._converters)

    def only(self, names: Container[str]) -> "CellTypes":
        """Give the types of these columns alone."""
        some = copy.copy(self)
        some.types = {name: kind for name, kind in self.types.items() if name in names}
        some._converters = [pair for pair in self._converters if pair[0] in names]  # noqa: SLF001
        return some

    def convert(self, record: dict[str, Any]) -> str | None:
        """Convert in place, an empty cell to None. If a cell will not, give the reason."""
        for name, converter in self._converters:
            text = record[name].strip()
            try:
                record[name] = converter(text) if text else None
            except Exception as error:
                return self._reason(name, text, error)
        return None

    def _converter(self, kind: Any) -> Converter:
        if kind is bool:
            return _truth
        if kind in (datetime.date, datetime.datetime, datetime.time):
            kind = kind.fromisoformat
        elif self._comma and kind in _FRACTIONAL:
            return lambda text: kind(_with_decimal_point(text))
        converter: Converter = kind
        return converter

    def _reason(self, name: str, text: str, error: Exception) -> str:
        kind = self.types[name]
        reason = f"Column {name!r} holds {text!r:.100}, which {name_of(kind)} refuses ({error})."
        return f"{reason}\n{self.advice(name, text)}"

    def advice(self, name: str, text: str) -> str:
        """Say what to do about a cell that does not convert."""
        hints = self._number_hints(name, text) if self.types[name] in (int, *_FRACTIONAL) else []
        return (
            "\n".join(hints) or "Mend the file, or give types= a function that reads such values."
        )

    def _number_hints(self, name: str, text: str) -> list[str]:
        """1,200 may be 1200 or 1.2, so it gets both."""
        kind, hints = self.types[name], []
        if grouped := _GROUPED.fullmatch(text):
            plain = f"text.replace({grouped['mark']!r}, '')"
            if grouped["mark"] != "," and "," in text:
                plain += ".replace(',', '.')"
            hints.append(
                f"If {grouped['mark']!r} groups thousands, pass "
                f"types={{{name!r}: lambda text: {kind.__name__}({plain})}}."
            )
        if kind is not int and not self._comma and re.fullmatch(r"[-+]?\d*,\d+([eE].+)?", text):
            hints.append('If the comma is a decimal mark, pass decimal=",".')
        return hints


def _truth(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("expected true, false, yes, no, 1 or 0")
    return _TRUTH[text.lower()]


def _with_decimal_point(text: str) -> str:
    if "." in text:
        raise ValueError('with decimal=",", a point could be a decimal mark or group thousands')
    return text.replace(",", ".")
