"""Start processes that never outlive this one, not even after `kill -9`.

Nothing is forked from the user's process, which may hold locks and threads. A child's death is
arranged from outside it, since a child that is stuck in C code cannot watch its parent.
"""

import contextlib
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import weakref
from collections.abc import Mapping
from typing import Any

_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
_LENGTH = struct.Struct("<Q")


def python_command(module: str, function: str, *arguments: str) -> list[str]:
    """Give the command that calls one of our functions, without running the user's script."""
    script = (
        "import sys; sys.path.insert(0, sys.argv[1]); import anabranch; del sys.path[0]; "
        f"from {module} import {function}; {function}(*sys.argv[2:])"
    )
    return [sys.executable, "-P", "-c", script, _PACKAGE_PARENT, *arguments]


class Guardian:
    """A sleeping shell that runs a command when this process ends, however it ends.

    It leads a process group of its own, which the terminal's Ctrl-C does not reach.
    """

    def __init__(self, command: list[str]) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; "$@"', "anabranch-guardian", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            process_group=0,
        )
        self.group = self._shell.pid
        _guardians.add(self)

    @classmethod
    def of_group(cls) -> "Guardian":
        """Make a process group that is killed when this process ends."""
        return cls(["kill", "-s", "KILL", "0"])

    def dismiss(self) -> None:
        """Kill the guardian and its group now, without running the command."""
        if self in _guardians:
            _guardians.discard(self)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            self._shell.wait()
            self._let_go()

    def _let_go(self) -> None:
        assert self._shell.stdin is not None
        self._shell.stdin.close()


_guardians: weakref.WeakSet[Guardian] = weakref.WeakSet()


def _leave_guardians_to_parent() -> None:
    for guardian in _guardians:
        guardian._let_go()
    _guardians.clear()


os.register_at_fork(after_in_child=_leave_guardians_to_parent)


class Channel:
    """Pickled messages over a pair of pipes. Raises EOFError once the other side is gone."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        for descriptor in (incoming, outgoing):
            os.set_inheritable(descriptor, False)
        self._incoming = os.fdopen(incoming, "rb")
        self._outgoing = os.fdopen(outgoing, "wb")

    def send(self, message: object) -> None:
        data = pickle.dumps(message, protocol=5)
        try:
            self._outgoing.write(_LENGTH.pack(len(data)))
            self._outgoing.write(data)
            self._outgoing.flush()
        except BrokenPipeError as error:
            raise EOFError from error

    def receive(self) -> Any:
        return pickle.loads(self._read(_LENGTH.unpack(self._read(_LENGTH.size))[0]))

    def wait(self, seconds: float) -> bool:
        poller = select.poll()
        poller.register(self._incoming, select.POLLIN)
        return bool(poller.poll(seconds * 1000))

    def close(self) -> None:
        self._incoming.close()
        with contextlib.suppress(BrokenPipeError):
            self._outgoing.close()

    def _read(self, size: int) -> bytes:
        data = self._incoming.read(size)
        if len(data) < size:
            raise EOFError
        return data


class Child:
    """A fresh Python process that answers one request at a time.

    It calls `function(incoming, outgoing)` with the descriptors of its `Channel`. Whatever it
    starts in turn dies with it, unless that leaves its process group.
    """

    def __init__(self, module: str, function: str, env: Mapping[str, str] | None = None) -> None:
        self._guardian = Guardian.of_group()
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self._channel = Channel(our_in, our_out)
        try:
            self._process = subprocess.Popen(
                python_command(module, function, str(their_in), str(their_out)),
                stdin=subprocess.DEVNULL,
                pass_fds=(their_in, their_out),
                process_group=self._guardian.group,
                env=env,
            )
        finally:
            os.close(their_in)
            os.close(their_out)

    def tell(self, message: object) -> None:
        self._channel.send(message)

    def ask(self, request: object) -> Any:
        """Give the child's answer. Raises EOFError if it dies first."""
        self._channel.send(request)
        while not self._channel.wait(0.5):
            if not self.alive:  # a process that it forked may be holding the pipe open
                raise EOFError
        return self._channel.receive()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def kill(self) -> None:
        """Kill it and all that it started. Safe while another thread waits in `ask`."""
        self._guardian.dismiss()
        self._process.kill()
        self._process.wait()

    def close(self) -> str:
        """Kill it if it still runs, free its pipes, and say how it ended."""
        self.kill()
        self._channel.close()
        code = self._process.returncode
        return f"exit code {code}" if code >= 0 else f"signal {signal.Signals(-code).name}"
