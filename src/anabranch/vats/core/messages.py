"""What vats send each other, and how a vat's id says where it runs.

A message is a plain tuple, `(kind, target, asker, promise, *details)`. Its answer settles that
promise of `asker`, and an asker of 0 wants none. Users' values are in it as bytes, so it can be
routed, kept and refused without their classes. These shapes are part of the store format.
"""

import pickle
import re
from typing import Any, NamedTuple

from anabranch.base.errors import UsageError

Message = tuple[Any, ...]
Outcome = tuple[bool, bytes]
"""True and a pickled value, or False and a pickled `Failure`."""

DONE: Outcome = (True, pickle.dumps(None, 5))

CALL = 0  # object's number, method, arguments, once; and if it is traced, its trace
SETTLE = 1  # promise, outcome
CALLBACK = 2  # callbacks and their data, pinned objects, the outcome to hand them or None
EXPIRE = 3  # the time-out's promise, the promise that it watches, seconds
CREATE = 4  # name, class name, the constructor's call
WAKE = 5
DESTROY = 6  # object's number
RESUME = 7  # a target of 0 means every vat of the host
SHORTEN_LOGS = 8  # for a host, and only from the owner. Answered with whether they are short now
CONTINUE = 9  # a waiting method's promise, the outcome of its await, why it must be held or None
CANCEL = 10  # the asker and the promise of an earlier call
ADD_EFFECT = 11  # the effect. Its target is `queue_address`
DROP_EFFECT = 12  # the effect's vat and promise. Likewise
HELD = 13  # for a client: its promise, and why the method that should answer it is on hold
CANCEL_ALL = 14  # from an operator
RETRY_EFFECT = 15  # the effect's vat and promise. Its target is `queue_address`
CALL_AGAIN = 16  # from an operator: a method's name. Answered as soon as the method is found
_KINDS = {SETTLE: "an answer", CALLBACK: "a callback", EXPIRE: "a time-out", CANCEL: "cancel"}
_KINDS |= {CREATE: "spawn", WAKE: "spawn", DESTROY: "destroy", CONTINUE: "a method that had waited"}
_KINDS |= {CANCEL_ALL: "cancel", RESUME: "retry", CALL_AGAIN: "retry"}

SLOTS = 1 << 10
GATEWAY, NOWHERE = SLOTS, 2 * SLOTS
"""No epoch gives these ids. The first is the vat that carries calls to other clusters, made when
it is first called. The second is never a vat."""
GATEWAY_CLASS = "anabranch:Gateway"
"""A stored name, so that this package need not know which one has the class."""
_SERIALS = 1 << 30


class Packet(NamedTuple):
    """Hosts are numbered from 0, and a client is negative. `data` is a pickled list of messages."""

    sender: int
    receiver: int
    acknowledged: int
    first: int = 0
    data: bytes = b""


class Placement(NamedTuple):
    """The low bits of a vat's id are its slot, so routing needs no directory."""

    hosts: int
    lenient: bool = False
    """Accept the name of a host that does not exist, as `hosts=0` must."""

    def peer_of(self, address: int) -> int:
        return address if address < 0 else address % SLOTS % self.hosts

    def slot_on(self, host: object) -> int:
        found = re.fullmatch(r"host-(\d{1,3})", host) if isinstance(host, str) else None
        if found is None or not (self.lenient or int(found[1]) < self.hosts):
            names = ", ".join(map(host_name, range(self.hosts)))
            raise UsageError(f"There is no host {host!r}. The hosts are: {names}.")
        return int(found[1])


def host_name(host: int) -> str:
    return f"host-{host}"


def describe_vat(vat: int, name: str | None = None, class_name: str | None = None) -> str:
    label = f"vat {vat:x}" if name is None else f"vat {name!r}"
    return f"{label} ({class_name.partition(':')[2]})" if class_name else label


def describe(message: Message) -> str:
    return f"{message[5]}()" if message[0] == CALL else _KINDS.get(message[0], "a request")


def queue_address(slot: int) -> int:
    """Give an address on the host that has this slot, which no vat has."""
    return NOWHERE + slot


def timed_out(seconds: float) -> str:
    return f"No answer came within {seconds:g} s. The call may have run, or may yet."


class VatIds:
    """Makes ids that are never used twice, since no two hosts or clients share an epoch."""

    def __init__(self, epoch: int, placement: Placement) -> None:
        self._epoch, self.placement = epoch, placement
        self._serial = self._slot = 0

    def new(self, host: str | int | None) -> int:
        """`host` is a host's name, or a slot."""
        if host is None:
            slot, self._slot = self._slot, (self._slot + 1) % SLOTS
        elif type(host) is int:
            slot = host % SLOTS
        else:
            slot = self.placement.slot_on(host)
        self._serial += 1
        if self._serial >= _SERIALS:
            raise UsageError("One process cannot spawn more vats than this. Restart the cluster.")
        return (self._epoch * _SERIALS + self._serial) * SLOTS + slot


def payload_bytes(message: Message) -> int:
    """Give the size of a call's arguments, or of an answer."""
    if message[0] == CALL:
        return len(message[6])
    return len(message[5][1]) if message[0] == SETTLE else 0
