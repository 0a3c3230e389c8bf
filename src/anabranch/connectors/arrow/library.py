"""pyarrow, imported at its first use, and the error that this package's modules pass upwards."""

from typing import Any

from anabranch.base.extras import LazyModule

ColumnPath = tuple[str, ...]
"""A column's name, and then those of the nested fields that lead to a value."""
ITEMS = "[]"
"""In a path: the items of a list, or the entries of a map."""


pa: Any = LazyModule("pyarrow", "parquet")
pc: Any = LazyModule("pyarrow.compute", "parquet")
pq: Any = LazyModule("pyarrow.parquet", "parquet")


class Misfit(Exception):
    """A value or a type that a column cannot take. Callers of the package get a `WriteError`."""

    def __init__(self, path: ColumnPath, reason: object) -> None:
        column = f"The column {path_name(path)!r}" if path else "The table"
        super().__init__(f"{column} {str(reason).rstrip('.')}.")


def path_name(path: ColumnPath) -> str:
    return ".".join(path).replace(f".{ITEMS}", ITEMS)


def conversion_errors() -> tuple[type[Exception], ...]:
    """What pyarrow raises, or lets through, for a value that it cannot convert."""
    return pa.ArrowException, ArithmeticError, LookupError, TypeError, ValueError
