"""Functions keep their bindings, and reach the workers from wherever they were written."""

import functools
import textwrap
import threading

import pytest

import anabranch as ab

FACTOR = 1
LOCK = threading.Lock()
SENTINEL = object()


def scaled(x):
    return x * FACTOR


def locked(x):
    with LOCK:
        return x


class Finder:
    def find(self):
        return SENTINEL


def is_absent(_):
    return Finder().find() is SENTINEL


@pytest.fixture(params=["inline", "local"], autouse=True)
def default_engine(request, monkeypatch):
    monkeypatch.setenv("ANABRANCH_ENGINE", request.param)


def test_a_global_keeps_its_value_through_helpers(monkeypatch):
    stream = ab.stream([1])
    for factor in (2, 3):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        stream = stream.map(lambda x: scaled(x) + 0).map(functools.partial(scaled))
    assert stream.to_list() == [36]


def test_a_helper_given_as_a_default_keeps_its_bindings(monkeypatch):
    positional = ab.stream([1]).map(lambda x, helper=scaled: helper(x))
    keyword = ab.stream([1]).map(lambda x, *, helper=scaled: helper(x))
    monkeypatch.setitem(globals(), "FACTOR", 2)
    assert positional.to_list() == keyword.to_list() == [1]


def test_a_modules_own_lock_and_sentinel_still_work():
    assert ab.stream([1]).map(lambda x: locked(x) + 1).to_list() == [2]
    assert ab.stream([1]).map(is_absent).to_list() == [True]


def test_recursive_and_cached_helpers():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    def factorial(n):
        return n * factorial(n - 1) if n else 1

    assert ab.stream([3]).map(factorial).map(fibonacci).to_list() == [8]


def test_callable_objects_and_cached_helpers_keep_their_bindings():
    class Indivisible:
        def __call__(self, x):
            return x % d

    cached = functools.cache(lambda x: x % d)
    by_object = by_cache = ab.stream(range(6))
    for d in (2, 3):  # noqa: B007
        by_object, by_cache = by_object.filter(Indivisible()), by_cache.filter(cached)
    assert by_object.to_list() == by_cache.to_list() == [1, 5]


def test_single_dispatch_and_cached_properties():
    class Box:
        @functools.cached_property
        def size(self):
            return 3

    describe = functools.singledispatch(lambda _: Box().size)
    describe.register(str, lambda _: "text")
    assert ab.stream([1, "a"]).map(describe).to_list() == [3, "text"]


def test_settings_made_in_ones_own_module_reach_the_workers(scripts):
    (scripts.folder / "conf.py").write_text(
        textwrap.dedent("""
        import functools, threading
        RATE, TABLE, LOCK = 1, {}, threading.Lock()

        def price(x):
            with LOCK:
                return x * RATE

        @functools.cache
        def cached(x):
            return TABLE["a"]

        class Item:
            tax = 0
            def total(self):
                return RATE + self.tax

        DEFAULT = Item()
        def is_default(item=DEFAULT):
            return item is DEFAULT
        """)
    )
    scripts.run("""
        import anabranch as ab
        import conf

        def imports_it(x):
            from conf import RATE
            return RATE

        for n in (10, 20):
            conf.RATE = conf.TABLE["a"] = conf.Item.tax = n
            uses = [conf.price, lambda x: conf.price(x), lambda x: conf.RATE, imports_it]
            uses += [lambda x: conf.TABLE["a"], lambda x: conf.cached(n)]
            assert [ab.stream([1]).map(use).first() for use in uses] == [n] * 6
            assert ab.stream([conf.Item()]).map(lambda item: item.total()).first() == 2 * n
            assert ab.stream([1]).map(lambda x: conf.is_default()).first()
    """)


def test_a_job_inside_a_task():
    assert ab.stream([2, 3]).map(lambda n: ab.stream(range(n)).count()).to_list() == [2, 3]


def test_a_script_needs_no_main_guard(scripts):
    assert (
        scripts.run("""
        import anabranch as ab
        print("hi")
        print(ab.stream([1, 2, 3]).collect(ab.collectors.sum()))
        """)
        == "hi\n6\n"
    )


@pytest.mark.slow
def test_ipython_runs_jobs_and_shows_their_errors(scripts):
    out = scripts.run(
        r"""
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance(colors="nocolor")
        shell.run_cell("import anabranch as ab\ndef invert(n):\n    return 1 / n")
        shell.run_cell("print(ab.stream([2]).map(invert).to_list())")
        shell.run_cell("ab.stream([0]).map(invert).count()")
        """,
        env={"IPYTHONDIR": str(scripts.folder / "ipython")},
    )
    assert out.startswith("[0.5]\n")
    assert "----> 3     return 1 / n" in out
    assert "record: 0" in out


def test_classes_and_late_helpers_of_main(scripts):
    scripts.run("""
        import dataclasses, enum
        import anabranch as ab
        from anabranch import collectors as c

        @dataclasses.dataclass(frozen=True)
        class P:
            x: int
            def scaled(self):
                return self.x * SCALE

        stream = ab.stream([1, 1], partitions=2).map(lambda x: defined_later(x))
        def defined_later(x):
            return P(x)

        for SCALE in (2, 3):  # warm workers must not keep an earlier job's globals
            assert stream.collect(c.frequencies())[P(1)] == 2
            assert ab.stream([P(1)]).map(lambda p: p.scaled()).to_list() == [SCALE]
        SCALE = 4
        assert P(1).scaled() == 4, "a result that came back has replaced the class's methods"
    """)


@pytest.mark.slow
def test_a_collection_outlives_its_process(scripts):
    program = """
        import dataclasses, sys
        import anabranch as ab

        @dataclasses.dataclass(frozen=True)
        class P:
            x: int

        if sys.argv[1] == "save":
            ab.stream(range(3)).map(P).persist("points", overwrite=True)
        else:
            points = ab.engines.Local().collection("points")
            assert list(points) == points.stream().map(lambda p: p).to_list() == [P(0), P(1), P(2)]
            print(points.stream().filter(lambda p: p == P(1)).count())
    """
    scripts.run(program, "save")
    assert scripts.run(program, "load") == "1\n"


def test_a_reloaded_module_reaches_warm_workers(scripts):
    scripts.run("""
        import importlib, pathlib
        import anabranch as ab

        for version in (1, 22):
            pathlib.Path("mine.py").write_text(f"def version(): return {version}")
            importlib.invalidate_caches()
            mine = importlib.reload(mine) if version > 1 else importlib.import_module("mine")
            assert ab.stream([0]).map(lambda _: mine.version()).to_list() == [version]
    """)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.map("upper"), "must be callable"),
        (lambda s: s.collect(ab.collectors.count), r"such as c.count\(\)"),
        (lambda s: s.limit(-1), "at least 0"),
        (lambda s: s.concat([1]), "Expected a stream"),
        (lambda s: s.join(s, str, str, how="full"), "outer"),
        (lambda s: s.write("out.csv"), "Expected a sink"),
        (lambda s: s.with_engine(ab.engines.Local), "Expected an engine"),
        (lambda s: s.with_engine("sparc"), "no engine named 'sparc'"),
        (lambda s: s.persist("../up"), "cannot name a collection"),
        (lambda s: s.stateful_map(str, max, initial=0), "factory"),
        (lambda s: s.stateful_map(str, max, initial=int).count(), r"\(state, output\)"),
        (lambda s: s.map(lambda _: float("nan")).sorted().count(), "NaN"),
        (lambda s: s.sorted(lambda x: (x, float("nan"))).count(), "NaN"),
        (lambda s: s.collect(ab.Collector(int, int.__add__, int.__add__)), "c.fold"),
        (lambda s: s.collect(ab.collectors.fold(5, int.__add__, int.__add__)), "neutral"),
        (lambda s: s.skip(9).collect(ab.collectors.mean()), "default="),
    ],
)
def test_misuse_says_what_to_do(call, message):
    with pytest.raises(ab.Error, match=message):
        call(ab.stream([1, 2]))
