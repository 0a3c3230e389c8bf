"""Listing, looking into and acting on a store, from Python and from the command line."""

import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from failing_shop import Order, Stock, add_up
from live_jobs import Feed, on, written
from servers import eventually

import anabranch as ab
from anabranch import engines, sinks
from anabranch.base import retrying

pytestmark = pytest.mark.slow
FAILING = [f"order {n}" for n in range(20) if n % 5 < 2]


@pytest.fixture(autouse=True)
def bank_is_down(tmp_path, monkeypatch):
    """An effect that has failed waits for an hour, so that only `retry` can run it again."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(type(retrying.EFFECT), "pause", lambda *_: 3600)
    Path("down").touch()


def anabranch(*words, fails=False):
    """It cannot import the classes in the store."""
    command = [Path(sys.executable).with_name("anabranch"), *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert bool(done.returncode) == fails and "Traceback" not in done.stderr, done.stderr
    return done.stderr if fails else done.stdout


def names(entries):
    return sorted((entry.name for entry in entries), key=lambda name: (len(name), name))


def place_orders(cluster, retries=999):
    orders = [cluster.spawn(Order, n, retries, name=f"order {n}") for n in range(20)]
    ab.wait(ab.gather(order.begin() for order in orders))
    operator = ab.Operator(cluster)
    eventually(lambda: len(operator.ls(failing=True)) == 8 and not operator.ls(state="waiting"))


def all_are_paid(cluster):
    receipts = ab.wait(ab.gather(cluster.find(f"order {n}").paid() for n in range(20)))
    return receipts == [f"receipt {n}" for n in range(20)]


@pytest.mark.parametrize("is_running", [True, False])
def test_failing_orders_are_found_and_retried(new_store, is_running):
    cluster = ab.Cluster(new_store, hosts=0)
    place_orders(cluster)
    if not is_running:
        cluster.close()
    listing = anabranch("ls", new_store, "--failing")
    assert (
        "8  the effect charge failed with ConnectionError: the bank has refused order N" in listing
    )
    shown = json.loads(anabranch("show", new_store, "order 6", "--json"))
    assert shown["state"] == "retrying" and "refused order 6" in shown["effects"][0]["error"]
    assert shown["fields"]["items"] == {"first": {"class": "Item", "name": "tea", "price": 3}}
    assert shown["methods"][0]["variables"] == {"attempt": "the first"}
    assert "1 of 1000 attempts failed" in anabranch("show", new_store, "order 6")
    os.remove("down")
    assert "Would retry 8." in anabranch("retry", new_store, "--failing", "--dry-run")
    assert names(ab.Operator(new_store).ls(failing=True)) == FAILING
    done = json.loads(anabranch("retry", new_store, "--error", "refused", "--json"))
    assert done["done"] == ("now" if is_running else "at the next start")
    with cluster if is_running else ab.Cluster(new_store, hosts=0) as cluster:
        eventually(lambda: all_are_paid(cluster))
        assert ab.Operator(cluster).ls(failing=True) == []


def test_a_method_that_has_failed_is_started_anew_only_by_name():
    with ab.Cluster("state", hosts=0) as cluster:
        place_orders(cluster, retries=0)
        operator = ab.Operator(cluster)
        eventually(lambda: names(operator.ls(state="failed")) == FAILING)
        assert "in charge" in "".join(operator.show("order 1")["error"]["traceback"])
        with pytest.raises(ab.UsageError, match="failed for good"):
            operator.retry(failing=True)
        os.remove("down")
        assert names(operator.retry(failing=True, call="pay")) == FAILING
        eventually(lambda: all_are_paid(cluster))
        assert operator.ls(failing=True) == []


def test_a_method_that_fails_before_any_await_is_listed_and_retried_once():
    with ab.Cluster("state", hosts=0) as cluster:
        ab.wait(cluster.spawn(Order, 1, name="order").begin("check"))
    operator = ab.Operator("state")
    assert [entry.why for entry in operator.ls(failing=True)] == ["check() ended with KeyError: 1"]
    os.remove("down")
    for _ in range(2):
        operator.retry(failing=True, call="check")
    with ab.Cluster("state", hosts=0) as cluster:
        ab.wait(cluster.find("order").keep({}))
    assert operator.ls(failing=True) == []
    assert [x["value"] for part in ("number", "note") for x in operator.dump("order", part)] == [
        2,
        {},
    ]


@pytest.mark.parametrize("is_running", [True, False])
def test_a_method_that_fails_again_at_once_stays_listed(is_running):
    cluster, operator = ab.Cluster("state", hosts=0), ab.Operator("state")
    ab.wait(cluster.spawn(Order, 1, name="order").begin("check"))
    if is_running:
        assert "Did you mean check()?" in anabranch(
            "retry", "state", "order", "--call", "chek", fails=True
        )
        assert "without arguments" in anabranch(
            "retry", "state", "order", "--call", "keep", fails=True
        )
    else:
        cluster.close()
        operator.retry("order", call="chek")
    before = operator.show("order")["error"]["at"]
    operator.retry("order", call="check")
    with cluster if is_running else ab.Cluster("state", hosts=0):
        eventually(lambda: operator.show("order")["error"]["at"] > before)
        assert [entry.why for entry in operator.ls(failing=True)] == [
            "check() ended with KeyError: 1"
        ]


def test_a_row_that_postgres_refuses_is_skipped_and_a_lost_table_is_retried(postgres, monkeypatch):
    monkeypatch.setattr(type(retrying.EFFECT), "pause", lambda *_: 0.01)
    postgres.run("CREATE TABLE amounts (n int CHECK (n > 0))")
    rows = [{"n": n} for n in (1, 2, -3, 4)]
    with ab.Cluster("state", hosts=0) as cluster:
        operator = ab.Operator(cluster)
        job = on(cluster, Feed(rows)).start(sinks.postgres(postgres.url, "amounts"))
        eventually(lambda: operator.ls(state="paused"))
        operator.skip("stream")
        eventually(lambda: postgres.run("SELECT SUM(n) FROM amounts") == [(7,)])
        postgres.run("ALTER TABLE amounts RENAME TO away")
        rows.append({"n": 5})
        eventually(lambda: operator.ls(state="paused"))
        with pytest.raises(ab.UsageError, match="Nothing was skipped"):
            operator.skip("stream")
        postgres.run("ALTER TABLE away RENAME TO amounts")
        operator.retry("stream")
        eventually(lambda: postgres.run("SELECT SUM(n) FROM amounts") == [(12,)])
        assert [x["record"] for x in operator.show("stream")["skipped"]] == [{"n": -3}]
        job.stop()


class Locked(Feed):
    def poll(self, partition, position):
        if os.path.exists("down"):
            raise PermissionError("locked")
        return super().poll(partition, position)


def test_retry_asks_a_source_again():
    with ab.Cluster("state", hosts=0) as cluster:
        operator = ab.Operator(cluster)
        with on(cluster, Locked([1, 2])).start(sinks.jsonl("out.jsonl")):
            eventually(lambda: operator.ls(state="paused"))
            os.remove("down")
            operator.retry("stream")
            eventually(lambda: written("out.jsonl") == [1, 2])


def test_an_effect_that_hangs_is_listed_and_run_again(monkeypatch):
    monkeypatch.setattr("anabranch.operating.troubles.HANGING_SECONDS", 0.2)
    with ab.Cluster("state", hosts=0) as cluster:
        operator, order = ab.Operator(cluster), cluster.spawn(Order, 1, name="order")
        order.begin("wait_for_the_bank")
        eventually(lambda: names(operator.ls(state="hanging")) == ["order"])
        os.remove("down")
        operator.retry("order")
        eventually(lambda: ab.wait(order.paid()) == "at last")


def test_filters(new_store):
    with ab.Cluster(new_store, hosts=0) as cluster:
        place_orders(cluster)
        ab.compile(Stock).deploy(cluster, "stock")
        ab.wait(cluster.spawn(Order, 3, name="50% [off]_").begin("wait"))
        ls = ab.Operator(cluster).ls
        assert len(ls()) == 22 and len(ls(kind="Order")) == 21 and len(ls(limit=3)) == 3
        assert names(ls("order ?5")) == ["order 15"] and ls("ORDER *") == []
        assert names(ls("*% [o*")) == names(ls(state="waiting")) == ["50% [off]_"]
        assert names(ls("order 1*", error="order 10")) == ["order 10"]
        assert ls(ls("order 2")[0].id) == ls("order 2")
        assert [(x.name, x.state) for x in ls(kind="service")] == [("stock", "running")]


@pytest.mark.parametrize("is_running", [True, False])
def test_cancel_runs_the_methods_own_cleanup(is_running):
    cluster = ab.Cluster("state", hosts=0)
    ab.wait(ab.gather(cluster.spawn(Order, 1, name=name).begin("wait") for name in "ab"))
    if not is_running:
        cluster.close()
    assert "Asked to cancel 1." in anabranch("cancel", "state", "a")
    with cluster if is_running else ab.Cluster("state", hosts=0) as cluster:
        eventually(lambda: ab.wait(cluster.find("a").paid()) == "cancelled")
        assert [x.state for x in ab.Operator(cluster).ls()] == ["idle", "waiting"]


def start_sums(cluster):
    lines = ab.read_text("numbers.txt", follow=True)
    lines = lines.with_engine(engines.Live(cluster=cluster, name="sums"))
    return lines.stateful_map(len, add_up, initial=int, name="total").start(sinks.text("out.txt"))


def totals():
    return sorted((x["key"], x["value"]) for x in ab.Operator("state").dump("sums", "total"))


@pytest.mark.parametrize("is_running", [True, False])
def test_skip_takes_out_one_record_and_no_other(is_running):
    Path("numbers.txt").write_text("1\n2\nx\n3\n10\ny\n4\n")
    cluster, operator = ab.Cluster("state", hosts=0), ab.Operator("state")
    start_sums(cluster)
    for record in "xy":
        eventually(lambda record=record: f"'{record}'" in operator.ls("sums")[0].why)
        assert operator.show("sums")["job"]["paused_by"] == "total"
        if not is_running:
            cluster.close()
        assert "Asked to skip the bad record in 1." in anabranch("skip", "state", "sums")
        if not is_running:
            start_sums(cluster := ab.Cluster("state", hosts=0))
    with cluster:
        eventually(lambda: totals() == [(1, 10), (2, 10)])
        assert [x["record"] for x in operator.show("sums")["skipped"]] == ["x", "y"]
        assert "is a job that is running" in anabranch("skip", "state", "sums", fails=True)


def test_skip_keeps_the_other_records_that_a_flat_map_has_made():
    Path("numbers.txt").write_text("1 x 2 y\n3\n4 z\n")
    with ab.Cluster("state", hosts=0) as cluster:
        lines = ab.read_text("numbers.txt").with_engine(engines.Live(cluster=cluster, name="all"))
        job, operator = (
            lines.flat_map(str.split).map(int).start(sinks.text("out.txt")),
            ab.Operator(cluster),
        )
        for _ in range(2):
            eventually(lambda: operator.ls(state="paused"))
            operator.skip("all")
        job.wait()
        skipped = operator.show("all")["skipped"]
    assert Path("out.txt").read_text().split() == ["1", "2", "3", "4"]
    assert [(x["record"], x["step"][:8]) for x in skipped] == [(x, "map(int)") for x in "xyz"]


def test_skip_takes_out_a_record_that_has_waited_for_the_watermark():
    with ab.Cluster("state", hosts=0) as cluster:
        lines = ab.stream(["1", "x", "2"], partitions=1).with_engine(
            engines.Live(cluster=cluster, name="sums")
        )
        sums = lines.with_time(len).stateful_map(len, add_up, initial=int)
        job = sums.start(sinks.text("out.txt"))
        eventually(lambda: ab.Operator(cluster).ls(state="paused"))
        ab.Operator(cluster).skip("sums")
        job.wait()
        assert [x["record"] for x in ab.Operator(cluster).show("sums")["skipped"]] == ["x"]
    assert Path("out.txt").read_text().split() == ["1", "3"]


def test_skip_takes_out_a_call_that_has_failed():
    with ab.Cluster("state", hosts=0) as cluster:
        stock, operator = ab.compile(Stock).deploy(cluster, "stock"), ab.Operator(cluster)
        texts = ab.stream(["1", "x", "2"]).with_engine(engines.Live(cluster=cluster, name="calls"))
        job = texts.start(sinks.calls(stock.add_number))
        eventually(lambda: operator.ls(state="paused"))
        operator.skip("calls")
        job.wait()
        assert {x["key"]: x["value"] for x in operator.dump("stock")} == {1: 1, 2: 1}
        assert [x["record"] for x in operator.show("calls")["skipped"]] == ["x"]


def test_skip_refuses_a_timer():
    def set_timer(state, record, ctx):
        ctx.at(ctx.time + 5)
        return 1

    with ab.Cluster("state", hosts=0) as cluster:
        lines = ab.stream(["1"]).with_engine(engines.Live(cluster=cluster, name="sums"))
        lines.with_time(len).process(len, set_timer, on_timer=lambda *_: 1 / 0).start(
            sinks.discard()
        )
        eventually(lambda: ab.Operator(cluster).ls(state="paused"))
        assert "Nothing was skipped" in anabranch("skip", "state", "sums", fails=True)
        assert ab.Operator(cluster).show("sums")["skipped"] == []


def test_a_paused_job_that_was_rescaled_while_stopped_starts_and_keeps_the_request():
    Path("numbers.txt").write_text("x\n")
    with ab.Cluster("state", hosts=0) as cluster:
        start_sums(cluster)
        eventually(lambda: ab.Operator(cluster).ls(state="paused"))
    ab.Operator("state").rescale("sums", "total", workers=3)
    with ab.Cluster("state", hosts=0) as cluster:
        assert start_sums(cluster).status().state == "paused"
        assert "is paused" in anabranch(
            "rescale", "state", "sums", "total", "--workers", 2, fails=True
        )
    ab.Operator("state").skip("sums")
    with ab.Cluster("state", hosts=0) as cluster:
        assert len(start_sums(cluster).status().nodes["total"].workers) == 3


@pytest.mark.parametrize("is_running", [True, False])
def test_rescale_and_dump_of_a_job_and_a_service(is_running):
    Path("numbers.txt").write_text("1\n20\n300\n4\n")
    cluster, operator = ab.Cluster("state", hosts=0), ab.Operator("state")
    start_sums(cluster)
    stock = ab.compile(Stock).deploy(cluster, "stock")
    ab.wait(ab.gather(map(stock.add, "abca")))
    eventually(lambda: totals() == [(1, 5), (2, 20), (3, 300)])
    if not is_running:
        cluster.close()
        assert [entry.state for entry in operator.ls()] == ["stopped", "stopped"]
    assert "'total'" in anabranch("rescale", "state", "sums", "--workers", 3, fails=True)
    anabranch("rescale", "state", "sums", "total", "--workers", 3)
    anabranch("rescale", "state", "stock", "--workers", 5)
    with cluster if is_running else ab.Cluster("state", hosts=0) as cluster:
        if not is_running:
            start_sums(cluster), ab.compile(Stock).deploy(cluster, "stock")
        eventually(lambda: len(operator.show("sums")["job"]["nodes"]["total"]["workers"]) == 3)
        assert operator.show("stock")["service"]["workers"] == 5
        eventually(lambda: totals() == [(1, 5), (2, 20), (3, 300)])
        lines = map(json.loads, anabranch("dump", "state", "stock").splitlines())
        assert {line["key"]: line["value"] for line in lines} == {"a": 2, "b": 1, "c": 1}


def test_users_text_stays_text_and_web_keys_stay_secret(caplog):
    with ab.Cluster("state", hosts=1) as cluster:
        order = cluster.spawn(Order, 1, name="\x1b[2J\u202ename")
        key = ab.serve(cluster).webkey(order)
        ab.wait(order.keep(key))
        with pytest.raises(ValueError, match="31m"):
            ab.wait(order.tell(f"\x1b[31m {key}"))
        assert "31m" in ab.Operator(cluster).show("*name")["error"]["summary"]
        id = ab.Operator(cluster).ls(kind="Order")[0].id
        commands = [["ls"], ["ls", "--json"], ["show", id], ["show", id, "--json"], ["dump", id]]
        for name, *more in [*commands, ["status"], ["status", "--json"]]:
            out = anabranch(name, "state", *more)
            assert out and not {"\x1b", "\u202e"} & set(out) and key.partition("#")[2] not in out
    assert "told" in caplog.text and key.partition("#")[2] not in caplog.text


def test_mistakes_get_a_message():
    with ab.Cluster("state", hosts=0) as cluster:
        ab.wait(cluster.spawn(Order, 1, name="order 1").paid())
    for command in ("ls", "show", "dump", "retry", "cancel", "skip"):
        assert "Did you mean 'order 1'?" in anabranch(command, "state", "order1", fails=True)
    assert "There is no store" in anabranch("ls", "elsewhere", fails=True)
    assert "The states are" in anabranch("ls", "state", "--state", "sad", fails=True)
    assert "Say which" in anabranch("cancel", "state", fails=True)
    assert "Say which" in anabranch("cancel", "state", "--error", "", fails=True)
    with sqlite3.connect("state/store.sqlite") as database:
        database.execute("UPDATE vats SET state = x'0102030405060708090a'")
    database.close()
    assert "damaged" in anabranch("show", "state", "order 1", fails=True)
    Path("state/store.sqlite").write_bytes(b"not a database" * 1000)
    assert "damaged" in anabranch("ls", "state", fails=True)
