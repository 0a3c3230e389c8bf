"""Share this process's clusters among its live engines, since a store has one owner."""

import threading
from dataclasses import dataclass, field
from typing import Any, Self

from anabranch.base.errors import UsageError
from anabranch.base.system.scratch import Scratch
from anabranch.vats.cluster import Cluster
from anabranch.vats.owner import Owner

_lock = threading.RLock()


@dataclass
class _SharedCluster:
    cluster: Cluster
    options: dict[str, Any]
    scratch: Scratch | None
    leases: set["Lease"] = field(default_factory=set)

    def close(self) -> None:
        try:
            self.cluster.close()
        finally:
            if self.scratch:
                self.scratch.close()


_open: dict[str, _SharedCluster] = {}


class Lease:
    """A lasting store is closed with its last lease. A temporary one stays warm for the next."""

    def __init__(self, given: Owner | None, home: str | None, options: dict[str, Any]) -> None:
        self.idle = False
        """Set when its job has ended, so that the store may be opened with other options."""
        self.is_temporary = given is None and home is None
        self._key = home or repr(options)
        self._shared = None if given else self._share(home, options)
        self.cluster: Owner = given or self._shared.cluster  # type: ignore[union-attr]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.release()

    def release(self) -> None:
        with _lock:
            if self._shared and self in self._shared.leases:
                self._shared.leases.remove(self)
                if not self._shared.leases and not self._shared.scratch:
                    self._shared.close()

    def _share(self, home: str | None, options: dict[str, Any]) -> _SharedCluster:
        with _lock:
            shared = _open.get(self._key)
            if shared and not shared.cluster.closed and shared.options != options:
                if not all(lease.idle for lease in shared.leases):
                    raise UsageError(
                        f"A job of this process is using {shared.cluster} with {shared.options}.\n"
                        "Stop it first, or pass the same options."
                    )
                shared.close()
            if shared is None or shared.cluster.closed:
                scratch = None if home else Scratch()
                cluster = Cluster(home or (scratch.folder / "store").path, **options)  # type: ignore[union-attr]
                shared = _open[self._key] = _SharedCluster(cluster, options, scratch)
            shared.leases.add(self)
            return shared


def close_unused() -> None:
    with _lock:
        for key in [key for key, shared in _open.items() if not shared.leases]:
            _open.pop(key).close()
