"""Decide which entries to fetch, so that one round serves as many calls of the queue as it can.

Most keys follow from a call's arguments. Where a method computes keys from what it reads, later
calls are run ahead of their turn to find them. Like the copies, none of this is saved.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from anabranch.base.keys import PLAIN, stable_hashes
from anabranch.base.sizes import MB
from anabranch.programs.runtime.batches import calls_in
from anabranch.programs.runtime.loading import ProgramCode
from anabranch.programs.runtime.transactions.entries import (
    MAX_BYTES,
    MAX_KEYS,
    Wanted,
    Writes,
    size_of,
)
from anabranch.programs.runtime.transactions.field_use import routable
from anabranch.programs.runtime.transactions.running import Copies, arguments_of, run_ahead
from anabranch.programs.runtime.transactions.shards import Fetched
from anabranch.vats.containers.tracking import restored
from anabranch.vats.core.vat import Vat

_KEPT_BYTES = 32 * MB
_MAX_RUNS_AHEAD = 3
Requests = dict[int, list[tuple[str, bool, tuple[Any, ...]]]]
"""By worker: the `parts` of `shards.read`."""


class Planner:
    """A call's number is how many calls entered the coordinator's queue before it."""

    def __init__(self, code: ProgramCode, vat: Vat) -> None:
        self.code, self._vat = code, vat
        self.program = code.router
        self.copies = Copies(self.program)
        memory = vat.host.limits.memory
        self._kept_bytes = _KEPT_BYTES if memory is None else min(_KEPT_BYTES, memory // 8)
        self.extra_bytes = self._kept_bytes // 8
        """How much a worker may send for calls other than the first."""
        self.planned = 0
        """The number of the first call whose arguments have not been looked at."""
        self._runs_ahead: dict[int, int] = {}
        """How often each call that may still miss something has been run ahead."""
        self._needed: dict[str, Wanted] = {}
        self._extra: dict[str, dict[Any, None]] = defaultdict(dict)
        self._batch: tuple[bytes, Sequence[Any]] = b"", ()

    def calls_in(self, data: bytes) -> Sequence[Any]:
        """A stream's batch is unpickled once, however many turns take calls from it."""
        if self._batch[0] is not data:
            self._batch = data, calls_in(data)
        return self._batch[1]

    def forget(self) -> None:
        self.copies, self.planned, self._runs_ahead = Copies(self.program), 0, {}

    def forget_if_large(self) -> None:
        if sum(copies.bytes for copies in self.copies.values()) > self._kept_bytes:
            self.forget()

    def need(self, wanted: dict[str, Wanted]) -> None:
        """The first call cannot go on without these."""
        self._needed = {field: own for field, own in wanted.items() if any(own)}

    def look_at(self, calls: list[Any], first: int) -> None:
        """Note the keys that the arguments of new calls give. `calls[0]` has number `first`."""
        program, start = self.program, max(self.planned, first)
        for number, (name, arguments, _) in enumerate(calls[start - first :], start):
            method = program[name]
            try:
                args, kwargs = arguments_of(arguments)
                for field, key in method.predicted(args, kwargs):
                    stored_key = key if type(key) in PLAIN else routable(key)
                    if not self.copies[field].has(stored_key):
                        self._extra[field][stored_key] = None
            except Exception:  # the call will meet the error where the method does
                continue
            if not method.is_predictable:
                self._runs_ahead.setdefault(number, 0)
        self.planned = max(self.planned, first + len(calls))

    def run_ahead(self, calls: list[Any], first: int) -> int:
        """While the first call waits for a fetch, run later ones to learn which keys they need.

        Give how many calls were run.
        """
        self._runs_ahead = {number: n for number, n in self._runs_ahead.items() if number > first}
        numbers = [number for number in self._runs_ahead if number < first + len(calls)]
        chosen = [calls[number - first] for number in numbers]
        found = run_ahead(self.program, self.copies, self._vat, chosen) if chosen else []
        for number, wanted in zip(numbers, found, strict=False):
            self._runs_ahead[number] += 1
            if wanted is None or self._runs_ahead[number] >= _MAX_RUNS_AHEAD:
                del self._runs_ahead[number]
            for field, own in (wanted or {}).items():
                self._extra[field].update(dict.fromkeys(own.keys))
        return len(found)

    def take_requests(self, workers: int) -> Requests:
        requests: Requests = defaultdict(list)
        parts = [(field, True, wanted) for field, wanted in self._needed.items()]
        parts += [(field, False, Wanted(list(keys))) for field, keys in self._extra.items()]
        self._needed, self._extra = {}, defaultdict(dict)
        for field, is_needed, (keys, count, whole) in parts:
            owned = _by_worker(list(dict.fromkeys(keys)), workers)
            for worker in range(workers) if count or whole else owned:
                requests[worker].append((field, is_needed, (owned[worker], count, whole)))
        return requests

    def absorb(self, answers: list[list[Any]], wholes: list[str], keys_asked: int) -> str | None:
        """Keep what the workers sent. Give the field that is too large to be read whole, if any."""
        by_field: dict[str, list[Fetched]] = defaultdict(list)
        for part in (Fetched(*part) for answer in answers for part in answer):
            by_field[part.field].append(part)
            self.copies[part.field].add(restored(part.keys), part.pieces)
            keys_asked -= len(part.keys)
        if keys_asked:  # the answers were cut short
            self.planned = 0
        for field, parts in by_field.items():
            if counts := [part.count for part in parts if part.count is not None]:
                self.copies[field].count = sum(counts)
        for field in wholes:
            shares = [part.whole for part in by_field[field] if part.whole is not None]
            entries = sorted((entry for share in shares for entry in share), key=lambda x: x[0])
            keys, pieces = [key for _, key, _ in entries], [piece for _, _, piece in entries]
            is_complete = len(shares) == len(answers)
            if not is_complete or len(keys) > MAX_KEYS or size_of(keys + pieces) > MAX_BYTES:
                return field
            self.copies[field].set_whole(restored(keys), pieces)
        return None

    def take_writes(self, workers: int) -> dict[int, dict[str, Writes]]:
        writes: dict[int, dict[str, Writes]] = defaultdict(dict)
        for field, copies in self.copies.items():
            written, inserted = copies.take_writes()
            for worker, keys in _by_worker(list(written), workers).items():
                new = {key: inserted[key] for key in keys if key in inserted} if inserted else {}
                writes[worker][field] = {key: written[key] for key in keys}, new
        return writes


def _by_worker(keys: list[Any], workers: int) -> dict[int, list[Any]]:
    owned: dict[int, list[Any]] = defaultdict(list)
    for key, code in zip(keys, stable_hashes(keys), strict=True):
        owned[code % workers].append(key)
    return owned
