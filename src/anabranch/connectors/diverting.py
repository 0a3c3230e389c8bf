"""What a diverted record looks like, and how a sink's bad records are found among the good."""

import json
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from anabranch.base.errors import BadRecordError, DivertLimitError
from anabranch.connectors.files.jsonl import to_json_with_nan
from anabranch.connectors.sink import Divert
from anabranch.connectors.source import Place

_DEEPEST = 100
"""A record that is nested more deeply is kept as text, so that it can still be sent."""


def diverted_entry(
    step: object, error: BaseException, record: object, place: Place | None = None
) -> dict[str, Any]:
    if isinstance(error, BadRecordError) and not str(error):
        error = error.__cause__ or error
    return {
        "step": str(step),
        "error": type(error).__name__,
        "message": str(error),
        "file": place.source if place else None,
        "line": place.position if place else None,
        "record": as_json(record),
    }


def too_many_diverted(to: Divert, example: dict[str, Any] | None = None) -> DivertLimitError:
    error = DivertLimitError(
        f"More than {to.limit} records failed, which is the limit of ab.divert.\n"
        "Mend the input or the step, or raise limit=."
    )
    if example:
        error.add_note("One of them failed in {step} with {error}: {message}".format(**example))
    return error


def write_good_records(
    write: Callable[[Sequence[Any]], object],
    records: Sequence[Any],
    reject: Callable[[Any, BadRecordError], object],
) -> None:
    """Write the records in order, and call `reject` for each that `write` refuses.

    A refused batch is tried again in halves. After a success, the batches grow again.
    """
    start, size = 0, len(records)
    while start < len(records):
        batch = records[start : start + size]
        try:
            write(batch)
        except BadRecordError as error:
            if error.index is None and len(batch) > 1:
                size = len(batch) // 2
                continue
            start += error.index or 0
            reject(records[start], error)
            start += 1
        else:
            start, size = start + len(batch), 2 * size


def as_json(record: object) -> object:
    """Give a copy that any sink can write: the record as JSON holds it, or else as text."""
    try:
        copy = json.loads(text := to_json_with_nan(record), parse_constant=str)
    except (TypeError, ValueError, RecursionError):
        return repr(record)
    level = [copy]
    for _ in range(_DEEPEST):
        parts = (x.values() if type(x) is dict else x for x in level if type(x) in (dict, list))
        if not (level := list(chain.from_iterable(parts))):
            return copy
    return text
