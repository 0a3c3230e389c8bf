"""Call web-keys from outside any vat, with the promises that a cluster's client has."""

import atexit
import functools
import os
import threading
import time
from typing import Any, cast

from anabranch.base import retrying
from anabranch.base.errors import TimedOutError, UnavailableError, UsageError
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Placement, timed_out
from anabranch.vats.core.pending import Raise
from anabranch.vats.core.records import Limits
from anabranch.vats.hosts.fleet import Fleet
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.hosts.session import ClientThreads
from anabranch.vats.hosts.waking import Waking
from anabranch.vats.references import FAR, Once, Promise, Ref
from anabranch.web.client.references import WebRef
from anabranch.web.protocol.channel import CALLED, Answer, Channel, call_text, exchange, value_of
from anabranch.web.protocol.transport import WrongServerError

PATIENCE = 10.0
"""For how long a server may be out of reach."""
_FRESH_SECONDS = 60.0
"""An idle channel is not used after this, which is well before its server forgets it."""
_MAX_UNSENT = 20_000
_making = threading.Lock()


def shared_client() -> "WebClient":
    with _making:
        return _client_of(os.getpid())


@functools.cache
def _client_of(process: int) -> "WebClient":
    return WebClient()


def webkey_of(ref: Ref[Any]) -> str:
    if not isinstance(ref, WebRef):
        raise UsageError(f"{ref!r} has no web-key. Pass ab.connect(server.webkey(ref)).")
    return ref._webkey


class _ClientChannel:
    def __init__(self) -> None:
        self.channel, self.used_at = Channel(lasting=False), time.monotonic()
        self.sending = self.listening = False


class WebClient(Client):
    """For each web-key, one thread sends the calls, and one listens for the late answers."""

    def __init__(self) -> None:
        session = ClientThreads(cast(Fleet, _NoHosts()), _nothing, _timed_out, self._forget_idle)
        super().__init__(FAR, 1, Placement(0), CLOCK, Limits(), session)
        self._lines: dict[str, _ClientChannel] = {}
        session.start(self)
        atexit.register(self._finish, os.getpid())

    def pack_call(self, what: str, *call: Any) -> bytes:
        args, kwargs = call
        return call_text(args, kwargs, webkey_of).encode()

    def call(
        self, target: Ref[Any] | Promise[Any], method: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        if not isinstance(target, WebRef):
            return super().call(target, method, arguments, once)
        if (line := self._lines.get(target._webkey)) and len(line.channel.unsent) >= _MAX_UNSENT:
            self.driver.block(lambda: len(line.channel.unsent) < _MAX_UNSENT, 0)
        self._release((promise := self._new_promise())._id, target, method, arguments, once)
        return promise

    def _release(
        self, promise: int, ref: Ref[Any], method: str, arguments: bytes, once: Once | None
    ) -> None:
        with self.lock:
            line = self._lines.get(webkey := webkey_of(ref))
            if line is None or self._is_stale(line):
                line = self._lines[webkey] = _ClientChannel()
            line.channel.add(method, arguments.decode(), once, promise)
            if not line.sending:
                line.sending = True
                threading.Thread(
                    target=self._carry, args=(webkey, line), name="anabranch-web", daemon=True
                ).start()

    def _carry(self, webkey: str, line: _ClientChannel) -> None:
        channel, sending, failing_since, pause = line.channel, True, None, 0.0
        while True:
            with self.lock:
                if sending and not channel.unsent:
                    line.sending = sending = False
                    if line.listening:
                        return
                    line.listening = True
                if not sending and len(channel.awaited) <= len(channel.unsent):
                    line.listening = False
                    return
                wait = 10 if not sending else 0 if line.listening else 0.02
                head, calls = channel.request(wait, sending)
            try:
                response, failing_since, pause = exchange(webkey, head, calls), None, 0.0
            except Exception as error:
                failing_since = failing_since or time.monotonic()
                waited, passing = time.monotonic() - failing_since, type(error) is UnavailableError
                if passing and waited < PATIENCE:
                    time.sleep(pause := retrying.WEB_SERVER.longer(pause))
                    continue
                kind = (
                    "UnavailableError"
                    if isinstance(error, WrongServerError)
                    else type(error).__name__
                )
                text = f"{error}" + " The call may have run, or not." * passing
                response, failing_since = {"error": {"type": kind, "message": text}}, None
            with self.lock:
                line.used_at = time.monotonic()
                for promise, answer in channel.take(head, response):
                    self._settle(promise, _result(answer, webkey))
            self.driver.wake()

    def _is_stale(self, line: _ClientChannel) -> bool:
        idle = not (line.sending or line.listening)
        return idle and time.monotonic() > line.used_at + _FRESH_SECONDS

    def _forget_idle(self) -> None:
        with self.lock:
            self._lines = {k: line for k, line in self._lines.items() if not self._is_stale(line)}

    def _finish(self, process: int) -> None:
        """Calls that nobody waits for must still leave."""
        while os.getpid() == process and any(x.sending for x in list(self._lines.values())):
            time.sleep(0.01)


def _result(answer: Answer, called: str) -> Any:
    try:
        value = value_of(
            answer, lambda webkey: WebRef(called if webkey == CALLED else webkey, False)
        )
    except Exception as error:
        return Raise(error.with_traceback(None))
    return lambda: value


def _timed_out(seconds: float) -> TimedOutError:
    return TimedOutError(timed_out(seconds))


def _nothing(vat: int) -> None:
    return None


class _NoHosts(Waking):
    """As much of a `Fleet` as lets a session's threads wait."""

    start = send = staticmethod(_nothing)
