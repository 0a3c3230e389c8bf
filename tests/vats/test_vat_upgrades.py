"""Code comes from the running program: scripts, edits, migrations, renames and notebooks."""

import enum
import pickle
import shutil
import textwrap

import pytest

from anabranch.base import stored

PRELUDE = "import sys, time\nimport anabranch as ab\n"


@pytest.fixture(params=[0, 2], ids=["inside", "processes"])
def program(request, scripts):
    def run(code, body):
        opening = f'with ab.Cluster("state", hosts={request.param}) as cluster:\n'
        inside = textwrap.indent(textwrap.dedent(body), "    ")
        return scripts.run(PRELUDE + textwrap.dedent(code) + "\n" + opening + inside).splitlines()

    return run


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_classes_keep_their_identity(program):
    code = """
        import dataclasses, enum, math
        print("once")
        RATE = 2
        class Colour(enum.Enum):
            RED = 1
        @dataclasses.dataclass(frozen=True)
        class Point:
            x: int
        class Refused(Exception): pass
        def double(n): return math.floor(n * RATE)
        class Base:
            def refuse(self): raise Refused("no")
        class Tally(Base):
            class Inner: pass
            def __init__(self): self.counts, self.inner = ab.Dict(), self.Inner()
            def count(self, key):
                self.counts[key] = self.counts.get(key, 0) + 1
                return ab.effect(double, self.counts[key])
            def keys(self): return list(self.counts)
    """
    body = """
        tally = cluster.spawn(Tally, name="tally")
        print(ab.wait(ab.gather([tally.count(Point(1)), tally.count(Colour.RED)])))
        print(ab.wait(tally.keys()) == [Point(1), Colour.RED])
        try:
            ab.wait(tally.refuse())
        except Refused as error:
            print(error)
    """
    assert program(code, body) == ["once", "[2, 2]", "True", "no"]
    assert program(code, body) == ["once", "[4, 4]", "True", "no"]


@pytest.mark.slow
def test_state_is_found_after_the_project_moves(scripts, tmp_path_factory):
    (scripts.folder / "shop.py").write_text(
        "import enum, anabranch as ab\n"
        "class Size(enum.Enum):\n    BIG = 1\n"
        "class Stock:\n"
        "    def __init__(self): self.n = ab.Dict({Size.BIG: 0})\n"
        "    def add(self, size):\n        self.n[size] += 1\n        return self.n[size]\n"
    )
    source = PRELUDE + (
        "from shop import *\n"
        'with ab.Cluster("state", hosts=1) as c:\n'
        '    print(ab.wait(c.spawn(Stock, name="s").add(Size.BIG)))'
    )
    assert scripts.run(source) == "1\n"
    scripts.folder = shutil.copytree(scripts.folder, tmp_path_factory.mktemp("moved") / "project")
    assert scripts.run(source) == "2\n"


ALARM = """
    class Alarm:
        def __init__(self): self.rung = []
        def set(self, seconds): ab.after(seconds, self.ring, "timer")
        def ring(self, why):
            {}
        def get(self): return self.rung
"""


@pytest.mark.slow
def test_edited_code_takes_the_timers_and_messages_that_were_waiting(program):
    body = """
        alarm = cluster.spawn(Alarm, name="alarm")
        alarm.set(0.5)
        alarm.ring("message")
    """
    program(ALARM.format('raise ab.Undo("a bug")'), body)
    body = """
        alarm = cluster.spawn(Alarm, name="alarm")
        time.sleep(1)
        print(ab.wait(alarm.get()), cluster.status().waiting)
    """
    for _ in range(2):
        assert program(ALARM.format('self.rung.append("new " + why)'), body) == [
            "['new message', 'new timer'] []"
        ]


@pytest.mark.slow
def test_a_timer_whose_method_is_gone_waits_for_it(program):
    code = ALARM.format("self.rung.append(why)")
    program(code, 'cluster.spawn(Alarm, name="alarm").set(0.5)')
    body = "time.sleep(1.5)\nprint(cluster.status())"
    assert "Alarm.ring, which no longer exists" in program(code.replace("ring", "chime"), body)[-1]
    assert program(code, 'print(ab.wait(cluster.find("alarm").get()))') == ["['timer']"]


SHOP = """
    class Item:
        {item}
        def __init__(self, price): self.price = price
    class Shop:
        {shop}
        def __init__(self):
            self.items, self.best = ab.Dict((n, Item(n)) for n in range(1, 4)), Item(9)
        def show(self):
            items = [*self.items.values(), self.best]
            return list(map(vars, items)), getattr(self, "total", None)
"""
SHOW = """
    try:
        print(ab.wait(cluster.spawn(Shop, name="shop").show()))
    except ab.StuckError as error:
        print(error)
"""
TO_CENTS = """state_version = 1
        def migrate(self, from_version):
            self.cents = vars(self).pop("price") * 100 + from_version"""
WITH_TOTAL = """state_version = 2
        def migrate(self, from_version):
            self.total = sum(item.cents for item in self.items.values()) {}"""


@pytest.mark.slow
def test_a_migration_is_all_or_nothing_and_runs_once(program):
    old = SHOP.format(item="", shop="")
    [original] = program(old, SHOW)
    for item, shop, text in [
        (TO_CENTS, WITH_TOTAL.format("/ 0"), "Shop.migrate(0) failed: ZeroDivisionError"),
        (TO_CENTS, WITH_TOTAL.format("and sys.stdout"), "self.total is a TextIOWrapper"),
        ("state_version = 1", "", "Add migrate(self, from_version)"),
    ]:
        assert text in program(SHOP.format(item=item, shop=shop), SHOW)[0]
    assert program(old, SHOW) == [original]
    new = SHOP.format(item=TO_CENTS, shop=WITH_TOTAL.format(""))
    migrated = str(([{"cents": n} for n in (100, 200, 300, 900)], 600))
    assert program(new, SHOW) == program(new, SHOW) == [migrated]
    assert "Run the newer code" in program(old, SHOW)[0]
    assert program(new, SHOW) == [migrated]


COUNTER = """
    class {}:
        n = 0
        def add(self):
            self.n += 1
            return self.n
"""


@pytest.mark.slow
def test_a_renamed_class_is_reported_and_destroys_nothing(program):
    assert program(COUNTER.format("Old"), 'print(ab.wait(cluster.spawn(Old, name="c").add()))') == [
        "1"
    ]
    body = """
        old = cluster.find("c")
        for attempt in (lambda: cluster.spawn(New, name="c"), lambda: ab.wait(old.add())):
            try:
                attempt()
            except ab.Error as error:
                print(repr(error))
        print(ab.wait(cluster.spawn(New, name="other").add()))
    """
    refusal, stuck, other = program(COUNTER.format("New"), body)
    assert "`Old = New`" in refusal
    assert "is asleep: __main__.Old cannot be found" in stuck
    assert other == "1"
    body = 'print(ab.wait(cluster.spawn(New, name="c").add()))'
    assert program(COUNTER.format("New") + "    Old = New", body) == ["3"]
    assert program(COUNTER.format("New"), body) == ["4"]


@pytest.mark.slow
def test_a_vat_wakes_when_its_class_is_defined(program):
    program(COUNTER.format("Late"), 'cluster.spawn(Late, name="c").add()')
    body = """
    answer = cluster.find("c").add()
    while not cluster.status().held_vats:
        time.sleep(0.02)
    """
    assert program("", body + COUNTER.format("Late") + "    print(ab.wait(answer))") == ["2"]


@pytest.mark.slow
def test_a_class_defined_anew_takes_effect_as_in_a_notebook(program):
    call = '    print(ab.wait(cluster.spawn(Cell, name="c").add()))\n'
    first = COUNTER.format("Cell")
    assert program("", first + call + first.replace("+= 1", "+= 10") + call) == ["1", "11"]


@pytest.mark.slow
def test_a_function_defined_anew_or_late_takes_effect_on_every_host(program):
    code = """
        def rate(): return 1
        class Tax:
            def get(self): return rate()
            def late(self): return helper()
    """
    body = """
        first = cluster.spawn(Tax, host="host-0")
        print(ab.wait(first.get()))
        def rate(): return 2
        print(ab.wait(ab.gather([cluster.spawn(Tax, host="host-1").get(), first.get()])))
        def helper(): return 3
        print(ab.wait(cluster.spawn(Tax, host="host-0").late()))
    """
    assert program(code, body) == ["1", "[2, 2]", "3"]


@pytest.mark.slow
def test_a_scripts_functions_share_their_globals_on_a_host(program):
    code = """
        POOL, CACHE = None, {}
        def connect():
            global POOL
            POOL = CACHE["a"] = "connected"
        def query(): return POOL, CACHE
        class Runner:
            def run(self, function): return ab.effect(function)
    """
    body = """
        runner = cluster.spawn(Runner)
        ab.wait(runner.run(connect))
        print(*ab.wait(runner.run(query)))
    """
    assert program(code, body) == ["connected {'a': 'connected'}"]


@pytest.mark.slow
def test_what_cannot_reach_the_hosts_is_named_before_any_work(scripts):
    source = """
        import threading, types, anabranch as ab
        cfg = types.SimpleNamespace(lock=threading.Lock())
        class Locked:
            def get(self): return cfg
        with ab.Cluster("state", hosts=1) as cluster:
            try:
                cluster.spawn(Locked)
            except ab.ShippingError as error:
                print(error, cluster.status().vats)
    """
    out = scripts.run(source)
    assert "cfg.lock is a lock" in out
    assert out.endswith(" 0\n")


@pytest.mark.slow
def test_the_store_holds_no_code(program, scripts):
    code = """
        class Secretive:
            def run(self): ab.after(9999, self.later)
            def later(self): return "a literal of the code"
    """
    program(code, "cluster.spawn(Secretive).run()")
    stored = b"".join(path.read_bytes() for path in (scripts.folder / "state").iterdir())
    assert b"Secretive" in stored
    assert b"a literal" not in stored


@pytest.mark.slow
def test_stored_members_of_an_enum_keep_their_names(program):
    code = """
        import enum
        State = enum.Enum("State", "{}")
        Right = enum.Flag("Right", "{}")
        Unit = enum.Enum("Unit", dict({}="kg"))
        class Order:
            def __init__(self):
                self.now, self.unit = State.PAID, Unit("kg")
                self.rights = ab.Dict({{State.PAID: Right.READ | Right.WRITE}})
            def show(self): return f"{{self.now}} {{self.unit}} {{self.rights[self.now]}}"
    """
    body = 'print(ab.wait(cluster.spawn(Order, name="order").show(), 20))'
    first = program(code.format("NEW PAID", "READ WRITE", "KG"), body)
    assert first == ["State.PAID Unit.KG Right.READ|WRITE"]
    edited = program(code.format("NEW HELD PAID", "OWN READ WRITE", "KILO"), body)
    assert edited == ["State.PAID Unit.KILO Right.READ|WRITE"]


def test_a_member_that_is_gone_does_not_become_another(monkeypatch):
    monkeypatch.setitem(globals(), "State", enum.Enum("State", "NEW HELD PAID"))
    data = stored.dumps(globals()["State"].HELD)
    monkeypatch.setitem(globals(), "State", enum.Enum("State", "NEW PAID"))
    with pytest.raises(stored.MissingCode, match=r"State\.HELD, which this code lacks"):
        pickle.loads(data)
