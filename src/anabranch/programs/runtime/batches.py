"""Divide a batch of calls between the workers, and put their outcomes together again."""

from array import array
from collections.abc import Sequence
from typing import Any

from anabranch.programs.runtime.loading import LoadedProgram, RouteStamp
from anabranch.vats.bulk import CallOutcome, Singles
from anabranch.vats.scope import thread

WorkerCalls = tuple[int, bytes]
"""(worker, the pickled arguments of its calls)"""


def divide(
    router: LoadedProgram, name: str, calls: Sequence[Any], count: int, caller: int
) -> tuple[Sequence[int], RouteStamp, list[WorkerCalls]]:
    """Give the worker of each call, the stamp, and the parts."""
    router.turn += len(calls)
    workers, stamp = router.route(name, calls, {}, count, caller, router.turn - len(calls))
    single, items = (True, calls.values) if isinstance(calls, Singles) else (False, calls)
    shares: list[list[Any]] = [[] for _ in range(count)]
    for worker, item in zip(workers, items, strict=True):
        shares[worker].append(item)
    parts = [
        (worker, thread.scope.pack((single, share), f"The calls of {name}()", "calls"))
        for worker, share in enumerate(shares)
        if share
    ]
    return bytes(workers) if count <= 256 else array("H", workers), stamp, parts


def calls_in(part: bytes) -> Sequence[Any]:
    single, share = thread.scope.loads(part)
    return Singles(share) if single else list(share)


def merge_outcomes(workers: Sequence[int], answers: list[list[CallOutcome]]) -> list[CallOutcome]:
    if not any(answers):
        return []
    numbers: dict[int, list[int]] = {worker: [] for worker in sorted(set(workers))}
    for number, worker in enumerate(workers):
        numbers[worker].append(number)
    pairs = zip(numbers.values(), answers, strict=True)
    return [(own[n], ok, value) for own, outcomes in pairs for n, ok, value in outcomes]
