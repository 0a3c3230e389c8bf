"""Steps and terminals give what the plain loop gives."""

import functools
import itertools
import math
import operator
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

import pytest

import anabranch as ab
from anabranch import collectors as c
from anabranch.engines import Engine
from anabranch.testing.engine.inputs import on, parts, same


class StepTests:
    @pytest.mark.parametrize("partitions", [1, 2, 7, 300])
    def test_steps_keep_source_order(self, engine: Engine, partitions: int) -> None:
        stream = on(engine, range(200), partitions).map(lambda x: x * 3).filter(lambda x: x % 2)
        expected = [y for x in range(200) if x * 3 % 2 for y in (x * 3, -x * 3)]
        assert stream.flat_map(lambda x: (x, -x)).to_list() == expected

    def test_a_stream_runs_again_and_iterates(self, engine: Engine) -> None:
        stream = on(engine, "abc").map(str.upper)
        assert stream.to_list() == list(stream) == ["A", "B", "C"]

    def test_batches_keep_to_their_size(self, engine: Engine) -> None:
        batches = parts(engine, range(7), [], range(3)).map_batches(lambda b: [b], size=3)
        assert batches.to_list() == [[0, 1, 2], [3, 4, 5], [6], [0, 1, 2]]

    def test_many_flat_maps_fuse(self, engine: Engine) -> None:
        stream = on(engine, range(5))
        for _ in range(30):
            stream = stream.flat_map(lambda x: [x + 1])
        assert stream.to_list() == [30, 31, 32, 33, 34]

    def test_a_loop_variable_keeps_its_value(self, engine: Engine) -> None:
        def indivisible(x: int) -> int:
            return x % d

        direct = helped = on(engine, range(6))
        for d in (2, 3):
            direct = direct.filter(lambda x: x % d)  # noqa: B023
            helped = helped.filter(lambda x: indivisible(x))  # noqa: PLW0108
        assert direct.to_list() == helped.to_list() == [1, 5]

    def test_bound_objects_are_read_when_the_job_starts(self, engine: Engine) -> None:
        allowed = {1}
        stream = on(engine, range(4)).filter(lambda x: x in allowed)
        allowed.add(3)
        assert stream.to_list() == [1, 3]

    def test_limit_stops_in_an_endless_partition(self, engine: Engine) -> None:
        assert parts(engine, [], [7], 8).limit(2).to_list() == [7, 8]

    def test_limit_reads_no_further_than_the_plain_loop(self, engine: Engine) -> None:
        stream = parts(engine, [], [1], [2, 0], [0]).map(lambda x: 2 // x)
        assert stream.limit(2).to_list() == [2, 1]
        assert stream.limit(0).to_list() == []

    def test_an_endless_iterator_can_be_sliced(self, engine: Engine) -> None:
        evens = on(engine, itertools.count()).filter(lambda x: x % 2 == 0)
        assert evens.skip(5).map(str).limit(3).to_list() == ["10", "12", "14"]

    def test_an_endless_iterator_can_be_iterated(self, engine: Engine) -> None:
        assert list(itertools.islice(on(engine, itertools.count()).map(str), 3)) == ["0", "1", "2"]

    def test_an_iterator_used_twice_is_an_error(self, engine: Engine) -> None:
        stream = on(engine, (x for x in range(3000)))
        assert stream.to_list() == list(range(3000))
        with pytest.raises(ab.UsageError, match="used up"):
            stream.to_list()

    def test_sorting_is_global(self, engine: Engine) -> None:
        def uneven(x: int) -> int:
            time.sleep(0.1 if x == 1 else 0)
            return x

        assert parts(engine, [9, 1], [5, 1]).sorted().map(uneven).to_list() == [1, 1, 5, 9]

    @pytest.mark.parametrize("reverse", [False, True])
    def test_sorting_is_stable(self, engine: Engine, reverse: bool) -> None:
        records = [(n * 7919 % 101, n) for n in range(3000)]
        key = operator.itemgetter(0)
        result = on(engine, records, 5).sorted(key=key, reverse=reverse).to_list()
        assert result == sorted(records, key=key, reverse=reverse)

    def test_repartition_evens_out_and_keeps_order(self, engine: Engine) -> None:
        stream = parts(engine, range(9), [], [9]).repartition(3).map_batches(lambda b: [b])
        assert stream.to_list() == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]

    def test_concat_keeps_order_into_a_shuffle(self, engine: Engine) -> None:
        both = on(engine, range(4)).concat(ab.stream(range(4)).map(lambda x: x + 10))
        assert both.to_list() == [0, 1, 2, 3, 10, 11, 12, 13]
        assert dict(both.group_by(lambda x: x % 2)) == {0: [0, 2, 10, 12], 1: [1, 3, 11, 13]}

    def test_distinct_keeps_the_first(self, engine: Engine) -> None:
        numbers = parts(engine, [1.0, float("nan"), 2], [True, float("nan"), Decimal(2)])
        assert sorted(map(repr, numbers.distinct())) == ["1.0", "2", "nan"]
        assert sorted(parts(engine, ["a", "B"], ["A", "b"]).distinct(str.lower)) == ["B", "a"]

    def test_equal_numbers_join(self, engine: Engine) -> None:
        pairs = on(engine, [1, 2]).join(ab.stream([1.0, True, 2.0]), same, same).to_list()
        assert sorted(map(repr, pairs)) == ["(1, 1.0)", "(1, True)", "(2, 2.0)"]

    @pytest.mark.parametrize("how", ["inner", "left", "right", "outer"])
    def test_joins_equal_a_nested_loop(self, engine: Engine, how: Any) -> None:
        left, right = [1, 2, 2, 3, math.nan], [2, 2, 3, 4, float("nan")]
        expected = [(2, 2)] * 4 + [(3, 3), (math.nan, math.nan)]
        expected += [(1, None)] * (how in ("left", "outer"))  # type: ignore[list-item]
        expected += [(None, 4)] * (how in ("right", "outer"))  # type: ignore[list-item]
        pairs = on(engine, left, 2).join(ab.stream(right, partitions=3), same, same, how)
        assert sorted(map(repr, pairs.to_list())) == sorted(map(repr, expected))

    def test_each_key_sees_its_records_in_order(self, engine: Engine) -> None:
        def step(seen: list[int], x: int) -> tuple[list[int], tuple[int, int]]:
            return [*seen, x], (x, len(seen))

        stream = on(engine, range(100), 9).stateful_map(lambda x: x % 7, step, initial=list)
        assert sorted(stream.to_list()) == [(x, x // 7) for x in range(100)]

    def test_reduce_keeps_order(self, engine: Engine) -> None:
        letters = parts(engine, "ab", "", "cd", "e")
        assert letters.reduce(lambda a, b: a + b) == functools.reduce(operator.add, "abcde")
        assert letters.reduce(operator.add, ">") == ">abcde"

    def test_first_any_and_all_stop_early(self, engine: Engine) -> None:
        endless = parts(engine, [], 5)
        assert endless.first() == 5
        assert endless.any(lambda x: x > 9)
        assert not endless.all(lambda x: x < 9)
        assert on(engine, [1, 2]).all()
        assert not on(engine, [0, None]).any()

    def test_an_empty_stream(self, engine: Engine) -> None:
        empty = parts(engine)
        assert empty.sorted().distinct().repartition(2).skip(1).to_list() == []
        assert (empty.count(), empty.first(None), empty.reduce(max, 3)) == (0, None, 3)
        assert empty.collect(ab.Collector(set, set.add, operator.or_, len)) == 0
        with pytest.raises(ab.EmptyError):
            empty.first()

    def test_for_each_sees_every_record(self, engine: Engine, tmp_path: Path) -> None:
        on(engine, "abc").for_each(lambda name: (tmp_path / name).touch())
        assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]

    def test_the_report_counts_rows(self, engine: Engine) -> None:
        on(engine, range(100)).group_by(lambda x: x % 3, c.count()).to_list()
        report = ab.last_report()
        assert report is not None
        assert (report.stages[0].rows_in, report.stages[-1].rows_out) == (100, 3)
