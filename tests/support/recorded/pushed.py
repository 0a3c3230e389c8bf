"""A job whose records the client pushes, from an iterator that stalls half way."""

import time

import anabranch as ab
from anabranch import engines, sinks
from recorded import PATIENCE, check_lines, in_second_half, lines, pause, wait_until

WAITING = ("promises", "changes")
SIMULATED = False
NUMBERS = range(20)


def numbers():
    for number in NUMBERS:
        while number == len(NUMBERS) // 2 and not in_second_half():
            time.sleep(0.01)
        yield number


def start(cluster):
    stream = ab.stream(numbers()).with_engine(engines.Live(cluster=cluster, name="pushed"))
    return stream.start(sinks.text("out.txt"))


def begin(cluster):
    start(cluster)
    wait_until(cluster, lambda: len(lines("out.txt")) == len(NUMBERS) // 2)
    pause(cluster, 0.2)


def finish(cluster):
    start(cluster).wait(PATIENCE)
    check_lines("out.txt", NUMBERS, ordered=True)
