"""Another thread may be importing numpy or pandas while we look for their types."""

import datetime
import json
import sys
import types
from decimal import Decimal

import pytest

from anabranch import sinks, stream
from anabranch.base.dataframes import is_missing
from anabranch.base.keys import stable_hash
from anabranch.connectors.arrow.scalars import converter_of


@pytest.fixture
def half_imported(monkeypatch):
    def begin():
        for name in ("numpy", "pandas"):
            monkeypatch.setitem(sys.modules, name, types.ModuleType(name))

    return begin


def test_a_key_of_a_new_class_has_its_usual_hash(half_imported):
    class Day(datetime.date):
        pass

    expected = stable_hash(datetime.date(2026, 1, 2))
    half_imported()
    assert stable_hash(Day(2026, 1, 2)) == expected


def test_values_are_written_as_usual(half_imported, tmp_path):
    expected = converter_of(Decimal)
    half_imported()
    assert converter_of(Decimal) is expected
    assert not any(map(is_missing, [None, (), 0]))
    records = stream([{"on": datetime.date(2026, 1, 2)}]).with_engine("inline")
    records.write(sinks.jsonl(tmp_path / "out.jsonl"))
    assert json.loads((tmp_path / "out.jsonl").read_text()) == {"on": "2026-01-02"}
