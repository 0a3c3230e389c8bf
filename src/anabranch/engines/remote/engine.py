"""An engine that attaches to a user's cluster, or starts a private one on first use."""

import atexit
import contextlib
import os
import socket
import sys
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar
from urllib.parse import urlsplit

from anabranch.base.checks import require_count
from anabranch.base.errors import EngineError
from anabranch.base.system.locations import PathLike
from anabranch.base.system.processes import cores
from anabranch.streams.engine import Engine, Offer

_CONNECT_SECONDS = 3


class RemoteEngine(Engine):
    seconds_to_start: ClassVar[float]
    seconds_per_stage: ClassVar[float]

    def __init__(
        self,
        workers: int | None,
        shared_disk: bool | None,
        memory: int | str | None,
        storage: PathLike | None,
        storage_options: Mapping[str, Any] | None,
    ) -> None:
        super().__init__(memory=memory, storage=storage, storage_options=storage_options)
        if workers is not None:
            require_count("workers", workers, 1)
        self._workers, self._shared_disk = workers or cores(), shared_disk
        self._lock = threading.RLock()
        self._connection: contextlib.ExitStack | None = None
        self._private = False

    @abstractmethod
    def _would_attach(self) -> bool:
        """Is there a cluster of the user's to attach to?"""

    @abstractmethod
    def _connect(self, stack: contextlib.ExitStack, private: bool) -> None:
        """Attach or start, and put on `stack` what undoes it."""

    @abstractmethod
    def _everywhere(self, function: Callable[[], Any]) -> Iterable[Any]:
        """Run a function that pickles by value on each machine, and give the results."""

    @abstractmethod
    def _slots(self) -> float:
        """Give how many tasks the cluster can run at once."""

    @abstractmethod
    def _free_slots(self) -> float: ...

    @property
    def private(self) -> bool:
        """Is the cluster ours, or would it be?"""
        return self._private if self._connection else not self._would_attach()

    def connect(self) -> None:
        with self._lock:
            if self._connection is None:
                self._private = not self._would_attach()
                with contextlib.ExitStack() as stack:
                    self._connect(stack, self._private)
                    self._connection = stack.pop_all()
                atexit.register(self.close)

    def close(self) -> None:
        """Stop a private cluster. A user's own is left running."""
        with self._lock:
            connection, self._connection = self._connection, None
            atexit.unregister(self.close)
            if connection:
                connection.close()

    def parallelism(self) -> int:
        self.connect()
        return max(1, int(self._slots()))

    def offer(self) -> Offer:
        if self.private and not self._connection:
            return Offer(self._workers, self.seconds_to_start, self.seconds_per_stage)
        self.connect()
        return Offer(self._free_slots(), 0, self.seconds_per_stage)

    def shares_disk(self) -> bool:
        """Unless told, ask each machine whether it sees a file in the client's TMPDIR."""
        if self._shared_disk is None and not self.private:
            self.connect()
            with tempfile.NamedTemporaryFile(prefix="anabranch-probe-") as probe:
                path = probe.name
                seen = list(self._everywhere(lambda: os.path.exists(path)))
            self._shared_disk = bool(seen) and all(seen)
        return self._shared_disk is not False


def check_reachable(system: str, address: str, default_port: int, advice: str) -> None:
    """Fail at once if nothing listens there. The systems' own clients keep trying for minutes."""
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        place = (url.hostname, url.port or default_port)
        socket.create_connection(place, _CONNECT_SECONDS).close()
    except (OSError, ValueError) as error:
        raise EngineError(
            f"No {system} cluster answers at {address} ({error}).\n{advice}"
        ) from error


def python_mismatch(system: str, theirs: str, advice: str) -> EngineError:
    return EngineError(
        f"The {system} cluster runs Python {theirs}, and this program Python "
        f"{sys.version_info.major}.{sys.version_info.minor}. Functions cannot travel between "
        f"them.\n{advice}"
    )


@contextlib.contextmanager
def environment(**variables: str) -> Iterator[None]:
    """Set variables while a system that reads them starts."""
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
