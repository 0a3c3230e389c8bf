"""What the compiler says of atomic methods, and of methods that should be atomic."""

import runpy
import textwrap
import warnings

import pytest

import anabranch as ab
from anabranch.testing import Simulator

HEAD = """\
import anabranch as ab

SEEN = []

class Base:
    a = ab.partitioned(dict)
    b = ab.partitioned(dict)
    p = ab.partial(int)

    @ab.atomic
    def inherited(self, k):
        self.a[k] = 1

class P(Base):
    def _helper(self, k):
        self.inherited(k)

    def put(self, k, value):
        self.a[k] = value

    def get(self, k):
        return self.a[k]

"""


@pytest.fixture
def compiled(tmp_path):
    def compile_method(body, mark=""):
        method = f"{mark}\ndef m(self, k, j):\n{textwrap.indent(textwrap.dedent(body), '    ')}"
        (path := tmp_path / "program.py").write_text(HEAD + textwrap.indent(method, "    "))
        return ab.compile(runpy.run_path(str(path))["P"])

    return compile_method


@pytest.mark.parametrize(
    ("body", "line", "words"),
    [
        ("self.a[k] = 1\nself.p += 1", "self.p += 1", "Declare it with ab.partitioned"),
        ("return ab.replicas(self.p)", "return ab.replicas(self.p)", "partitioned field"),
        ("self.a = {}", "self.a = {}", "Change it in place"),
        ("self.total = 1", "self.total = 1", "Declare it"),
        ("SEEN.append(k)", "SEEN.append(k)", "Declare it"),
        ("self.a[k] = SEEN", "self.a[k] = SEEN", "Store a copy"),
        ("self.a.setdefault(k, SEEN).append(1)", "self.a.setdefault(k, SEEN).append(1)", "a copy"),
        (
            "k.retry(lambda: self.inherited(j))",
            "k.retry(lambda: self.inherited(j))",
            "undone alone",
        ),
        ("k.retry(self._helper)", "self.inherited(k)", "undone alone"),
        ("print(self)", "print(self)", "lets self escape"),
        ("ab.after(1, print)", "ab.after(1, print)", "Call a vat that does it"),
        ("ab.when(k.ask(), print)", "ab.when(k.ask(), print)", "cannot wait"),
        (
            "try:\n    self._helper(k)\nexcept KeyError:\n    pass",
            "self.inherited(k)",
            "undone alone",
        ),
    ],
)
def test_what_a_transaction_cannot_do_is_refused(compiled, body, line, words):
    with pytest.raises(ab.CompileError, match=words) as caught:
        compiled(body, "@ab.atomic")
    assert caught.value.text == line


@pytest.mark.parametrize("body", ["self.inherited(k)", "self._helper(k)", "super().inherited(k)"])
def test_only_an_atomic_method_may_call_one(compiled, body):
    with pytest.raises(ab.CompileError, match=r"Mark m with @ab\.atomic too"):
        compiled(body)
    with Simulator(1) as sim:
        service = compiled(body, "@ab.atomic").deploy(sim)
        service.m("x", 0)
        assert ab.wait(service.get("x")) == 1


@pytest.mark.parametrize(
    ("body", "read", "write"),
    [
        ("x = self.a[k]\nself.a[j] = x + 1", "x = self.a[k]", "self.a[j] = x + 1"),
        (
            "if self.a[k] < 1:\n    raise ValueError\nself.a[j] += 1",
            "if self.a[k] < 1:",
            "self.a[j] += 1",
        ),
        ("if k in self.a:\n    self.b[k] = 1", "if k in self.a:", "self.b[k] = 1"),
        ("n = len(self.a)\nself.a[n] = k", "n = len(self.a)", "self.a[n] = k"),
        (
            "for x in self.a[k]:\n    self.b[x].append(1)",
            "for x in self.a[k]:",
            "self.b[x].append(1)",
        ),
        ("self.a[k], self.a[j] = self.a[j], 1", "self.a[k], self.a[j]", "self.a[k], self.a[j]"),
    ],
)
def test_a_cut_between_a_read_and_a_write_that_depends_on_it_warns(compiled, body, read, write):
    with pytest.warns(ab.AtomicityWarning) as caught:
        compiled(body)
    _, reads, writes, way_out = str(caught[0].message).splitlines()
    assert read in reads and write in writes and "@ab.atomic(False)" in way_out
    assert f"program.py:{caught[0].lineno}:" in writes
    with warnings.catch_warnings(action="error"):
        compiled(body, "@ab.atomic(False)")


@pytest.mark.parametrize(
    "body",
    [
        "self.a[k] -= 1\nself.a[j] += 1",
        "if self.a[k] > 0:\n    self.a[k] -= 1\nself.b[j] = 1",
        "return self.a[k] + self.a[j]",
        "x = self.a[k]\nself.b[j] = 1\nreturn x",
        "x = self.a[k]\nx = 2\nself.b[j] = x",
        "if k:\n    return\nself.a[k] = 1\nself.b[j] = 2",
    ],
)
def test_other_cuts_do_not_warn(compiled, body):
    with warnings.catch_warnings(action="error"):
        assert len(compiled(body).methods["m"].tasks) > 1


@pytest.mark.parametrize(
    "body",
    [
        "xs, ys = self.a[k], self.a[j]\nxs.append(1)",
        "xs = self.a[k]\nself.b[j] = 1\nxs.append(1)\nif j:\n    self.a[k] = xs",
        "xs = self.a[k]\nself.b[j] = 1\nxs.append(1)\nn = len(self.a[j])\nself.a[k] = xs",
    ],
)
def test_a_change_to_a_copy_that_is_not_written_back_is_refused(compiled, body):
    with pytest.raises(ab.CompileError, match="only a copy"):
        compiled(body, "@ab.atomic(False)")


def test_a_copy_in_a_nested_tuple_is_refused_when_it_is_changed(compiled):
    body = """
        (xs, n), ys = (self.a[k], 1), self.a[j]
        for n in range(9):
            self.b[n] = 1
        xs.append(n)
    """
    with Simulator(1) as sim:
        service = compiled(body, "@ab.atomic(False)").deploy(sim, workers=3)
        ab.wait(ab.gather(service.put(key, [0]) for key in "xy"))
        with pytest.raises(ab.AliasError):
            ab.wait(service.m("x", "y"))


def test_a_copy_that_is_written_back_may_be_changed(compiled):
    body = """
        xs, own = self.a[k], []
        for n in range(9):
            self.b[n] = 1
        ys = self.a[j]
        xs.append(1)
        ys.append(2)
        own.append(3)
        self.a[k] = xs
        self.a[j] = ys
    """
    with Simulator(1) as sim:
        service = compiled(body, "@ab.atomic(False)").deploy(sim, workers=3)
        ab.wait(ab.gather(service.put(key, [0]) for key in "xy"))
        ab.wait(service.m("x", "y"))
        with pytest.raises(ab.AliasError, match="read twice"):
            ab.wait(service.m("x", "x"))
        assert ab.wait(ab.gather(map(service.get, "xy"))) == [[0, 1], [0, 2]]
