"""Reading Delta Lake beside `deltalake`, and change capture beside `pg_recvlogical`."""

import subprocess
import sys
import tempfile
import warnings
from decimal import Decimal
from pathlib import Path

import deltalake
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import anabranch as ab
from anabranch import collectors as c
from anabranch import engines, sinks
from bench import inputs
from bench.columns import tpch_folder
from bench.measure import race, ratio

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))
from data_servers import Postgres

TRANSACTIONS, ROWS_IN_EACH = 1000, 1000


def delta_table():
    """TPC-H's lineitem at scale 1, written by deltalake with its own settings."""
    folder = inputs.FOLDER / "delta-lineitem"
    if not folder.exists():
        rows = pq.read_table(tpch_folder(1) / "lineitem.parquet")
        deltalake.write_deltalake(draft := folder.with_name("delta-draft"), rows)
        draft.rename(folder)
    return str(folder)


def delta():
    """Read a Delta table of 6 million rows: whole, as Python's rows, and for one sum."""
    path = delta_table()
    warnings.simplefilter("ignore", DeprecationWarning)

    def scan(*arguments):
        return pa.table(deltalake.DeltaTable(path).scan(*arguments).read_all())

    def by_pyarrow(**options):
        return deltalake.DeltaTable(path).to_pyarrow_table(engine="pyarrow", **options)

    def compare(what, ours, theirs, expected):
        times = race({"anabranch": ours, **theirs}, expected)
        ratio(what, times.pop("anabranch") / min(times.values()), at_most=1.3)

    def summary(table):
        return table.shape, pc.sum(table["l_orderkey"]).as_py()

    theirs = {
        "deltalake, scan": lambda: summary(scan()),
        "deltalake, pyarrow": lambda: summary(by_pyarrow()),
    }
    whole = ab.read_delta(path)
    compare("the table in Arrow", lambda: summary(whole.to_arrow()), theirs, summary(scan()))

    def total(table):
        return pc.sum(table["l_extendedprice"]).as_py()

    few = whole.filter(lambda r: r["l_quantity"] < 10)
    filters = {"columns": ["l_extendedprice"], "filters": [("l_quantity", "<", Decimal("10.00"))]}
    theirs = {
        "deltalake, scan": lambda: total(scan(["l_extendedprice"], "l_quantity < 10")),
        "deltalake, pyarrow": lambda: total(by_pyarrow(**filters)),
    }
    expected = theirs["deltalake, scan"]()
    compare(
        "a filter and a sum",
        lambda: few.collect(c.sum(lambda r: r["l_extendedprice"])),
        theirs,
        expected,
    )

    early = whole.filter(lambda r: r["l_orderkey"] < 300_000)
    theirs = {
        "deltalake, scan": lambda: scan(None, "l_orderkey < 300000").to_pylist(),
        "deltalake, pyarrow": lambda: by_pyarrow(
            filters=[("l_orderkey", "<", 300_000)]
        ).to_pylist(),
    }

    def keys(read):
        return lambda: sorted((row["l_orderkey"], row["l_linenumber"]) for row in read())

    theirs = {name: keys(read) for name, read in theirs.items()}
    compare("300,000 rows as dicts", keys(early.to_list), theirs, theirs["deltalake, scan"]())


def capture():
    """Catch up with a million inserts of five columns, in transactions of 1,000."""
    rows = TRANSACTIONS * ROWS_IN_EACH
    settings = {"wal_level": "logical", "max_wal_size": "8GB"}
    with Postgres(**settings) as server, tempfile.TemporaryDirectory() as folder:
        table = server.table(
            "id bigint PRIMARY KEY, customer int, item text, amount numeric(12, 2), at timestamptz"
        )
        server.run(f"CREATE PUBLICATION everything FOR TABLE {table}")
        changes = ab.read_postgres_changes(server.url, [table], follow=False)

        def ours(name, sink):
            live = engines.Live(f"{folder}/{name}")
            with changes.with_engine(live).start(sink(name), name="out") as job:
                job.wait()
                return job.status().nodes["out"].records_out

        def theirs(name):
            command = [server.bin / "pg_recvlogical", "-d", server.url, "-S", name, "--start"]
            command += ["-E", end, "-o", "proto_version=1", "-o", "publication_names=everything"]
            subprocess.run([*command, "-f", f"{folder}/{name}"], check=True)
            return Path(folder, name).read_bytes().count(b"item ")

        ways = {
            "anabranch": lambda name: sinks.discard(),
            "anabranch, upserting into Delta": lambda name: sinks.delta(
                f"{folder}/{name}.delta", key="id"
            ),
        }
        names = {
            way: [f"slot{n}{round}" for round in range(4)]
            for n, way in enumerate([*ways, "theirs"])
        }
        server.run("ALTER SYSTEM SET max_replication_slots = 20")
        server.restart()
        for way, sink in ways.items():
            for name in names[way]:
                ours(name, sink)
        for name in names["theirs"]:
            server.run("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [name])
        with server.connect(autocommit=True) as connection:
            for start in range(0, rows, ROWS_IN_EACH):
                connection.execute(
                    f"INSERT INTO {table} SELECT n, n %% 5000, 'item ' || n %% 300, n / 7.0, "
                    "clock_timestamp() FROM generate_series(%s::int, %s) n",
                    [start, start + ROWS_IN_EACH - 1],
                )
        ((end,),) = server.run("SELECT pg_current_wal_lsn()::text")
        contenders = {way: lambda way=way: ours(names[way].pop(), ways[way]) for way in ways} | {
            "pg_recvlogical, to a file": lambda: theirs(names["theirs"].pop())
        }
        times = race(contenders, rows, rounds=3)
    print(f"  {rows / times['anabranch']:,.0f} changes a second")
    ratio(
        "the rate over pg_recvlogical's",
        times["pg_recvlogical, to a file"] / times["anabranch"],
        at_least=0.5,
    )


BENCHMARKS = {"delta": delta, "capture": capture}
