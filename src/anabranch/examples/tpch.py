"""TPC-H queries 5 and 7 under each join. The tables are the `.tbl` files of `tpchgen-cli`."""

import operator
import random
import tempfile
from collections.abc import Callable
from decimal import Decimal
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any

import typer

import anabranch as ab
from anabranch import operations as ops
from anabranch import sinks, sources
from anabranch import strategies as s

JOINS = {join.__name__: join for join in (s.Keyed, s.JoinMatrix, s.JoinBiclique, s.ContRand)}
Row = dict[str, str]


class TpchQuery:
    """Rows are dicts of the columns that the query needs, and a join merges two."""

    def __init__(self, name: str, folder: str, strategy: ab.Strategy) -> None:
        self.flow, self._folder, self._strategy = ab.Workflow(name), folder, strategy

    def table(self, name: str, /, where: Callable[[Row], bool] = bool, **columns: int) -> Any:
        def rows(line: str) -> list[Row]:
            cells = line.split("|")
            return list(filter(where, [{column: cells[n] for column, n in columns.items()}]))

        source = self.flow.source(sources.text(f"{self._folder}/{name}.tbl"))
        return source >> self.flow.node(ops.FlatMap(rows))

    def join(self, left: Any, right: Any, *on: str) -> Any:
        join = self.flow.node(ops.Join(itemgetter(*on), itemgetter(*on)), strategy=self._strategy)
        left >> join["left"]
        right >> join["right"]
        return join >> self.flow.node(ops.Map(lambda pair: pair[0] | pair[1]))

    def revenue(self, rows: Any, by: Callable[[Row], Any], out: ab.Sink[object]) -> ab.Workflow:
        def add(total: Decimal, row: Row) -> Decimal:
            return total + Decimal(row["price"]) * (1 - Decimal(row["discount"]))

        total = ops.KeyedReduce(by, add, Decimal, merge=operator.add, running=False)
        rows >> self.flow.node(total) >> self.flow.sink(out)
        return self.flow


def q5(q: TpchQuery, out: ab.Sink[object]) -> ab.Workflow:
    """Revenue by Asian nation in 1994, where the customer and the supplier share it."""
    regions = q.table("region", lambda row: row["area"] == "ASIA", region=0, area=1)
    nations = q.join(regions, q.table("nation", nation=0, name=1, region=2), "region")
    suppliers = q.join(nations, q.table("supplier", supplier=0, nation=3), "nation")
    items = q.table("lineitem", order=0, supplier=2, price=5, discount=6)
    orders = q.table("orders", lambda row: row["date"][:4] == "1994", order=0, customer=1, date=4)
    orders = q.join(q.table("customer", customer=0, nation=3), orders, "customer")
    rows = q.join(orders, q.join(suppliers, items, "supplier"), "order", "nation")
    return q.revenue(rows, lambda row: (row["name"],), out)


def q7(q: TpchQuery, out: ab.Sink[object]) -> ab.Workflow:
    """Revenue of the trade between France and Germany in 1995 and 1996."""
    both, years = {"FRANCE", "GERMANY"}, {"1995", "1996"}
    sellers = q.table("nation", lambda row: row["seller"] in both, origin=0, seller=1)
    buyers = q.table("nation", lambda row: row["buyer"] in both, target=0, buyer=1)
    suppliers = q.join(sellers, q.table("supplier", supplier=0, origin=3), "origin")
    customers = q.join(buyers, q.table("customer", customer=0, target=3), "target")
    orders = q.join(customers, q.table("orders", order=0, customer=1), "customer")
    columns = {"order": 0, "supplier": 2, "price": 5, "discount": 6, "date": 10}
    items = q.table("lineitem", lambda row: row["date"][:4] in years, **columns)
    rows = q.join(orders, q.join(suppliers, items, "supplier"), "order")
    rows >>= q.flow.node(ops.Filter(lambda row: row["seller"] != row["buyer"]))
    return q.revenue(rows, lambda row: (row["seller"], row["buyer"], row["date"][:4]), out)


QUERIES = {5: q5, 7: q7}


def invent(folder: str) -> str:
    """Write a few rows, with only the columns that the queries read."""
    pick, nations = random.Random(1).randrange, ["CHINA", "INDIA", "FRANCE", "GERMANY"]
    dates = [f"{1994 + n % 3}-06-01" for n in range(2000)]
    tables = {
        "region": ["0|ASIA", "1|EUROPE"],
        "nation": [f"{n}|{name}|{n // 2}" for n, name in enumerate(nations)],
        "supplier": [f"{n}|||{n % 4}" for n in range(12)],
        "customer": [f"{n}|||{pick(4)}" for n in range(50)],
        "orders": [f"{n}|{pick(50)}|||{date}" for n, date in enumerate(dates[:500])],
        "lineitem": [f"{pick(500)}||{pick(12)}|||{pick(999)}|0.05||||{date}" for date in dates],
    }
    for name, rows in tables.items():
        Path(folder, f"{name}.tbl").write_text("|\n".join([*rows, ""]))
    return folder


def main(
    folder: Annotated[str | None, typer.Argument(help="By default, invented tables.")] = None,
    query: int = 5,
    join: str = "Keyed",
    workers: int = 4,
    hosts: int = 2,
) -> None:
    """Run TPC-H query 5 or 7 under Keyed, JoinMatrix, JoinBiclique or ContRand."""
    if query not in QUERIES or join not in JOINS:
        raise ab.UsageError(f"--query is 5 or 7, and --join is one of {', '.join(JOINS)}.")
    with tempfile.TemporaryDirectory() as store, ab.Cluster(store, hosts=hosts) as cluster:
        out = f"{store}/revenue.jsonl"
        flow = QUERIES[query](
            TpchQuery("tpch", folder or invent(store), JOINS[join](workers)), sinks.jsonl(out)
        )
        flow.deploy(cluster).wait()
        for group, revenue in sorted(ab.read_jsonl(out).with_engine("inline")):
            print(*group, revenue)
