"""The queries in Flink SQL. This runs in Flink's own environment, as a peer process.

The queries have the plans of those in the nexmark/nexmark repository, on our flat events.
"""

import json
import tempfile
from collections import Counter
from pathlib import Path

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableDescriptor, TableEnvironment

from bench.nexmark.commands import serve

SETTINGS = {
    "execution.runtime-mode": "STREAMING",
    "parallelism.default": "2",
    "pipeline.object-reuse": "true",
    "execution.checkpointing.mode": "EXACTLY_ONCE",
    "execution.checkpointing.interval": "1s",
    "restart-strategy.type": "none",
    "state.backend.type": "hashmap",
    "taskmanager.memory.managed.size": "512m",
    "taskmanager.memory.network.min": "128m",
    "taskmanager.memory.network.max": "128m",
    "table.local-time-zone": "UTC",
    "rest.bind-address": "127.0.0.1",
    "rest.address": "127.0.0.1",
}
MINI_BATCH = {
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2s",
    "table.exec.mini-batch.size": "50000",
}
# Mini-batches slow q7 down, and do not apply to the windows of q5 and q8.
WITH_MINI_BATCH = {"q3", "q4", "q9", "q20"}

EVENTS = """
    CREATE TABLE events (
        kind STRING, id BIGINT, name STRING, state STRING, seller BIGINT, category BIGINT,
        expires DOUBLE, auction BIGINT, bidder BIGINT, price BIGINT, t DOUBLE,
        event_time AS TO_TIMESTAMP_LTZ(CAST(t * 1000 AS BIGINT), 3),
        WATERMARK FOR event_time AS event_time - INTERVAL '4' SECOND
    ) WITH ('connector' = 'filesystem', 'path' = '{folder}', 'format' = 'json')
"""
VIEWS = {
    "persons": "SELECT id, name, state, event_time FROM events WHERE kind = 'person'",
    "auctions": """
        SELECT id, seller, category, t, expires, event_time FROM events WHERE kind = 'auction'
    """,
    "bids": "SELECT auction, bidder, price, t, event_time FROM events WHERE kind = 'bid'",
}
QUERIES = {
    "q0": "SELECT auction, bidder, price, t FROM bids",
    "q3": """
        SELECT p.name, p.state, a.id
        FROM auctions a JOIN persons p ON a.seller = p.id
        WHERE a.category = 10 AND p.state IN ('OR', 'ID', 'CA')
    """,
    "q4": """
        WITH sales AS (
            SELECT a.category, MAX(b.price) AS price
            FROM auctions a JOIN bids b ON a.id = b.auction AND b.t BETWEEN a.t AND a.expires
            GROUP BY a.id, a.category
        )
        SELECT category, AVG(CAST(price AS DOUBLE)) AS mean FROM sales GROUP BY category
    """,
    "q5": """
        WITH counts AS (
            SELECT window_start, window_end, auction, COUNT(*) AS n
            FROM HOP(TABLE bids, DESCRIPTOR(event_time), INTERVAL '2' SECOND, INTERVAL '10' SECOND)
            GROUP BY window_start, window_end, auction
        ), greatest_counts AS (
            SELECT window_start, window_end, MAX(n) AS n
            FROM counts GROUP BY window_start, window_end
        )
        SELECT UNIX_TIMESTAMP(CAST(c.window_start AS STRING)) AS since, c.auction, c.n
        FROM counts c JOIN greatest_counts g
        ON c.window_start = g.window_start AND c.window_end = g.window_end AND c.n >= g.n
    """,
    # On window_time this would be an interval join, which keeps less but runs at half the rate.
    "q7": """
        WITH highest AS (
            SELECT window_end, MAX(price) AS price
            FROM TUMBLE(TABLE bids, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
            GROUP BY window_start, window_end
        )
        SELECT b.auction, b.bidder, b.price, b.t
        FROM bids b JOIN highest h ON b.price = h.price
        WHERE CAST(b.event_time AS TIMESTAMP(3)) >= h.window_end - INTERVAL '10' SECOND
        AND CAST(b.event_time AS TIMESTAMP(3)) < h.window_end
    """,
    "q8": """
        WITH joined AS (
            SELECT window_start, window_end, id, name
            FROM TUMBLE(TABLE persons, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
            GROUP BY window_start, window_end, id, name
        ), sellers AS (
            SELECT window_start, window_end, seller
            FROM TUMBLE(TABLE auctions, DESCRIPTOR(event_time), INTERVAL '10' SECOND)
            GROUP BY window_start, window_end, seller
        )
        SELECT j.id, j.name, UNIX_TIMESTAMP(CAST(j.window_start AS STRING)) AS since
        FROM joined j JOIN sellers s
        ON j.id = s.seller AND j.window_start = s.window_start AND j.window_end = s.window_end
    """,
    "q9": """
        WITH ranked AS (
            SELECT a.id, a.seller, a.category, b.price, b.bidder,
                ROW_NUMBER() OVER (PARTITION BY a.id ORDER BY b.price DESC, b.t) AS place
            FROM auctions a JOIN bids b ON a.id = b.auction AND b.t BETWEEN a.t AND a.expires
        )
        SELECT id, seller, category, price, bidder FROM ranked WHERE place <= 1
    """,
    "q20": """
        SELECT b.auction, b.bidder, b.price, b.t, a.seller, a.category, a.t AS opened, a.expires
        FROM bids b JOIN auctions a ON b.auction = a.id
        WHERE a.category = 10
    """,
}


def select(query, folder, checkpoints, settings):
    configuration = Configuration()
    settings = SETTINGS | (MINI_BATCH if query in WITH_MINI_BATCH else {}) | settings
    settings["execution.checkpointing.dir"] = Path(checkpoints).as_uri()
    for name, value in settings.items():
        configuration.set_string(name, value)
    options = EnvironmentSettings.new_instance().with_configuration(configuration).build()
    tables = TableEnvironment.create(options)
    tables.execute_sql(EVENTS.format(folder=folder))
    for name, view in VIEWS.items():
        tables.execute_sql(f"CREATE VIEW {name} AS {view}")
    return tables.sql_query(QUERIES[query])


def insert(table, sink):
    """Give the job's seconds by Flink's own clock, which leaves out the planning."""
    job = table.execute_insert(sink.build()).get_job_client()
    return job.get_job_execution_result().result().get_net_runtime() / 1000


def seconds(query, folder):
    # Like Nexmark's harness, this does not wait for a last checkpoint.
    settings = {"execution.checkpointing.checkpoints-after-tasks-finish.enabled": "false"}
    with tempfile.TemporaryDirectory() as checkpoints:
        table = select(query, folder, checkpoints, settings)
        return insert(table, TableDescriptor.for_connector("blackhole"))


def rows(query, folder):
    """Write the changelog to files, and give the rows that stand at its end."""
    with tempfile.TemporaryDirectory() as checkpoints, tempfile.TemporaryDirectory() as output:
        sink = TableDescriptor.for_connector("filesystem").option("path", output)
        insert(select(query, folder, checkpoints, {}), sink.format("debezium-json"))
        standing = Counter()
        for part in Path(output).glob("part-*"):
            for change in map(json.loads, part.read_text().splitlines()):
                row = change["after"] or change["before"]
                standing[tuple(row.values())] += 1 if change["after"] else -1
    return list(standing.elements())


if __name__ == "__main__":
    serve(seconds, rows)
