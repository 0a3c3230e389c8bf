"""A test case of overlapping calls, as data whose `repr` is Python."""

from dataclasses import dataclass, field

KEYS = range(3)
"""The keys of every partitioned field. They are few, so that calls meet."""


@dataclass(frozen=True)
class Call:
    """Send a call without waiting for it."""

    sender: str
    """The "client", the client through ab."once", or the name of a vat."""
    method: str
    args: tuple
    kwargs: dict = field(default_factory=dict)
    delay: float = 0
    """How long a vat waits after its previous call, so that calls arrive during a deployment."""


@dataclass(frozen=True)
class Stream:
    """Start a live job that calls the method with each tuple of arguments."""

    method: str
    calls: list
    partitions: int = 1
    results: bool = False
    """Whether it uses the step `call`, which gives the results, in place of `sinks.calls`."""


@dataclass(frozen=True)
class Pause:
    seconds: float


@dataclass(frozen=True)
class CrashHosts:
    pass


@dataclass(frozen=True)
class ScaleHosts:
    hosts: int


@dataclass(frozen=True)
class StopStreams:
    """Stop the live jobs, and start them again."""


@dataclass(frozen=True)
class Deploy:
    workers: int
    version: int = 0
    renames_table: bool = False
    """Whether the read-only field gets a new name, which adds a field and drops one."""


@dataclass(frozen=True)
class Restart:
    """Kill the client and the hosts, start again, and deploy after `seconds` without the code."""

    hosts: int
    seconds: float
    deploy: Deploy


@dataclass(frozen=True)
class Scenario:
    versions: list
    """The sources of a class `Program`. The first one is deployed first."""
    rounds: list
    """Lists of steps. After each list, every call is waited for and the whole state is read."""
    commutes: bool = False
    """Whether the calls give the same results and the same state in any order."""
    workers: int = 1
    hosts: int = 1
    faults: bool = False
    seed: int = 0
    """The simulator's."""
