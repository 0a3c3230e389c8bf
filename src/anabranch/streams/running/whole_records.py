"""Show all of a record in an error's note, though the task read only some of its fields."""

import contextlib
from collections.abc import Sequence
from typing import Any

from anabranch.streams.planning.feeds import SourceFeed
from anabranch.streams.planning.stages import Stage
from anabranch.streams.tasks.context import record_line


def show_whole_record(error: BaseException, record: Any, stages: Sequence[Stage]) -> None:
    from anabranch.columns.unused_fields import completed

    def read(stage: int, partition: int, index: int) -> Any:
        feed = stages[stage - 1].feed
        assert isinstance(feed, SourceFeed)
        return feed.record(partition, index)

    with contextlib.suppress(Exception):  # the input may be gone, and the first error matters more
        shown, whole = record_line(record), record_line(completed(record, read))
        error.__notes__ = [note.replace(shown, whole) for note in error.__notes__]
