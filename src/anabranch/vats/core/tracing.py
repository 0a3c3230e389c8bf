"""Follow a traced call across vats, awaits and effects. A call that is not traced costs nothing.

A *trace* here is the text "TRACE-SPAN", with the two ids in hex. It goes with each message,
callback, waiting method and effect that a traced turn makes, so it outlasts restarts. A span leaves
its host once its turn has committed.
"""

import pickle
from typing import NamedTuple

from anabranch.vats.core.messages import Outcome


class Span(NamedTuple):
    name: str
    trace: str
    parent: str
    """The trace of the span that caused it."""
    start: float
    end: float
    vat: str
    error: str | None


def child_of(parent: str, span_id: int) -> str:
    return f"{parent.partition('-')[0]}-{span_id or 1:016x}"


def error_in(outcome: Outcome | None) -> str | None:
    return None if outcome is None or outcome[0] else pickle.loads(outcome[1]).summary
