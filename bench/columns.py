"""Plain lambdas on columns, beside Polars, DuckDB and PySpark."""

import csv
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path
from unittest import mock

import duckdb
import polars as pl
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from bench import inputs
from bench.measure import latencies, race, ratio

SHIPPED_BY, ORDERED_BY = date(1998, 9, 2), date(1995, 3, 15)
START, END = date(1994, 1, 1), date(1995, 1, 1)
LOW, HIGH = Decimal("0.05"), Decimal("0.07")
TABLES = ("lineitem", "orders", "customer")


def tpch_folder(scale):
    folder = inputs.FOLDER / f"tpch-parquet-{scale}"
    if not folder.exists():
        command = [Path(sys.executable).with_name("tpchgen-cli"), "parquet", f"-s{scale}"]
        draft = folder.with_name("tpch-draft")
        subprocess.run(
            [*command, f"--tables={','.join(TABLES)}", f"--output-dir={draft}"], check=True
        )
        draft.rename(folder)
    return folder


def discounted(item):
    return item["l_extendedprice"] * (1 - item["l_discount"])


def our_q1(table):
    totals = c.all_of(
        c.sum(lambda r: r["l_quantity"]),
        c.sum(lambda r: r["l_extendedprice"]),
        c.sum(discounted),
        c.sum(lambda r: discounted(r) * (1 + r["l_tax"])),
        c.mean(lambda r: r["l_quantity"]),
        c.mean(lambda r: r["l_extendedprice"]),
        c.mean(lambda r: r["l_discount"]),
        c.count(),
    )
    shipped = table("lineitem").filter(lambda r: r["l_shipdate"] <= SHIPPED_BY)
    groups = shipped.collect(c.group_by(lambda r: (r["l_returnflag"], r["l_linestatus"]), totals))
    return sorted(key + values for key, values in groups.items())


def our_q6(table):
    chosen = table("lineitem").filter(
        lambda r: (
            START <= r["l_shipdate"] < END
            and LOW <= r["l_discount"] <= HIGH
            and r["l_quantity"] < 24
        )
    )
    return [(chosen.collect(c.sum(lambda r: r["l_extendedprice"] * r["l_discount"])),)]


def our_q3(table):
    customers = table("customer").filter(lambda r: r["c_mktsegment"] == "BUILDING")
    early = table("orders").filter(lambda r: r["o_orderdate"] < ORDERED_BY)
    orders = early.join(customers, lambda r: r["o_custkey"], lambda r: r["c_custkey"])
    items = table("lineitem").filter(lambda r: r["l_shipdate"] > ORDERED_BY)
    pairs = items.join(
        orders.map(lambda p: p[0]), lambda r: r["l_orderkey"], lambda r: r["o_orderkey"]
    )
    revenues = pairs.group_by(
        lambda p: (p[0]["l_orderkey"], p[1]["o_orderdate"], p[1]["o_shippriority"]),
        c.sum(lambda p: discounted(p[0])),
    )
    return [(*key, revenue) for key, revenue in revenues.collect(c.top(10, lambda g: g[1]))]


SQL = {
    "q1": """
        select l_returnflag, l_linestatus, sum(l_quantity) a, sum(l_extendedprice) b,
            sum(l_extendedprice * (1 - l_discount)) c,
            sum(l_extendedprice * (1 - l_discount) * (1 + l_tax)) d,
            avg(l_quantity) e, avg(l_extendedprice) f, avg(l_discount) g, count(*) h
        from lineitem where l_shipdate <= date '1998-09-02'
        group by l_returnflag, l_linestatus order by l_returnflag, l_linestatus""",
    "q6": """
        select sum(l_extendedprice * l_discount) from lineitem
        where l_shipdate >= date '1994-01-01' and l_shipdate < date '1995-01-01'
            and l_discount between 0.05 and 0.07 and l_quantity < 24""",
    "q3": """
        select l_orderkey, o_orderdate, o_shippriority,
            sum(l_extendedprice * (1 - l_discount)) revenue
        from customer join orders on c_custkey = o_custkey join lineitem on l_orderkey = o_orderkey
        where c_mktsegment = 'BUILDING'
            and o_orderdate < date '1995-03-15' and l_shipdate > date '1995-03-15'
        group by l_orderkey, o_orderdate, o_shippriority order by revenue desc limit 10""",
}
_DISCOUNTED = pl.col("l_extendedprice") * (1 - pl.col("l_discount"))


def polars_q1(table):
    totals = [
        *(pl.sum("l_quantity"), pl.sum("l_extendedprice"), _DISCOUNTED.sum()),
        (_DISCOUNTED * (1 + pl.col("l_tax"))).sum(),
        *(pl.mean("l_quantity"), pl.mean("l_extendedprice"), pl.mean("l_discount"), pl.len()),
    ]
    shipped = table("lineitem").filter(pl.col("l_shipdate") <= SHIPPED_BY)
    groups = shipped.group_by("l_returnflag", "l_linestatus")
    named = {f"total{number}": total for number, total in enumerate(totals)}
    return groups.agg(**named).sort("l_returnflag", "l_linestatus")


def polars_q6(table):
    chosen = table("lineitem").filter(
        pl.col("l_shipdate").is_between(START, END, closed="left"),
        pl.col("l_discount").is_between(LOW, HIGH),
        pl.col("l_quantity") < 24,
    )
    return chosen.select((pl.col("l_extendedprice") * pl.col("l_discount")).sum())


def polars_q3(table):
    customers = table("customer").filter(pl.col("c_mktsegment") == "BUILDING")
    early = table("orders").filter(pl.col("o_orderdate") < ORDERED_BY)
    orders = early.join(customers, left_on="o_custkey", right_on="c_custkey")
    items = table("lineitem").filter(pl.col("l_shipdate") > ORDERED_BY)
    pairs = items.join(orders, left_on="l_orderkey", right_on="o_orderkey")
    groups = pairs.group_by("l_orderkey", "o_orderdate", "o_shippriority")
    return groups.agg(revenue=_DISCOUNTED.sum()).sort("revenue", descending=True).head(10)


QUERIES = {
    "q1": (our_q1, polars_q1, 1.5),
    "q6": (our_q6, polars_q6, 1.5),
    "q3": (our_q3, polars_q3, 3),
}


def are_close(rows, expected):
    """The peers round decimals in their own ways. `tests/columns` checks ours exactly."""

    def close(one, other):
        return one == other or math.isclose(one, other, rel_tol=1e-4)

    pairs = zip(rows, expected, strict=True)
    return all(close(*values) for both in pairs for values in zip(*both, strict=True))


def tpch_parquet():
    """TPC-H at scale 1 from Parquet, warm"""
    paths = {name: str(tpch_folder(1) / f"{name}.parquet") for name in TABLES}
    database = duckdb.connect()
    with engines.Spark() as spark:
        spark.session.conf.set("spark.sql.shuffle.partitions", 2 * os.cpu_count())
        for name, path in paths.items():
            database.read_parquet(path).create_view(name)
            spark.session.read.parquet(path).createOrReplaceTempView(name)
        for name, (ours, theirs, target) in QUERIES.items():
            print(f" {name}")
            contenders = {
                "anabranch": lambda q=ours: q(
                    lambda t: ab.read_parquet(paths[t]).with_engine("local")
                ),
                "Polars": lambda q=theirs: q(lambda t: pl.scan_parquet(paths[t])).collect().rows(),
                "DuckDB": lambda sql=SQL[name]: database.sql(sql).fetchall(),
            }
            expected = contenders["DuckDB"]()
            took = race(contenders, expected, rounds=7, same=are_close)
            # Apart, because a JVM goes on working after its query.
            by_spark = {"PySpark SQL": lambda sql=SQL[name]: spark.session.sql(sql).collect()}
            race(by_spark, expected, rounds=3, same=are_close)
            time.sleep(3)
            ratio(f"{name}: anabranch / Polars", took["anabranch"] / took["Polars"], at_most=target)


@inputs.cached
def orders_csv(file):
    """2,000,000 orders with padded names, mixed case, and one price in 50 missing."""
    draws, writer = random.Random(4), csv.writer(file, lineterminator="\n")
    writer.writerow(["id", "day", "name", "email", "country", "quantity", "price"])
    names = ["Ada Lovelace", "alan turing", " Grace Hopper", "EDSGER DIJKSTRA ", "Liskov, Barbara"]
    for number in range(2_000_000):
        day = date(2024, 1, 1) + timedelta(draws.randrange(730))
        email = f"User{draws.randrange(10**6)}@Example.com"
        price = "" if draws.random() < 0.02 else f"{draws.uniform(1, 500):.2f}"
        country = draws.choice(["de", "US", "fr", "Nl"])
        writer.writerow(
            [number, day, draws.choice(names), email, country, draws.randint(1, 9), price]
        )


def cleaned(row):
    return {
        "id": int(row["id"]),
        "day": date.fromisoformat(row["day"]),
        "name": row["name"].strip().lower(),
        "email": row["email"].lower(),
        "country": row["country"].upper(),
        "total": round(float(row["price"]) * int(row["quantity"]), 2),
    }


def cleaned_with_try(row):
    try:
        return cleaned(row)
    except ValueError:
        return None


def our_cleaning(path, out, clean):
    priced = ab.read_csv(path).with_engine("local").filter(lambda row: row["price"] != "")
    priced.map(clean).write(sinks.parquet(out))


def polars_cleaning(path, out):
    total = (pl.col("price") * pl.col("quantity")).round(2)
    rows = pl.scan_csv(path, schema_overrides={"day": pl.Date}).filter(
        pl.col("price").is_not_null()
    )
    rows.select(
        "id",
        "day",
        pl.col("name").str.strip_chars().str.to_lowercase(),
        pl.col("email").str.to_lowercase(),
        pl.col("country").str.to_uppercase(),
        total=total,
    ).sink_parquet(out, compression="snappy")


_CLEANING = """
    select id, day, lower(trim(name)) as name, lower(email) as email, upper(country) as country,
        round(price * quantity, 2) as total
    from {} where price is not null"""


def spark_cleaning(session, path, out):
    schema = (
        "id long, day date, name string, email string, country string, quantity long, price double"
    )
    session.read.csv(path, schema, header=True).createOrReplaceTempView("orders_csv")
    session.sql(_CLEANING.format("orders_csv")).write.parquet(out)


def plain_cleaning(path, out):
    with open(path, newline="") as file:
        rows = [cleaned_with_try(row) for row in csv.DictReader(file) if row["price"] != ""]
    pq.write_table(pa.Table.from_pylist(rows), out)


def _cpu_seconds():
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in family)


def cleaning():
    """2,000,000 rows of CSV, cleaned and written as Parquet"""
    path, cpu = orders_csv(), {}

    def writing(name, write):
        def run():
            before, out = _cpu_seconds(), os.path.join(tempfile.mkdtemp(dir=folder), "out")
            write(out)
            cpu.setdefault(name, []).append(_cpu_seconds() - before)
            return out

        return name, run

    def same(out, expected):
        table = pq.read_table(out).sort_by("id").cast(expected.schema)
        return table.equals(expected)

    with tempfile.TemporaryDirectory() as folder:
        plain_cleaning(path, f"{folder}/expected")
        expected = pq.read_table(f"{folder}/expected")
        fast = [
            writing("anabranch", lambda out: our_cleaning(path, out, cleaned)),
            writing("Polars", lambda out: polars_cleaning(path, out)),
            writing(
                "DuckDB",
                lambda out: duckdb.sql(_CLEANING.format(f"read_csv('{path}')")).write_parquet(out),
            ),
        ]
        took = race(dict(fast), expected, same=same)
        slow = [
            writing("anabranch, with a try", lambda out: our_cleaning(path, out, cleaned_with_try)),
            writing("the plain loop", lambda out: plain_cleaning(path, out)),
        ]
        race(dict(slow), expected, rounds=3, same=same)
        with engines.Spark() as spark:
            by_spark = writing("PySpark SQL", lambda out: spark_cleaning(spark.session, path, out))
            race(dict([by_spark]), expected, rounds=3, same=same)
    ours, plain = (statistics.median(cpu[name][1:]) for name, _ in slow)
    print(f"  CPU: {ours:.2f} s with a try, {plain:.2f} s for the plain loop")
    ratio("anabranch / Polars", took["anabranch"] / took["Polars"], at_most=1.5)
    ratio("not translated: CPU / the plain loop's", ours / plain, at_most=1.2)


_MEASURED_JOB = """
import json, sys
import psutil
import anabranch as ab
from anabranch import collectors as c

items = ab.read_parquet(sys.argv[2:]).filter(lambda r: r["l_quantity"] < 40)
revenue = c.sum(lambda r: r["l_extendedprice"] * (1 - r["l_discount"]))
totals = items.collect(c.group_by(lambda r: r["l_returnflag"], revenue))
family = [psutil.Process(), *psutil.Process().children(recursive=True)]
lines = [line for process in family for line in open(f"/proc/{process.pid}/status")]
peak = sum(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
json.dump([peak / 1024, str(sum(totals.values()) / int(sys.argv[1]))], sys.stdout)
"""


def column_memory():
    """A grouped sum over ten times the Parquet; memory is the sum of every process's peak"""
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.parquet" for number in range(10)]
        for path in paths:
            os.symlink(tpch_folder(1) / "lineitem.parquet", path)
        for times in (1, 10):
            command = [sys.executable, "-c", _MEASURED_JOB, str(times), *paths[:times]]
            runs.append(json.loads(subprocess.check_output(command)))
            print(f"  {f'{6 * times} million rows':<44}{runs[-1][0]:8.0f} MB")
    if runs[0][1] != runs[1][1]:
        raise AssertionError("wrong totals")
    ratio("peak memory", runs[1][0] / runs[0][0], at_most=1.5)


def tiny_query():
    """A filter and a grouped sum over 10 rows of Parquet, on `inline`"""
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(
            pa.table({"key": [1, 2] * 5, "n": range(10)}), path := f"{folder}/in.parquet"
        )

        def run(setting):
            with mock.patch.dict(os.environ, ANABRANCH_COLUMNS=setting):
                rows = ab.read_parquet(path).with_engine("inline").filter(lambda r: r["n"] > 1)
                totals = rows.collect(c.group_by(lambda r: r["key"], c.sum(lambda r: r["n"] * 2)))
            if totals != {1: 40, 2: 48}:
                raise AssertionError("wrong totals")

        settings = {"rows": "0", "as it comes": "1", "forced into columns": "always"}
        took = latencies({name: lambda s=s: run(s) for name, s in settings.items()})
    added = 1000 * (took["forced into columns"] - took["rows"])
    ratio("planning and running columns add", added, at_most=20, unit="ms")


BENCHMARKS = {run.__name__: run for run in (tpch_parquet, cleaning, column_memory, tiny_query)}
