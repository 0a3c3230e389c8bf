"""Scripts that use what each Python added. Run the tests on a newer one to reach them all."""

import sys

import pytest

EVERY_WAY = """
import anabranch as ab
from anabranch import engines

class Box:
    def open(self, n: {hint}):
        return check(n)

class Table:
    rows = ab.partitioned(dict)

    def open(self, n: {hint}):
        self.rows[n] = 1
        return self._check(n)

    def _check(self, n: {hint}):
        return check(n)

with ab.Cluster("store", hosts=1) as cluster:
    for engine in ("local", engines.Live(cluster=cluster)):
        print(ab.stream([1]).with_engine(engine).map(check).first())
    for ref in (cluster.spawn(Box), ab.compile(Table).deploy(cluster)):
        print(ab.wait(ref.open(1)))
"""
ROW = """
from dataclasses import dataclass
@dataclass
class Row:
    n: {hint}
def check(n):
    return Row(n).n == 1
"""
CASES = {
    "NewType": (11, "from typing import NewType\nId = NewType('Id', int)" + ROW, "Id"),
    "alias": (12, "type N = int" + ROW, "N"),
    "recursive alias": (12, "type Tree[T] = T | list[Tree[T]]" + ROW, "Tree[int]"),
    "forward": (14, "import threading\nunrelated = threading.Lock()" + ROW, "Row | None"),
    "undefined": (14, ROW, "OnlyForTypeCheckers[int]"),
    "lazy": (15, "lazy import fractions\ncheck = lambda n: fractions.Fraction(n) == 1", "int"),
    "sentinel": (15, "M = sentinel('M')\ncheck = lambda n, m=M: {{}}.get(n, m) is M", "int"),
}


@pytest.mark.parametrize(("minor", "source", "hint"), CASES.values(), ids=CASES)
def test_it_reaches_workers_and_hosts(scripts, minor, source, hint):
    if sys.version_info < (3, minor):
        pytest.skip(f"it needs Python 3.{minor}")
    assert scripts.run((source + EVERY_WAY).format(hint=hint)).split() == ["True"] * 4
