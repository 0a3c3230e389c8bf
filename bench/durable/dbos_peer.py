"""DBOS on PostgreSQL, as its manual advises for production."""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dbos import DBOS

from bench.nexmark.commands import serve

sys.path.insert(0, str(Path(__file__).parents[2] / "tests/support"))
from data_servers import Postgres

THREADS = 8


@DBOS.step()
def add_one(n):
    return n + 1


@DBOS.workflow()
def five_steps(n):
    for _ in range(5):
        n = add_one(n)
    return n


def run(count):
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(five_steps, range(count)))


if __name__ == "__main__":
    Path(tempfile.gettempdir()).chmod(0o755)  # the server runs as another user
    with Postgres() as server:
        DBOS(config={"name": "bench", "system_database_url": server.url, "log_level": "ERROR"})
        DBOS.launch()
        serve(run)
