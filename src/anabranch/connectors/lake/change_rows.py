"""Turn records into the rows that a table's sink stages. With a key, each row says what to do."""

import datetime
import enum
import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from anabranch.base.errors import BadRecordError
from anabranch.base.text import shown_record
from anabranch.connectors.arrow import to_records
from anabranch.connectors.arrow.declared import declared_schema, usual_decimal
from anabranch.connectors.arrow.library import pa
from anabranch.connectors.changes import Change, ExactText, TableName, step_for
from anabranch.connectors.classes import is_record_class
from anabranch.connectors.files.jsonl import to_json
from anabranch.connectors.rows import named_row

ACTION, FIELDS = "_anabranch_action", "_anabranch_fields"
"""Two more columns. The second lists, as JSON, the fields that an update has."""


class Action(enum.IntEnum):
    """These numbers are in staged files."""

    UPSERT = 0
    UPDATE = 1
    MOVE = 2
    """An update that changes the key. The row before it deletes the old key."""
    DELETE = 3
    TRUNCATE = 4


_UPDATES = frozenset({Action.UPDATE, Action.MOVE})


class Rows(NamedTuple):
    rows: list[Mapping[Any, Any]]
    declared: dict[str, Any]
    """Types for new columns, from the records' class or from the table that they come from."""
    actions: list[Action]
    fields: list[str | None]


def with_actions(schema: Any) -> Any:
    """A delete has only its key, so every column may be null."""
    fields = [field.with_nullable(True) for field in schema]
    return pa.schema([*fields, (ACTION, pa.int8()), (FIELDS, pa.string())])


def rows_of(records: Sequence[Any], key: list[str] | None, columns: list[str] | None) -> Rows:
    made = Rows([], {}, [], [])
    if key is None:
        made.rows.extend(r if type(r) is dict else named_row(r, columns) for r in records)
        for cls in set(map(type, records)):
            made.declared.update(_declared_by(cls))
        return made
    table, as_text = None, dict[str, Callable[[Any], Any]]()
    classes, upsert = set(map(type, records)), Action.UPSERT
    for record in records:
        if not isinstance(record, Change):
            _add(made, key, upsert, named_row(record, columns))
            continue
        if record.table is not table:
            table, as_text = record.table, {}
            if isinstance(table, TableName):
                made.declared.update(
                    zip(table.columns, map(_postgres_type, table.columns.values()), strict=True)
                )
                as_text = _text_writers(table)
        classes.add(type(record.after))
        if record.op == "insert" and not as_text:
            _add(made, key, upsert, named_row(record.after, columns))
            continue
        op, row, old_key = step_for(record, key, columns)
        if old_key is not None:
            old = _with_texts(dict(zip(key, old_key, strict=True)), as_text)
            _add(made, key, Action.DELETE, old)
        if op == "truncate":
            _add(made, [], Action.TRUNCATE, {})
        elif op != "delete":
            moves = Action.UPDATE if old_key is None else Action.MOVE
            _add(made, key, Action.UPSERT if op == "insert" else moves, _with_texts(row, as_text))
    for cls in classes - {Change}:
        for name, kind in _declared_by(cls).items():
            made.declared.setdefault(name, kind)
    return made


def staged_rows(table: Any) -> Rows:
    """Give back the rows of which a table was made. Its types are kept for new columns."""
    declared = {field.name: field.type for field in table.schema}
    if ACTION not in declared:
        return Rows([*to_records(table)], declared, [], [])
    actions, fields = list(map(Action, table[ACTION].to_pylist())), table[FIELDS].to_pylist()
    rows: list[Any] = to_records(table.drop_columns([ACTION, FIELDS]))
    for index, (action, listed) in enumerate(zip(actions, fields, strict=True)):
        if listed is not None:
            rows[index] = {name: rows[index][name] for name in json.loads(listed)}
        elif action != Action.UPSERT:
            rows[index] = {name: value for name, value in rows[index].items() if value is not None}
    return Rows(rows, declared, actions, fields)


def by_record(table: Any) -> Iterator[tuple[Any, Any]]:
    """Give the one or two rows that each record became, with what is diverted for it."""
    rows, _, actions, _ = staged_rows(table)
    for index, (row, action) in enumerate(zip_longest(rows, actions)):
        if actions[index + 1 : index + 2] == [Action.MOVE]:
            continue
        record: Any = row
        if action in (Action.UPDATE, Action.MOVE):
            before = rows[index - 1] if action == Action.MOVE else None
            record = {"op": "update", "before": before, "after": row}
        elif action in (Action.DELETE, Action.TRUNCATE):
            record = {"op": action.name.lower(), "before": row or None, "after": None}
        yield table[index - (action == Action.MOVE) : index + 1], record


def _add(made: Rows, key: list[str], action: Action, row: Mapping[Any, Any]) -> None:
    for name in key:
        if (value := row.get(name)) is None or value != value:
            raise BadRecordError(
                f"The key {name!r} is missing, null or NaN in {shown_record(row)}."
            )
    is_update = action in _UPDATES
    made.rows.append(row)
    made.actions.append(action)
    made.fields.append(_listed(tuple(row)) if is_update else None)


@functools.lru_cache(256)
def _listed(names: tuple[Any, ...]) -> str:
    return json.dumps(list(map(str, names)))


def _declared_by(cls: type) -> dict[str, Any]:
    schema = declared_schema(cls) if is_record_class(cls) else ()
    return {field.name: field.type for field in schema}


def _postgres_type(name: str) -> Any:
    if name.endswith("[]"):
        return pa.list_(_postgres_type(name.removesuffix("[]")))
    if (digits := re.fullmatch(r"numeric\((\d+),(\d+)\)", name)) and int(digits[1]) <= 38:
        precision, scale = map(int, digits.groups())
        return pa.decimal128(precision, scale) if scale <= precision else usual_decimal()
    by_name = {
        **dict.fromkeys(("int2", "int4", "int8", "oid"), pa.int64()),
        **dict.fromkeys(("float4", "float8"), pa.float64()),
        "bool": pa.bool_(),
        "bytea": pa.binary(),
        "date": pa.date32(),
        "numeric": usual_decimal(),
        "timestamp": pa.timestamp("us"),
        "timestamptz": pa.timestamp("us", "UTC"),
    }
    return by_name.get(name.partition("(")[0], pa.string())


def _text_writers(table: TableName) -> dict[str, Callable[[Any], Any]]:
    """Delta Lake has no type for these, and JSON has no fixed fields, so they are kept as text."""
    writers: dict[str, Any] = {
        "json": to_json,
        "jsonb": to_json,
        "time": str,
        "timetz": str,
        "interval": _interval,
    }
    found: dict[str, Callable[[Any], Any]] = {}
    for name, kind in table.columns.items():
        if writer := writers.get(kind.removesuffix("[]")):
            found[name] = functools.partial(_as_text, writer, kind.endswith("[]"))
    return found


def _as_text(write: Callable[[Any], str], is_array: bool, value: Any) -> Any:
    if value is None or isinstance(value, ExactText):
        return value
    return [_as_text(write, False, item) for item in value] if is_array else write(value)


def _interval(span: Any) -> str:
    if not isinstance(span, datetime.timedelta):
        return str(span)
    return f"{span.days} days {span - datetime.timedelta(span.days)}"


def _with_texts(row: Mapping[Any, Any], writers: dict[str, Callable[[Any], Any]]) -> Any:
    if not writers:
        return row
    try:
        return {**row, **{name: write(row[name]) for name, write in writers.items() if name in row}}
    except (TypeError, ValueError) as error:
        raise BadRecordError(
            f"A field of {shown_record(row)} cannot be kept as text: {error}."
        ) from None
