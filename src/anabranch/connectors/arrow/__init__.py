"""The one place that converts between Python values and Arrow's. A value is kept or refused.

    builder = TableBuilder()
    tables = [builder.convert(batch) for batch in batches]    # each with types of its own
    tables = [conformed(table, builder.types.schema) for table in tables]
    records = to_records(tables[0])

The tables are the same however the records were cut into batches. `common_types` joins what
several builders found. Importing this package does not import pyarrow.

tables, arrays, scalars     Python to Arrow: records, nested values, single values
records                     Arrow to Python
columns                     both ways, for records that are held in columns
frames, source              DataFrames and tables as input and output, and a source over one
widening, casting           the type that holds two others, and how an array gets another type
declared, guessing          the types that a record class declares, for columns without values
nesting, library            the parts of nested types and arrays, and pyarrow itself
"""

from anabranch.connectors.arrow.casting import conformed
from anabranch.connectors.arrow.records import MapItems, read_rows, to_records
from anabranch.connectors.arrow.tables import TableBuilder, as_rows
from anabranch.connectors.arrow.widening import ColumnTypes, common_types

__all__ = [
    "ColumnTypes",
    "MapItems",
    "TableBuilder",
    "as_rows",
    "common_types",
    "conformed",
    "read_rows",
    "to_records",
]
