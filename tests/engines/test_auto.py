"""Auto's choices, among engines that differ only in what they offer."""

import pytest

import anabranch as ab
from anabranch import engines


def cluster(name, free, start=0.0, per_stage=0.3, disk=True):
    members = {
        "name": name,
        "offer": lambda _: engines.Offer(free, start, per_stage),
        "shares_disk": lambda _: disk,
    }
    return type(name, (engines.Local,), members)()


class Sized(ab.Source):
    def __init__(self, size, scope="anywhere"):
        self._size, self._scope = size, scope

    scope = property(lambda self: self._scope)

    def partitions(self):
        return [0]

    def size(self, partition):
        return self._size

    def read(self, partition):
        return range(20)


SMALL, LARGE = 10**4, 10**11


def choices(stream):
    assert stream.count()
    return [stage.engine for stage in ab.last_report().stages]


@pytest.fixture
def laptop():
    return cluster("laptop", 2, per_stage=0.005)


@pytest.mark.parametrize(("size", "expected"), [(SMALL, "laptop"), (LARGE, "big")])
def test_size_decides(laptop, size, expected):
    auto = engines.Auto([laptop, cluster("big", 100)])
    assert choices(ab.read(Sized(size)).with_engine(auto).map(str)) == [expected]


def test_free_resources_decide(laptop):
    auto = engines.Auto([cluster("full", 0), laptop, cluster("idle", 8)])
    assert choices(ab.read(Sized(LARGE)).with_engine(auto)) == ["idle"]


def test_price_decides(laptop):
    auto = engines.Auto([laptop, cluster("big", 100)], prices={"big": 60})
    assert choices(ab.read(Sized(LARGE)).with_engine(auto)) == ["laptop"]


def test_locality_decides(laptop):
    auto = engines.Auto([cluster("far", 100, disk=False), laptop])
    assert choices(ab.read(Sized(LARGE, "machine")).with_engine(auto)) == ["laptop"]
    assert choices(ab.read(Sized(LARGE, "anywhere")).with_engine(auto)) == ["far"]


def test_each_stage_is_placed_and_says_why(laptop):
    auto = engines.Auto([laptop, cluster("big", 100)])
    stream = ab.read(Sized(LARGE)).with_engine(auto).map(str).limit(3).map(int)
    assert stream.to_list() == [0, 1, 2]
    assert [stage.engine for stage in ab.last_report().stages] == ["big", "big", "laptop"]
    explained = stream.explain()
    assert "auto chose big for about 93.1 GB:" in explained
    assert "auto chose laptop for about 3 KB:" in explained
    assert "price 1; 2 free workers; gets the data through storage" in explained


def test_a_detour_through_the_client_is_removed():
    auto = engines.Auto(["inline", cluster("big", 100)])
    through_the_client = ab.stream(ab.read(Sized(LARGE)).with_engine("inline"))
    assert choices(through_the_client.with_engine(auto).map(str)) == ["big"]


def test_an_engine_is_not_started_to_be_weighed_and_an_unreachable_one_is_passed_over(laptop):
    private, absent = engines.Dask(), engines.Dask(address="127.0.0.1:1")
    explained = ab.stream([1]).with_engine(engines.Auto([private, absent, laptop])).explain()
    assert "not started yet" in explained
    assert "dask: passed over. No Dask cluster answers" in explained
    assert "auto chose laptop" in explained
    with pytest.raises(ab.EngineError, match="None of Auto's engines"):
        ab.stream([1]).with_engine(engines.Auto([absent])).count()


@pytest.mark.parametrize(
    ("given", "prices"),
    [([], None), ("local", None), (["local"], {"ray": 1}), (["local"], {"local": 0})],
)
def test_bad_arguments(given, prices):
    with pytest.raises(ab.UsageError):
        engines.Auto(given, prices=prices)
