"""A DataFrame is never taken for a sequence of records: a loop over it gives its columns."""

import re

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import anabranch as ab
from anabranch import sinks

pytestmark = pytest.mark.usefixtures("inline")

ROWS = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]


class Derived(pd.DataFrame):
    pass


DIVERT = ab.divert(sinks.function(id))
MAKERS = [pd.DataFrame, Derived, pl.DataFrame, pl.LazyFrame]
MAKERS += [pa.Table.from_pylist, pa.RecordBatch.from_pylist]
USES = {
    "map_batches": lambda make: ab.stream(ROWS, partitions=1).map_batches(make),
    "diverting map_batches": lambda make: ab.stream(ROWS).map_batches(make, on_error=DIVERT),
    "flat_map": lambda make: ab.stream([(), ROWS], partitions=1).flat_map(lambda r: r and make(r)),
    "diverting flat_map": lambda make: ab.stream([ROWS]).flat_map(make, on_error=DIVERT),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("make", MAKERS)
def test_it_is_refused_with_a_call_that_gives_its_rows(make, use):
    with pytest.raises(ab.UsageError, match="gives its columns") as refusal:
        use(make).to_list()
    call = re.search(r"Add (\S+) to get", str(refusal.value))[1]
    assert use(lambda rows: eval(f"table{call}", {"table": make(rows)})).to_list() == ROWS


def test_a_column_gives_its_values_and_a_dataframe_may_be_a_record():
    table = pd.DataFrame(ROWS)
    assert ab.stream(table["id"]).to_list() == [1, 2]
    assert ab.stream([table]).map_batches(list).map(len).to_list() == [2]
