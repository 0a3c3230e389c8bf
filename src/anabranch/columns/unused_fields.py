"""Records from which the fields that no function uses are left out.

Only translated functions ever get one, and those cannot tell. But an error's note shows its record.
So such a dict has the extra key `ORIGIN`, by which the client can read the whole record again.
"""

from collections.abc import Callable
from typing import Any

from anabranch.columns.functions.fields import Use, field_names, use_of_item
from anabranch.columns.values import TUPLE, Built, Sometimes, Value, dict_of

ORIGIN = b"anabranch: origin"
MOST_STAGES, MOST_PARTITIONS, _MOST_RECORDS = 2**11, 2**20, 2**32
_DEEPEST = 10


def first_origin(stage: int, partition: int) -> int:
    """The origins of a partition's records count up from this."""
    return (stage * MOST_PARTITIONS + partition) * _MOST_RECORDS


def without_unused(value: Value, use: Use) -> Value:
    if use is not None and isinstance(value, Sometimes):
        return Sometimes(value.present, without_unused(value.value, use), value.filler)
    if use is None or not isinstance(value, Built):
        return value
    if value.form == TUPLE:
        uses = (use_of_item(use, index, len(value.parts)) for index in range(len(value.parts)))
        return Built(TUPLE, list(map(without_unused, value.parts, uses)))
    if ORIGIN not in value.form.names or (names := field_names(use)) is None:
        return value
    return dict_of({n: part for n, part in value.named_parts().items() if n in (ORIGIN, *names)})


def lacks_fields(record: Any, depth: int = _DEEPEST) -> bool:
    """Is it, or does it hold, such a dict?"""
    if type(record) not in (dict, tuple) or not depth:
        return False
    items = record.values() if type(record) is dict else record
    return (type(record) is dict and ORIGIN in record) or any(
        lacks_fields(item, depth - 1) for item in items
    )


def completed(record: Any, read: Callable[[int, int, int], Any]) -> Any:
    """`read(stage, partition, index)` gives a source's record."""
    if not lacks_fields(record):
        return record
    if type(record) is tuple:
        return tuple(completed(item, read) for item in record)
    if ORIGIN not in record:
        return {name: completed(value, read) for name, value in record.items()}
    source, index = divmod(record[ORIGIN], _MOST_RECORDS)
    stage, partition = divmod(source, MOST_PARTITIONS)
    return read(stage, partition, index)
