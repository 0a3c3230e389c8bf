"""Temporal's development server on a SQLite file, with local activities, which are its quickest."""

import asyncio
import os
import subprocess
import tempfile
import uuid
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from bench.nexmark.commands import serve

AT_A_TIME = 50


@activity.defn
async def add_one(n: int) -> int:
    return n + 1


@workflow.defn
class FiveSteps:
    @workflow.run
    async def run(self, n: int) -> int:
        for _ in range(5):
            limit = timedelta(seconds=10)
            n = await workflow.execute_local_activity(add_one, n, start_to_close_timeout=limit)
        return n


async def start():
    for _ in range(100):
        try:
            client = await Client.connect("127.0.0.1:7233")
            break
        except RuntimeError:
            await asyncio.sleep(0.3)
    code = {"workflows": [FiveSteps], "activities": [add_one]}
    worker = Worker(client, task_queue="bench", workflow_runner=UnsandboxedWorkflowRunner(), **code)
    return client, asyncio.create_task(worker.run())


async def run_all(count):
    room = asyncio.Semaphore(AT_A_TIME)

    async def one(n):
        async with room:
            options = {"id": uuid.uuid4().hex, "task_queue": "bench", "request_eager_start": True}
            return await client.execute_workflow(FiveSteps.run, n, **options)

    return await asyncio.gather(*map(one, range(count)))


def run(count):
    return runner.run(run_all(count))


if __name__ == "__main__":
    options = ["--headless", "--ip=127.0.0.1", f"--db-filename={tempfile.mkdtemp()}/temporal.db"]
    subprocess.Popen([os.environ["SERVER"], "server", "start-dev", "--log-level=error", *options])
    runner = asyncio.Runner()
    client, working = runner.run(start())
    serve(run)
