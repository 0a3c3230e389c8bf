"""The collectors, and the strategies that a step with a collector may run under."""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from pipelines import oracle
from pipelines.building import Table
from pipelines.functions import digit, digit_text, show

COLLECTORS = Table()
SPLITTING = ("Shuffle", "PartialKey", "DChoices", "WChoices")


class Needs(NamedTuple):
    """What a collector may rely on."""

    order: bool
    """Its records come in a promised order."""
    splits: bool
    """The strategy splits keys, and so refuses to_list."""
    hashable: bool
    depth: int = 0


class Collector(NamedTuple):
    code: str
    meaning: Callable
    """From a list of records to the result."""
    key: str | None = None
    """For a by-key collector, its key function. Its result is then a dict."""


def collector(draw, needs):
    while not (found := COLLECTORS[COLLECTORS.pick(draw.luck)](draw, needs)):
        pass
    return found


def needs_of(draw, key, splits):
    order = draw.shape.has_order_for(key) and not splits
    return Needs(order, splits, draw.shape.records == "tuples")


def keyed_strategy(draw):
    keyed = (f", strategy=s.Keyed({workers})" for workers in (1, 2, 3))
    eager = "merge_every=0.01, check_every=0.001, min_records=1"
    return draw.pick("", *keyed, f", strategy=s.Adaptive({draw.pick(2, 3)}, {eager})")


def any_strategy(draw):
    """Give the option `strategy`, and whether it splits keys."""
    if draw.chance(0.55):
        strategy = keyed_strategy(draw)
        return strategy, "Adaptive" in strategy
    kind, workers = draw.pick(*SPLITTING), draw.pick(2, 3)
    if draw.chance(0.2):
        draw.note(f"step{draw.label} can be split")
        return f", strategy=s.Keyed({workers})", True
    return f", strategy=s.{kind}({workers}{draw.pick('', ', merge_every=0.01')})", True


def _inner(draw, needs):
    return collector(draw, needs._replace(depth=needs.depth + 1))


def _ranking(draw, needs):
    """Many records have the same digit, and then the earlier one must win."""
    return "digit" if needs.order else "show"


@COLLECTORS.entry()
def count(draw, needs):
    return Collector("c.count()", len)


@COLLECTORS.entry(weight=3)
def to_list(draw, needs):
    if needs.splits:
        return None
    if not needs.order:
        return Collector("c.all_of(any_order=c.to_list())", lambda rs: {"any_order": rs})
    return draw.pick(
        Collector("c.to_list()", list),
        Collector("c.to_list(value=digit)", lambda records: [digit(r) for r in records]),
    )


@COLLECTORS.entry()
def to_set(draw, needs):
    if needs.hashable and draw.chance(0.5):
        return Collector("c.to_set()", set)
    return Collector("c.to_set(value=show)", lambda records: {show(r) for r in records})


@COLLECTORS.entry()
def sum_(draw, needs):
    return Collector("c.sum(digit)", lambda records: sum(map(digit, records)))


@COLLECTORS.entry()
def mean(draw, needs):
    def meaning(records):
        return sum(map(digit, records)) / len(records) if records else -1

    return Collector("c.mean(digit, default=-1)", meaning)


@COLLECTORS.entry(weight=2)
def extreme(draw, needs):
    choose, by = draw.pick(min, max), _ranking(draw, needs)
    return Collector(
        f"c.{choose.__name__}({by}, default=-1)",
        lambda records: choose(records, key=oracle.function(by), default=-1),
    )


@COLLECTORS.entry()
def top(draw, needs):
    k, by = draw.pick(0, 1, 2, 3, 3, 5), _ranking(draw, needs)
    return Collector(
        f"c.top({k}, {by})", lambda rs: sorted(rs, key=oracle.function(by), reverse=True)[:k]
    )


@COLLECTORS.entry()
def quantile(draw, needs):
    q = draw.pick(0, 0.5, 0.75, [0.25, 1])

    def meaning(records):
        if not records:
            return -1
        values = list(map(digit, records))
        if isinstance(q, list):
            return [oracle.quantile(values, share) for share in q]
        return oracle.quantile(values, q)

    return Collector(f"c.quantile({q}, digit, default=-1)", meaning)


@COLLECTORS.entry()
def sample(draw, needs):
    """Which records it takes is chance, so it takes all, or only their number is compared."""
    seed = draw.pick("", ", seed=1")
    return draw.pick(
        Collector(f"c.all_of(any_order=c.sample(10**6{seed}))", lambda rs: {"any_order": rs}),
        Collector(f"c.all_of(any_records=c.sample(2{seed}))", lambda rs: {"any_records": rs[:2]}),
    )


@COLLECTORS.entry()
def fold(draw, needs):
    if needs.order and draw.chance(0.7):
        code = 'in_order(c.fold("", append_digit, add))'
        return Collector(code, lambda records: "".join(map(digit_text, records)))
    code = "c.fold(int, add_digit, add, finisher=str)"
    return Collector(code, lambda records: str(sum(map(digit, records))))


@COLLECTORS.entry()
def own(draw, needs):
    batch = draw.pick("", ", batch=add_all_to_set")
    code = f"ab.Collector(set, add_to_set, union, sorted{batch})"
    return Collector(code, lambda records: sorted(set(map(digit, records))))


@COLLECTORS.entry(weight=4)
def all_of(draw, needs):
    if needs.depth > 1:
        return None
    return _together(draw, {name: _inner(draw, needs) for name in "xyz"[: draw.pick(2, 2, 3)]})


@COLLECTORS.entry(weight=10)
def one_of_each(draw, needs):
    """With this, a few seeds are enough to merge the states of every collector."""
    if needs.depth:
        return None
    parts = {name: entry(draw, needs._replace(depth=2)) for name, entry in COLLECTORS.items()}
    return _together(draw, {name: part for name, part in parts.items() if part})


def _together(draw, parts):
    if draw.chance(0.3):
        code = ", ".join(part.code for part in parts.values())
        return Collector(f"c.all_of({code})", lambda rs: [p.meaning(rs) for p in parts.values()])
    code = ", ".join(f"{name}={part.code}" for name, part in parts.items())
    return Collector(f"c.all_of({code})", lambda rs: {n: p.meaning(rs) for n, p in parts.items()})


def by_key(code, key, meaning):
    def results(records):
        groups = oracle.grouped(records, oracle.function(key))
        return {value: meaning(group) for value, group in groups.items()}

    return Collector(code, results, key)


@COLLECTORS.entry(weight=2)
def group_by(draw, needs):
    if needs.depth > 1:
        return None
    key, inner = draw.key(), _inner(draw, needs)
    return by_key(f"c.group_by({key}, {inner.code})", key, inner.meaning)


@COLLECTORS.entry()
def frequencies(draw, needs):
    if not needs.hashable:
        return None
    return Collector("c.frequencies()", lambda records: dict(Counter(records)), "same")


@COLLECTORS.entry()
def to_dict(draw, needs):
    key = draw.key()
    if needs.order and draw.chance(0.5):
        return by_key(f"c.to_dict({key}, show)", key, lambda records: show(records[-1]))
    return by_key(f"c.to_dict({key}, digit, merge=add)", key, lambda rs: sum(map(digit, rs)))


@COLLECTORS.entry()
def own_by_key(draw, needs):
    code = "ab.ByKeyCollector(key, set, add_to_set, union, len)"
    return by_key(code, "key", lambda records: len(set(map(digit, records))))
