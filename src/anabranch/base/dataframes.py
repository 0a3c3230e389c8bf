"""Recognise a DataFrame. A loop over one gives its columns, so it cannot pass for records."""

import functools
import sys

from anabranch.base.errors import UsageError
from anabranch.base.extras import if_imported

_ROWS = {
    "pandas.DataFrame": '.to_dict("records")',
    "modin.DataFrame": '.to_dict("records")',
    "dask.DataFrame": '.compute().to_dict("records")',
    "polars.DataFrame": ".to_dicts()",
    "polars.LazyFrame": ".collect().to_dicts()",
    "pyarrow.Table": ".to_pylist()",
    "pyarrow.RecordBatch": ".to_pylist()",
}
"""For each package's class, the call that gives its rows. No package needs importing."""
_NOTHING = object()


@functools.lru_cache(maxsize=256)
def dataframe_name(kind: type) -> str | None:
    """Give "pandas.DataFrame" or the like, if the class is or derives from one."""
    names = (f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next((name for name in names if name in _ROWS), None)


def is_table(thing: object) -> bool:
    """Can Arrow take it as a table? A Series and the like are iterables, and stay so."""
    kind: type = type(thing)
    if name := dataframe_name(kind):
        return name.startswith(("pandas", "polars", "pyarrow"))
    return hasattr(thing, "__arrow_c_stream__") and not hasattr(thing, "__iter__")


def refuse_dataframe(records: object) -> type:
    """Give the type, so that a loop can skip the check while that stays the same."""
    kind: type = type(records)
    if name := dataframe_name(kind):
        raise UsageError(
            f"Expected records, not a {name}: a loop over one gives its columns.\n"
            f"Add {_ROWS[name]} to get a dict for each row."
        )
    return kind


def is_missing(value: object) -> bool:
    """Is it one of pandas' marks for a missing value? `NaT` passes for a datetime otherwise."""
    return "pandas" in sys.modules and (
        value is if_imported("pandas", "NaT", _NOTHING)
        or value is if_imported("pandas", "NA", _NOTHING)
    )
