"""Make a pandas DataFrame of records. It needs no pyarrow, and holds any Python object."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

from anabranch.base.extras import import_extra
from anabranch.connectors.rows import named_row


def data_frame(get_records: Callable[[], list[Any]], columns: list[str] | None) -> Any:
    """Where pandas would round a whole number to make a column of floats, keep the objects."""
    pandas = import_extra("pandas", "pandas")  # before the job runs
    records = get_records()
    if columns and records and all(hasattr(record, "_fields") for record in records):
        records = [_for_columns(record, columns) for record in records]
    frame, objects = pandas.DataFrame(records, columns=columns), None
    for index, dtype in enumerate(frame.dtypes):
        if dtype.kind == "f" and (frame.iloc[:, index].abs() >= 2**53).any():
            if objects is None:
                objects = pandas.DataFrame(records, columns=columns, dtype=object)
            values = objects.iloc[:, index]
            if any(isinstance(value, Integral) and abs(int(value)) > 2**53 for value in values):
                frame.isetitem(index, values)
    return frame


def _for_columns(record: Any, columns: list[str]) -> list[Any]:
    """pandas would take a named tuple's values by position, whatever their names."""
    return list(map(named_row(record, columns).get, columns))
