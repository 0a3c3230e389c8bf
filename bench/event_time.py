"""Timers, async calls and timed joins, in live jobs on two hosts."""

import asyncio
import time
from operator import itemgetter

import anabranch as ab
from anabranch import engines
from bench import keyed
from bench.live import TimedEvents, run, running_total
from bench.measure import ratio
from bench.workflows import EVENTS, rates, timed, warm_cluster

KEY, TIME = itemgetter(0), itemgetter(1)
SERVICE_SECONDS, CONCURRENCY = 0.05, 200


def emit_total(state, event, ctx):
    state = state[0] + 1, state[1] + event[1]
    ctx.emit((event[0], state))
    return state


def no_events():
    return 0, 0


def process():
    """The keyed job with process, and with stateful_map: without time, and in event time."""

    def contender(add_step, source, add_time):
        def outputs():
            seconds, nodes = run(lambda stream: add_step(add_time(stream)), source)
            return seconds, nodes["sink"].records_in

        return outputs

    steps = {
        "process": lambda s: s.process(KEY, emit_total, initial=no_events),
        "stateful_map": lambda s: s.stateful_map(KEY, running_total, initial=no_events),
    }
    for kind, source, add_time in (
        ("without time", keyed.Events(10_000, EVENTS), lambda s: s),
        ("in event time", TimedEvents(0, EVENTS), lambda s: s.with_time(TIME)),
    ):
        contenders = {f"{n}, {kind}": contender(add, source, add_time) for n, add in steps.items()}
        speeds = rates(contenders, rounds=5)
        ratio(f"time of process, {kind}", speeds[1] / speeds[0], at_most=1.3)


async def answer_later(record):
    return await asyncio.sleep(SERVICE_SECONDS, record)


def answer_after_blocking(record):
    time.sleep(SERVICE_SECONDS)
    return record


def map_async():
    """A service that takes 50 ms, with concurrency=200: 4,000 records a second are possible."""
    records, possible = list(range(20_000)), CONCURRENCY / SERVICE_SECONDS
    for function in (answer_later, answer_after_blocking):
        with warm_cluster() as (cluster, _):
            for engine in (engines.Live(cluster=cluster), "local"):
                calls = ab.stream(records).with_engine(engine).map_async(function, concurrency=200)
                results, seconds = timed(calls.to_list)
                if results != records:
                    raise AssertionError("wrong results")
                share = len(records) / seconds / possible
                ratio(f"{function.__name__}, {engine}", share, at_least=0.8, unit="")


class Numbers(ab.PolledSource):
    """The numbers up to `count`, and then nothing. It never ends."""

    def __init__(self, count):
        self.count = count

    def poll(self, partition, position):
        start = position or 0
        return range(start, stop := min(start + 5000, self.count)), stop


def timers():
    """200,000 timers are set and fired, while few others are pending, and while a million are."""
    measured = 200_000

    def seconds_with(pending):
        def set_timer(state, number, ctx):
            ctx.at(ctx.time + (10 if number >= pending else 1e9))

        def fire(state, tag, ctx):
            ctx.emit(ctx.key)
            return ab.DROP

        def run_up_to(count):
            numbers = ab.read(Numbers(count)).with_engine(engines.Live(cluster=cluster))
            job = numbers.with_time(float).process(int, set_timer, on_timer=fire).start()
            start, fired = None, max(0, count - pending - 11)
            while (nodes := job.status().nodes)["process"].records_in < count or (
                nodes["sink"].records_in < fired
            ):
                if start is None and nodes["sink"].records_in:
                    start = time.perf_counter(), nodes["sink"].records_in
                time.sleep(0.02)
            seconds = (time.perf_counter() - start[0]) / (fired - start[1])
            job.stop()
            return seconds

        with warm_cluster() as (cluster, _):
            return run_up_to(pending + measured)

    few, many = (min(seconds_with(pending) for _ in range(3)) for pending in (1000, 1_000_000))
    print(f"  {'with 1,000 and 1,000,000 pending':<44}{few * 1e6:8.1f} and {many * 1e6:.1f} us")
    ratio("with a million pending, over few", many / few, at_most=1.3)


def timed_join():
    """join(within=0) of 10 keys, with one match for each record, on ten times the input."""

    def seconds_for(count):
        def side():
            return ab.stream(range(count), partitions=1).with_time(float)

        def key(number):
            return number % 10

        with warm_cluster() as (cluster, _):
            left = side().with_engine(engines.Live(cluster=cluster))
            pairs = left.join(side(), key, key, within=0)
            found, seconds = timed(pairs.filter(lambda pair: pair[0] == pair[1]).count)
        if found != count:
            raise AssertionError("a wrong number of pairs")
        return seconds

    small, large = (sorted(seconds_for(count) for _ in range(3))[1] for count in (50_000, 500_000))
    print(f"  {'50,000 and 500,000 records a side':<44}{small:8.2f} and {large:.2f} s")
    ratio("ten times the input", large / small, at_most=12)


BENCHMARKS = {f.__name__: f for f in (process, map_async, timers, timed_join)}
