"""Publish/subscribe: each event once and in order, for every subscriber and in the archive."""

import json
import os
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from servers import ROOT, eventually, program

import anabranch as ab
from anabranch import pubsub
from anabranch.testing import Simulator


class Listener:
    def __init__(self, failures=0):
        self.events, self.failures = ab.List(), failures

    def receive(self, events):
        if self.failures:
            self.failures -= 1
            raise OSError("not now")
        self.events.extend(event["data"] for event in events)

    def heard(self):
        return list(self.events)


def new_admin(cluster, folder):
    admin = cluster.spawn(pubsub.Admin, cluster.maker, folder)
    admin.add_topic("news")
    return admin, ab.wait(admin.add_publisher("news", "ann"))


def subscribed(admin, name, replay=False, **options):
    agent = admin.add_subscriber(name, **options)
    ab.wait(admin.subscribe("news", name, replay))
    return ab.wait(agent)


def pulled(agent, count, **options):
    events, cursor = [], None
    while len(events) < count:
        page = ab.wait(agent.pull(cursor, **options))
        events, cursor = events + page["events"], page["cursor"]
    assert ab.wait(agent.pull(cursor, wait=0))["events"] == []
    return events


def data(events):
    return [event["data"] for event in events]


def in_file(folder, pattern):
    (path,) = folder.glob(pattern)
    return list(map(json.loads, path.read_text().splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_every_subscriber_gets_each_event_once_and_in_order(seed, tmp_path):
    with Simulator(seed) as cluster:
        admin, ann = new_admin(cluster, tmp_path)
        bob, listener = admin.add_publisher("news", "bob"), cluster.spawn(Listener, 1)
        agents = [subscribed(admin, f"s{size}", batch_size=size) for size in (1, 7)]
        subscribed(admin, "pushed", push=listener, batch_size=3)
        first = [(ann, bob)[n % 2].publish(n) for n in range(30)]
        agents.append(subscribed(admin, "late", replay=True))
        numbers = ab.wait(ab.gather([*first, ann.publish_all(["é\n", {"a": None}])]))
        assert len(set(numbers)) == 31
        cluster.restart()
        lists = [pulled(agent, 32, limit=5) for agent in agents]
        cluster.advance(30)
        cluster.drain()
        archive = in_file(tmp_path, "topic-*")
        assert lists == [archive] * 3 and in_file(tmp_path, "subscriber-late-*") == archive
        assert [event["number"] for event in archive] == list(range(1, 33))
        assert data(e for e in archive if e["publisher"] == "bob") == list(range(1, 30, 2))
        assert ab.wait(listener.heard()) == data(archive)
        assert ab.wait(ann.last()) == {"count": 17, "data": {"a": None}}


def test_a_batch_waits_for_its_size_or_its_time(tmp_path):
    with Simulator(1, faults=False) as cluster:
        admin, ann = new_admin(cluster, tmp_path)
        agent = subscribed(admin, "s", batch_size=3, batch_seconds=30)
        ab.wait(ann.publish_all([1, 2, 3, 4]))
        page = ab.wait(agent.pull())
        assert data(page["events"]) == [1, 2, 3] and ab.wait(agent.pull()) == page
        assert ab.wait(agent.pull(page["cursor"], wait=20))["events"] == []
        assert data(ab.wait(agent.pull(wait=20))["events"]) == [4]
        for wrong in (page["cursor"] + 1, "1"):
            with pytest.raises(ab.UsageError, match="not a cursor"):
                ab.wait(agent.acknowledge(wrong))


@pytest.mark.slow
def test_a_subscriber_that_never_reads_takes_no_memory_and_holds_up_nobody(tmp_path):
    with ab.Cluster(tmp_path / "store", hosts=0) as cluster:
        admin, ann = new_admin(cluster, tmp_path)
        idle, busy = subscribed(admin, "idle"), subscribed(admin, "busy")
        events = [f"{n:<20000}" for n in range(1000)]
        for start in range(0, 1000, 50):
            ann.publish_all(events[start : start + 50])
            assert data(pulled(busy, 50)) == events[start : start + 50]
        state = cluster.fleet._runner.host.loaded.vats[idle._vat].heap.objects[idle._number]
        assert len(pickle.dumps(state._recent)) < 600_000
        assert data(pulled(idle, 1000)) == events


def test_each_role_has_only_its_own_rights(tmp_path):
    def refused(promise, error):
        with pytest.raises(error):
            ab.wait(promise)

    def public(cls):
        return [name for name in dir(cls) if not name.startswith("_")]

    assert public(pubsub.EventReceiver) == ["last", "publish", "publish_all"]
    assert public(pubsub.SubscriberAgent) == ["acknowledge", "pull", "status"]
    with Simulator(2) as cluster:
        admin, ann = new_admin(cluster, tmp_path)
        agent = subscribed(admin, "../s")
        assert ab.wait(ann.publish(1)) == 1
        for method in ("post", "subscribe", "topic", "take"):
            refused(getattr(ann, method)(), ab.UnknownMethodError)
            refused(getattr(agent, method)(), ab.UnknownMethodError)
        for wrong in (ann, float("nan"), "x" * 300_000, json.loads("[" * 40 + "]" * 40)):
            refused(ann.publish_all([2, wrong]), ab.UsageError)
        reader, _ = ab.wait(admin.archive("news"))
        assert len(ab.wait(reader.lines())["lines"]) == 1
        refused(reader.append("x"), ab.UnknownMethodError)

        ab.wait(admin.unsubscribe("news", "../s"))
        assert ab.wait(ann.publish(3)) == 2 and data(pulled(agent, 1)) == [1]
        ab.wait(admin.remove_publisher("news", "ann"))
        refused(ann.publish(4), ab.NoSuchVatError)
        ab.wait(ab.gather([admin.subscribe("news", "../s"), admin.remove_subscriber("../s")]))
        refused(agent.pull(), ab.NoSuchVatError)
        ab.wait(admin.remove_topic("news"))
        refused(reader.lines(), ab.NoSuchVatError)
        refused(admin.add_publisher("news", "ann"), ab.UsageError)
        assert ab.wait(admin.listing()) == {"topics": {}, "subscribers": []}
        assert data(in_file(tmp_path, "topic-*")) == [1, 3]
        assert data(in_file(tmp_path, "subscriber-*")) == [1]
        assert not [line for line in cluster.log if "nothing observes" in line]


@pytest.mark.slow
def test_across_kills_of_hosts_and_of_the_server(scripts):
    def start():
        source = "from anabranch.cli.app import main; main()"
        process = scripts.start(source, "serve", "store", "--hosts", 2, stderr=None)
        return process, ab.connect(process.stdout.readline())

    def publish():
        for n in range(600):
            promise = ann.publish(n)
            if n % 5 == 4:
                ab.wait(promise)

    server, admin = start()
    ab.wait(admin.add_topic("news"))
    ann = ab.wait(admin.add_publisher("news", "ann"))
    agents = [subscribed(admin, f"s{size}", batch_size=size) for size in (1, 16)]
    lists = []
    threads = [threading.Thread(target=publish, daemon=True)] + [
        threading.Thread(target=lambda a=agent: lists.append(pulled(a, 600)), daemon=True)
        for agent in agents
    ]
    for thread in threads:
        thread.start()
    for count in (50, 150, 250, 350):
        eventually(lambda count=count: ab.wait(ann.last())["count"] >= count)
        for child in psutil.Process(server.pid).children():
            child.kill()
        if count in (150, 350):
            server.kill()
            server.wait()
            server, same = start()
            assert same == admin
    for thread in threads:
        thread.join(60)
    ab.wait(ab.wait(admin.archive("news"))[0].length())
    archive = in_file(scripts.folder / "store/files", "topic-*")
    assert data(archive) == list(range(600)) and lists == [archive, archive]


def test_it_is_shorter_than_the_papers_and_uses_only_the_public_api():
    text = "".join(path.read_text() for path in Path(pubsub.__file__).parent.glob("*.py"))
    assert len(list(filter(str.strip, text.splitlines()))) < 394
    assert set(re.findall(r"from anabranch\.(\w+)", text)) == {"pubsub"}
    assert set(re.findall(r"\bab\.(\w+)", text)) <= set(ab.__all__)


@pytest.mark.slow
def test_the_walk_through_prints_what_it_shows(tmp_path):
    page = (ROOT / "docs/pubsub.md").read_text()
    script, shown = (
        "".join(re.findall(rf"^```{kind}\n(.*?)^```", page, re.DOTALL | re.MULTILINE))
        for kind in ("sh", "console")
    )
    folders = Path(sys.executable).parent, program("jq", "jq").parent, os.environ["PATH"]
    env = os.environ | {"PATH": ":".join(map(str, folders)), "no_proxy": "*"}
    script = "trap 'kill $! 2>/dev/null || true' EXIT\n" + script
    output = subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=env, text=True)
    assert output == shown
