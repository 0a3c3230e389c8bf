"""Say in each log record which vat, step or effect made it, and pass notices on in the owner."""

import contextlib
import logging
from collections.abc import Callable
from typing import Any

from anabranch.base.system import logs
from anabranch.base.system.log_sources import name_records_by
from anabranch.base.text import without_web_keys
from anabranch.vats.core.performing import EffectScope
from anabranch.vats.core.records import Notice
from anabranch.vats.core.tracing import Span
from anabranch.vats.core.vat import Vat
from anabranch.vats.scope import thread

log = logging.getLogger("anabranch")


class Notices:
    def __init__(self) -> None:
        self.span_listeners: list[Callable[[Span], None]] = []
        self._logged_once: set[str] = set()
        name_sources()

    def notify(self, notice: Notice) -> None:
        if isinstance(notice.payload, Span):
            for listener in self.span_listeners:
                listener(notice.payload)
        elif isinstance(notice.payload, logs.LogLine):
            with contextlib.suppress(Exception):  # a handler of the user's must not stop the hosts
                logs.deliver(notice.payload)
        elif notice.text not in self._logged_once:
            log.log(notice.level, "%s", without_web_keys(notice.text))
        if notice.once:
            self._logged_once.add(notice.text)


def name_sources() -> None:
    name_records_by(_source)


def _source() -> str | None:
    """One of our own classes can say what it is doing, with `_log_source()`."""
    scope: Any = thread.scope
    if isinstance(scope, EffectScope):
        return f"effect {scope.effect.name} of {scope.effect.origin or 'a vat'}"
    vat = getattr(scope, "__dict__", {}).get("_vat", scope)  # a transaction has a scope of its own
    if not isinstance(vat, Vat):
        return None
    root: Any = getattr(vars(vat).get("heap"), "objects", {}).get(0)
    return root._log_source() if hasattr(type(root), "_log_source") else str(vat)  # noqa: SLF001
