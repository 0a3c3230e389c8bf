"""`anabranch check`, and what is found as soon as a vat is loaded."""

import hashlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

import anabranch as ab

SCRIPT = """
import dataclasses, sys
import anabranch as ab
from anabranch import collectors as c, engines, sinks

@dataclasses.dataclass
class Item:
    name: str

def charge(amount):
    raise ConnectionError

class Order:
    def __init__(self):
        self.items = ab.LargeDict({n: Item("tea") for n in range(20_000)})

    def place(self):
        paid, self.payer = ab.promise()
        ab.when(paid, self._ship)
        ab.after(9999, self._remind)
        ab.effect(charge, 1, retries=999)
        ab.start(self.approve())

    async def approve(self):
        approval, self.approver = ab.promise()
        await approval

    def _ship(self, payment): pass
    def _remind(self): pass

class Stock:
    count = ab.partitioned(dict)
    def put(self, item): self.count[item] = 1

with ab.Cluster("state", hosts=0, memory="1MB") as cluster:
    order = cluster.spawn(Order, name="order")
    stock = ab.compile(Stock).deploy(cluster, "stock")
    live = engines.Live(cluster=cluster, name="words")
    words = ab.read_text("words.txt", follow=True).with_engine(live)
    job = words.running(len, c.count(), name="counts").start(sinks.jsonl("out"))
    ab.wait(order.place())
    open("ran", "a").write("x")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    (folder / "words.txt").write_text("a\nbb\n")
    (folder / "old.py").write_text(SCRIPT)
    subprocess.run([sys.executable, "old.py"], cwd=folder, check=True, capture_output=True)
    ab.backup(folder / "state", folder / "backup")
    return folder


def check(folder, source, store="backup"):
    (folder / "new.py").write_text(source)
    command = [Path(sys.executable).with_name("anabranch"), "check", store, "new.py", "--json"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def contents(folder):
    files = [folder / "ran", folder / "backup/store.sqlite", *(folder / "out").rglob("*")]
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "kind", "why"),
    [
        ("pass", "return None", None, None),
        ("Order", "Purchase", "vat", "__main__.Order"),
        ("Item", "Article", "vat", "Item"),
        ("class Order:", "class Order:\n    state_version = 1\n", "vat", "Add migrate"),
        ("_ship", "_send", "vat", "A callback is waiting for Order._ship"),
        ("_remind", "_nag", "vat", "A callback is waiting for Order._remind"),
        ("_ship(self, payment)", "_ship(self, payment, by)", "vat", "Order._ship() does not take"),
        ("_remind(self)", "_remind(self, by)", "vat", "Order._remind() does not take"),
        ("charge(amount)", "charge(amount, card)", "effect", "charge() does not take"),
        ("charge", "bill", "effect", "__main__.charge"),
        ("await approval", "await ab.sleep(1)", "method", "waits at approval"),
        ("ab.partitioned(dict)", "ab.partial(dict)", "service", "would be refused"),
        ("count", "left", "service", "drop="),
        ('name="counts"', 'name="sums"', "job", "would be refused"),
        (
            '"counts").start(sinks.jsonl("out")',
            '"sums").start(sinks.jsonl("out"), drop=["counts"]',
            "job",
            "would be reset",
        ),
        ('name="words"', 'name="lines"', "job", "'lines' would start empty"),
    ],
)
def test_check_names_what_new_code_would_refuse_or_reset(folder, old, new, kind, why):
    before, done = contents(folder), check(folder, SCRIPT.replace(old, new))
    problems = json.loads(done.stdout)["problems"]
    assert (done.returncode, contents(folder)) == (bool(kind), before), done.stderr
    assert {problem["kind"] for problem in problems} == {kind} - {None}
    assert kind is None or any(why in problem["why"] for problem in problems)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "store", "message"),
    [("1 / 0", "backup", "has failed, so it was not checked"), ("", "none", "There is no store")],
)
def test_a_check_that_cannot_be_made_fails(folder, source, store, message):
    done = check(folder, source, store)
    assert done.returncode == 1 and message in done.stderr


class Order:
    def place(self):
        paid, self.payer = ab.promise()
        ab.when(paid, self._ship)

    def _ship(self, payment):
        pass

    def show(self):
        return "waiting"


def test_a_vat_sleeps_as_soon_as_it_is_loaded_if_a_callback_is_gone(tmp_path, monkeypatch):
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        ab.wait(cluster.spawn(Order, name="order").place())
    monkeypatch.delattr(Order, "_ship")
    with ab.Cluster(tmp_path, hosts=0) as cluster:
        shown = cluster.find("order").show()
        with pytest.raises(ab.StuckError, match=r"waiting for Order\._ship"):
            ab.wait(shown)
        monkeypatch.undo()
        cluster.resume()
        assert ab.wait(shown) == "waiting"
