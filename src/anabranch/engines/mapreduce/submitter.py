"""The JVM through which we use Hadoop. It stays up, since starting one takes longer than a job."""

import contextlib
import os
import struct
import subprocess
import threading
import time
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from anabranch.base.errors import EngineError
from anabranch.base.system.processes import Watchdog
from anabranch.base.system.scratch import Scratch
from anabranch.engines.mapreduce import installation
from anabranch.engines.mapreduce.worker import read_count, read_framed

_FEW_RETRIES = {
    "ipc.client.connect.max.retries": 3,
    "ipc.client.connect.max.retries.on.timeouts": 1,
    "yarn.resourcemanager.connect.max-wait.ms": 20_000,
    "yarn.resourcemanager.connect.retry-interval.ms": 2000,
}


def framed(parts: Iterable[object]) -> bytes:
    """Encode the parts for `Wire.java`: their count, then each one's length and bytes."""
    encoded = [part if isinstance(part, bytes) else _text(part).encode() for part in parts]
    pieces = chain.from_iterable((struct.pack(">i", len(data)), data) for data in encoded)
    return b"".join([struct.pack(">i", len(encoded)), *pieces])


def pairs(settings: Mapping[str, Any]) -> list[Any]:
    return list(chain.from_iterable(settings.items()))


def _text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


class Submitter:
    """Any thread may use it. When we are gone, it kills its jobs and ends."""

    def __init__(self, stack: contextlib.ExitStack, settings: Mapping[str, Any]) -> None:
        hadoop, java = installation.classpath(), installation.java("java")
        self.jar, self._lock = installation.our_jar(hadoop), threading.Lock()
        stack.callback((scratch := Scratch()).close)
        self.scratch, self._log = scratch.folder.path, Path(scratch.folder.path, "log")
        watchdog = Watchdog(["sh", "-c", "sleep 2; kill -s KILL 0"])
        stack.callback(watchdog.dismiss)
        options = [
            f"-Djava.io.tmpdir={self.scratch}",
            f"-Danabranch.console={self._console(stack)}",
        ]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [
                    java,
                    *options,
                    *os.environ.get("HADOOP_CLIENT_OPTS", "").split(),
                    "anabranch.Submitter",
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=os.environ | {"CLASSPATH": os.pathsep.join([self.jar, *hadoop])},
                process_group=watchdog.group,
            )
        stack.callback(self._end)
        framework, self.home, machines = self.texts("start", *pairs(_FEW_RETRIES | dict(settings)))
        self.is_local, self.machines = framework == "local", int(machines)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, *request: object) -> list[bytes]:
        assert self._process.stdin and self._process.stdout
        with self._lock:
            try:
                self._process.stdin.write(framed(request))
                self._process.stdin.flush()
                count = read_count(self._process.stdout)
                error, *answer = (read_framed(self._process.stdout) for _ in range(count))
            except (OSError, EOFError, ValueError):
                said = self._log.read_text(errors="replace")[-1500:] if self._log.exists() else ""
                raise EngineError(f"The JVM that runs Hadoop's client has ended.\n{said}") from None
            except BaseException:  # Ctrl-C, with half an answer read
                self._end()
                raise
        if error:
            raise EngineError(
                f"Hadoop says: {error.decode()}\nCheck the paths and settings, that the cluster "
                "is up, and HADOOP_CONF_DIR."
            )
        return answer

    def texts(self, *request: object) -> list[str]:
        return [part.decode() for part in self.ask(*request)]

    def sizes(self, folder: str) -> dict[str, int]:
        found = self.texts("list", folder)
        return dict(zip(found[::2], map(int, found[1::2]), strict=True))

    def get(self, path: str, start: int, stop: int) -> bytes:
        return self.ask("get", path, start, stop - start)[0]

    def outcome(self, job: str) -> tuple[str, str] | None:
        """Give the state and Hadoop's reason, once the job is over. Ask no more after that.

        Until then it pauses before it answers, so that a caller may ask in a loop.
        """
        state, reason = self.texts("state", job)
        if state in ("SUCCEEDED", "FAILED", "KILLED"):
            return state, reason
        time.sleep(0.01 if self.is_local else 0.2)
        return None

    def _console(self, stack: contextlib.ExitStack) -> str:
        """Give a pipe through which the prints of the local runner's tasks reach our stderr."""
        os.mkfifo(path := os.path.join(self.scratch, "console"), 0o600)
        reading, held = os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
        stack.callback(os.close, held)
        os.set_blocking(reading, True)

        def copy() -> None:
            with contextlib.suppress(OSError), open(reading, "rb", 0) as pipe:
                while data := pipe.read(4096):
                    os.write(2, data)

        threading.Thread(target=copy, name="anabranch-console", daemon=True).start()
        return path

    def _end(self) -> None:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.stdout.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
