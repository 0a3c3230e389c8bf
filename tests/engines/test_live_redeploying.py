"""A live job that is started again keeps its state, or is refused with a way out."""

import re

import pytest
from live_jobs import Feed, count, on, same, written
from servers import eventually

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from anabranch import strategies as s
from anabranch.testing import Collected


@pytest.fixture
def run(tmp_path):
    """Run a pipeline over range(n) to its end, in a new cluster on the same store each time."""

    def run(build, n, **options):
        with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
            numbers = on(cluster, ab.stream(list(range(n)), partitions=1).named("numbers"))
            build(numbers).start(sinks.jsonl(tmp_path / "out"), name="out", **options).wait()
        return written(tmp_path / "out")

    return run


def keyed(stream, workers):
    """All records have one key, so they stay in order."""
    keep = s.Keyed(workers)
    return stream.stateful_map(type, lambda n, x: (n, x), initial=int, name="keyed", strategy=keep)


EDITS = {
    "more workers": (lambda x: keyed(x, 1), lambda x: keyed(x, 3)),
    "fewer workers": (lambda x: keyed(x, 3), lambda x: keyed(x, 1)),
    "a map before the state": (lambda x: keyed(x, 1), lambda x: keyed(x.map(int), 1).map(int)),
    "a map on the reader": (same, lambda x: x.map(int)),
    "no more map": (lambda x: x.map(int), same),
}


@pytest.mark.slow
@pytest.mark.parametrize("before, after", EDITS.values(), ids=EDITS)
def test_skip_and_limit_keep_their_counts(run, before, after):
    assert run(lambda x: before(x).skip(7).limit(8), 5) == []
    assert sorted(run(lambda x: after(x).skip(7).limit(8), 10)) == [7, 8, 9]
    assert sorted(run(lambda x: before(x).skip(7).limit(8), 30)) == list(range(7, 15))


def test_a_count_that_would_move_is_refused_and_can_be_dropped(run):
    run(lambda x: x.skip(2), 3)
    with pytest.raises(ab.UsageError, match=r"(?s)count in its source's reader.*drop=\['skip'\]"):
        run(lambda x: keyed(x, 1).skip(2), 6)
    assert sorted(run(lambda x: keyed(x, 1).skip(2, name="new"), 6, drop=["skip"])) == [2, 5]


def test_a_second_unnamed_skip_does_not_take_the_count_of_the_first(run):
    run(lambda x: x.skip(2), 3)
    with pytest.raises(ab.UsageError, match="has no name"):
        run(lambda x: x.skip(1).skip(2), 6)
    assert run(lambda x: x.skip(1, name="new").skip(2, name="skip"), 6) == [2, 4, 5]


@pytest.mark.parametrize("step", ["skip", "limit"])
def test_a_new_name_does_not_reset_a_count(run, step):
    run(lambda x: getattr(x, step)(4), 3)
    with pytest.raises(ab.UsageError, match=f"pass name='{step}' there"):
        run(lambda x: getattr(x, step)(4, name="new"), 6)
    wanted = {"skip": [4, 5], "limit": [0, 1, 2, 3]}[step]
    assert run(lambda x: getattr(x, step)(4, name=step), 6) == wanted


def test_removing_a_limit_that_was_reached_says_what_is_not_read_again(run, caplog):
    run(lambda x: x.limit(2), 3)
    assert run(same, 6)[-3:] == [3, 4, 5]
    assert "beyond the old limit are not read again" in caplog.text


def test_a_count_stays_with_the_one_reader_of_files_that_were_followed(tmp_path):
    (tmp_path / "in").write_text("1\n2\n")

    def start(follow):
        live = engines.Live(tmp_path / "store", hosts=0, readers=2)
        lines = ab.read_jsonl(tmp_path / "in", follow=follow).with_engine(live)
        return lines.skip(1).start(sinks.jsonl(tmp_path / "out"))

    with start(True):
        eventually(lambda: written(tmp_path / "out"), 20)
    with start(False) as job:
        job.wait()
    assert written(tmp_path / "out") == [2]


def test_dropping_a_node_counts_the_records_that_were_on_their_way_to_it(tmp_path, caplog):
    def fail(state, record):
        raise ValueError

    with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
        numbers, out = on(cluster, ab.stream(range(50), partitions=1)), Collected()
        with pytest.raises(ValueError):
            numbers.stateful_map(bool, fail, initial=int, name="gone").start(out).wait()
        numbers.start(out, drop=["gone"]).wait()
    lost = map(int, re.findall(r"has lost (\d+) records", caplog.text))
    assert 0 < sum(lost) == 50 - len(out.records)


def test_raising_a_limit_that_was_reached_says_what_is_not_read_again(run, caplog):
    run(lambda x: x.limit(2), 3)
    assert run(lambda x: x.limit(3), 6) in ([0, 1, 2], [0, 1, 3])  # by where a batch ended
    assert "beyond the old limit are not read again" in caplog.text


def test_an_error_after_skip_still_names_its_line(tmp_path):
    (tmp_path / "in").write_text("head\n" + "1\n" * 3000 + "x\n")
    with pytest.raises(ValueError) as caught:
        ab.read_text(tmp_path / "in").with_engine(engines.Live(hosts=0)).skip(1).map(int).count()
    assert "line 3002" in "".join(caught.value.__notes__)


def double(x):
    return 2 * x


def grouped(collector):
    return lambda x: x.group_by(type, collector, name="sums").map(lambda pair: pair[1])


@pytest.mark.parametrize(
    "first, second",
    [
        (c.all_of(a=c.sum(), b=c.sum(double)), c.all_of(b=c.sum(double), a=c.sum())),
        (c.all_of(c.sum(), c.sum(double)), c.all_of(c.sum(double), c.sum())),
        (
            c.all_of(n=c.count(), both=c.all_of(a=c.max(), b=c.max(double))),
            c.all_of(n=c.count(), both=c.all_of(b=c.max(double), a=c.max())),
        ),
    ],
    ids=["named", "unnamed", "nested"],
)
def test_parts_of_all_of_cannot_change_places(run, first, second):
    run(grouped(first), 3)
    with pytest.raises(ab.UsageError, match="in another order"):
        run(grouped(second), 4)
    assert len(run(grouped(first), 4)) == 2


def test_parts_of_all_of_can_be_renamed_and_edited(run):
    run(grouped(c.all_of(a=c.sum(), b=c.sum(double))), 3)
    edited = c.all_of(total=c.sum(), b=c.sum(lambda x: x + x))
    assert run(grouped(edited), 4)[-1] == {"total": 6, "b": 12}


def test_two_unnamed_windows_cannot_change_places(run, tmp_path):
    def build(first, second):
        def summed(value):
            return lambda x: x.window(ab.tumbling(seconds=9), time=same).group_by(
                type, c.sum(value)
            )

        def results(value):
            return lambda x: summed(value)(x).map(lambda pair: pair[1])

        return lambda x: results(second)(
            x.tee(sinks.jsonl(tmp_path / "tee"), through=results(first))
        )

    run(build(same, double), 3)
    with pytest.raises(ab.UsageError, match="has no name"):
        run(build(double, same), 4)


def test_two_unnamed_steps_that_divert_start_again(run, tmp_path):
    def build(x):
        for _ in range(2):
            bad = ab.divert(sinks.jsonl(tmp_path / "bad"))
            x = x.stateful_map(type, count, initial=int, on_error=bad)
        return x.map(lambda pair: pair[1])

    run(build, 2)
    assert sorted(run(build, 3)) == [1, 2, 3]


def test_the_sides_of_a_join_cannot_change_places(tmp_path):
    def join(first, second):
        left, right = (ab.stream([0, 1]).named(name) for name in (first, second))
        left = left.with_engine(engines.Live(tmp_path / "store", hosts=0))
        left.join(right, same, same, name="join").write(sinks.jsonl(tmp_path / "out"))

    join("a", "b")
    with pytest.raises(ab.UsageError, match="in another order"):
        join("b", "a")


def test_two_filters_of_one_input_cannot_change_sides(run):
    def join(left, right):
        others = ab.stream([0, 1, 2]).filter(right)
        return lambda x: x.filter(left).join(others, type, type, name="join")

    run(join(same, double), 3)
    with pytest.raises(ab.UsageError, match="in another order"):
        run(join(double, same), 3)


@pytest.mark.slow
@pytest.mark.parametrize("follows", [(True, False, True), (False, True, False)])
def test_repartition_goes_on_when_follow_changes(follows, tmp_path):
    for n, follow in enumerate(follows):
        with open(tmp_path / "in", "a") as file:
            print(n, file=file)
        lines = ab.read_jsonl(tmp_path / "in", follow=follow).named("in")
        lines = lines.with_engine(engines.Live(tmp_path / "store", hosts=0))
        with lines.repartition(2).start(sinks.jsonl(tmp_path / "out")) as job:
            eventually(lambda n=n: n in written(tmp_path / "out"), 20) if follow else job.wait()
    assert sorted(written(tmp_path / "out")) == [0, 1, 2]


@pytest.mark.parametrize("name", ["join", None])
def test_a_join_that_loses_follow_still_has_both_sides(name, tmp_path):
    def start(follow, **lines):
        for side, line in lines.items():
            with open(tmp_path / side, "a") as file:
                print(line, file=file)
        left, right = (ab.read_text(tmp_path / x, follow=follow).named(x) for x in ("l", "r"))
        left = left.with_engine(engines.Live(tmp_path / "store", hosts=0))
        return left.join(right, len, len, name=name).start(sinks.jsonl(tmp_path / "out"))

    with start(True, l="a", r="b"):
        eventually(lambda: written(tmp_path / "out"), 20)
    with start(False, l="c", r="d") as job:
        job.wait()
    assert sorted(map("".join, written(tmp_path / "out"))) == ["ab", "ad", "cb", "cd"]


def test_equal_engines_make_one_job(tmp_path):
    with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
        left, right = (on(cluster, Feed([1, 2])).filter(bool) for _ in range(2))
        with left.join(right, same, same).start(sinks.jsonl(tmp_path / "out")):
            eventually(lambda: sorted(written(tmp_path / "out")) == [[1, 1], [2, 2]], 20)


class Salted(s.JoinMatrix):
    def __init__(self, salt):
        super().__init__(1)
        self._salt = salt


def test_a_strategy_is_known_by_its_arguments(run):
    def joined(strategy, **attributes):
        vars(strategy).update(attributes)
        return lambda x: x.join(ab.stream([0, 1]), same, same, strategy=strategy, name="join")

    run(joined(s.JoinMatrix(2)), 1)
    assert len(run(joined(s.JoinMatrix(2), _cache=0, added_later=1), 2)) == 2
    with pytest.raises(ab.UsageError, match="no rescale hook"):
        run(joined(s.JoinMatrix(2, rows=2)), 2)


def test_a_users_strategy_is_known_by_its_own_attributes(run):
    def joined(strategy, **attributes):
        vars(strategy).update(attributes)
        return lambda x: x.join(ab.stream([0, 1]), same, same, strategy=strategy, name="join")

    run(joined(Salted(1)), 1)
    assert len(run(joined(Salted(1), _cache=0), 2)) == 2
    with pytest.raises(ab.UsageError, match="no rescale hook"):
        run(joined(Salted(2)), 2)


UNNAMED = """
    import sys
    import anabranch as ab
    from anabranch import engines, sinks

    numbers = ab.stream(range(int(sys.argv[1])), partitions=1)
    sums = numbers.with_engine(engines.Live("store", hosts=0))
    sums = sums.stateful_map(bool, lambda n, x: (n + abs(x), n + x), initial=int)
    lines = sums.stateful_map(type, lambda n, x: (n + 1, f"{n}: {x}"), initial=int)
    lines.write(sinks.text("out.txt"))
"""


@pytest.mark.slow
def test_unnamed_steps_outlast_moved_lines(scripts):
    """tests/base/test_syntax.py shows that other versions of Python agree too."""
    scripts.run(UNNAMED, 3)
    scripts.run("\n\n" + UNNAMED, 4)
    assert (scripts.folder / "out.txt").read_text() == "0: 0\n1: 1\n2: 3\n3: 6\n"


def diverting(folder, first, second, limit=None):
    """Two steps, of which the first fails on 3, 13, ... and the second on 5, 15, ..."""

    def step(stream, digit, path):
        to = path and ab.divert(sinks.jsonl(folder / f"{path}.jsonl"), limit=limit)
        return stream.map(lambda n: n + 0 // (n % 10 - digit), on_error=to)

    return lambda stream: step(keyed(step(stream, 3, first), 1), 5, second)


def records_in(folder, *paths):
    return [[entry["record"] for entry in written(folder / f"{path}.jsonl")] for path in paths]


@pytest.mark.parametrize("limit", [None, 2])
def test_a_divert_may_be_added_before_another(run, tmp_path, limit):
    with pytest.raises(ZeroDivisionError):
        run(diverting(tmp_path, None, "b", limit), 10)
    run(diverting(tmp_path, "a", "b", limit), 10)
    assert len(run(diverting(tmp_path, "a", "b", limit), 20)) == 16
    assert records_in(tmp_path, "a", "b") == [[3, 13], [5, 15]]


def test_each_divert_keeps_its_count_when_another_is_removed(run, tmp_path):
    def second_alone(stream):
        return diverting(tmp_path, None, "b", 2)(stream.filter(lambda n: n % 10 != 3))

    run(diverting(tmp_path, "a", "b", 2), 15)
    with pytest.raises(ab.UsageError, match=r"node 'divert\w+', with state, and .* none.\nTo del"):
        run(second_alone, 20)
    run(second_alone, 20, drop=["diverted", "divertlimit"])
    assert records_in(tmp_path, "a", "b") == [[3, 13], [5, 15]]
    with pytest.raises(ab.DivertLimitError):
        run(second_alone, 30)


def test_diverts_may_change_places(run, tmp_path):
    run(diverting(tmp_path, "a", "b"), 10)
    run(diverting(tmp_path, "b", "a"), 20)
    assert records_in(tmp_path, "a", "b") == [[3, 15], [5, 13]]


def test_a_dropped_divert_may_be_replaced(run, tmp_path):
    run(diverting(tmp_path, "a", "b"), 10)
    for total in (20, 30):
        run(diverting(tmp_path, "c", "b"), total, drop=["diverted"])
    assert records_in(tmp_path, "a", "b", "c") == [[3], [5, 15, 25], [13, 23]]
