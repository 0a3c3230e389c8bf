"""Find the schema of a DataFrame or a Dataset whose partitions were converted apart."""

from typing import Any

from anabranch.base.errors import WriteError
from anabranch.connectors.arrow import ColumnTypes, common_types


def common_schema(found: list[ColumnTypes | WriteError]) -> Any:
    """A worker gives, in place of its types, the error that kept it from finding them."""
    types = []
    for one in found:
        if isinstance(one, WriteError):
            raise one
        types.append(one)
    schema = common_types(types).schema
    if not schema.names:
        raise WriteError("The records have no fields, so a table has no row for them.")
    return schema
