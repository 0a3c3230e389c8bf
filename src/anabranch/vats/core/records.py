"""What the core reads from a store, and what it asks a driver to do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from anabranch.base.sizes import KB, MB
from anabranch.vats.core.messages import Message, Outcome, Placement

OWN_DEATH, OUTSIDE_DEATH, BLAME_LIMIT = 3, 1, 9
"""Points of blame for the work that a host was running when it died. At the limit, that work is
given up. An exit, a crash or a hang counts most. SIGKILL counts less: the work may have run out of
memory, but the cause is as likely to lie outside."""

NEVER_DUE = 1e300
"""The time of a timer that keeps the message of a method on hold. Resuming makes it due."""


@dataclass(frozen=True)
class Limits:
    """The simulator varies these, so that small tests reach every path."""

    group_seconds: float = 0.01
    group_turns: int = 20_000
    group_bytes: int = 8 * MB
    """A group ends once it has this much to send. Committing it takes several times as much."""
    turn_seconds: float = 0.1
    """After this long, a job's worker leaves the rest of a batch for a later turn."""
    slice_records: int = 10**9
    """A batch of more than this many records is cut, however quick it is."""
    shared_seconds: float = 0.002
    """A reader gives text to a helper only if its steps would take this long."""
    step_bytes: int = 16 * MB
    """What one step of a worker may have in flight before it waits."""
    careful_seconds: float = 1.0
    """For how long turns run singly after a failure."""
    window_bytes: int = 4 * MB
    """What may be unacknowledged on one lane. The rest waits in the store."""
    resend_seconds: float = 1.0
    page: int = 1000
    """How many timers or held messages are read at once."""
    resident_vats: int = 2000
    idle_seconds: float = 60.0
    log_bytes: int = 32 * KB
    """Changes are not compacted before they take this much."""
    snapshot_part_bytes: int = 256 * KB
    memory: int | None = None
    """The bytes that a host's vats may take."""
    replay_seconds: float = 1.5
    """A vat whose log would take longer to read moves its large containers' entries to pages."""
    effects: int = 32
    """How many effects of one function run at a time, unless its policy says otherwise."""
    once_seconds: float = 24 * 3600.0
    client_calls: int = 20_000
    """How many of a client's calls to one host may be uncommitted before it waits."""


class Clock(NamedTuple):
    now: Callable[[], float]
    """Seconds since 1970, for what is stored."""
    ticks: Callable[[], float]
    """Seconds that never jump."""


class Incarnation(NamedTuple):
    """One start of a host."""

    home: str
    host: int
    placement: Placement
    client: int
    """The address of the owner's client."""
    epoch: int
    blame: int
    """For the death of the previous incarnation. 0 after a clean stop."""
    attempts: str
    salt: str
    """Random, so that effects' keys differ between stores, restored copies too."""


class MessageBatch(NamedTuple):
    first: int
    last: int
    data: bytes


class VatRow(NamedTuple):
    name: str | None
    class_name: str
    born: bool
    state: bytes
    """The pickled state. Until the constructor has run (`born`), it is the constructor's call."""
    generation: int = 0
    has_failed: bool = False
    """Whether its last error has ended its work."""


class OnceRow(NamedTuple):
    at: float
    fingerprint: int
    promise: int
    outcome: Outcome | None


class Effect(NamedTuple):
    vat: int
    promise: int
    key: str
    name: str
    call: bytes
    due: float
    retries: int
    failures: int = 0
    running: bool = False
    blame: int = 0
    error: str = ""
    queue: str = ""
    """Its function's name. If that has a policy, "module:qualified name"."""
    slot: int = 0
    """It runs on the host that has this slot."""
    started: float = 0.0
    """When its last attempt started."""
    origin: str = ""
    """Its vat, as a log names it."""
    trace: str = ""


class LastError(NamedTuple):
    at: float
    method: str
    failed: bool
    """Whether it ended work whose outcome no code of the vat was waiting for."""
    failure: bytes


class MethodRow(NamedTuple):
    """An `async def` method that waits. All but `frames` is for the status."""

    name: str
    label: str
    place: str
    """The file and the line of the await."""
    since: float
    trouble: str
    """Why it is on hold, if it is."""
    frames: bytes


class Hold(NamedTuple):
    """Why a vat takes no messages. They are kept."""

    state: str
    """"paused" by its own turn, or "asleep" because it cannot be loaded."""
    reason: str
    cause: bytes | None = None


class Notice(NamedTuple):
    """A line for the owner's log."""

    level: int
    text: str
    once: bool = False
    payload: object = None
    """In place of a line of ours: a `Span`, or a `LogLine` of the user's code."""


@dataclass(slots=True)
class Commit:
    """One transaction. In a dict, None deletes the row."""

    host: int
    epoch: int
    number: int
    """Counts the commits since the host started, so that one in doubt can safely be repeated."""
    attempts: str = ""
    last: bool = False
    lanes: list[tuple[int, int, int]] = field(default_factory=list)
    """(peer, sent, received)"""
    batches: list[tuple[int, MessageBatch]] = field(default_factory=list)
    acknowledged: list[tuple[int, int]] = field(default_factory=list)
    errors: dict[int, LastError] = field(default_factory=dict)
    recovered: dict[tuple[int, str], None] = field(default_factory=dict)
    """(vat, method): it has been started again, so it no longer counts as failed. "" is any."""
    skipped: list[tuple[int, float, str]] = field(default_factory=list)
    """(a job's controller, when, the JSON of a record that was skipped)"""
    former_clients: list[int] = field(default_factory=list)
    """Clients that have left, whose lanes are deleted."""
    created: dict[int, VatRow] = field(default_factory=dict)
    saved: list[tuple[int, str, bytes | None, bytes]] = field(default_factory=list)
    """(vat, class name, summary, state)"""
    changes: list[tuple[int, int, int, bytes]] = field(default_factory=list)
    """(vat, generation, number, data)"""
    compacted: list[tuple[int, int]] = field(default_factory=list)
    """(vat, the generation whose snapshot is now whole)"""
    pruned: list[tuple[int, int, int]] = field(default_factory=list)
    """(vat, generation, number): the changes before this one go."""
    pages: dict[int, bytes] = field(default_factory=dict)
    segments: list[tuple[int, int, int, int]] = field(default_factory=list)
    """(first page, last page, vat, table) of those that the pages make."""
    merged: list[tuple[int, int]] = field(default_factory=list)
    """(first page, last page) of the segments that go."""
    dropped_tables: list[tuple[int, int]] = field(default_factory=list)
    """(vat, table)"""
    promises: list[tuple[int, int, bool, bytes | None]] = field(default_factory=list)
    """(vat, number, whether it is pending, data)"""
    timers: dict[tuple[int, int], tuple[float, Message] | None] = field(default_factory=dict)
    effects: dict[tuple[int, int], Effect | None] = field(default_factory=dict)
    rates: dict[str, float] = field(default_factory=dict)
    """When the next effect of each queue may start."""
    methods: dict[tuple[int, int], MethodRow | None] = field(default_factory=dict)
    resumed: list[int] = field(default_factory=list)
    """The vats whose methods on hold try again. 0 stands for all."""
    once: dict[tuple[int, str], OnceRow] = field(default_factory=dict)
    forget_once_before: float | None = None
    holds: dict[int, Hold | None] = field(default_factory=dict)
    held: list[Message] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    destroyed: dict[int, None] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """The bytes of its messages, state and promises."""
        size = sum(map(len, self.pages.values()))
        for _, batch in self.batches:
            size += len(batch.data)
        for row in (*self.saved, *self.changes, *self.promises):
            size += len(row[3] or b"")
        return size + sum(len(row.frames) for row in self.methods.values() if row)


class Reader(Protocol):
    """The committed contents of a store. Raises `StoreError` for what it cannot read."""

    def lanes(self, host: int) -> list[tuple[int, int, int]]: ...

    def batches(self, host: int, peer: int, after: int, size: int) -> list[MessageBatch]:
        """Give the batches that end after a sequence number, until they reach `size` bytes."""

    def clients(self) -> set[int]:
        """Give the addresses of those that are attached."""

    def setting(self, name: str) -> Any: ...

    def effect(self, vat: int, number: int) -> Effect | None: ...

    def timers_of(self, vat: int, count: int) -> list[Message]: ...

    def vat(self, vat: int) -> VatRow | None: ...

    def describe(self, vat: int) -> str: ...

    def changes(self, vat: int, generation: int) -> Iterator[tuple[int, int, bytes]]:
        """Give (generation, number, data) from a generation on, in order."""

    def pages(self, numbers: Sequence[int]) -> dict[int, bytes]: ...

    def promises(self, vat: int) -> list[tuple[int, bytes]]: ...

    def once(self, vat: int, key: str) -> OnceRow | None: ...

    def has_once_before(self, time: float) -> bool: ...

    def timers(self, host: int, until: float, count: int) -> list[tuple[int, Message]]:
        """Give the number and the message of the earliest timers that are due."""

    def next_timer(self, host: int) -> float: ...

    def effects(self, host: int, queue: str, count: int) -> list[Effect]:
        """Give the earliest effects that are not running."""

    def effect_queues(self, host: int) -> dict[str, float]:
        """Give when the first effect of each queue is due."""

    def next_start(self, queue: str) -> float: ...

    def has_vat(self, vat: int) -> bool: ...

    def method(self, vat: int, number: int) -> MethodRow | None: ...

    def held(self, host: int, after: int, count: int) -> list[tuple[int, Message]]: ...
