"""`async def` methods: what they keep across an await, how they combine, and what they refuse."""

import asyncio
import contextlib
import contextvars
import dataclasses
import datetime
import decimal
import functools
import random
import threading
import traceback
from zoneinfo import ZoneInfo

import pytest

import anabranch as ab
from anabranch.testing import Crash, Simulator

DAY = 86400
SEEDS = range(8)


@pytest.fixture(params=SEEDS)
def sim(request):
    with Simulator(request.param) as sim:
        yield sim


@pytest.fixture
def calm():
    with Simulator(1, faults=False) as sim:
        yield sim


class Host:
    """Runs a test's top-level function as if it were its own method."""

    def __init__(self):
        self.log, self.lock, self.table = [], ab.Lock(), ab.Dict()
        self.tasks = {}

    async def run(self, function, *args):
        return await function(self, *args)

    def plain(self, function, *args):
        return function(self, *args)

    def begin(self, name, function, *args):
        self.tasks[name] = ab.start(function(self, *args))

    def cancel(self, name):
        ab.cancel(self.tasks[name])

    def get(self, name):
        return getattr(self, name)


def run(sim, function, *args):
    return ab.wait(sim.spawn(Host).run(function, *args))


def is_clean(sim):
    sim.drain()
    status = sim.status()
    return (status.methods, status.promises, status.timers, status.effects) == (0, 0, 0, 0)


def double(n):
    return 2 * n


async def nap(self, seconds, value=None):
    await ab.sleep(seconds)
    return value


# Variables


async def not_deterministic(self):
    self.number = number = random.random()
    await ab.sleep(days=3)
    return number == self.number, ab.now()


def test_nothing_runs_twice_and_time_is_the_simulators(sim):
    start = ab.now()
    is_same, end = run(sim, not_deterministic)
    assert is_same
    assert 3 * DAY <= end - start < 3 * DAY + 60
    assert is_clean(sim)


class Cart:
    def __init__(self):
        self.items = []


async def hold_state(self):
    self.cart, self.lists = Cart(), {"a": [[]]}
    cart, inner, wrapped = self.cart, self.lists["a"][0], (self.log, 1)
    table, own = self.table, ab.List()
    for n in range(3):
        await ab.sleep(1)
        for kept in (cart.items, inner, wrapped[0], own):
            kept.append(n)
        table[n] = n
    return self.cart.items, self.lists["a"][0], self.log, list(self.table), list(own)


def test_a_variable_that_is_part_of_the_state_stays_that_object(sim):
    assert run(sim, hold_state) == ([0, 1, 2],) * 5


async def add_to(results, n):
    await ab.sleep(n)
    results.append(n)


async def share_a_list(self):
    results = []
    await ab.gather([add_to(results, n) for n in (30, 10, 20)])
    return results


def test_tasks_share_the_objects_that_they_are_given(sim):
    assert run(sim, share_a_list) == [10, 20, 30]
    assert is_clean(sim)


async def hold_entry(self, kind):
    self.table = kind(ann={"lines": []})
    await ab.sleep(1)
    lines = self.table["ann"]["lines"]
    await ab.effect(double, 1)
    lines.append(1)


@pytest.mark.parametrize("kind", [ab.Dict, ab.LargeDict])
@pytest.mark.parametrize("seed", SEEDS)
def test_holding_an_entry_across_an_await_is_an_error(kind, seed):
    with (
        Simulator(seed, memory=2000) as sim,
        pytest.raises(ab.StateError, match=r"(?s)methods.py:\d+: .*variable lines.*Keep the key"),
    ):
        run(sim, hold_entry, kind)


async def hold_attribute(self):
    self.waiting = order = []
    await ab.sleep(DAY)
    order.append(1)


def move_to_table(self):
    self.table["done"] = vars(self).pop("waiting")


def test_an_object_that_becomes_an_entry_meanwhile_is_an_error_too(calm):
    waiting = (host := calm.spawn(Host)).run(hold_attribute)
    calm.advance(1)
    host.plain(move_to_table)
    with pytest.raises(ab.StateError, match="entry of an ab.Dict"):
        ab.wait(waiting, timeout=10)


@dataclasses.dataclass(frozen=True)
class Price:
    amount: int


async def hold_frozen_entry(self):
    self.table.update(tea=Price(3), jam=(1, "jar"))
    prices = []
    for name, price in self.table.items():
        await ab.sleep(1)
        prices.append((name, price))
    return prices


def test_an_entry_that_cannot_change_may_be_held(sim):
    assert run(sim, hold_frozen_entry) == [("tea", Price(3)), ("jam", (1, "jar"))]


async def use_and_drop(self, path):
    import json

    for n in range(2):
        with open(path, "w") as file:
            file.write(json.dumps(n))
        guard = threading.Lock()
        with guard, contextlib.suppress(KeyError):
            self.log.append((lambda: n)())
        with contextlib.suppress(ZeroDivisionError):
            await ab.sleep(1)
            self.log.append(1 / 0)
    return self.log


def test_what_is_no_longer_needed_need_not_pickle(sim, tmp_path):
    assert run(sim, use_and_drop, tmp_path / "file") == [0, 1]


charged = []


def charge(amount):
    charged.append(amount)


async def keep_a_lock(self):
    guard = threading.Lock()
    try:
        await ab.effect(charge, 5)
        return guard.locked()
    finally:
        self.log.append("cleaned up")


def test_a_variable_that_cannot_be_saved_raises_at_its_await_and_stops_the_effect(calm):
    charged.clear()
    with pytest.raises(ab.StateError, match="keep_a_lock needs the variable guard") as caught:
        ab.wait((host := calm.spawn(Host)).run(keep_a_lock))
    line = keep_a_lock.__code__.co_firstlineno + 3
    assert f"{__file__}:{line}: " in str(caught.value)
    assert (ab.wait(host.get("log")), is_clean(calm), charged) == (["cleaned up"], True, [])


UNSET = object()
TENANT = contextvars.ContextVar("tenant")


async def hold_globals(self, email=UNSET):
    pick, missing = random.randint, dataclasses.MISSING
    await ab.sleep(float(decimal.Decimal(1) / 2))
    return email is UNSET, missing is dataclasses.MISSING, pick is random.randint


def test_sentinels_and_methods_of_a_module_stay_themselves(sim):
    assert run(sim, hold_globals) == (True, True, True)


async def a_context_variable(self):
    TENANT.set("acme")
    await ab.sleep(1)


async def the_dict_of_an_attribute(self):
    self.cart = Cart()
    fields = vars(self.cart)
    await ab.sleep(1)
    fields["items"] = None


async def a_numpy_view(self):
    import numpy

    self.array = numpy.zeros(4)
    part = self.array[:2]
    await ab.sleep(1)
    part += 1


async def over_a_generator(self):
    for n in (n for n in range(2)):
        await ab.sleep(n)


async def in_an_open_file(self):
    with open(__file__):
        await ab.sleep(1)


async def a_number(self):
    await 5


async def asyncio_by_another_name(self):
    pause = asyncio.sleep
    await pause(1)


class Foreign:
    def __await__(self):
        yield


async def a_foreign_awaitable(self):
    await Foreign()


async def numbers():
    yield 1


async def an_async_generator(self):
    async for _ in numbers():
        pass


async def a_step_out_of_place(self):
    pause = ab.step("a pause", ab.sleep(1))
    await pause


async def endless_recursion(self):
    await endless_recursion(self)


def careless(function):
    async def wrapper(self):
        return await function(self)

    return wrapper


async def a_nameless_wrapper(self):
    await careless(nap)(self)


@pytest.mark.parametrize(
    ("function", "kind", "text"),
    [
        (over_a_generator, ab.StateError, "the state of `for n`.*generator(.|\n)*use a list"),
        (in_an_open_file, ab.StateError, r"the state of `with open\(\)`"),
        (a_context_variable, ab.StateError, "context variable tenant"),
        (the_dict_of_an_attribute, ab.StateError, "variable fields.*a view"),
        (a_numpy_view, ab.StateError, "variable part.*a view"),
        (a_number, TypeError, r"methods.py:\d+: a_number awaits a int"),
        (asyncio_by_another_name, ab.UsageError, "asyncio.tasks.sleep cannot be awaited"),
        (a_foreign_awaitable, ab.UsageError, r"methods.py:\d+: .*(.|\n)*ab.effect"),
        (an_async_generator, ab.UsageError, "no async generator"),
        (a_step_out_of_place, ab.UsageError, "right after `await`"),
        (endless_recursion, RecursionError, "Over 200"),
        (a_nameless_wrapper, ab.UsageError, "functools.wraps"),
    ],
)
def test_what_cannot_be_saved_or_awaited_is_an_error_at_its_line(calm, function, kind, text):
    with pytest.raises(kind, match=text) as caught:
        run(calm, function)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].name == function.__name__
    assert is_clean(calm)


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("await asyncio.sleep(1)", "no event loop(.|\n)*ab.sleep"),
        ("sum(await x for x in self.xs)", "generator expression"),
        ("f = lambda: 1; await ab.sleep(1); f()", "inner function f"),
        ("await ab.step(self.name, ab.sleep(1))", "not plain text"),
        ("await ab.step('a', ab.sleep(1)); await ab.step('a', ab.sleep(2))", "two steps"),
        ("await ab.sleep(1); return locals()", "uses locals"),
        ("class Inner: pass", "defines a class"),
        ("async def inner(): pass", "top level"),
    ],
)
def test_what_can_be_known_is_refused_at_spawn_also_in_a_helper(calm, load, line, text):
    module = load(f"""
        import asyncio
        class Order:
            async def place(self):
                await self._help()
            async def _help(self):
                {line}
    """)
    with pytest.raises(ab.CompileError, match=text) as caught:
        calm.spawn(module.Order)
    assert (caught.value.line, caught.value.text) == (8, line)


async def fail_inside(self):
    try:
        await ab.effect(double, None, retries=0)
    except TypeError as error:
        await ab.sleep(1)
        raise ValueError("too late") from error


async def fail_outside(self):
    try:
        await fail_inside(self)
    finally:
        await ab.sleep(1)


def test_a_traceback_has_the_users_lines_across_helpers_and_restarts(sim):
    def lines(error):
        frames = traceback.extract_tb(error.__traceback__)
        return [f.line for f in frames if f.filename == __file__][-3:]

    with pytest.raises(ValueError, match="too late") as caught:
        run(sim, fail_outside)
    assert lines(caught.value) == [
        "return await function(self, *args)",
        "await fail_inside(self)",
        'raise ValueError("too late") from error',
    ]
    cause = ["await ab.effect(double, None, retries=0)", "return 2 * n"]
    assert lines(caught.value.__cause__) == cause


async def cool_off(self):
    await ab.step("cooling off", ab.sleep(days=14))


def test_the_status_says_where_each_method_waits_and_since_when(calm):
    calm.spawn(Host, name="ann").run(cool_off)
    calm.advance(DAY)
    [waiting] = [item for item in calm.status().waiting if item.state == "await"]
    place = f"{__file__}:{cool_off.__code__.co_firstlineno + 1}"
    assert waiting.why == f"Host.run awaits cooling off at {place}, since 2027-01-15 08:00:00 UTC"
    assert (waiting.name, calm.status().methods) == ("ann", 1)


async def loop_for_ever(self):
    never, _ = ab.promise()
    while True:
        await ab.first([never, ab.sleep(1), ab.sleep(days=1)])


def test_an_endless_loop_stays_small(calm):
    def size():
        with calm.reading() as store:
            columns = ("state FROM vats", "data FROM methods", "data FROM promises")
            rows = [store.database.query(f"SELECT {c}") for c in (*columns, "data FROM timers")]
        return sum(len(blob) for table in rows for (blob,) in table)

    calm.spawn(Host).run(loop_for_ever)
    calm.advance(10.5)
    before = size()
    calm.advance(300)
    assert size() < before + 50


async def undo_once(self):
    await ab.sleep(1)
    try:
        if not charged:
            raise ab.Undo
    finally:
        await ab.sleep(1)
    return "done"


def test_undo_pauses_the_vat_at_once(calm):
    charged.clear()
    done = calm.spawn(Host).run(undo_once)
    with pytest.raises(ab.StuckError, match="paused"):
        ab.wait(done)
    charged.append(1)
    calm.resume()
    assert ab.wait(done) == "done"


async def spoil(self, how):
    value = await ab.effect(double, 4)
    if not charged:
        if how == "crash":
            raise Crash
        self.guard = threading.Lock()
    return value


@pytest.mark.parametrize(("how", "text"), [("crash", "host died"), ("state", "self.guard")])
def test_a_later_turn_that_cannot_commit_holds_only_its_method(calm, how, text):
    charged.clear()
    done = (host := calm.spawn(Host)).run(spoil, how)
    with pytest.raises(ab.StuckError, match=text):
        ab.wait(done)
    assert ab.wait(host.run(nap, 1, "fine")) == "fine"
    charged.append(1)
    calm.resume(host)
    assert ab.wait(done) == 8


# Together


async def race(self):
    slow, quick = ab.start(nap(self, 50, "slow")), nap(self, 10, "quick")
    winner = await ab.first([slow, quick])
    with pytest.raises(ab.TimedOutError):
        await ab.timeout(nap(self, 20), 5)
    return winner, await slow, await ab.after(1, nap, self, 1, "later")


def test_calls_of_async_functions_stand_where_promises_do(sim):
    assert run(sim, race) == ("quick", "slow", "later")
    assert is_clean(sim)


def test_first_works_outside_vats(sim):
    host = sim.spawn(Host)
    assert ab.wait(ab.first([host.run(nap, 500, "a"), host.run(nap, 100, "b")])) == "b"
    with pytest.raises(TypeError):
        ab.wait(ab.first([host.run(nap, 500), host.run(a_number)]))


def test_once_runs_a_method_once(sim):
    host = sim.spawn(Host)
    calls = [ab.once("key", host).run(inside_lock, 1) for _ in range(3)]
    ab.wait(ab.gather(calls))
    assert ab.wait(host.get("log")) == [("in", 1), ("out", 1)]


async def inside_lock(self, n, key=None):
    async with self.table.setdefault(key, ab.Lock()) if key else self.lock:
        self.log.append(("in", n))
        await ab.sleep(100)
        self.log.append(("out", n))


@pytest.mark.parametrize("key", [None, "ann"])
def test_a_lock_lets_in_one_at_a_time_in_order_across_restarts(sim, key):
    host = sim.spawn(Host)
    ab.wait(ab.gather([host.begin(n, inside_lock, n, key) for n in range(5)]))
    ab.wait(host.cancel(2))
    for _ in range(4):
        sim.advance(120)
        sim.restart()
    assert ab.wait(host.get("log")) == [(word, n) for n in (0, 1, 3, 4) for word in ("in", "out")]


# Cancelling


def always_down():
    raise ConnectionError


@ab.policy(concurrency=1, retries=10**6)
def always_down_elsewhere():
    raise ConnectionError


async def compensate(self, make):
    try:
        async with self.lock:
            await make(self)
    except ab.CancelledError:
        await ab.sleep(100)
        self.log.append(("compensated", self.lock.locked()))
        raise


def a_sleep(self):
    return ab.sleep(days=9)


def a_timer(self):
    return ab.after(DAY, self.log.append, "fired")


def retries(self):
    return ab.effect(always_down, retries=10**6)


def limited_retries(self):
    return ab.effect(always_down_elsewhere)


def a_timed_promise(self):
    return ab.timeout(ab.promise()[0], DAY)


def a_schedule(self):
    return ab.every(DAY, self.log.append, "fired")


def another_vat(self):
    return ab.spawn(Host).run(nap, DAY)


def all_at_once(self):
    return ab.gather([retries(self), nap(self, DAY), ab.first([a_timer(self), another_vat(self)])])


def a_callback(self):
    return ab.when(a_sleep(self), self.log.append)


WORK = [a_sleep, a_timer, retries, limited_retries, a_timed_promise, a_schedule, another_vat]
WORK += [all_at_once, a_callback]


@pytest.mark.parametrize("make", WORK)
@pytest.mark.parametrize("seed", range(3))
def test_cancel_raises_at_the_await_and_ends_what_it_awaited(seed, make, caplog):
    with Simulator(seed) as sim:
        done = (host := sim.spawn(Host)).run(compensate, make)
        for _ in range(2):  # the second must not cut the compensation short
            sim.advance(30)
            ab.cancel(done)
        with pytest.raises(ab.CancelledError):
            ab.wait(done)
        assert ab.wait(host.get("log")) == [("compensated", False)]
        assert is_clean(sim)
        assert "Cancelled" not in caplog.text


@pytest.mark.parametrize("make", WORK[:-3])
def test_the_caller_can_cancel_what_a_plain_method_returned(calm, make):
    done = calm.spawn(Host).plain(make)
    calm.advance(5)
    ab.cancel(ab.timeout(done, DAY))
    with pytest.raises(ab.CancelledError):
        ab.wait(done)
    assert is_clean(calm)


def cancel_at_once(self):
    ab.cancel(promise := ab.effect(charge, 1))
    return promise


def test_an_effect_that_is_cancelled_in_its_own_turn_never_runs(sim):
    charged.clear()
    with pytest.raises(ab.CancelledError):
        ab.wait(sim.spawn(Host).plain(cancel_at_once))
    assert (is_clean(sim), charged) == (True, [])


async def wait_for_task(self, name):
    return await ab.shield(self.tasks[name])


def test_cancelling_a_waiter_spares_what_it_shields(sim):
    (host := sim.spawn(Host)).begin("work", nap, 500, "done")
    ab.cancel(waiter := host.run(wait_for_task, "work"))
    with pytest.raises(ab.CancelledError):
        ab.wait(waiter)
    assert ab.wait(host.run(wait_for_task, "work")) == "done"


def shield_another_vat(self):
    return ab.shield(ab.spawn(Host).run(nap, 500))


def test_a_shield_breaks_at_once_and_its_work_goes_on(calm):
    ab.cancel(done := calm.spawn(Host).plain(shield_another_vat))
    with pytest.raises(ab.CancelledError):
        ab.wait(done, timeout=100)
    calm.advance(1)
    assert calm.status().methods == 1


async def begin_in_a_handler(self):
    try:
        self.table["ann"]
    except KeyError:
        await ab.effect(always_down, retries=10**6)
    self.log.append("went on")


def test_a_cancel_reaches_a_first_await_in_a_handler(calm):
    ab.cancel(done := (host := calm.spawn(Host)).run(begin_in_a_handler))
    with pytest.raises(ab.CancelledError):
        ab.wait(done)
    assert (is_clean(calm), ab.wait(host.get("log"))) == (True, [])


async def refund_on_cancel(self):
    try:
        await ab.sleep(DAY)
    except ab.CancelledError:
        await ab.sleep(100)
        return "refunded"


async def await_tasks(self):
    tasks = [ab.start(refund_on_cancel(self)), ab.start(nap(self, 500, "slept"))]
    return [await task for task in tasks]


def test_a_task_that_is_awaited_cleans_up_first_and_its_outcome_counts(sim):
    ab.cancel(done := sim.spawn(Host).run(await_tasks))
    assert ab.wait(done) == ["refunded", "slept"]


async def get_then_wait(self):
    self.log.append(await ab.gather([]))
    await ab.sleep(DAY)


def begin_and_cancel(self):
    ab.cancel(task := ab.start(get_then_wait(self)))
    return task


def test_an_outcome_that_has_come_is_not_lost_to_a_cancel(sim):
    with pytest.raises(ab.CancelledError):
        ab.wait((host := sim.spawn(Host)).plain(begin_and_cancel), timeout=100)
    assert ab.wait(host.get("log")) == [[]]


def test_destroying_a_vat_ends_its_methods(sim):
    waiting = (host := sim.spawn(Host)).run(compensate, limited_retries)
    sim.advance(5)
    ab.destroy(host)
    with pytest.raises(ab.NoSuchVatError):
        ab.wait(waiting)
    assert is_clean(sim)


# Schedules


class Reporter:
    def __init__(self, schedule, seconds=0, **options):
        self.times = []
        self.schedule = ab.every(schedule, self._report, seconds, **options)

    async def _report(self, seconds):
        self.times.append(ab.now())
        await ab.sleep(seconds)
        if len(self.times) == 2:
            raise ValueError("no data")

    def stop(self):
        ab.cancel(self.schedule)
        return self.times


def test_a_cron_line_follows_its_zone_through_a_change_of_the_clocks(calm):
    calm.advance(68 * DAY)  # to Wednesday, 24 March; Berlin changes on Sunday
    reporter = calm.spawn(Reporter, "0 9 * * 1-5", tz="Europe/Berlin")
    calm.advance(6.5 * DAY)
    local = functools.partial(datetime.datetime.fromtimestamp, tz=ZoneInfo("Europe/Berlin"))
    times = [f"{local(time):%a %H:%M %z}" for time in ab.wait(reporter.stop())]
    assert times == ["Thu 09:00 +0100", "Fri 09:00 +0100", "Mon 09:00 +0200", "Tue 09:00 +0200"]
    assert ["no data" in line for line in calm.log] == [True]
    assert is_clean(calm)


@pytest.mark.parametrize(("seconds", "expected"), [(1, [1, 2, 3, 4, 5, 6]), (250, [1, 3.5, 6])])
def test_an_interval_keeps_its_step_and_its_runs_do_not_overlap(calm, seconds, expected):
    start, reporter = ab.now(), calm.spawn(Reporter, datetime.timedelta(seconds=100), seconds)
    calm.advance(650)
    assert [round((time - start) / 100, 2) for time in ab.wait(reporter.stop())] == expected


def test_cancelling_a_schedule_lets_its_run_finish(sim):
    reporter = sim.spawn(Reporter, 100, 50)
    sim.advance(220)
    times = ab.wait(reporter.stop())
    sim.advance(1000)
    assert ab.wait(reporter.stop()) == times
    assert sum("no data" in line for line in sim.log) <= 1
    assert (len(times), is_clean(sim)) == (2, True)


def test_ticks_that_were_missed_run_once(calm):
    start, reporter = ab.now(), calm.spawn(Reporter, 100)
    calm.advance(1)
    calm._world.ticks += 1049  # as if the program were stopped
    calm.restart()
    calm.advance(100)
    assert [round(time - start) for time in ab.wait(reporter.stop())] == [1050, 1100]


@pytest.mark.parametrize(
    ("schedule", "tz", "text"),
    [
        ("9 o'clock", "UTC", "not a cron line"),
        ("0 0 30 2 *", "UTC", "not a cron line"),
        ("0 9 * * *", "Berlin", "no time zone 'Berlin'"),
        (0, "UTC", "at least"),
    ],
)
def test_a_bad_schedule_is_refused(calm, schedule, tz, text):
    with pytest.raises(ab.NoSuchVatError, match=text):
        ab.wait(calm.spawn(Reporter, schedule, tz=tz).stop())
