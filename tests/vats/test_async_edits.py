"""Each row of the manual's table of edits, and edits under real hosts."""

import re
import textwrap

import pytest
from servers import ROOT, eventually

import anabranch as ab
from anabranch.testing import Simulator

ORDER = """
import functools

def charge(amount): return f"paid {{amount}}"
def notify(text): return text
def logged(method):
    @functools.wraps(method)
    async def wrapper(*args):
        return await method(*args)
    return wrapper

class Line:
    amount = 1

class Order:
    def __init__(self):
        self.log, self.lock = [], ab.Lock()
    def begin(self):
        self.task = ab.start(self.place(5, ["tea"]))
    def approval(self, *details):
        promise, self.approver = ab.promise()
        return promise
    def approve(self):
        self.approver.resolve("yes")
        return self.task
    async def ping(self):
        await ab.sleep(1)
        return "pong"
{}
"""
PAY = "payment = await ab.effect(charge, amount)"
WAIT = "answer = await self.approval(1)"
END = "return payment, answer"
NOTIFY = "await ab.effect(notify, 'a')"
SAME = ("paid 5", "yes")


def method(*lines, name="place"):
    return f"async def {name}(self, amount, items):\n" + "".join(f"    {x}\n" for x in lines)


def indented(head, *lines):
    return [head, *(f"    {line}" for line in lines)]


def branches(one, other):
    return method(PAY, *indented(f"if {one}:", WAIT), *indented(f"elif {other}:", WAIT), END)


BEFORE = method(PAY, WAIT, END)
PAYING = method(PAY, "return payment", name="_pay")
LOOP = method(PAY, *indented("for item in items:", WAIT), END)
LOCKED = method(PAY, *indented("async with self.lock:", WAIT), END)
HELPED = method("return await self._help(amount, items)") + method(PAY, WAIT, END, name="_help")
HANDLING = method(PAY, "try: 1 / 0", *indented("except ZeroDivisionError:", WAIT), END)
TWINS = method(PAY, WAIT, "if not answer: await self.approval(2)", END)
LABELLED = "answer = await ab.step('approval', self.approval(1))"
OTHER_CALL = "self.approval.__call__()"

# For each row: cases of (the code before, the code after, the result or what the status says).
SAFE = {
    "Change, add or move statements": [
        (BEFORE, "\n\n" + method("x = 1", PAY, WAIT, "y = 2", "return y, payment"), (2, "paid 5")),
        (
            BEFORE,
            method(PAY, WAIT, "with open(__file__) as f: t = f.read(6)", "return t"),
            "import",
        ),
    ],
    "Change the arguments": [
        (BEFORE, BEFORE.replace("approval(1)", "approval(7, 8)"), SAME),
        (TWINS, TWINS.replace("approval(1)", "approval(7)"), SAME),
    ],
    "Add or remove other awaits": [
        (BEFORE, method(NOTIFY, PAY, WAIT, f"return {NOTIFY}"), "a"),
        (BEFORE, method("payment = None", WAIT, END), SAME),
        (BEFORE, TWINS, SAME),
        (TWINS, BEFORE, SAME),
    ],
    "Put the await inside": [
        (BEFORE, method(PAY, *indented("if False:", WAIT), END), SAME),
        (BEFORE, method(PAY, *indented("while True:", WAIT, "break"), END), SAME),
        (BEFORE, method(PAY, *indented("try:", WAIT, END), f"finally: {NOTIFY}"), SAME),
    ],
    "Use a variable that was saved": [(BEFORE, method(PAY, WAIT, "return amount"), 5)],
    "Add a label": [
        (BEFORE, method(PAY, LABELLED, END), SAME),
        (
            method(PAY, LABELLED, END),
            method(PAY, f"answer = await ab.step('approval', {OTHER_CALL})", END),
            SAME,
        ),
        (
            BEFORE,
            method(PAY, f"answer = await ab.step('self.approval()', {OTHER_CALL})", END),
            SAME,
        ),
    ],
    "Rename the method": [
        (HELPED, HELPED.replace("def _help", "def _assist") + "_help = _assist\n", SAME)
    ],
    "Add a decorator": [(BEFORE, "@logged\n" + BEFORE, SAME)],
}
UNSAFE = {
    "Remove the await": [
        (BEFORE, method(PAY, "return payment"), "no longer has that await"),
        (BEFORE, method(PAY, f"answer = await {OTHER_CALL}", END), r"ab.step\('self.approval\(\)'"),
        (BEFORE, HELPED, "no longer has that await"),
        (method(PAY, LABELLED, END), BEFORE, r"ab.step\('approval'"),
    ],
    "Add an await that looks the same": [
        (BEFORE, method(PAY, WAIT, WAIT, END), "changed too much"),
        (TWINS, TWINS.replace("l(2)", "l(3)").replace("l(1)", "l(2)"), "changed too much"),
        (branches("amount", "not amount"), branches("not amount", "amount"), "changed too much"),
    ],
    "Move another await": [
        (BEFORE, method(WAIT, PAY, END), "another order"),
        (method(PAY, WAIT, NOTIFY, END), method(PAY, NOTIFY, WAIT, END), "another order"),
        (BEFORE, method(WAIT, "await self._pay(amount, 0)") + PAYING, "another order"),
        (
            HELPED,
            method("await self._help(1, 0)", PAY) + method(WAIT, name="_help"),
            "another order",
        ),
        (
            method("payment = await self._pay(amount, 0)", WAIT, END) + PAYING,
            method(WAIT, PAY, END),
            "another order",
        ),
    ],
    "Use a variable that was not saved": [
        (BEFORE, method("fee = 2", PAY, WAIT, "return fee"), "needs the variable fee"),
        (BEFORE, method(PAY, WAIT, "return items"), "needs the variable items"),
        (BEFORE, BEFORE.replace("payment", "receipt"), "needs the variable receipt"),
    ],
    "Move the await into or out of": [
        (BEFORE, LOOP, "inside `for item`|variable items"),
        (LOOP, BEFORE, "no longer has that await inside `for item`"),
        (BEFORE, LOCKED, "inside `with self.lock`"),
        (LOCKED, BEFORE, "no longer has that await inside `with self.lock`"),
        (BEFORE, HANDLING, "inside `except`"),
        (HANDLING, BEFORE, "inside `except`"),
    ],
    "Remove the method": [
        (HELPED, HELPED.replace("def _help", "def _assist"), "Order._help cannot be found"),
        (BEFORE, "def place(self): pass", "no longer async"),
        ("@logged\n" + BEFORE, BEFORE, "lost its decorator logged"),
    ],
}


def rows_of(table):
    return [
        pytest.param(*case, id=f"{row} {n}")
        for row, cases in table.items()
        for n, case in enumerate(cases)
    ]


def order_with(load, code):
    return load(ORDER.format(textwrap.indent(code, "    ")))


def waiting_order(sim, module):
    (order := sim.spawn(module.Order, name="order")).begin()
    sim.drain()
    return order


@pytest.mark.parametrize("heading", ["Safe edit", "Unsafe edit"])
def test_each_row_of_the_manual_has_its_cases(heading):
    page = (ROOT / "docs/async-edits.md").read_text()
    rows = re.search(rf"^\| {heading} .*\n.*\n((?:\|.*\n)+)", page, re.MULTILINE)[1].splitlines()
    cases = SAFE if heading == "Safe edit" else UNSAFE
    assert all(row.startswith(f"| {start}") for row, start in zip(rows, cases, strict=True))


@pytest.mark.parametrize(("before", "after", "expected"), rows_of(SAFE))
def test_a_waiting_method_goes_on_after_a_safe_edit(load, before, after, expected):
    with Simulator(len(after)) as sim:
        order = waiting_order(sim, order_with(load, before))
        order_with(load, after)
        sim.restart()
        assert ab.wait(order.approve()) == expected


@pytest.mark.parametrize(("before", "after", "why"), rows_of(UNSAFE))
def test_an_unsafe_edit_holds_that_method_alone_until_the_old_code_is_back(
    load, before, after, why
):
    with Simulator(len(after), faults=False) as sim:
        order = waiting_order(sim, order_with(load, before))
        order_with(load, after)
        sim.restart()
        with pytest.raises(ab.StuckError, match=why):
            ab.wait(order.approve())
        [held] = [item for item in sim.status().waiting if item.state == "asleep"]
        assert re.search(why, held.why)
        assert ab.wait(order.ping()) == "pong"
        order_with(load, before)
        sim.restart(hosts=2)
        assert ab.wait(order.approve()) == SAME


def test_objects_in_variables_are_migrated_and_the_state_only_once(load):
    code = method("line = Line()", "self.line = kept = Line()", WAIT, "return line.n, kept.n")
    with Simulator(1) as sim:
        order = waiting_order(sim, order_with(load, code))
        line = order_with(load, code).Line
        line.state_version = 1
        line.migrate = lambda self, version: setattr(self, "n", getattr(self, "n", 0) + 1)
        sim.restart()
        assert ab.wait(order.approve()) == (1, 1)


@pytest.mark.slow
def test_a_held_method_goes_on_at_resume_in_a_real_store(load, new_store):
    module = order_with(load, BEFORE + method("return 1", name="edited"))
    place = module.Order.place
    with ab.Cluster(new_store, hosts=0) as cluster:
        ab.wait((order := cluster.spawn(module.Order, name="order")).begin())
        eventually(lambda: "self.approval()" in str(cluster.status()))
        module.Order.place = module.Order.edited
        with pytest.raises(ab.StuckError, match="no longer has that await"):
            ab.wait(result := order.approve())
        assert "Order.place is asleep" in str(cluster.status())
        module.Order.place = place
        cluster.resume(order)
        assert ab.wait(result) == SAME


SCRIPT = """
    import os, pathlib, signal, sys
    import anabranch as ab
    import helpers

    class Order:
        async def place(self):
            return "old script", await helpers.pause()

        def load(self):
            return helpers.__name__

    with ab.Cluster(sys.argv[1], hosts=1) as cluster:
        order = cluster.spawn(Order)
        for path in map(pathlib.Path, ("script.py", "helpers.py")):
            ab.wait(order.load()), ab.wait(order.load())
            path.write_text(path.read_text().replace("old " + path.stem, "new"))
            if path.stem == "script":
                os.kill(cluster.hosts()[0].pid, signal.SIGKILL)
        print(*ab.wait(order.place()))
"""


@pytest.mark.slow
def test_files_that_are_edited_while_the_cluster_runs_do_not_count(scripts, new_store):
    helpers = (
        "import anabranch as ab\nasync def pause():\n await ab.sleep(0)\n return 'old helpers'"
    )
    (scripts.folder / "helpers.py").write_text(helpers)
    assert scripts.run(SCRIPT, new_store) == "old script old helpers\n"
