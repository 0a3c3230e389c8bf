"""What the compiler makes of a class, and what it refuses."""

# ruff: noqa: E501
import itertools
import runpy
import subprocess
import sys
import textwrap
import traceback
from xml.etree import ElementTree

import pytest
from servers import ROOT

import anabranch as ab
from anabranch.examples.key_value import Visits
from anabranch.examples.recommender import Recommender
from anabranch.testing import Simulator

HEAD = """\
import collections, functools, heapq, math, threading
import numpy
import anabranch as ab
from anabranch import replicas as every
SEEN, RATE, MISSING = [], 2, object()
def poke(items): items.append(0)
class P:
    TABLE = {1: [2]}
    a = ab.partitioned(lambda: {"z": [9], "y": [8]})
    b = ab.partitioned(dict)
    n = ab.partial(int)
    k = ab.partial(int)
    log = ab.partial(list)
    w = ab.partial(lambda: numpy.zeros(2))
    c = ab.partial(collections.Counter)
    d = ab.partial(lambda: collections.defaultdict(list))
"""
_numbers = itertools.count()


@pytest.fixture
def define(tmp_path):
    def define(body, more=""):
        method = "def f(self, x=1, y=2):\n" + textwrap.indent(textwrap.dedent(body).strip(), "    ")
        source = HEAD + textwrap.indent(f"{method}\n{textwrap.dedent(more)}", "    ")
        (path := tmp_path / f"p{next(_numbers)}.py").write_text(source)
        return runpy.run_path(str(path))["P"]

    return define


def shape(graph, method):
    return [(t.element, t.access, t.key, t.live) for t in graph.methods[method].tasks]


def test_the_recommender_is_cut_as_in_the_paper():
    graph = ab.compile(Recommender)
    assert shape(graph, "add_rating") == [
        ("user_item", "partitioned", "user", ("user", "item", "rating")),
        ("co_occurrence", "local", "", ("_1", "item")),
    ]
    assert [(access, live) for _, access, _, live in shape(graph, "recommend")] == [
        ("partitioned", ("user",)),
        ("global", ("row",)),
        (None, ("_1",)),
    ]
    assert shape(ab.compile(Visits), "count_visit") == [("store", "partitioned", "uid", ("uid",))]


@pytest.mark.parametrize(
    ("body", "tasks"),
    [
        ("for i in range(y):\n    self.b[x] = self.b.get(x, 0) + i", 1),
        ("while self.n < 5:\n    self.n += 1", 1),
        ("for i in range(y):\n    self._bump(x)", 1),
        ("key = str(x).lower()\nself.b[key] = 1\nreturn self.b[key]", 1),
        ("self.b[x] = 1\nx += 1\nself.b[x] = 1", 2),
        ("self.b[x] = self.b[y]", 2),
        ("for i in range(y):\n    self.b[i] = 1", 2),
    ],
)
def test_cuts_fall_only_where_the_place_changes(define, body, tasks):
    helper = "def _bump(self, k):\n    if k in self.b:\n        return\n    self.b[k] = 1"
    assert len(ab.compile(define(body, helper)).methods["f"].tasks) == tasks


@pytest.mark.slow
@pytest.mark.parametrize(
    ("body", "more"),
    [
        ("self.b[x] = 1\nreturn list(self.a), self.a, len(self.b), bool(self.b)", ""),
        ("self.a[x] = self.a.pop('z', 0)\nself.a['z'] = 1\nreturn list(self.a.items())", ""),
        ("self.a['z'] = self.a.pop('z')\nreturn max(self.a, key=self.a.get), *self.a", ""),
        (
            "self.b[1], self.b[2] = 3, 4\nself.b[1], self.b[2] = self.b[2], self.b[1]\nreturn self.b",
            "",
        ),
        ("self.a['z'].append(self.b.setdefault(x, 5))\nreturn self.a['z'] + self.a['y']", ""),
        ("if y > 5:\n    v = 1\nself.b[x] = self.b[y] = 1\nreturn v", ""),
        ("if x is None:\n    self.b[x.id] += 1\nreturn self.b.get(x)", ""),
        ("self.b[x] = 0\nreturn self.b[[x]]", ""),
        *(
            (body, "")
            for body in [
                "out = numpy.zeros((6, 2))\nfor i in range(6):\n    row = out[i]\n    row += self.b.get(i, i)\nreturn out.tolist()",
                "out = numpy.zeros((2, 6)).T\nfor i, row in zip(range(6), out[::-1]):\n    row[1:] = self.b.get(i, i)\nreturn out.tolist()",
                "todo = [x]\nfor n, i in enumerate(todo):\n    self.b[i] = n\n    todo += [i + 1] * (i < 6)\nreturn self.b",
                "rest = iter(range(9))\nfor i in rest:\n    self.b[i] = next(rest)\n    if i > 3:\n        break\nreturn list(rest), self.b",
                "for i in (6 // n for n in (1, 2, 0)):\n    self.b[i] = self.b.get(i, 0) + 1\n    if i == 3:\n        return self.b",
                "found = [self.b.get(i, MISSING) for i in range(6)]\nreturn [v is MISSING for v in found]",
            ]
        ),
        (
            "todo = [x]\nfor i in todo:\n    self.b[i] = i\n    todo += [i + 1] * (i < 4)\nreturn self.b",
            "",
        ),
        (
            "self.b[x] = 2\nreturn {i: (n := self.b.get(i, 0)) + n for i in range(3)}, f'{self.b[x]}{self.a[\"y\"]}'",
            "",
        ),
        (
            "id, len = 1, 2\nself.b[id] = len\nreturn sorted([self.b[id], self.b.get(len, 0)], key=lambda id: -id)",
            "",
        ),
        (
            "with threading.Lock():\n    self.b[x] = math.sqrt(RATE)\nreturn self.b[x] * self.TABLE[1][0]",
            "",
        ),
        (
            "self.n += self._add(1, 2, z=3) + self._add(*[4])\nreturn self.n",
            "def _add(self, *p, z=(1,)):\n    self.n += 1\n    return sum(p)",
        ),
        (
            "self.b[x] = 1\nreturn self.size + self.__twice(self._fib(6))",
            "@property\ndef size(self): return len(self.b)\ndef __twice(self, v): return 2 * v\ndef _fib(self, n): return n if n < 2 else self._fib(n - 1) + self._fib(n - 2)",
        ),
        (
            "heapq.heappush(self.log, -len(self.log))\nself.w += [1, 2]\nreturn self.log[:], self.w.tolist()",
            "",
        ),
        (
            "self.c.update('aab')\nself.c -= collections.Counter('b')\nself.d[x].append(y)\nreturn self.c.most_common(1), self.c['q'], dict(self.d)",
            "",
        ),
        ("ab.assign_replicas(self.k, sum(every(self.n)) + 1)\nreturn self.n, self.k", ""),
        (
            "for r in ab.replicas(self.log):\n    r.append(x)\n    self.b[x] = len(r)\nreturn self.b[x]",
            "",
        ),
        ("v = self.a['z'][:]\nself.b[x] = 1\nv.append(1)\nself.a['z'].append(2)\nreturn v", ""),
    ],
)
def test_it_means_what_the_plain_class_means(define, body, more):
    def outcome(call):
        try:
            return call()
        except (NameError, TypeError) as error:
            return isinstance(error, TypeError)

    cls = define(body, more)
    plain, workers = cls(), 1 if any(f"self.{name}" in body for name in "nkwcdl") else 3
    with Simulator(1) as sim:
        service = ab.compile(cls).deploy(sim, workers=workers)
        for args, kwargs in (((), {}), ((3,), {"y": 7}), ((), {"z": 1})):
            found = outcome(lambda a=args, k=kwargs: ab.wait(service.f(*a, **k)))
            assert found == outcome(lambda a=args, k=kwargs: plain.f(*a, **k))


@pytest.mark.parametrize(
    ("body", "line", "why"),
    [
        (
            "row = self.a[x]\nself.b[y] = 1\nrow.append(1)",
            3,
            "changes row, a part of self.a, after a cut",
        ),
        ("v = []\nself.a[x] = v\nself.b[y] = 1\nv[:] = [1]", 4, "changes v"),
        ("for v in self.a.values():\n    v.append(1)", 2, "changes v"),
        ("try:\n    self.a[x] = self.b[y]\nexcept KeyError:\n    pass", 1, "try or a with"),
        ("with threading.Lock():\n    self.n = len(self.a)", 1, "try or a with"),
        ("self.total = 1", 1, "self.total, which is not declared"),
        ("return self.total", 1, "does not exist"),
        ("self.TABLE[1].append(3)", 1, "not a declared field"),
        ("t = self.TABLE\nt[2] = 1", 2, "may be self.TABLE"),
        ("SEEN.append(x)", 1, "not a declared field"),
        ("global RATE", 1, "assigns a global"),
        ("print(self)", 1, "self escape"),
        ("yield self.n", 1, "yields"),
        ("whole = self.a", 1, "another name"),
        ("self.a = {}", 1, "replaces all"),
        ("self.a.update(x)", 1, "Loop over the keys"),
        ("return sorted(x, key=lambda k: self.b[k])", 1, "in a lambda"),
        ("return (self.b[k] for k in x)", 1, "a generator"),
        ("g = lambda: 1\nself.a[x] = self.b[y]\nreturn g()", 1, "cannot travel"),
        ("self.b[x] = 1\nreturn self.f(y)", 2, "calls itself"),
        ("return list(map(self.f, [self.n]))", 1, "without calling it"),
        ("return ab.replicas(self.a)", 1, "one of ab.partial"),
        ("return eval('self.n')", 1, "cannot follow"),
    ],
)
def test_what_cannot_be_translated_is_refused_with_its_place(define, body, line, why):
    cls = define(body)
    with pytest.raises(ab.CompileError, match=why) as caught:
        ab.compile(cls)
    where, text, way_out = str(caught.value).splitlines()
    assert where.startswith(f"{cls.f.__code__.co_filename}:{HEAD.count(chr(10)) + 1 + line}: ")
    assert text.strip() == body.splitlines()[line - 1].strip()
    assert way_out


@pytest.mark.parametrize(
    ("more", "why"),
    [
        ("def __init__(self): self.n = 5", "runs at each deployment"),
        ("def __init__(self): self.ids = iter(range(9))", "changes as it is used"),
        ("luck = numpy.random.default_rng(1)", "changes as it is used"),
        ("def g(self): heapq.heappush(self.TABLE[1], 1)", "not a declared field"),
        ("e = ab.partitioned(list)", "cannot be split by key"),
        ("@functools.cache\ndef g(self): return self.n", "is decorated"),
        ("async def g(self): pass", "is async"),
        ("g = lambda self: 1", "cannot be found"),
        ("def g(self, seen=[]): seen.append(1)", "a default value"),
    ],
)
def test_a_class_that_cannot_be_translated_is_refused(define, more, why):
    with pytest.raises(ab.CompileError, match=rf"\.py:\d+: .*{why}"):
        ab.compile(define("pass", more))


def test_missing_or_changed_source_is_refused(define):
    exec("class Typed:\n    def f(self): return 1", names := {})
    edited = define("return self.n")
    path = ROOT / edited.f.__code__.co_filename
    path.write_text(path.read_text().replace("return self.n", "return self.k + 1"))
    for cls in (names["Typed"], edited):
        with pytest.raises(ab.CompileError, match="cannot be found, or has changed"):
            ab.compile(cls)


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize(
    "body",
    [
        "row = self.a['z']\nself.b[y] = 1\npoke(row)",
        "row = self.a['z']\nself.b[y] = 1\nrow += [1]",
        "row = self.a['z']\nself.b[y] = 1\nself.a['z'].append(1)\nreturn len(row)",
        "rows = list(self.a.values())\npoke(rows[0])",
        "self.a['z'].append(1)\nself.b[x] = self.a['z']",
        "part = self.w[:1]\nself.b[y] = 1\npart += 1",
        "first, *_ = ab.replicas(self.w)\nfirst += 1",
    ],
)
def test_an_alias_that_only_running_can_find_fails_the_call(define, body, workers):
    with Simulator(1) as sim, pytest.raises(ab.AliasError, match=r"(?s)self\.[aw].*a copy"):
        ab.wait(ab.compile(define(body)).deploy(sim, workers=workers).f())


def test_a_key_that_changes_under_its_task_fails_the_call(define):
    with Simulator(1) as sim, pytest.raises(ab.UsageError, match="was 0 when its task began"):
        cls = define("self.b[len(x)] = 1\npoke(x)\nself.b[len(x)] = 1")
        ab.wait(ab.compile(cls).deploy(sim).f([]))


class Doubling(Visits):
    def count_visit(self, uid):
        super().count_visit(uid)
        super().count_visit(uid)

    def share(self, uid, other):
        self.count_visit(other)
        return self._ratio(uid, other)

    def _ratio(self, a, b):
        return self.visits_of(b) / self.visits_of(a)


def test_an_error_keeps_earlier_writes_and_the_users_lines():
    with Simulator(1) as sim:
        service = ab.compile(Doubling).deploy(sim)
        failing, following = service.share(1, 2), service.visits_of(3)
        for call, function, text in (
            (failing, "_ratio", "return self.visits_of(b) / self.visits_of(a)"),
            (service.count_visit([]), "count_visit", "if uid in self.store:"),
        ):
            with pytest.raises((ZeroDivisionError, ab.UnroutableKeyError)) as caught:
                ab.wait(call)
            frames = traceback.extract_tb(caught.value.__traceback__)
            assert (function, text) in [(frame.name, frame.line) for frame in frames]
        assert ab.wait(ab.gather([following, service.visits_of(2)])) == [0, 2]


@pytest.mark.slow
def test_the_pictures_show_tasks_variables_and_accesses(tmp_path, define):
    command = [
        sys.executable,
        "-m",
        "anabranch",
        "graph",
        "anabranch.examples.recommender:Recommender",
    ]
    subprocess.run([*command, "-o", tmp_path / "g.svg"], check=True)
    svg, dot = (tmp_path / "g.svg").read_text(), subprocess.check_output(command, text=True)
    assert (
        svg == (ROOT / "docs/recommender.svg").read_text() == ab.compile(Recommender)._repr_svg_()
    )
    words = "".join(ElementTree.fromstring(svg).itertext())
    for text in (
        "partitioned by user",
        "local",
        "global",
        "_1, item",
        "row = self.user_item.row(user)",
    ):
        assert text in words
        assert text in dot
    odd = ab.compile(define("self.b[x] = '</text><script>\"&'"))
    assert "<script>" in "".join(ElementTree.fromstring(odd.to_svg()).itertext())
    assert '<script>\\"&' in odd.to_dot()
