"""Collectors and keys do not depend on how records are partitioned."""

import dataclasses
import datetime
import enum
import heapq
import math
import operator
import statistics
from collections import Counter
from fractions import Fraction
from typing import Any

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch.engines import Engine
from anabranch.streams.planning.whole_plans import PlanEngine
from anabranch.testing.engine.inputs import on, parts, same

NUMBERS = [n * 7919 % 211 for n in range(500)]


class CollectorTests:
    @pytest.mark.parametrize("partitions", [1, 7])
    def test_collectors_equal_plain_python(self, engine: Engine, partitions: int) -> None:
        def digit(x: int) -> int:
            return x % 10

        everything = c.all_of(
            count=c.count(),
            listed=c.to_list(str),
            unique=c.to_set(),
            total=c.sum(),
            mean=c.mean(),
            least=c.min(digit),
            most=c.max(digit),
            top=c.top(5, digit),
            median=c.quantile(0.5),
            text=c.fold("", lambda text, x: text + str(x), operator.add),
            counts=c.frequencies(),
            last=c.to_dict(digit, same),
        )
        assert on(engine, NUMBERS, partitions).collect(everything) == {
            "count": 500,
            "listed": list(map(str, NUMBERS)),
            "unique": set(NUMBERS),
            "total": sum(NUMBERS),
            "mean": sum(NUMBERS) / 500,
            "least": min(NUMBERS, key=digit),
            "most": max(NUMBERS, key=digit),
            "top": heapq.nlargest(5, NUMBERS, key=digit),
            "median": statistics.median(NUMBERS),
            "text": "".join(map(str, NUMBERS)),
            "counts": Counter(NUMBERS),
            "last": {digit(x): x for x in NUMBERS},
        }

    def test_word_count_in_every_form(self, engine: Engine) -> None:
        lines = ["to be or", "", "not to be", "be"]
        words, expected = on(engine, lines, 3).flat_map(str.split), Counter(" ".join(lines).split())
        paper = words.collect(c.to_dict(lambda w: w, lambda w: 1, lambda a, b: a + b))
        assert list(paper.items()) == list(expected.items())
        assert list(words.collect(c.frequencies()).items()) == list(expected.items())
        assert dict(words.collect_to_stream(c.frequencies())) == expected

    def test_groups_nest(self, engine: Engine) -> None:
        nested: Any = c.group_by(lambda x: x % 2, c.group_by(lambda x: x % 3))
        assert on(engine, range(12), 5).collect(nested) == {
            0: {0: [0, 6], 1: [4, 10], 2: [2, 8]},
            1: {0: [3, 9], 1: [1, 7], 2: [5, 11]},
        }

    def test_collectors_of_ones_own(self, engine: Engine) -> None:
        numbers = on(engine, NUMBERS, 4)
        batched: Any = ab.Collector(list, list.append, list.extend, tuple, batch=list.extend)
        by_key: Any = ab.ByKeyCollector(lambda x: x % 2, set, set.add, operator.or_, len)
        assert numbers.collect(batched) == tuple(NUMBERS)
        assert numbers.collect(by_key) == {0: 106, 1: 105}
        assert numbers.collect_to_stream(c.count()).to_list() == [500]

    def test_empty_partitions(self, engine: Engine) -> None:
        assert parts(engine, [], [1], []).collect(c.frequencies()) == {1: 1}

    def test_a_mutable_start_value_is_not_shared(self, engine: Engine) -> None:
        def append(items: list[int], x: int) -> list[int]:
            items.append(x)
            return items

        stream, fold = parts(engine, [1], [2]), c.fold(list[int](), append, operator.add)
        assert stream.collect(fold) == stream.collect(fold) == [1, 2]

    def test_min_treats_nan_as_python_does(self, engine: Engine) -> None:
        assert parts(engine, [1], [math.nan, 0]).collect(c.min()) == min([1, math.nan, 0])
        assert math.isnan(parts(engine, [math.nan], [1]).collect(c.max()))

    def test_keys_meet_across_processes(self, engine: Engine) -> None:
        noon = datetime.datetime(2026, 1, 1, 12, tzinfo=datetime.UTC)
        east = noon.astimezone(datetime.timezone(datetime.timedelta(hours=5)))
        one = [None, ("a", None), "é", b"a", 0.5, frozenset("abc"), noon, (1, (2.0,))]
        other = [None, ("a", None), "é", b"a", Fraction(1, 2), frozenset("cba"), east, (True, (2,))]
        counts = parts(engine, one, other).collect_to_stream(c.frequencies()).to_list()
        assert len(counts) == len(one)
        assert dict(counts) == dict.fromkeys(one, 2)

    def test_all_nans_are_one_key(self, engine: Engine) -> None:
        stream = parts(engine, ["nan", "2"], ["nan", "nan"])
        expected = {math.nan: 3, 2.0: 1}
        assert stream.map(float).collect(c.frequencies()) == expected
        assert stream.flat_map(lambda x: [float(x)]).collect(c.frequencies()) == expected
        assert stream.collect(c.to_dict(float, lambda _: 1, lambda a, b: a + b)) == expected
        pairs = stream.group_by(lambda x: (1, float(x)), c.count()).to_list()
        assert sorted(count for _, count in pairs) == [1, 3]

    def test_a_class_that_cannot_be_imported_keeps_its_identity(self, engine: Engine) -> None:
        @dataclasses.dataclass(frozen=True)
        class P:
            x: int

        class Colour(enum.Enum):
            RED = 1

        assert parts(engine, [P(1)], [P(1)]).collect(c.frequencies())[P(1)] == 2
        made = on(engine, [1, 1], 2).flat_map(lambda x: [P(x), Colour(x)])
        assert dict(made.collect_to_stream(c.frequencies())) == {P(1): 2, Colour.RED: 2}

    def test_a_seeded_sample_is_the_same_on_every_engine(self, engine: Engine) -> None:
        def draw(where: Engine | str) -> list[int]:
            rows = ab.stream(range(2000), partitions=2000).with_engine(where)
            return rows.collect(c.sample(100, seed=1))

        sample = draw(engine)
        assert sample == draw("inline")
        assert len(set(sample)) == 100
        tenths = Counter(x // 200 for x in sample)
        assert sum((tenths[n] - 10) ** 2 / 10 for n in range(10)) < 27.9  # chi-square, p = 0.001

    def test_order_after_a_shuffle_is_the_same_on_every_engine(self, engine: Engine) -> None:
        def run(where: Engine | str) -> list[int]:
            return ab.stream(NUMBERS).with_engine(where).distinct().limit(50).to_list()

        if isinstance(engine, PlanEngine):  # it emits as it goes, so keys come in any order
            assert len(set(run(engine)) & set(NUMBERS)) == 50
        else:
            assert run(engine) == run("inline")
