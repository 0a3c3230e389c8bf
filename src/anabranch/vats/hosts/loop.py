"""The main loop of a host that has a process to itself: a child process, or a Ray actor.

It takes input and sends heartbeats only between groups of turns, so a stuck turn silences it.
Loading a large vat does not.
"""

import gc
import importlib
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from anabranch.base.system import logs
from anabranch.shipping.on_demand import PickledCode, RequestedName
from anabranch.shipping.snapshots import Sources, import_as_in
from anabranch.vats.core.messages import Packet
from anabranch.vats.core.records import Incarnation, Limits, Notice
from anabranch.vats.hosts.code import fetch_code_from
from anabranch.vats.hosts.notices import name_sources
from anabranch.vats.hosts.runner import Meters, Runner, open_store
from anabranch.vats.store.place import StorePlace

HEARTBEAT_SECONDS = 0.25
_MOST_LOG_LINES = 10_000
STOP = "stop"
"""The owner sends this to have a host make its last commit and end."""


class HostStart(NamedTuple):
    incarnation: Incarnation
    place: StorePlace
    limits: Limits
    sources: Sources
    modules: tuple[str, ...] = ()
    quiet_seconds: float = HEARTBEAT_SECONDS
    """The time between heartbeats while they have no news."""


class Heartbeat(NamedTuple):
    trouble: str | None
    meters: Meters


class Transport(Protocol):
    """How a host reaches the owner and the other hosts. It may lose packets, which are resent."""

    new_peers: set[int]
    """`receive` adds each peer that it has connected to anew, and the loop takes them out."""

    def receive(self, seconds: float) -> list[Any]:
        """Wait that long at most. Give the packets that have come, and what the owner has told."""

    def send(self, output: Packet | Notice | Heartbeat) -> None:
        """Send a packet to its receiver, and anything else to the owner, without blocking.

        All but a heartbeat may be kept back until the next `receive` begins.
        """

    def wake(self) -> None:
        """End the waiting in `receive`. Any thread may call this."""


def prepare_process(start: HostStart, request_code: Callable[[RequestedName], PickledCode]) -> None:
    """Set this process up as a host. Call it once, before making the `HostLoop`."""
    fetch_code_from(request_code, start.incarnation.home)
    import_as_in(start.sources)
    gc.disable()
    for module in start.modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    # An effect waits this long for a busy turn after each of its system calls. The default is 5 ms.
    sys.setswitchinterval(0.0005)
    gc.set_threshold(100_000, 20, 20)  # state is large and long-lived, and messages make no cycles


class HostLoop:
    """Making it or running it may raise `StoreError`, or `Replaced` if the host has a successor."""

    def __init__(self, start: HostStart, transport: Transport) -> None:
        store = open_store(start.place, start.incarnation)
        self._transport, self._quiet_seconds = transport, start.quiet_seconds
        self._runner = Runner(
            start.incarnation, store, start.limits, transport.send, transport.wake
        )
        self._runner.host.report_progress_to(self._show_progress)
        self._shown_at = -math.inf
        self._log_lines: deque[logs.LogLine] = deque(maxlen=_MOST_LOG_LINES)
        self._thread = threading.get_ident()
        name_sources()
        logs.forward_to(self._log)

    def _log(self, line: logs.LogLine) -> None:
        """Only the loop's own thread may use the transport."""
        self._log_lines.append(line)
        if threading.get_ident() == self._thread:
            self._send_log_lines()
        else:
            self._transport.wake()

    def _send_log_lines(self) -> None:
        while self._log_lines:
            self._transport.send(Notice(0, "", payload=self._log_lines.popleft()))

    def _hear(self, arrival: Any) -> None:
        """Over sockets it comes as (sender, note)."""
        note = arrival[1] if type(arrival) is tuple else arrival
        if isinstance(note, dict):
            logs.set_levels(note)
        else:
            self._runner.stop()

    def _show_progress(self) -> None:
        if time.monotonic() > self._shown_at + HEARTBEAT_SECONDS:
            self._shown_at = time.monotonic()
            self._transport.send(Heartbeat(self._runner.trouble, self._runner.meters))

    def stop(self) -> None:
        """Have `run` make the last commit and return."""
        self._runner.stop()

    def run(self) -> None:
        runner, host, transport = self._runner, self._runner.host, self._transport
        new_peers = transport.new_peers
        last, last_at = None, -math.inf
        next_at = last_at
        while not runner.stopped:
            seconds = min(runner.delay(), max(0.0, next_at - time.monotonic()))
            for arrival in transport.receive(seconds):
                if type(arrival) is not Packet:
                    self._hear(arrival)
                elif runner.trouble is None:  # otherwise it is lost, and will be sent again
                    host.receive(arrival)
            while new_peers and runner.trouble is None:
                host.reconnected(new_peers.pop())
            if self._log_lines:  # those of an effect go before its result
                self._send_log_lines()
            runner.step()
            has_news = (runner.trouble, runner.meters) != last
            next_at = last_at + (HEARTBEAT_SECONDS if has_news else self._quiet_seconds)
            if time.monotonic() >= next_at:
                last, last_at = Heartbeat(runner.trouble, runner.meters), time.monotonic()
                next_at = last_at + self._quiet_seconds
                transport.send(last)
        self._send_log_lines()
