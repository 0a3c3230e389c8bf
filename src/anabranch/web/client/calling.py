"""Call web-keys from outside any vat, with the promises that a cluster's client has."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from anabranch.base import retrying
from anabranch.base.errors import StuckError, TimedOutError, UnavailableError, UsageError
from anabranch.vats.core.client import Client
from anabranch.vats.core.messages import Placement, timed_out
from anabranch.vats.core.pending import Raise, set_awaited_vat
from anabranch.vats.core.records import Limits
from anabranch.vats.hosts.fleet import ClientTransport
from anabranch.vats.hosts.runner import CLOCK
from anabranch.vats.hosts.session import ClientThreads
from anabranch.vats.hosts.waking import Waking
from anabranch.vats.references import FAR, Once, Promise, Ref, promise_id
from anabranch.web.protocol.channel import CALLED, Answer, Channel, call_text, exchange, value_of
from anabranch.web.protocol.transport import WrongServerError

RETRY_SECONDS = 10.0
"""For how long a request is retried while its server cannot be reached."""
_FRESH_SECONDS = 60.0
"""An idle channel is not used after this, which is well before its server forgets it."""
_QUICK_ANSWER_SECONDS, _LATE_ANSWER_SECONDS = 0.02, 10
"""How long the server may hold a request with calls, and one that only asks for answers."""
_MAX_UNSENT = 20_000


class _ClientChannel:
    def __init__(self) -> None:
        self.channel = Channel(lasting=False)
        self.used_at = time.monotonic()
        self.is_stuck = False
        self.sending = self.listening = False
        """Whether a thread is sending its calls, and whether one is waiting for late answers."""


class WebClient(Client):
    """For each web-key, one thread sends the calls, and one listens for the late answers.

    `connect` makes a reference of a web-key. `webkey_if_any` is its reverse, and gives None for a
    promise or another kind of reference.
    """

    def __init__(
        self, connect: Callable[[str], Ref[Any]], webkey_if_any: Callable[[object], str | None]
    ) -> None:
        threads = ClientThreads(
            cast(ClientTransport, _NoHosts()), self._raise_if_stuck, _timed_out, self._forget_idle
        )
        super().__init__(FAR, 1, Placement(0), CLOCK, Limits(), threads)
        self._connect, self._webkey_if_any = connect, webkey_if_any
        self._channels: dict[str, _ClientChannel] = {}
        threads.start(self)
        atexit.register(self._finish, os.getpid())

    def pack_call(self, what: str, *call: Any) -> bytes:
        args, kwargs = call
        return call_text(args, kwargs, self._webkey_of).encode()

    def call(
        self, target: Ref[Any] | Promise[Any], method: str, arguments: bytes, once: Once | None
    ) -> Promise[Any]:
        if (webkey := self._webkey_if_any(target)) is None:
            return super().call(target, method, arguments, once)
        state = self._channels.get(webkey)
        if state and len(state.channel.unsent) >= _MAX_UNSENT:
            self.driver.block(lambda: len(state.channel.unsent) < _MAX_UNSENT, 0)
        promise = self._new_promise()
        self._add_to_channel(promise_id(promise), webkey, method, arguments, once)
        return promise

    def cancel(self, promise: Any) -> Promise[Any]:
        raise UsageError("A call on a web-key cannot be cancelled. Call a method that ends it.")

    def _release(
        self, promise: int, ref: Ref[Any], method: str, arguments: bytes, once: Once | None
    ) -> None:
        self._add_to_channel(promise, self._webkey_of(ref), method, arguments, once)

    def _webkey_of(self, ref: Ref[Any]) -> str:
        if (webkey := self._webkey_if_any(ref)) is None:
            raise UsageError(f"{ref!r} has no web-key. Pass ab.connect(server.webkey(ref)).")
        return webkey

    def _add_to_channel(
        self, promise: int, webkey: str, method: str, arguments: bytes, once: Once | None
    ) -> None:
        with self.lock:
            state = self._channels.get(webkey)
            if state is None or self._is_stale(state):
                state = self._channels[webkey] = _ClientChannel()
            if (pending := self.pending.get(promise)) is not None:
                set_awaited_vat(pending, id(state))
            state.channel.add(method, arguments.decode(), once, promise)
            if not state.sending:
                state.sending = True
                threading.Thread(
                    target=self._run_channel,
                    args=(webkey, state),
                    name="anabranch-web",
                    daemon=True,
                ).start()

    def _run_channel(self, webkey: str, state: _ClientChannel) -> None:
        """Send the calls. Then wait for the late answers, unless another thread does that."""
        channel, sending = state.channel, True
        failing_since, pause = None, 0.0
        while True:
            with self.lock:
                if sending and not channel.unsent:
                    state.sending = sending = False
                    if state.listening:
                        return
                    state.listening = True
                if not sending and len(channel.awaited) <= len(channel.unsent):
                    state.listening = False
                    return
                if sending:
                    wait = 0 if state.listening else _QUICK_ANSWER_SECONDS
                else:
                    wait = _LATE_ANSWER_SECONDS
                head, calls = channel.request(wait, sending)
            try:
                response = exchange(webkey, head, calls)
                pause = 0.0
            except Exception as error:
                failing_since = failing_since or time.monotonic()
                if _is_transient(error) and time.monotonic() - failing_since < RETRY_SECONDS:
                    pause = retrying.WEB_SERVER.longer(pause)
                    time.sleep(pause)
                    continue
                response = _error_response(error)
            failing_since = None
            with self.lock:
                state.used_at, state.is_stuck = time.monotonic(), "stuck" in response
                for promise, answer in channel.take(head, response):
                    self._settle(promise, self._outcome(answer, webkey))
            self.driver.wake()

    def _outcome(self, answer: Answer, called: str) -> Any:
        def reference(webkey: str) -> Ref[Any]:
            return self._connect(called if webkey == CALLED else webkey)

        try:
            value = value_of(answer, reference)
        except Exception as error:
            return Raise(error.with_traceback(None))
        return lambda: value

    def _raise_if_stuck(self, channel: int) -> None:
        if any(id(state) == channel and state.is_stuck for state in list(self._channels.values())):
            raise StuckError(
                "The vat behind this web-key is on hold. The call is kept, and may yet run.\n"
                "See the status of its cluster."
            )

    def _is_stale(self, state: _ClientChannel) -> bool:
        idle = not (state.sending or state.listening)
        return idle and time.monotonic() > state.used_at + _FRESH_SECONDS

    def _forget_idle(self) -> None:
        with self.lock:
            self._channels = {
                webkey: state
                for webkey, state in self._channels.items()
                if not self._is_stale(state)
            }

    def _finish(self, process: int) -> None:
        """Calls that nobody waits for must still leave."""
        if os.getpid() == process:
            while any(state.sending for state in list(self._channels.values())):
                time.sleep(0.01)


def _is_transient(error: Exception) -> bool:
    """A `WrongServerError` is an `UnavailableError` too, but a retry cannot help it."""
    return type(error) is UnavailableError


def _error_response(error: Exception) -> dict[str, Any]:
    """Give a response that fails all the calls of a channel."""
    kind = UnavailableError if isinstance(error, WrongServerError) else type(error)
    message = f"{error} The call may have run, or not." if _is_transient(error) else str(error)
    return {"error": {"type": kind.__name__, "message": message}}


def _timed_out(seconds: float) -> TimedOutError:
    return TimedOutError(timed_out(seconds))


def _nothing(vat: int) -> None:
    return None


class _NoHosts(Waking):
    """The part of a `ClientTransport` that `ClientThreads` needs in order to wait."""

    start = send = staticmethod(_nothing)
