import collections
import dataclasses
import datetime as dt
import enum
import ipaddress
import math
import pathlib
import pickle
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy
import pandas
import pytest

import anabranch as ab
from anabranch.base.keys import canonical, stable_hash, stable_hashes


@dataclasses.dataclass(frozen=True)
class Point:
    x: object
    note: str = dataclasses.field(default="", compare=False)


class Level(enum.IntEnum):
    ONE = 1


class Colour(enum.Enum):
    RED = enum.auto()


NOON = dt.datetime(2026, 7, 1, 12, tzinfo=dt.UTC)
Pair = collections.namedtuple("Pair", "a b")

EQUAL = [
    [1, 1.0, True, numpy.int64(1), numpy.float32(1), numpy.True_, Decimal(1), 1 + 0j, Level.ONE],
    [0, -0.0, False],
    [0.5, Fraction(1, 2), Decimal("0.50")],
    [2**70, float(2**70), Decimal(2**70)],
    [float("nan"), numpy.float32("nan"), Decimal("NaN"), pandas.NaT],
    ["a", numpy.str_("a")],
    ["\ud800"],
    [b"a"],
    [None],
    [(1, "a"), (1.0, "a"), Pair(True, "a")],
    [(float("nan"), 1), Pair(float("nan"), 1)],
    [frozenset({1, "a"}), frozenset({"a", 1.0})],
    [Point(1), Point(1.0, "other note")],
    [Point(float("nan")), Point(float("nan"))],
    [Colour.RED],
    [NOON, NOON.astimezone(ZoneInfo("Europe/Berlin")), pandas.Timestamp(NOON)],
    [NOON.date()],
    [dt.timedelta(days=1), dt.timedelta(hours=24), pandas.Timedelta(days=1)],
    [uuid.UUID(int=7)],
    [pathlib.Path("a/b"), pathlib.PurePosixPath("a//b")],
    [ipaddress.ip_address("127.0.0.1")],
    [int],
]


@pytest.mark.parametrize("keys", EQUAL, ids=lambda keys: type(keys[0]).__name__)
def test_equal_keys_meet(keys):
    copies = pickle.loads(pickle.dumps(keys))
    assert len({*stable_hashes(keys), *map(stable_hash, copies), *stable_hashes(keys[:1])}) == 1
    assert len({canonical(key) for key in keys + copies}) == 1


def test_different_keys_part():
    assert len({stable_hash(keys[0]) for keys in EQUAL}) == len(EQUAL)


def test_the_hash_never_changes():
    keys = ["a", 1, None, math.nan, (1, "a"), frozenset("ab"), Point(1), Colour.RED, NOON]
    assert [stable_hash(key) % 100_000 for key in keys] == [
        38719,
        60078,
        34622,
        49721,
        7088,
        55637,
        1356,
        62220,
        62616,
    ]


@pytest.mark.parametrize("make", [int, str, lambda n: n * 64, lambda n: (n, n)])
def test_buckets_are_even(make):
    sizes = collections.Counter(h % 64 for h in stable_hashes([make(n) for n in range(64_000)]))
    assert 850 < min(sizes.values()) <= max(sizes.values()) < 1150


class Caseless(str):
    def __eq__(self, other):
        return self.lower() == other.lower()

    def __hash__(self):
        return hash(self.lower())


@dataclasses.dataclass
class Mutable:
    x: int


@pytest.mark.parametrize("key", [[1], {}, {1}, object(), Caseless("a"), Mutable(1), numpy.ones(1)])
def test_what_cannot_be_routed_is_named(key):
    for holder in (key, (1, key), Point(key)):
        for function in (canonical, stable_hash):
            with pytest.raises(ab.UnroutableKeyError, match=f"type {type(key).__name__} "):
                function(holder)
