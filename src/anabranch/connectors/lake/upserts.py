"""Reduce staged changes to one whole row, or one delete, for each key."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.connectors.arrow.library import pa, pc
from anabranch.connectors.lake.change_rows import ACTION, FIELDS, Action

_ROW = "_anabranch_row"


class Outcome(NamedTuple):
    table: Any
    """With the column `ACTION`, in which each row is a delete or not."""
    is_truncated: bool
    """Whether the rows that the table had are gone."""


def outcome_of(changes: Any, key: list[str], look_up: Callable[[Any], Any]) -> Outcome:
    """`look_up` takes a table of keys, and gives the target's rows that have them."""
    truncates = pc.indices_nonzero(pc.equal(changes[ACTION], Action.TRUNCATE.value))
    if is_truncated := len(truncates) > 0:
        changes = changes.slice(truncates[-1].as_py() + 1)
    if partial := _partial_updates(changes):
        find = (lambda keys: changes.slice(0, 0)) if is_truncated else look_up
        changes = _completed(changes, key, partial, find)
    numbered = changes.select(key).append_column(_ROW, pa.arange(0, len(changes)))
    last = numbered.group_by(key, use_threads=False).aggregate([(_ROW, "max")])[f"{_ROW}_max"]
    return Outcome(changes.take(last.sort()).drop_columns(FIELDS), is_truncated)


def _partial_updates(changes: Any) -> dict[int, set[str]]:
    """Give the columns that each such update leaves as they were, by its index."""
    names = set(changes.column_names) - {ACTION, FIELDS}
    listed = filter(None, changes[FIELDS].unique().to_pylist())
    lacking = {text: kept for text in listed if (kept := names - set(json.loads(text)))}
    if not lacking:
        return {}
    rows = enumerate(changes[FIELDS].to_pylist())
    return {index: lacking[text] for index, text in rows if text in lacking}


def _completed(
    changes: Any, key: list[str], partial: dict[int, set[str]], look_up: Callable[[Any], Any]
) -> Any:
    """Fill each partial update from its key's row before it, in the changes or in the target."""
    keys, actions = _keys_of(changes, key), changes[ACTION].to_pylist()
    earlier = [index - (actions[index] == Action.MOVE) for index in partial]
    stored = look_up(changes.select(key).take(earlier))
    latest = {own: len(changes) + index for index, own in enumerate(_keys_of(stored, key))}
    sources: dict[str, list[int | None]] = {
        name: list(range(len(changes))) for name in set().union(*partial.values())
    }
    deleted = None
    for index, (own, action) in enumerate(zip(keys, actions, strict=True)):
        if action == Action.DELETE:
            deleted = latest.pop(own, None)
            continue
        before = deleted if action == Action.MOVE else latest.get(own)
        for name in partial.get(index, ()):
            is_staged = before is not None and before < len(changes)
            sources[name][index] = sources[name][before or 0] if is_staged else before
        latest[own] = index
    for name, indexes in sources.items():
        values = pa.chunked_array([*changes[name].chunks, *stored[name].chunks], changes[name].type)
        place = changes.column_names.index(name)
        changes = changes.set_column(place, name, values.take(pa.array(indexes, pa.int64())))
    return changes


def _keys_of(table: Any, key: list[str]) -> list[tuple[Any, ...]]:
    return list(zip(*(table[name].to_pylist() for name in key), strict=True))
