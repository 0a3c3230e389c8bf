"""Ad conversion rates: the running example of the Skitter talk."""

import random
import tempfile
from operator import itemgetter
from typing import Any

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s


class Rate(ab.Operation):
    inputs, outputs = ("clicks", "sales"), ("rate",)
    strategy = s.Keyed()

    def initial(self) -> tuple[int, int]:
        return 0, 0

    def key(self, record: Any) -> Any:
        return record["ad"]

    def react(self, state: tuple[int, int], record: Any, ctx: Any) -> tuple[int, int]:
        clicks, sales = state
        clicks, sales = (clicks + 1, sales) if ctx.port == "clicks" else (clicks, sales + 1)
        ctx.emit((record["ad"], sales / max(clicks, 1)))
        return clicks, sales


def workflow(clicks: ab.Source[Any], sales: ab.Source[Any], out: ab.Sink[Any]) -> ab.Workflow:
    """A sale counts for each ad that its user clicked."""
    flow, user = ab.Workflow("ads"), itemgetter("user")
    clicked, sold = flow.source(clicks, name="clicks"), flow.source(sales, name="sales")
    join = flow.node(ops.Join(user, user), strategy=s.JoinBiclique(workers=4))
    rate = flow.node(Rate())
    sold >> join["left"]
    clicked >> [join["right"], rate["clicks"]]
    join >> flow.node(ops.Map(itemgetter(1))) >> rate["sales"]
    rate >> flow.sink(out)
    return flow


def invent(users: int) -> tuple[list[Any], list[Any]]:
    """Each user clicks one of five ads, and buys more often after a later one."""
    luck = random.Random(1)
    clicks: list[Any] = [{"user": user, "ad": luck.randint(1, 5)} for user in range(users)]
    return clicks, [{"user": click["user"]} for click in clicks if luck.random() < click["ad"] / 20]


def main(users: int = 20_000, hosts: int = 2) -> None:
    """Join invented clicks and sales, and print each ad's conversion rate."""
    with tempfile.TemporaryDirectory() as folder:
        clicks, sales = map(sources.items, invent(users))
        with ab.Cluster(f"{folder}/state", hosts=hosts) as cluster:
            workflow(clicks, sales, sinks.jsonl(f"{folder}/rates/")).deploy(cluster).wait()
        latest = dict(ab.read_jsonl(f"{folder}/rates/").with_engine("inline")) if users else {}
    for ad, rate in sorted(latest.items()):
        print(f"ad {ad}: {rate:.4f}")
