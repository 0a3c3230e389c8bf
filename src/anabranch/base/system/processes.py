"""Start processes that never outlive this one, not even after `kill -9`.

Nothing is forked from the user's process, which may hold locks and threads. A child's death is
arranged from outside it, since a child that is stuck in C code cannot watch its parent.
"""

import contextlib
import importlib
import os
import pickle
import select
import signal
import struct
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from anabranch.base.system import logs
from anabranch.base.system.modules import import_from, users_module_files

_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, *[os.pardir] * 4))
_LENGTH = struct.Struct("<Q")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def python_command(module: str, function: str, *arguments: str) -> list[str]:
    """Give the command that calls one of our functions, without running the user's script."""
    script = (
        "import gc, sys; gc.disable(); "  # imports make no garbage, and are faster without it
        "sys.path.insert(0, sys.argv[1]); import anabranch; del sys.path[0]; "
        f"from {module} import {function}; gc.freeze(); gc.enable(); {function}(*sys.argv[2:])"
    )
    return [sys.executable, "-P", "-c", script, _PACKAGE_PARENT, *arguments]


class ProcessEnvironment(NamedTuple):
    """What a child needs in order to import and behave as this process would."""

    path: list[str]
    argv: list[str]
    folder: str | None
    environment: dict[str, str]
    module_files: dict[str, str]
    log_levels: logs.Levels

    @classmethod
    def now(cls) -> "ProcessEnvironment":
        folder = None
        with contextlib.suppress(FileNotFoundError):
            folder = os.getcwd()
        return cls(
            list(sys.path),
            list(sys.argv),
            folder,
            dict(os.environ),
            users_module_files(),
            logs.levels(),
        )

    def adopt(self) -> None:
        sys.path[:], sys.argv[:] = self.path, self.argv
        import_from(self.module_files)
        importlib.invalidate_caches()
        logs.set_levels(self.log_levels)
        if self.folder:
            os.chdir(self.folder)
        if self.environment != os.environ:
            os.environ.clear()
            os.environ.update(self.environment)
        if sys.stdout is not None:  # it may be killed with its output unflushed
            sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]


class Watchdog:
    """A sleeping shell that runs a command when this process ends, however it ends.

    It leads a process group of its own, which the terminal's Ctrl-C does not reach.
    """

    def __init__(self, command: list[str]) -> None:
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", 'read -r _; "$@"', "anabranch-watchdog", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            cwd="/",
            process_group=0,
        )
        self.group = self._shell.pid
        _watchdogs.add(self)

    @classmethod
    def of_group(cls) -> "Watchdog":
        """Make a process group that is killed when this process ends."""
        return cls(["kill", "-s", "KILL", "0"])

    def dismiss(self) -> None:
        """Kill the watchdog and its group now, without running the command."""
        if self in _watchdogs:
            _watchdogs.discard(self)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.group, signal.SIGKILL)
            self._shell.wait()
            self.close_pipe()

    def close_pipe(self) -> None:
        """The shell runs its command once every process has closed this pipe."""
        assert self._shell.stdin is not None
        self._shell.stdin.close()


_watchdogs: weakref.WeakSet[Watchdog] = weakref.WeakSet()


def _leave_watchdogs_to_parent() -> None:
    for watchdog in _watchdogs:
        watchdog.close_pipe()
    _watchdogs.clear()


os.register_at_fork(after_in_child=_leave_watchdogs_to_parent)


class MessagePipe:
    """Pickled messages over a pair of pipes. Raises EOFError once the other side is gone."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        for descriptor in (incoming, outgoing):
            os.set_inheritable(descriptor, False)
        self._incoming = os.fdopen(incoming, "rb", 0)  # unbuffered, or `wait` could miss a message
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

    def _read(self, size: int) -> bytearray:
        rest = memoryview(data := bytearray(size))
        while rest:
            if not (count := self._incoming.readinto(rest)):
                raise EOFError
            rest = rest[count:]
        return data


class Child:
    """A fresh Python process that answers one request at a time.

    It calls `function(incoming, outgoing)` with the descriptors of its `MessagePipe`, followed by
    those in `shared`. Whatever it starts in turn dies with it, unless that leaves its group.
    """

    def __init__(
        self,
        module: str,
        function: str,
        env: Mapping[str, str] | None = None,
        shared: Sequence[int] = (),
    ) -> None:
        self._watchdog = Watchdog.of_group()
        (their_in, our_out), (our_in, their_out) = os.pipe(), os.pipe()
        self._channel = MessagePipe(our_in, our_out)
        descriptors = (their_in, their_out, *shared)
        try:
            self._process = subprocess.Popen(
                python_command(module, function, *map(str, descriptors)),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                process_group=self._watchdog.group,
                env=env,
            )
        finally:
            os.close(their_in)
            os.close(their_out)
        self.pid = self._process.pid

    def tell(self, message: object) -> None:
        self._channel.send(message)

    def ask(self, request: object) -> Any:
        """Give the child's answer. Raises EOFError if it dies first."""
        self._channel.send(request)
        while True:
            while not self.has_spoken(0.5):
                pass
            if not isinstance(answer := self.hear(), logs.LogLine):
                return answer
            logs.deliver(answer)

    def has_spoken(self, seconds: float) -> bool:
        """Wait this long for something to `hear`. Raises EOFError if the child is dead."""
        if self._channel.wait(seconds):
            return True
        if not self.alive:  # a process that it forked may be holding the pipe open
            raise EOFError
        return False

    def hear(self) -> Any:
        return self._channel.receive()

    @property
    def suspended(self) -> bool:
        """Has a signal such as SIGSTOP stopped it? False where the system cannot tell."""
        with contextlib.suppress(AttributeError, ChildProcessError):
            return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def await_exit(self, seconds: float) -> None:
        """Give a child that has closed its pipes time to end, so that `close` can say how."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def kill(self) -> None:
        """Kill it and all that it started. Safe while another thread waits in `ask`."""
        self._watchdog.dismiss()
        self._process.kill()
        self._process.wait()

    def close(self) -> str:
        """Kill it if it still runs, free its pipes, and say how it ended."""
        self.kill()
        self._channel.close()
        code = self._process.returncode
        if code >= 0:
            return f"exit code {code}"
        names = {known.value: known.name for known in signal.Signals}  # not the real-time ones
        return f"signal {names.get(-code, -code)}"
