"""What a vat's code can do. One suite runs under faults, in this process, and on host processes."""

import asyncio
import copy
import functools
import gc
import logging
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from seeding import scaled
from servers import eventually
from vat_classes import Bank, Counter, Fragile, Script, Table, attempt

import anabranch as ab
from anabranch.testing import Simulator


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    with ab.Cluster(tmp_path_factory.mktemp("store"), hosts=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def on_postgres(postgres):
    with ab.Cluster(postgres.url, hosts=2) as cluster:
        yield cluster


@pytest.fixture(params=["inside", "processes", "on_postgres"])
def real(request, tmp_path):
    if request.param != "inside":
        yield request.getfixturevalue(request.param)
    else:
        with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
            yield cluster


@pytest.fixture(params=[*range(scaled(8)), "inside", "processes", "on_postgres"])
def cluster(request, tmp_path):
    if request.param in ("processes", "on_postgres"):
        yield request.getfixturevalue(request.param)
    else:
        inside = request.param == "inside"
        with ab.Cluster(tmp_path / "store", hosts=0) if inside else Simulator(request.param) as c:
            yield c


def run(cluster, script, *args):
    return ab.wait(cluster.spawn(Script).run(script, *args))


def settle(cluster):
    """Let messages that nobody waits for arrive. In the simulator, also forget all memory."""
    if isinstance(cluster, Simulator):
        cluster.drain()
        cluster.crash()
        cluster.faults = True
    else:
        eventually(lambda: not (status := cluster.status()).messages and not status.effects)


# Calls


@pytest.mark.slow
def test_calls_run_in_order(cluster):
    counter = cluster.spawn(Counter, count=10)
    assert ab.wait(ab.gather(counter.add(amount=1) for _ in range(50))) == list(range(11, 61))
    assert ab.wait(ab.send(counter, Counter.add, 5)) == 65


@pytest.mark.slow
def test_a_name_finds_the_vat_that_has_it(cluster):
    name = f"'; DROP TABLE vats; é {id(cluster)}"
    first = cluster.spawn(Counter, 1, name=name)
    assert cluster.spawn(Counter, 100, name=name) == first == cluster.find(name)
    assert ab.wait(first.add()) == 2
    assert cluster.spawn(Counter, 100, name=name, host="host-1") == first
    with pytest.raises(ab.UsageError, match="holds a vat_classes.Counter, not a vat_classes.Bank"):
        cluster.spawn(Bank, name=name)
    ab.destroy(first)
    assert cluster.find(name) is None
    assert ab.wait(cluster.spawn(Counter, 100, name=name).get()) == 100


def test_an_ordinary_exception_breaks_one_promise_and_is_not_retried(cluster):
    counter = cluster.spawn(Counter)
    bad, good = counter.add("x"), counter.add(1)
    with pytest.raises(TypeError) as caught:
        ab.wait(bad)
    assert caught.traceback[-1].name == "add"
    assert "In add() of vat" in caught.value.__notes__[0]
    assert ab.wait(good) == 1


def test_changes_and_sends_before_an_exception_stay(cluster):
    one, other = cluster.spawn(Counter), cluster.spawn(Counter)
    with pytest.raises(KeyError):
        ab.wait(one.add_then_fail(3, other))
    settle(cluster)
    assert ab.wait(ab.gather([one.get(), other.get()])) == [3, 3]


def ask_back(self, other, depth):
    return other.run(ask_back, ab.export(self), depth - 1) if depth else "done"


@pytest.mark.slow
def test_vats_that_call_each_other_complete(cluster):
    assert run(cluster, ask_back, cluster.spawn(Script), 25) == "done"


def send_and_change(self, other):
    items = [1]
    promise = other.note(items)
    items.append(2)
    return promise


@pytest.mark.slow
def test_arguments_are_copied_when_sent(cluster):
    other = cluster.spawn(Script)
    run(cluster, send_and_change, other)
    ab.wait(other.note({"ref": other}))
    assert ab.wait(other.get()) == [[1], {"ref": other}]


def leave(self):
    sys.exit(3)


def wait_in_a_turn(self, other):
    ab.wait(other.get())


def truth_of_a_promise(self, other):
    return bool(other.get())


def promises_in_a_list(self, other):
    return [other.get()]


def a_lambda_as_callback(self, other):
    ab.when(other.get(), lambda value: value)


def a_method_as_effect(self, other):
    ab.effect(self.note, 1)


def a_lock_as_result(self, other):
    return {"a": [threading.Lock()]}


def an_entry_as_callback(self, other):
    self.carts = ab.Dict(ann=[])
    ab.when(other.get(), self.carts["ann"].append)


def call_from_outside(other):
    other.get()


def a_call_in_an_effect(self, other):
    return ab.effect(call_from_outside, other, retries=0)


def cancelled(self, other):
    raise asyncio.CancelledError


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "error", "text"),
    [
        (wait_in_a_turn, ab.UsageError, "never blocks"),
        (truth_of_a_promise, ab.UsageError, "neither true nor false"),
        (promises_in_a_list, ab.ShippingError, "ab.gather"),
        (a_lambda_as_callback, ab.ShippingError, "names, never code"),
        (a_method_as_effect, ab.UsageError, "cannot be a vat's method"),
        (a_lock_as_result, ab.ShippingError, r"result\['a'\]\[0\] is a lock"),
        (an_entry_as_callback, ab.UsageError, "only for an attribute"),
        (a_call_in_an_effect, ab.UsageError, "An effect cannot call vats"),
        (cancelled, ab.Error, "raised CancelledError"),
    ],
)
def test_a_mistake_in_a_turn_is_explained(real, script, error, text):
    with pytest.raises(error, match=text):
        run(real, script, real.spawn(Counter))


class Waiter:
    async def fetch(self):
        await asyncio.sleep(1)


@pytest.mark.slow
def test_a_mistake_outside_is_refused_at_once(real):
    counter = real.spawn(Counter)

    class Local:
        pass

    for mistake, error, text in [
        (lambda: counter._secret, ab.UnknownMethodError, "private"),
        (lambda: ab.once("k", counter)._secret(), ab.UnknownMethodError, "private"),
        (lambda: ab.wait(counter.ad(1)), ab.UnknownMethodError, r"Did you mean add\(\)"),
        (lambda: ab.wait(counter.count()), ab.UnknownMethodError, "Only methods"),
        (lambda: ab.wait(counter.count), ab.UsageError, "Attributes cannot be read"),
        (
            lambda: counter.add(amount=[threading.Lock()]),
            ab.ShippingError,
            r"amount\[0\] is a lock",
        ),
        (lambda: counter.add(b"x" * (65 << 20)), ab.MessageTooLargeError, "limit .* is 64 MB"),
        (lambda: counter.add(counter.get()), ab.ShippingError, "A promise cannot be sent"),
        (lambda: bool(counter.get()), ab.UsageError, "neither true nor false"),
        (lambda: ab.wait(counter.get().add(1)), ab.UsageError, "is a int, not a reference"),
        (lambda: ab.wait(counter.get(), timeout=-1), ab.UsageError, "seconds"),
        (lambda: ab.wait(real.spawn(Script).run(leave)), ab.Error, r"SystemExit\(3\)"),
        (lambda: real.spawn(Counter, 1, 2), ab.UsageError, "too many"),
        (lambda: real.spawn(Counter()), ab.UsageError, "takes a class"),
        (lambda: real.spawn(Local), ab.UsageError, "top level"),
        (lambda: real.spawn(Waiter), ab.CompileError, "Waiter.fetch awaits asyncio.sleep"),
        (lambda: real.spawn(Counter, name=""), ab.UsageError, "name"),
        (lambda: real.spawn(Counter, name="\ud800"), ab.UsageError, "name"),
        (lambda: real.spawn(Counter, host="mars"), ab.UsageError, "hosts are: host-0"),
        (lambda: ab.after(1, print), ab.UsageError, "only in a vat"),
        (ab.effect_key, ab.UsageError, "only in a function"),
    ]:
        with pytest.raises(error, match=text):
            mistake()
    assert ab.wait(counter.get()) == 0
    assert copy.deepcopy(counter) == counter


def too_much(self):
    return b"x" * (65 << 20)


@pytest.mark.slow
def test_a_large_message_passes_and_a_larger_result_is_refused(real):
    table, data = real.spawn(Table), bytes(range(256)) * 80_000
    table.put(1, data)
    assert ab.wait(table.get(1)) == data
    with pytest.raises(ab.MessageTooLargeError, match="result of run"):
        run(real, too_much)


# Vats and objects


@pytest.mark.slow
def test_an_exported_object_is_the_one_in_the_state(cluster):
    bank = cluster.spawn(Bank)
    cy = ab.wait(bank.open("cy"))
    for _ in range(3):
        ab.wait(cy.add(5))
        settle(cluster)
    assert ab.wait(bank.open("cy")) == cy
    assert ab.wait(bank.total()) == 15
    ab.wait(ab.destroy(cy))
    settle(cluster)
    with pytest.raises(ab.NoSuchVatError, match="was destroyed"):
        ab.wait(cy.add(1))
    assert ab.wait(bank.open("cy").add(1)) == ab.wait(bank.total()) == 16


def pipeline(self, bank):
    account = bank.open("cy")
    return ab.gather([account.add(1), account.add(10), account.get()])


@pytest.mark.slow
def test_calls_on_a_promise_are_released_in_order(cluster):
    assert ab.wait(pipeline(None, cluster.spawn(Bank))) == [1, 11, 11]
    assert run(cluster, pipeline, cluster.spawn(Bank)) == [1, 11, 11]


def pipeline_on_failure(self, counter):
    return counter.add_then_fail(1).add(1).add(1)


def test_a_broken_promise_breaks_the_calls_on_it(cluster):
    with pytest.raises(KeyError):
        ab.wait(pipeline_on_failure(None, cluster.spawn(Counter)))
    with pytest.raises(KeyError):
        run(cluster, pipeline_on_failure, cluster.spawn(Counter))


def add_to(self, counter):
    return counter.add()


def spawn_and_pass(self, other):
    child = ab.spawn(Counter, 7, host="host-1")
    return ab.gather([other.run(add_to, child), child])


@pytest.mark.slow
def test_a_new_vat_exists_for_whoever_gets_its_reference(cluster):
    assert run(cluster, add_to, cluster.spawn(Counter, 1)) == 2
    count, child = run(cluster, spawn_and_pass, cluster.spawn(Script))
    assert count == ab.wait(child.get()) == 8


class Picky:
    def __init__(self, size, parent=None):
        self.size = 10 // size if size != 1 else threading.Lock()
        if parent:
            parent.note(ab.export(self))

    def get(self):
        return self.size


@pytest.mark.slow
def test_a_constructor_can_export_its_object(cluster):
    parent = cluster.spawn(Script)
    child = cluster.spawn(Picky, 2, parent)
    ab.wait(child.get())
    settle(cluster)
    assert ab.wait(parent.get()) == [child]


@pytest.mark.parametrize(("size", "text"), [(0, "ZeroDivisionError"), (1, "self.size is a lock")])
def test_a_failed_constructor_makes_no_vat(real, size, text):
    with pytest.raises(ab.NoSuchVatError, match=text):
        ab.wait(real.spawn(Picky, size, name=text).get())
    assert ab.wait(real.spawn(Picky, 5, name=text).get()) == 2


def owe(self):
    promise, self.resolver = ab.promise()
    return promise


def owe_later(self):
    return ab.after(1e6, self.note, 1)


def test_destroying_a_vat_breaks_what_it_owed(cluster):
    vat = cluster.spawn(Script)
    owed, before, gone, after = (
        [vat.run(owe), vat.run(owe_later)],
        vat.note(1),
        ab.destroy(vat),
        vat.get(),
    )
    assert ab.wait(ab.gather([before, gone, ab.destroy(vat)])) == [1, None, None]
    for promise in (*owed, after):
        with pytest.raises(ab.NoSuchVatError, match="destroyed"):
            ab.wait(promise)


# Promises


def observe(self, counter):
    good = ab.when(counter.add(2), functools.partial(self.note, "value"))
    bad = ab.when(counter.add("x"), self.note, describe)
    passed = ab.when(ab.when(counter.add("x"), self.note), None, describe)
    onward = ab.when(counter.get(), counter.add)
    return ab.gather([good, bad, passed, onward, "plain", ab.gather([good])])


def gather_nothing(self):
    return ab.gather([])


def describe(error):
    return type(error).__name__


@pytest.mark.slow
def test_observers_take_values_and_errors(cluster):
    vat = cluster.spawn(Script)
    expected = [1, "TypeError", "TypeError", 4, "plain", [1]]
    assert ab.wait(vat.run(observe, cluster.spawn(Counter))) == expected
    assert ab.wait(vat.get()) == [("value", 2)]
    assert ab.wait(observe(local := Script(), cluster.spawn(Counter))) == expected
    assert local.seen == [("value", 2)]
    assert ab.wait(ab.gather([])) == ab.wait(vat.run(gather_nothing)) == []


class Helper:
    def __init__(self):
        self.calls = 0

    def __hear(self, value):
        self.calls += 1

    def watch(self, promise):
        return ab.when(promise, self.__hear)


def watch_with_parts(self):
    promise, resolver = ab.promise()
    self.helper, self.kept = Helper(), ab.Dict(answer=promise)
    self.helper.watch(promise)
    ab.when(promise, self.seen.append)
    return resolver


def look_later(self):
    return ab.gather([self.helper.calls, self.seen, self.kept.pop("answer")])


@pytest.mark.slow
def test_a_callback_changes_the_object_in_the_state_and_a_kept_promise_keeps_its_value(cluster):
    vat = cluster.spawn(Script)
    resolver = ab.wait(vat.run(watch_with_parts))
    settle(cluster)
    ab.wait(
        ab.gather([resolver.resolve("first"), resolver.resolve("second"), resolver.reject("no")])
    )
    settle(cluster)
    assert ab.wait(vat.run(look_later)) == [1, ["first"], "first"]


def reject(self, resolver):
    return resolver.reject(LookupError("gone"))


def test_a_vat_can_settle_a_promise_of_the_client(cluster):
    counter = cluster.spawn(Counter)
    ab.wait(counter.get())
    promise, resolver = cluster._client.promise()
    run(cluster, reject, resolver)
    with pytest.raises(LookupError, match="gone"):
        ab.wait(promise)


class Declined(OSError):
    def __init__(self, card, amount):
        super().__init__(13, f"{card} declined")
        self.amount = amount


def keep_the_error(self):
    promise, resolver = ab.promise()
    resolver.reject(Declined("visa", 5))
    return ab.when(promise, None, self.note)


def test_an_exception_with_its_own_constructor_can_be_sent_and_kept(cluster):
    ab.wait((vat := cluster.spawn(Script)).run(keep_the_error))
    settle(cluster)
    [error] = ab.wait(vat.get())
    assert (type(error), error.amount, str(error)) == (Declined, 5, "[Errno 13] visa declined")


def gather_with_a_failure(self, counter):
    return ab.gather([ab.promise()[0], counter.add(1), counter.add("x")])


def test_gather_breaks_at_the_first_error(cluster):
    with pytest.raises(TypeError):
        run(cluster, gather_with_a_failure, cluster.spawn(Counter))


def timers(self):
    start = ab.now()
    late, early = ab.after(0.2, self.note, "late"), ab.after(0.05, self.note, "early")
    return ab.when(ab.gather([late, early]), functools.partial(since, start))


def since(start, values):
    return values, ab.now() - start


@pytest.mark.slow
def test_timers_fire_once_and_in_order(cluster):
    vat = cluster.spawn(Script)
    order, elapsed = ab.wait(vat.run(timers))
    assert order == [2, 1]
    assert elapsed >= 0.2
    assert ab.wait(vat.get()) == ["early", "late"]


def limit(self, target, seconds):
    return ab.timeout(target.run(owe) if seconds < 1 else target.note(1), seconds)


@pytest.mark.slow
def test_a_timeout_breaks_a_slow_promise_and_passes_a_quick_one(cluster):
    target = cluster.spawn(Script)
    for promise in (limit(None, target, 0.05), cluster.spawn(Script).run(limit, target, 0.05)):
        with pytest.raises(ab.TimedOutError, match=r"0\.05 s"):
            ab.wait(promise)
    with pytest.raises(TimeoutError, match="may have run"):
        ab.wait(owed := target.run(owe), timeout=0.05)
    ab.wait(target.get("resolver").resolve(9))
    assert ab.wait(owed) == 9
    assert (ab.wait(limit(None, target, 3600)), run(cluster, limit, target, 3600)) == (1, 2)
    assert cluster.status().timers == 0


def fail_unobserved(self, counter):
    counter.add("dropped")
    self.kept = counter.add(b"kept")
    ab.when(counter.add(None), None, describe)
    return counter.get()


@pytest.mark.slow
def test_a_broken_promise_that_nobody_observes_is_logged(real, caplog):
    counter, vat = real.spawn(Counter), real.spawn(Script)
    counter.add([])
    ab.wait(vat.run(fail_unobserved, counter))
    ab.wait(vat.set("kept", None))
    gc.collect()
    eventually(lambda: len(caplog.records) >= 3)
    assert {record.levelno for record in caplog.records} == {logging.ERROR}
    kinds = [
        kind for kind in ("list", "str", "bytes", "NoneType") if f"and '{kind}'" in caplog.text
    ]
    assert kinds == ["list", "str", "bytes"]


# Effects and once


@pytest.mark.slow
def test_an_effect_is_retried_under_one_key(cluster, tmp_path):
    vat = cluster.spawn(Fragile)
    assert ab.wait(vat.call_out(attempt, tmp_path / "a", 2)) == "sent"
    assert ab.wait(vat.call_out(attempt, tmp_path / "b", 0)) == "sent"
    keys, others = ((tmp_path / name).read_text().split() for name in "ab")
    assert len(keys) >= 3
    assert len(set(keys)) == len(set(others)) == 1
    assert keys[0] != others[0]
    with pytest.raises(ConnectionError) as caught:
        ab.wait(vat.call_out(attempt, tmp_path / "c", 100, retries=1))
    assert "attempt 2" in caught.value.__notes__[0]


def slow_effects(self, count):
    return ab.gather(ab.effect(meet, count) for _ in range(count))


_barriers = {}


async def meet(count):
    await asyncio.sleep(0)
    return _barriers.setdefault(count, threading.Barrier(count)).wait(30)


def test_effects_run_side_by_side_and_off_the_turn(real):
    assert sorted(run(real, slow_effects, 5)) == list(range(5))


def last_words(self, path):
    ab.effect(attempt, path, 0)
    ab.destroy(ab.export(self))


def test_an_effect_outlives_its_vat(cluster, tmp_path):
    run(cluster, last_words, tmp_path / "keys")
    settle(cluster)
    assert (tmp_path / "keys").exists()


def add_once(self, counter):
    return ab.once(("order", 1), counter).add(5)


def test_a_once_call_is_safe_to_repeat(cluster):
    counter = cluster.spawn(Counter)
    assert ab.wait(ab.gather([add_once(None, counter), add_once(None, counter)])) == [5, 5]
    settle(cluster)
    assert run(cluster, add_once, counter) == 5
    assert ab.wait(ab.once(("order", 2), counter).add(5)) == 10
    with pytest.raises(ab.UsageError, match="used for another call"):
        ab.wait(ab.once(("order", 1), counter).add(6))


@pytest.mark.slow
def test_a_repeat_waits_for_the_first_answer(cluster):
    vat = cluster.spawn(Script)
    answers = [ab.once("k", vat).run(owe), ab.once("k", vat).run(owe)]
    settle(cluster)
    vat.get("resolver").resolve("yes")
    assert ab.wait(ab.gather(answers)) == ["yes", "yes"]
    assert ab.wait(ab.once("k", vat).run(owe)) == "yes"


def test_once_keys_are_forgotten_at_their_age():
    with Simulator(1, keep_once=3600) as sim:
        counter = sim.spawn(Counter)
        assert ab.wait(add_once(None, counter)) == 5
        sim.advance(3000)
        assert ab.wait(add_once(None, counter)) == 5
        sim.advance(2000)
        assert sim._store.database.query("SELECT * FROM once") == []
        assert ab.wait(add_once(None, counter)) == 10


# Turns that cannot commit


@pytest.mark.slow
def test_state_that_will_not_pickle_undoes_only_its_own_call(cluster):
    vat, other = cluster.spawn(Fragile, host="host-0"), cluster.spawn(Counter, host="host-0")
    before, bad, after = [vat.add(), other.add()], vat.keep_a_lock(other), [vat.add(), other.add()]
    with pytest.raises(ab.StateError, match=r"self\.settings\['lock'\] is a lock"):
        ab.wait(bad)
    assert ab.wait(ab.gather(before + after)) == [1, 1, 2, 2]


def spoil_an_entry(self):
    self.rows = ab.Dict(a=[1, lambda: 0])


def test_an_entry_that_will_not_pickle_is_named(real):
    with pytest.raises(ab.StateError, match=r"self\.rows\['a'\]\[1\] is a function"):
        run(real, spoil_an_entry)


@pytest.mark.slow
def test_undo_pauses_the_vat_and_keeps_its_messages(cluster, tmp_path):
    vat, other = cluster.spawn(Fragile, host="host-0"), cluster.spawn(Counter, host="host-0")
    before = vat.add(1)
    kept = [vat.add_if(tmp_path / "go", 10, other), *(vat.add(100) for _ in range(4))]
    assert ab.wait(ab.gather([before, other.add()])) == [1, 1]
    with pytest.raises(ab.StuckError, match="is paused: not yet: FileNotFoundError") as caught:
        ab.wait(kept[-1])
    assert isinstance(caught.value.__cause__, FileNotFoundError)
    [waiting] = [item for item in cluster.status().waiting if item.state == "paused"]
    assert waiting.count == 5
    assert ab.wait(other.get()) == 1
    (tmp_path / "go").touch()
    kept.append(vat.add(1000))
    cluster.resume(vat)
    kept.append(vat.add(1000))
    assert ab.wait(ab.gather(kept)) == [11, 111, 211, 311, 411, 1411, 2411]
    settle(cluster)
    assert ab.wait(other.get()) == 11


@pytest.mark.slow
def test_a_paused_vat_can_be_destroyed(cluster, tmp_path):
    vat = cluster.spawn(Fragile)
    kept = vat.add_if(tmp_path / "never", 1)
    with pytest.raises(ab.StuckError):
        ab.wait(kept)
    ab.wait(ab.destroy(vat))
    with pytest.raises(ab.NoSuchVatError):
        ab.wait(kept)
    assert cluster.status().held_vats == 0


class Hoarder:
    def __init__(self):
        self.small, self.index = [1], {}

    def grow(self):
        self.index.update((n, str(n)) for n in range(len(self.index), len(self.index) + 20_000))


@pytest.mark.slow
def test_a_large_attribute_gets_one_warning(real, caplog):
    for vat in (real.spawn(Hoarder), real.spawn(Hoarder)):
        for _ in range(3):
            ab.wait(vat.grow())
    [warning] = caplog.messages
    assert "Hoarder.index is large" in warning
    assert "Use ab.Dict," in warning


# Clients


def test_promises_can_be_awaited(real):
    async def main():
        counter = real.spawn(Counter)
        assert await asyncio.gather(*(counter.add() for _ in range(20))) == list(range(1, 21))
        with pytest.raises(TypeError):
            await counter.add("x")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(real.spawn(Script).run(owe), 0.05)
        return await counter.get()

    assert asyncio.run(main()) == 20


@pytest.mark.slow
def test_threads_share_a_cluster_and_each_keeps_its_order(real):
    def work(thread):
        vat = real.spawn(Script, name=f"threads {id(real)}")
        for n in range(200):
            promise = vat.note(thread, n)
            if n % (thread + 1) == 0:
                ab.wait(promise)
        return vat

    with ThreadPoolExecutor(8) as pool:
        [vat] = set(pool.map(work, range(8)))
    seen = ab.wait(vat.get())
    assert all([n for t, n in seen if t == thread] == list(range(200)) for thread in range(8))


def test_a_callback_outside_may_wait(real):
    counter = real.spawn(Counter)
    assert ab.wait(ab.when(counter.add(2), lambda n: ab.wait(counter.add(n)))) == 4


@pytest.mark.slow
def test_a_long_chain_of_promises_does_not_recurse(real):
    promise = (vat := real.spawn(Script)).run(owe)
    for _ in range(5000):
        promise = ab.timeout(promise, 1000)
    vat.get("resolver").resolve(1)
    assert ab.wait(promise) == 1


def test_with_no_hosts_turns_run_in_the_waiting_thread(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        vat = cluster.spawn(Fragile)
        places = [ab.wait(vat.pid()) for _ in range(20)]
        assert {pid for pid, _ in places} == {host.pid for host in cluster.hosts()}
        assert threading.get_ident() in {thread for _, thread in places}


def test_a_vat_runs_on_the_host_that_was_asked_for(processes):
    for host in processes.hosts():
        assert ab.wait(processes.spawn(Fragile, host=host.name).pid())[0] == host.pid


def test_references_stay_in_their_own_cluster(processes, tmp_path):
    stranger = processes.spawn(Counter)
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        counter = cluster.spawn(Counter)
        with pytest.raises(ab.ShippingError, match="another cluster"):
            counter.add(stranger)
        assert ab.wait(stranger.add()) == ab.wait(counter.add()) == 1
    with pytest.raises(ab.UsageError, match="no cluster is open"):
        counter.add()
    with pytest.raises(ab.UsageError, match="closed"):
        cluster.spawn(Counter)
    with ab.Cluster(tmp_path, hosts=0):
        assert ab.wait(counter.add()) == 2


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [0, 2])
def test_leaving_the_block_waits_for_the_calls(tmp_path, hosts):
    with ab.Cluster(tmp_path, hosts=hosts) as cluster:
        counter, bank = cluster.spawn(Counter), cluster.spawn(Bank)
        for _ in range(30_000):
            counter.add()
        last, chained = bank.open("cy").add(5), cluster.spawn(Script).run(timers)
        unanswered = cluster.spawn(Script).run(owe)
    assert (ab.wait(last), ab.wait(chained)[0]) == (5, [2, 1])
    with pytest.raises(ab.UsageError, match="closed before"):
        ab.wait(unanswered)
    with ab.Cluster(tmp_path, hosts=hosts):
        assert ab.wait(ab.gather([counter.get(), bank.total()])) == [30_000, 5]


def test_a_callback_that_exits_breaks_only_its_own_promise(tmp_path):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        counter = cluster.spawn(Counter)
        with pytest.raises(ab.Error, match="SystemExit"):
            ab.wait(ab.when(counter.add(), sys.exit), 20)
        assert ab.wait(ab.when(counter.add(), str), 20) == "2"
