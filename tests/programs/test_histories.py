"""Histories of transactions are strictly serializable, and the checker would see it otherwise."""

import pytest
from histories.checking import Call, anomalies
from histories.recording import UnmarkedLists, record
from seeding import scaled

from anabranch.programs.runtime.transactions.gate import Gate
from anabranch.programs.runtime.transactions.planning import Planner
from anabranch.programs.runtime.transactions.running import BatchRun


def kinds_found(seeds, **options):
    """Give the kinds of anomaly in the first seed that has any."""
    found = ({anomaly.kind for anomaly in anomalies(*record(seed, **options))} for seed in seeds)
    return next(filter(None, found), set())


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, scaled(20), 10))
def test_histories_under_faults_have_no_anomaly(first):
    for seed in range(first, first + 10):
        assert anomalies(*record(seed)) == [], seed


@pytest.mark.slow
def test_the_same_class_without_the_mark_is_caught():
    assert kinds_found(range(30), cls=UnmarkedLists, may_fail=False) == {"cycle"}


def keep_copies_while_the_gates_are_open(patch):
    patch.setattr(Planner, "forget", lambda self: None)


def let_calls_through_a_closed_gate(patch):
    patch.setattr(Gate, "guards", lambda self, method, program: False)


def commit_the_writes_of_a_failed_call(patch):
    ending = BatchRun._ending

    def ending_with_writes(batch, name, result, error):
        return ending(batch, name, result, error)[0], ending(batch, name, result, None)[1]

    patch.setattr(BatchRun, "_ending", ending_with_writes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "kinds"),
    [
        (keep_copies_while_the_gates_are_open, {"lost write", "stale read"}),
        (let_calls_through_a_closed_gate, {"cycle", "lost write", "stale read"}),
        (commit_the_writes_of_a_failed_call, {"write of a failed call"}),
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, plant, kinds):
    plant(monkeypatch)
    assert kinds_found(range(5, 100)) & kinds


def test_each_kind_of_anomaly_is_named():
    def kinds(final, *calls):
        return [anomaly.kind for anomaly in anomalies(calls, final)]

    def writer(sent, *events):
        return Call(
            [n for kind, _, n in events if kind == "append"], sent, sent + 1, "committed", events
        )

    first = writer(0, ("append", "a", 1))
    assert kinds({"a": [1]}, first, writer(2, ("read", "a", [1]))) == []
    assert kinds({"a": []}, first) == ["lost write"]
    assert kinds({"a": [1, 1]}, first) == ["repeated write"]
    assert kinds({"a": [1]}, first, writer(2, ("read", "a", []))) == ["stale read"]
    assert kinds({"a": [1]}, first, writer(2, ("read", "a", [7]))) == ["impossible read"]
    assert kinds({"a": [1]}, Call([1, 2], 0)) == ["half of a call"]
    skew = (
        writer(0, ("read", "b", []), ("append", "a", 1)),
        writer(0, ("read", "a", []), ("append", "b", 2)),
    )
    assert kinds({"a": [1], "b": [2]}, *skew) == ["cycle"]
