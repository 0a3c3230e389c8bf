"""The containers behave as their namesakes do, and a restart finds what memory held."""

import copy
import heapq
import json
import math
import operator
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from seeding import scaled
from vat_classes import Counter, Script, Table

import anabranch as ab
from anabranch.testing import Simulator

keys = st.sampled_from(
    [0, 1, 1.0, True, 2, "a", "b", None, (1, "a"), (1.0, ("x",)), frozenset([1])]
)
values = st.one_of(st.integers(0, 5), st.lists(st.integers(0, 5), max_size=2))
indices = st.integers(-6, 6)
slices = st.builds(slice, st.none() | indices, st.none() | indices, st.sampled_from([None, 2, -1]))
pairs, members, items = (st.lists(x, max_size=5) for x in (st.tuples(keys, values), keys, values))


def calls(*alternatives):
    return st.one_of(st.tuples(st.just(name), *args) for name, *args in alternatives)


def poke(found):
    """Change in place whatever was read."""
    for value in found:
        if isinstance(value, list):
            value.append(9)


def edit(container, changes):
    keys = [key for key, _ in changes]
    plain = keys, container.get, container.__setitem__
    keys, get, put = container.edit(keys) if isinstance(container, ab.Dict) else plain
    for key, (_, value) in zip(keys, changes, strict=True):
        if get(key) is not None:
            put(key, value)


SPECIAL = {
    "poke item": lambda c, k: poke([c[k]]),
    "poke get": lambda c, k: poke([c.get(k)]),
    "poke default": lambda c, k: poke([c.setdefault(k, [])]),
    "poke values": lambda c: poke(c.values()),
    "poke items": lambda c: poke(v for _, v in c.items()),
    "poke reversed values": lambda c: poke(reversed(c.values())),
    "poke dict": lambda c: poke(dict(c).values()),
    "poke unpacked": lambda c: poke({**c}.values()),
    "poke union": lambda c: poke((c | {}).values()),
    "poke copy": lambda c: poke(c.copy().values() if isinstance(c, dict) else c.copy()),
    "edit": edit,
    "poke all": poke,
    "poke backwards": lambda c: poke(reversed(c)),
    "poke slice": lambda c, s: poke(c[s]),
    "poke sum": lambda c: poke([] + c + []),  # noqa: RUF005
    "sort by text": lambda c: c.sort(key=str, reverse=True),
}
OPERATIONS = {
    dict: calls(
        *[(name, keys, values) for name in ("__setitem__", "setdefault", "pop", "get")],
        *[(name, keys) for name in ("__getitem__", "__delitem__", "pop", "__contains__")],
        *[(f"poke {how}", keys) for how in ("item", "get", "default")],
        *[(f"poke {how}",) for how in ("values", "items", "reversed values", "dict", "unpacked")],
        *[("poke union",), ("poke copy",), ("popitem",), ("clear",), ("__len__",)],
        *[("edit", pairs), ("update", pairs), ("__ior__", pairs), ("__or__", pairs.map(dict))],
    ),
    list: calls(
        *[(name, values) for name in ("append", "remove", "index", "count", "__contains__")],
        *[(name, indices, values) for name in ("insert", "__setitem__")],
        *[(name, indices | slices) for name in ("__getitem__", "__delitem__")],
        *[(name, items) for name in ("extend", "__iadd__", "__add__", "__eq__", "__lt__")],
        *[("__setitem__", slices, items), ("pop", indices), ("pop",), ("poke item", indices)],
        *[
            ("poke slice", slices),
            ("poke all",),
            ("poke backwards",),
            ("poke copy",),
            ("poke sum",),
        ],
        *[("reverse",), ("sort by text",), ("clear",), ("__imul__", st.integers(-1, 1))],
    ),
    set: calls(
        *[(name, keys) for name in ("add", "discard", "remove", "__contains__")],
        *[(f"{how}update", members) for how in ("", "difference_", "intersection_")],
        *[(f"__{how}__", members.map(set)) for how in ("ior", "iand", "isub", "ixor", "or", "le")],
        *[("symmetric_difference_update", members), ("clear",)],
    ),
}
OURS = {dict: ab.Dict, list: ab.List, set: ab.Set}


def apply(container, operations):
    results = []
    for name, *args in copy.deepcopy(operations):
        try:
            result = (
                SPECIAL[name](container, *args)
                if name in SPECIAL
                else getattr(container, name)(*args)
            )
        except (LookupError, ValueError, TypeError) as error:
            result = type(error)
        results.append(copy.deepcopy(result))
    return results


def apply_in_vat(self, operations):
    return apply(self.container, operations)


def shown(container):
    return container if isinstance(container, set) else repr(container)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OURS)
@settings(max_examples=150)
@given(data=st.data(), seed=st.integers(0, 10_000))
def test_a_container_equals_its_namesake_through_restarts(kind, data, seed):
    model = kind()
    with Simulator(seed, hosts=1) as sim:
        vat = sim.spawn(Script)
        vat.set("container", OURS[kind]())
        for _ in range(data.draw(st.integers(1, 8))):
            operations = data.draw(st.lists(OPERATIONS[kind], min_size=1, max_size=8))
            assert ab.wait(vat.run(apply_in_vat, operations)) == apply(model, operations)
            if data.draw(st.booleans()):
                sim.crash()
        sim.restart()
        assert shown(ab.wait(vat.get("container"))) == shown(model)


def set_cells(self, cells):
    for index, value in cells:
        self.matrix[index] += value


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.tuples(st.tuples(keys, keys), st.integers(-2, 2)))), st.integers(0, 999)
)
def test_a_matrix_equals_a_dict_of_cells_through_restarts(turns, seed):
    model = {}
    with Simulator(seed, hosts=1) as sim:
        vat = sim.spawn(Script)
        vat.set("matrix", ab.Matrix())
        for cells in turns:
            ab.wait(vat.run(set_cells, cells))
            for index, value in cells:
                model[index] = model.get(index, 0) + value
        sim.drain()
        sim.restart()
        matrix = ab.wait(vat.get("matrix"))
    model = {index: value for index, value in model.items() if value}
    assert (dict(matrix.items()), len(matrix), set(matrix)) == (model, len(model), set(model))
    assert matrix.row(1) == {j: value for (i, j), value in model.items() if i == 1}
    vector, product = {0: 2, "a": 3, None: 5}, {}
    for (i, j), value in model.items():
        product[i] = product.get(i, 0) + value * vector.get(j, 0)
    assert matrix.multiply(vector) == {i: total for i, total in product.items() if total}


def shuffle_about(self, n):
    self.rows[n * 7 % 101] = [n]
    self.rows.pop(n * 13 % 101, None)
    self.rows.get(n * 3 % 101, []).append(n)
    self.queue.insert(n % 5, ab.Set([n]) if isinstance(self.queue, ab.List) else {n})
    self.queue[n % len(self.queue)].add(-n)
    if n % 3 == 0:
        self.queue.pop(0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(scaled(12)))
def test_compaction_under_change_and_crashes_keeps_contents_and_order(seed):
    model = Script()
    model.rows, model.queue = {}, []
    with Simulator(seed, hosts=1, check_aliases=False) as sim:
        vat = sim.spawn(Script)
        vat.set("rows", ab.Dict())
        vat.set("queue", ab.List())
        for n in range(300):
            ab.wait(vat.run(shuffle_about, n))
            shuffle_about(model, n)
        sim.drain()
        sim.advance(5)
        sim.restart()
        assert list(ab.wait(vat.get("rows")).items()) == list(model.rows.items())
        assert ab.wait(vat.get("queue")) == model.queue
        assert sim._store.database.query("SELECT generation > 0 FROM vats") == [(1,)]


def stored_bytes(sim):
    return sim._store.database.query("SELECT TOTAL(LENGTH(data)) FROM changes")[0][0]


def fill(self, kind):
    self.big = ab.Matrix(((n, n), 1) for n in range(50_000)) if kind is ab.Matrix else kind()
    if kind is not ab.Matrix:
        operator.iadd(self.big, range(50_000)) if kind is ab.List else self.big.update(
            dict.fromkeys(range(50_000), 1)
        )


def touch(self):
    sum(1 for _ in self.big)
    if isinstance(self.big, ab.Set):
        self.big.add(-1)
    else:
        self.big[(7, 8) if isinstance(self.big, ab.Matrix) else 7] = 5


@pytest.mark.parametrize("kind", [ab.Dict, ab.List, ab.Set, ab.Matrix])
def test_a_commit_costs_what_changed(kind):
    with Simulator(1, faults=False, check_aliases=False) as sim:
        vat = sim.spawn(Script)
        ab.wait(vat.run(fill, kind))
        before = stored_bytes(sim)
        sim.crash()
        ab.wait(vat.run(touch))
        assert before > 100_000
        assert 0 < stored_bytes(sim) - before < 300


def test_emptying_a_container_frees_its_room():
    with Simulator(1, faults=False, check_aliases=False) as sim:
        table = sim.spawn(Table, 50_000)
        ab.wait(table.get(1))
        ab.wait(table.clear())
        sim.advance(1)
        assert stored_bytes(sim) < 1000


def count_nan(self):
    key = ("a", float("nan"))
    self.counts[float("nan")] = self.counts.get(float("nan"), 0) + 1
    self.counts[key] = self.counts[key] + 1 if key in self.counts else 1
    return list(self.counts.values())


def test_all_nans_are_one_key_across_restarts():
    with Simulator(1) as sim:
        vat = sim.spawn(Script)
        vat.set("counts", ab.Dict())
        for count in (1, 2, 3):
            assert ab.wait(vat.run(count_nan)) == [count, count]
            sim.crash()
    assert len(ab.Set([math.nan, float("nan")])) == 1


@pytest.mark.parametrize(("kind", "method"), [(list, "extend"), (dict, "update"), (set, "update")])
def test_what_came_before_an_iterable_failed_stays(kind, method):
    containers = kind(), OURS[kind]()
    for container in containers:
        with pytest.raises(ZeroDivisionError):
            getattr(container, method)((n, 1 / n) for n in (2, 1, 0))
    assert containers[0] == containers[1] != kind()


def test_what_a_restart_would_lose_is_refused():
    with pytest.raises(ab.UnroutableKeyError, match="A Counter cannot be a key"):
        ab.Dict()[1, Counter()] = 1
    with pytest.raises(ab.UsageError, match="holds numbers"):
        ab.Matrix()[1, 2] = [3]
    with pytest.raises(TypeError):
        heapq.heappush(ab.List(), 1)


class Tally(ab.Dict):
    def __missing__(self, key):
        return 0

    def bump(self, key):
        self[key] += 1
        return self[key]


def test_a_subclass_can_be_a_vat():
    with Simulator(1) as sim:
        tally = sim.spawn(Tally, a=5)
        for count in (1, 2):
            assert ab.wait(ab.gather([tally.bump("a"), tally.bump("b")])) == [5 + count, count]
            sim.crash()


def test_outside_a_vat_they_are_ordinary_values():
    rows = ab.Dict(a=ab.List([1]), b=ab.Set([2]), c=ab.Matrix({(1, 2): 3}))
    rows["self"] = rows
    for twin in (pickle.loads(pickle.dumps(rows)), copy.deepcopy(rows)):
        assert twin.pop("self") is twin
        assert twin == {"a": [1], "b": {2}, "c": ab.Matrix({(1, 2): 3})}
        assert list(map(type, twin.values())) == [ab.List, ab.Set, ab.Matrix]
    assert json.dumps(ab.Dict.fromkeys("ab", 0)) == '{"a": 0, "b": 0}'
