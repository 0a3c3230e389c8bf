"""Make an Arrow table of records, in the types of the table that they go to."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from itertools import chain, compress
from typing import Any

from anabranch.base.errors import BadRecordError
from anabranch.base.text import shown_record
from anabranch.columns.records import Columns
from anabranch.connectors.arrow.arrays import array_of
from anabranch.connectors.arrow.casting import cast
from anabranch.connectors.arrow.columns import column_arrays
from anabranch.connectors.arrow.library import Misfit, conversion_errors, pa
from anabranch.connectors.arrow.nesting import is_text, nested_types
from anabranch.connectors.lake import schemas
from anabranch.connectors.lake.change_rows import ACTION, FIELDS, Action, Rows, rows_of
from anabranch.connectors.lake.destination import Destination, TableLayout
from anabranch.connectors.staging.tables import labels_of

_ADVICE = "Convert the value in a map step, or give the sink on_error=ab.divert(...)."


class Fitter:
    """With `schema`, a record may have no other fields."""

    def __init__(
        self,
        destination: Destination,
        key: list[str] | None,
        columns: list[str] | None,
        schema: Any,
    ) -> None:
        self._destination, self._key = destination, key
        self._columns, self._schema = columns, schema

    def fit(self, records: Sequence[Any], layout: TableLayout) -> tuple[Any, Any]:
        """Give the table, and the labels of its rows' partitions, if it has any.

        A column or nested field that the layout lacks gets the type of its values.
        """
        try:
            return self._fit(records, layout)
        except Misfit as misfit:
            raise self._refusal(records, layout, misfit) from None

    def fit_rows(self, rows: Rows, layout: TableLayout) -> tuple[Any, Any]:
        """The same, for records that are rows already."""
        with blaming_records():
            return self._checked(self._from_rows(rows, _types_in(layout)), rows, layout)

    def _fit(self, records: Sequence[Any], layout: TableLayout) -> tuple[Any, Any]:
        known = _types_in(layout)
        try:
            arrays, rows = self._from_columns(records, known), None
            if arrays is None:
                arrays = self._from_rows(rows := rows_of(records, self._key, self._columns), known)
        except RecursionError:
            raise Misfit((), "cannot hold a value that is nested so deeply") from None
        return self._checked(arrays, rows, layout)

    def _checked(
        self, arrays: dict[str, Any], rows: Rows | None, layout: TableLayout
    ) -> tuple[Any, Any]:
        allowed = self._schema.names if self._schema else self._columns
        for name in arrays:
            if name in (ACTION, FIELDS) or (allowed and name not in allowed):
                raise Misfit((name,), "is not among those that the sink was given")
        schemas.check_names([*_types_in(layout), *arrays])
        self._check_required(arrays, rows, layout)
        labels = self._labels(arrays, rows, layout)
        if rows is not None and self._key is not None:
            arrays[ACTION] = pa.array(rows.actions, pa.int8())
            arrays[FIELDS] = pa.array(rows.fields, pa.string())
        elif not arrays:
            raise Misfit((), "has no row for a record without fields")
        return pa.table(arrays), labels

    def _from_columns(self, records: Sequence[Any], known: dict[str, Any]) -> dict[str, Any] | None:
        """The quick way. Give None to go by way of Python's values."""
        if not isinstance(records, Columns) or self._key or type(records[0]) is not dict:
            return None
        arrays = column_arrays(records, None, None) or {}
        kinds = (kind for array in arrays.values() for _, kind in nested_types(array.type))
        if not arrays or any(isinstance(kind, pa.BaseExtensionType) for kind in kinds):
            return None
        with contextlib.suppress(Misfit):
            return {
                name: cast(
                    array,
                    known[name] if name in known else self._new_type(array.type, name),
                    (name,),
                )
                for name, array in arrays.items()
            }
        return None

    def _from_rows(self, rows: Rows, known: dict[str, Any]) -> dict[str, Any]:
        names = dict.fromkeys(chain.from_iterable(rows.rows))
        for name in names:
            if not isinstance(name, str):
                raise Misfit((), f"cannot have a field whose name, {name!r}, is not text")
        return {
            str(name): self._array(
                name, [row.get(name) for row in rows.rows], known.get(name), rows.declared.get(name)
            )
            for name in names
        }

    def _array(self, name: str, values: list[Any], known: Any, declared: Any) -> Any:
        if known is not None:
            return self._grown_array(name, values, known)
        if declared is not None and _is_plausible(declared, values):
            with contextlib.suppress(Misfit):
                kind = schemas.with_single_types(declared, self._destination.stored_type, (name,))
                return self._grown_array(name, values, kind)
        array = array_of(values, None, (name,))
        kind = self._new_type(array.type, name)
        return array if kind == array.type else array_of(values, kind, (name,))

    def _grown_array(self, name: str, values: list[Any], kind: Any) -> Any:
        """The values may have nested fields that the type lacks."""
        if self._schema is None and pa.types.is_nested(kind):
            with contextlib.suppress(Misfit):
                return array_of(values, kind, (name,))
            with contextlib.suppress(Misfit):
                found = self._new_type(array_of(values, None, (name,)).type, name)
                kind = schemas.grown(kind, found)
        return array_of(values, kind, (name,))

    def _new_type(self, inferred: Any, name: str) -> Any:
        change = schemas.with_wide_decimals(self._destination.stored_type)
        return schemas.with_single_types(inferred, change, (name,))

    def _check_required(
        self, arrays: dict[str, Any], rows: Rows | None, layout: TableLayout
    ) -> None:
        for name in (field.name for field in layout.schema or () if not field.nullable):
            if rows is None or self._key is None:
                is_missing = name not in arrays or arrays[name].null_count
            else:
                is_missing = any(
                    row.get(name) is None and (action == Action.UPSERT or name in row)
                    for row, action in zip(rows.rows, rows.actions, strict=True)
                )
            if is_missing:
                raise Misfit((name,), "is not nullable, so it needs a value")
        for name in self._key or ():
            if name in arrays and pa.types.is_nested(arrays[name].type):
                raise Misfit((name,), "is nested, so it cannot be part of the key")

    def _labels(self, arrays: dict[str, Any], rows: Rows | None, layout: TableLayout) -> Any:
        """It also refuses the values that cannot name a partition."""
        is_whole = [a == Action.UPSERT for a in rows.actions] if rows and self._key else None
        labels = None
        for name in layout.partition_by:
            whole = [] if rows is None else compress(rows.rows, is_whole) if is_whole else rows.rows
            if any(name not in row for row in whole) or (rows is None and name not in arrays):
                raise Misfit((name,), "is missing, and the table is partitioned by it")
            if name in arrays:
                try:
                    own = labels_of([arrays[name]], [self._destination.partition_text])
                except conversion_errors() as error:
                    raise Misfit((name,), f"cannot name a partition: {error}") from None
                labels = own if labels is None else labels_of([labels, own], [str, str])
        return labels

    def _refusal(self, records: Sequence[Any], layout: TableLayout, misfit: Misfit) -> Exception:
        """Find the first record that does not fit, by halving."""
        while len(records) > 1:
            halves = records[: len(records) // 2], records[len(records) // 2 :]
            for half in halves:
                try:
                    self._fit(half, layout)
                except Misfit as own:
                    records, misfit = half, own
                    break
            else:
                return BadRecordError(
                    f"{misfit}\nConvert the values in a map step, or pass schema=."
                )
        return BadRecordError(f"{misfit}\nThe record: {shown_record(records[0])}\n{_ADVICE}")


@contextlib.contextmanager
def blaming_records() -> Iterator[None]:
    try:
        yield
    except Misfit as misfit:
        raise BadRecordError(str(misfit)) from None


def _types_in(layout: TableLayout) -> dict[str, Any]:
    return {field.name: field.type for field in layout.schema or ()}


def _is_plausible(declared: Any, values: list[Any]) -> bool:
    """Could these values be of the declared type? A step may have changed them.

    A conversion would not tell, since it turns numbers into text, and text into numbers.
    """
    first = next((value for value in values if value is not None), None)
    if pa.types.is_null(declared):
        return False
    if isinstance(first, str) and not is_text(declared):
        return type(first) is not str
    return first is None or not is_text(declared) or isinstance(first, str | uuid.UUID)
