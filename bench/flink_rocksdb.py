"""The large-state job in Flink SQL, with RocksDB. This runs in Flink's own environment."""

import tempfile
import time
from pathlib import Path

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableDescriptor, TableEnvironment

from bench.nexmark.commands import serve
from bench.nexmark.flink_sql import SETTINGS

ROCKSDB = {
    "state.backend.type": "rocksdb",
    "execution.checkpointing.incremental": "true",
    "execution.checkpointing.checkpoints-after-tasks-finish.enabled": "false",
    "state.backend.rocksdb.use-bloom-filter": "true",
    "state.backend.rocksdb.memory.partitioned-index-filters": "true",
}


def configuration(checkpoints, memory):
    settings = SETTINGS | ROCKSDB | {"taskmanager.memory.managed.size": memory}
    settings["execution.checkpointing.dir"] = Path(checkpoints).as_uri()
    configured = Configuration()
    for name, value in settings.items():
        configured.set_string(name, value)
    return configured


def seconds(folder, memory, limit):
    """Give None if it takes more than `limit` seconds. No Python runs for a record."""
    with tempfile.TemporaryDirectory() as checkpoints:
        options = EnvironmentSettings.new_instance()
        options = options.with_configuration(configuration(checkpoints, memory)).build()
        tables = TableEnvironment.create(options)
        tables.execute_sql(
            "CREATE TABLE visits (k STRING) "
            f"WITH ('connector' = 'filesystem', 'path' = '{folder}', 'format' = 'csv')"
        )
        query = "SELECT k, COUNT(*), MAX(LPAD(k, 200, 'x')) FROM visits GROUP BY k"
        sink = TableDescriptor.for_connector("blackhole").build()
        job = tables.sql_query(query).execute_insert(sink).get_job_client()
        result, deadline = job.get_job_execution_result(), time.monotonic() + limit
        while not result.done():
            if time.monotonic() > deadline:
                job.cancel().result()
                return None
            time.sleep(0.5)
        return result.result().get_net_runtime() / 1000


if __name__ == "__main__":
    serve(seconds)
