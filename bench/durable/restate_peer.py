"""Restate's server with its defaults, and a service under hypercorn, as its quick start has it."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile

import aiohttp
import restate

from bench.nexmark.commands import serve

AT_A_TIME = 200
service = restate.Service("Bench")


async def add_one(n: int) -> int:
    return n + 1


@service.handler()
async def five_steps(ctx: restate.Context, n: int) -> int:
    for _ in range(5):
        n = await ctx.run_typed("add one", add_one, n=n)
    return n


app = restate.app([service])


async def start():
    session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=AT_A_TIME))
    for _ in range(100):
        with contextlib.suppress(aiohttp.ClientError):
            deployment = {"uri": "http://127.0.0.1:9080"}
            async with session.post("http://127.0.0.1:9070/deployments", json=deployment) as answer:
                if answer.ok:
                    return session
        await asyncio.sleep(0.3)
    raise TimeoutError("Restate did not start.")


async def run_all(count):
    async def one(n):
        async with session.post("http://127.0.0.1:8080/Bench/five_steps", json=n) as answer:
            return await answer.json()

    return await asyncio.gather(*map(one, range(count)))


def run(count):
    return runner.run(run_all(count))


if __name__ == "__main__":
    folder = tempfile.mkdtemp()
    quiet = {"DO_NOT_TRACK": "1", "RESTATE_BIND_IP": "127.0.0.1", "RUST_LOG": "warn"}
    subprocess.Popen([os.environ["SERVER"]], cwd=folder, env=os.environ | quiet)
    with open(settings := f"{folder}/hypercorn.toml", "w") as file:
        file.write("h2_max_concurrent_streams = 2147483647\nkeep_alive_max_requests = 2147483647\n")
        file.write("keep_alive_timeout = 2147483647\n")
    options = ["--bind=127.0.0.1:9080", f"--config={settings}"]
    subprocess.Popen([sys.executable, "-m", "hypercorn", *options, f"{__spec__.name}:app"])
    runner = asyncio.Runner()
    session = runner.run(start())
    serve(run)
