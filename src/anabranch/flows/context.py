"""What an operation's callbacks and a strategy's hooks are given, and can do.

These are interfaces. `runtime/turn_context.py` and `placing.py` implement them.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from anabranch.connectors.source import Place
from anabranch.vats.references import Promise
from anabranch.vats.status import HostInfo

T = TypeVar("T")
NO_KEY: Any = object()


class Worker(NamedTuple):
    """What `ctx.spawn` gives and `ctx.send` takes. It is plain data."""

    number: int
    role: str


class Batch(list[Any]):
    """Records that came to one port."""

    __slots__ = ("port",)

    def __init__(self, records: Iterable[Any], port: str) -> None:
        super().__init__(records)
        self.port = port


class Context(ABC):
    """The `ctx` of callbacks, and of every hook but `deploy`. It lasts for one hook."""

    __slots__ = ("deployment", "key", "operation", "port")

    deployment: Any
    """What the strategy's `deploy` hook gave."""
    key: Any
    """The key whose state a callback was given. It is unset unless the strategy sets it."""
    operation: Any
    port: str | None
    """The port of the batch."""

    # For operations

    @abstractmethod
    def emit(self, record: Any, port: str | None = None) -> None:
        """Output a record. It is passed on after the batch, so do not change it meanwhile."""

    @abstractmethod
    def emit_all(self, records: Iterable[Any], port: str | None = None) -> None:
        """Output each of the records."""

    @abstractmethod
    def set_timer(self, seconds: float, key: Any = NO_KEY) -> None:
        """Have `on_timer` called for the current key, or another. It replaces the key's last."""

    @abstractmethod
    def cancel_timer(self, key: Any = NO_KEY) -> None: ...

    @property
    @abstractmethod
    def watermark(self) -> float:
        """No record of an earlier time is still to come, unless it is late."""

    @abstractmethod
    def wake_at(self, time: float, key: Any = NO_KEY, *, flush: bool = True) -> None:
        """Have `on_watermark` called for the key once the watermark reaches `time`, or at an
        earlier time that was asked for. With `flush`, the end of input brings it that far."""

    @abstractmethod
    def late(self, records: list[Any], port: str = "late") -> None:
        """Count records as late, and pass them to the port if it is linked, or else to the log."""

    @abstractmethod
    def stamp(self, times: list[float]) -> list[int]:
        """For an operation with `timing`: note its batch's times. Give the indexes of the late."""

    @abstractmethod
    def place(self, index: int, record: Any) -> Place | None:
        """Say where a record of the batch came from, if it is straight from a source."""

    @abstractmethod
    def then(self, promise: Promise[Any], payload: Any) -> None:
        """Have `resume(payload, value, ctx)` called when the promise resolves, in the order of
        these calls. Until then the batch counts as in flight."""

    @abstractmethod
    def pace(self, items: Iterable[T], unit: int = 1) -> Iterable[T]:
        """Give the items, one for each record of the batch, but stop when they take too long.

        The hook is then called again with the rest. It stops only after a multiple of `unit`, and
        only in a hook that is marked with `ab.paces`.
        """

    @abstractmethod
    def explain_error(self) -> None:
        """Say that the error being raised has its own note of the record."""

    @abstractmethod
    def enough(self) -> None:
        """End the sources that lead to this node, as though they had run out."""

    # For strategies

    @property
    @abstractmethod
    def workers(self) -> int: ...

    @property
    @abstractmethod
    def worker(self) -> Worker:
        """The worker whose turn this is. In `deliver` it is the sender, of any node."""

    @property
    @abstractmethod
    def local(self) -> dict[Any, Any]:
        """This sender's own routing state for the node. It is saved whole, so keep it small."""

    @property
    @abstractmethod
    def timers(self) -> Mapping[Any, float]:
        """When each of this worker's timers is due, by `ab.now()`."""

    @property
    @abstractmethod
    def deadlines(self) -> Mapping[Any, float]:
        """The watermark at which each of this worker's keys is to be woken."""

    @property
    @abstractmethod
    def last_deadline(self) -> float:
        """The watermark to which the end of input would bring this worker."""

    @abstractmethod
    def send(self, worker: Worker, records: Sequence[Any], port: str | None = None) -> None:
        """Copy records to one of the node's workers. Their port stays, or takes any name."""

    @abstractmethod
    def forward(self, records: Sequence[Any], port: str | None = None) -> None:
        """Pass records out of the node, past the `output` hook. The port is one of its outputs."""

    @abstractmethod
    def discard_output(self) -> None:
        """Drop what the operation has emitted in this hook."""

    def fetch_timers(self, keys: list[Any]) -> None:  # noqa: B027
        """Say that this hook may use these keys' timers, so that they are loaded together."""

    def next_keys(self, states: Mapping[Any, Any]) -> list[Any]:
        """In `finish` or `rescale`: give some of the keys. The hook is then called again for more.

        In `rescale`, keys that have only a timer come too. In a hook that is not marked with
        `ab.paces`, all keys come at once.
        """
        raise NotImplementedError

    def reroute(self, groups: list[Worker], why: str) -> None:
        """In a worker: ask for key groups to move, so that they are as in these `KeyGroups`.

        Nothing happens if the job is already moving some, or has since `ctx.deployment` was made.
        """
        raise NotImplementedError

    def note(self, text: str) -> None:
        """Add a line to the node's `decisions` in the job's status."""
        raise NotImplementedError


class Deploying(ABC):
    """The `ctx` of a strategy's `deploy` hook."""

    operation: Any
    workers: int
    """The strategy's `workers`, or else the number of hosts at the first deployment."""
    hosts: list[HostInfo]

    @abstractmethod
    def spawn(
        self,
        state: Any = None,
        role: str | None = None,
        *,
        host: str | None = None,
        label: str | None = None,
        near: Worker | None = None,
        away_from: Worker | None = None,
    ) -> Worker:
        """Make a worker. By default workers take the hosts in turn.

        `label` is "name" or "name=value". `near` shares another worker's host, and `away_from`
        avoids it if there is a choice.
        """
