"""Publish/subscribe and calls over HTTP.

`python -m bench.web PORT KEY SECONDS` is the load: 64 connections, each with one request at a time.
"""

import asyncio
import socket
import statistics
import subprocess
import sys
import threading
import time

import anabranch as ab
from anabranch import pubsub
from anabranch.web.server.serving import uvicorn_for
from bench.measure import latencies, ratio
from bench.vats import Counter, bare_commit, folder
from bench.workflows import timed, warm_cluster


def topic(cluster, place, subscribers, batch_size):
    admin = cluster.spawn(pubsub.Admin, cluster.maker, place)
    admin.add_topic("t")
    agents = [ab.wait(admin.add_subscriber(str(n), batch_size, 0.05)) for n in range(subscribers)]
    ab.wait(ab.gather(admin.subscribe("t", str(n)) for n in range(subscribers)))
    return ab.wait(admin.add_publisher("t", "p")), agents


def delivery():
    """From publishing an event to its delivery, at batch size 1"""
    with warm_cluster() as (cluster, _), folder() as place, bare_commit(place) as commit:
        receiver, (agent,) = topic(cluster, place, 1, 1)
        waiting = [agent.pull()]

        def deliver():
            receiver.publish({"sky": "clear"})
            page = ab.wait(waiting.pop())
            if len(page["events"]) != 1:
                raise AssertionError("not one event")
            waiting.append(agent.pull(page["cursor"]))

        ours, bare = latencies({"publish to delivery": deliver, "a bare commit": commit}).values()
        paced = [[time.sleep(0.005) or timed(f)[1] for f in (deliver, commit)] for _ in range(300)]
        receiver.publish(None)
    ratio("delivery / commit, p50", ours / bare, at_most=20)
    ours, bare = map(statistics.median, zip(*paced, strict=True))
    print(f"  with 5 ms of quiet before each: {ours * 1e3:.2f} ms and {bare * 1e3:.2f} ms")
    ratio("delivery / commit, p50", ours / bare)


def fan_out(count=20_000):
    """Single events to 10 subscribers, who pull and acknowledge batches of 100"""
    rates = []
    for _ in range(3):
        with warm_cluster() as (cluster, _), folder() as place:
            receiver, agents = topic(cluster, place, 10, 100)
            start, got = time.perf_counter(), [[] for _ in agents]
            for n in range(count):
                receiver.publish(n)
            cursors = [None] * 10
            while behind := [n for n in range(10) if len(got[n]) < count]:
                pages = ab.wait(ab.gather(agents[n].pull(cursors[n]) for n in behind))
                for n, page in zip(behind, pages, strict=True):
                    got[n] += [event["data"] for event in page["events"]]
                    cursors[n] = page["cursor"]
            rates.append(10 * count / (time.perf_counter() - start))
        if got != [list(range(count))] * 10:
            raise AssertionError("wrong deliveries")
    ratio("deliveries a second", statistics.median(rates), at_least=20_000, unit="")


async def empty(scope, receive, send):
    await receive()
    await send({"type": "http.response.start", "status": 200, "headers": EMPTY})
    await send({"type": "http.response.body", "body": b"{}\n"})


EMPTY = [(b"content-type", b"application/json"), (b"content-length", b"3")]


def http():
    """Calls over HTTP, against an empty endpoint on the same server"""
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    bare = uvicorn_for(empty)
    threading.Thread(target=bare.run, args=([listener],), daemon=True).start()
    with warm_cluster() as (cluster, _), ab.serve(cluster, rate=None) as server:
        key = server.webkey(counter := cluster.spawn(Counter)).partition("#")[2]
        command = [sys.executable, "-m", "bench.web"]
        runs = [
            [
                int(subprocess.check_output([*command, str(port), key, "4"]))
                for port in (server.port, listener.getsockname()[1])
            ]
            for _ in range(3)
        ]
        if ab.wait(counter.add()) != 1 + sum(calls for calls, _ in runs):
            raise AssertionError("a wrong count")
    bare.should_exit = True
    calls, empties = (statistics.median(counts) / 4 for counts in zip(*runs, strict=True))
    print(f"  durable calls {calls:,.0f} a second; the empty endpoint {empties:,.0f}")
    ratio("calls / empty, in rate", calls / empties, at_least=0.5)


async def load(port, key, seconds):
    request = f"POST /call/add HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {key}\r\n"
    request = f'{request}Content-Length: 12\r\n\r\n{{"args": []}}'.encode()

    async def one():
        (reader, writer), count = await asyncio.open_connection("127.0.0.1", port), 0
        while time.monotonic() < end:
            writer.write(request)
            count += (await reader.readuntil(b"}\n")).startswith(b"HTTP/1.1 200")
        writer.close()
        return count

    end = time.monotonic() + seconds
    print(sum(await asyncio.gather(*(one() for _ in range(64)))))


BENCHMARKS = {"delivery": delivery, "fan-out": fan_out, "http": http}

if __name__ == "__main__":
    asyncio.run(load(int(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
