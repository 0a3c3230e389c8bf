"""Apply upserts and deletes to a Delta table, by deltalake's MERGE."""

import contextlib
from typing import Any

from anabranch.connectors.arrow import conformed
from anabranch.connectors.arrow.library import pa, pc
from anabranch.connectors.lake.change_rows import ACTION, Action


def merge(table: Any, changes: Any, key: list[str], properties: Any) -> None:
    """`changes` has one row for each key. The columns get plain names, since names go into SQL."""
    names = [name for name in changes.column_names if name != ACTION]
    source = changes.select([*names, ACTION]).rename_columns(
        [*map(_alias, range(len(names))), "op"]
    )
    values = {_quoted(name): f"new.{_alias(index)}" for index, name in enumerate(names)}
    same_key = " AND ".join(f"old.{_quoted(name)} = {values[_quoted(name)]}" for name in key)
    is_delete = f"new.op = {Action.DELETE.value}"
    merger = table.merge(
        source,
        same_key,
        source_alias="new",
        target_alias="old",
        streamed_exec=False,  # so that the range of the keys rules out files
        commit_properties=properties,
    )
    merger = merger.when_matched_delete(is_delete).when_matched_update(values)
    merger.when_not_matched_insert(values, f"NOT ({is_delete})").execute()


def rows_with_keys(table: Any, schema: Any, keys: Any) -> Any:
    """Give the table's rows that have these keys, and perhaps some others."""
    first = keys.column_names[0]
    wanted, predicate = keys[first].unique(), None
    if pa.types.is_integer(wanted.type):
        bounds = pc.min_max(wanted).as_py()
        predicate = f"{_quoted(first)} >= {bounds['min']} AND {_quoted(first)} <= {bounds['max']}"
    nullable = pa.schema([field.with_nullable(True) for field in schema])
    found = [nullable.empty_table()]
    with contextlib.closing(pa.RecordBatchReader.from_stream(table.scan(None, predicate))) as rows:
        for batch in rows:
            whole = conformed(pa.Table.from_batches([batch]), nullable)
            found.append(whole.filter(pc.is_in(whole[first], wanted)))
    return pa.concat_tables(found)


def _alias(index: int) -> str:
    return f"c{index}"


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
