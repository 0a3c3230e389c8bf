"""Publish/subscribe: events in a batcher, in a replay and in a push, and removals under way."""

import anabranch as ab
from anabranch import pubsub
from recorded import HERE, in_second_half, pause, require_second_half, rows, wait, wait_until
from recorded.authority import Steps, check

WAITING = ("held", "promises", "timers")


class Receiver:
    def __init__(self):
        self.events, self.refused = [], False

    def receive(self, events):
        if not self.refused and not in_second_half():
            self.refused = True
            raise ConnectionError("try again")
        self.events += [event["data"] for event in events]

    def second_half(self):
        require_second_half()

    def all(self):
        return self.events


class Publishing(Steps):
    steps = (
        ("topic", lambda got, admin, receiver: admin.add_topic("news")),
        ("ann", lambda got, admin, receiver: admin.add_publisher("news", "ann")),
        ("slow", lambda got, admin, receiver: admin.add_subscriber("slow", 100, 0.2)),
        ("push", lambda got, admin, receiver: admin.add_subscriber("push", push=receiver)),
        ("late", lambda got, admin, receiver: admin.add_subscriber("late")),
        ("slow on", lambda got, admin, receiver: admin.subscribe("news", "slow")),
        ("push on", lambda got, admin, receiver: admin.subscribe("news", "push")),
        ("two", lambda got, admin, receiver: got["ann"].publish_all(["a", "b"])),
        ("late on", lambda got, admin, receiver: admin.subscribe("news", "late", replay=True)),
        ("page", lambda got, admin, receiver: got["late"].pull(limit=1, wait=60)),
        ("taken", lambda got, admin, receiver: got["late"].acknowledge(got["page"]["cursor"])),
        ("second half", lambda got, admin, receiver: receiver.second_half()),
        ("three", lambda got, admin, receiver: got["ann"].publish("c")),
        ("other", lambda got, admin, receiver: admin.add_topic("other")),
        ("bob", lambda got, admin, receiver: admin.add_publisher("other", "bob")),
        ("cy", lambda got, admin, receiver: admin.add_subscriber("cy")),
        ("cy on", lambda got, admin, receiver: admin.subscribe("other", "cy")),
        ("cy off", lambda got, admin, receiver: admin.remove_subscriber("cy")),
        ("other off", lambda got, admin, receiver: admin.remove_topic("other")),
    )


def start(cluster):
    team = wait(ab.once("team", cluster.maker).subcluster(["host-0"]))[0]
    admin = cluster.spawn(pubsub.Admin, team, f"{HERE}/archives", name="admin")
    receiver = cluster.spawn(Receiver, name="receiver")
    return admin, receiver, cluster.spawn(Publishing, admin, receiver, name="publishing")


def begin(cluster):
    start(cluster)
    pause(cluster, 2)


def finish(cluster):
    cluster.resume()
    admin, receiver, publishing = start(cluster)
    check(publishing, {"two": 2, "taken": None, "three": 3, "cy off": None, "other off": None})
    agents = wait(publishing.outcomes(["slow", "late"]))

    def unread(name):
        return [event["data"] for event in wait(agents[name].pull(wait=0))["events"]]

    wait_until(cluster, lambda: all("c" in unread(name) for name in agents))
    wait_until(cluster, lambda: "c" in wait(receiver.all()))
    assert (unread("slow"), unread("late")) == (["a", "b", "c"], ["b", "c"])
    assert wait(receiver.all()) == ["a", "b", "c"]
    wait(wait(admin.archive("news"))[0].length())
    archived = [(event["number"], event["data"]) for event in rows("archives/topic-news-1.jsonl")]
    assert archived == [(1, "a"), (2, "b"), (3, "c")]
    news = {"publishers": ["ann"], "subscribers": ["late", "push", "slow"]}
    listing = {"topics": {"news": news}, "subscribers": ["slow", "push", "late"]}
    assert wait(admin.listing()) == listing
