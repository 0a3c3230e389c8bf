"""Whether a job is worth planning in columns. Jobs that are not need not import the planner."""

import importlib.util
import os
from collections.abc import Sequence

from anabranch.base.errors import UsageError
from anabranch.base.sizes import KB, format_size
from anabranch.connectors.source import Source
from anabranch.streams.plan import MapBatchesStep, Step
from anabranch.streams.planning.feeds import SourceFeed
from anabranch.streams.planning.stages import Feed, Stage

SMALL_INPUT = 256 * KB


def setting() -> str:
    given = os.environ.get("ANABRANCH_COLUMNS") or "1"
    if given not in ("0", "1", "always"):
        raise UsageError(f"ANABRANCH_COLUMNS must be 0, 1 or always, not {given!r:.60}.")
    return given


def why_off() -> str | None:
    if setting() == "0":
        return "ANABRANCH_COLUMNS is 0"
    return None if importlib.util.find_spec("pyarrow") else "pyarrow is not installed"


def why_too_small(feed: SourceFeed) -> str | None:
    if feed.size >= SMALL_INPUT or setting() == "always" or feed.source.holds_columns:
        return None
    return f"the input is under {format_size(SMALL_INPUT)}"


def may_use_columns(stages: Sequence[Stage]) -> bool:
    has_source = any(_may_give_columns(stage.feed) for stage in stages)
    steps = (step for stage in stages for step in stage.steps)
    return (has_source or any(map(has_format, steps))) and not why_off()


def _may_give_columns(feed: Feed) -> bool:
    if not isinstance(feed, SourceFeed) or type(feed.source).column_reader is Source.column_reader:
        return False
    return not why_too_small(feed)


def has_format(step: Step) -> bool:
    return isinstance(step, MapBatchesStep) and step.format is not None
