"""Divide a batch of calls between the workers, and put their outcomes together again."""

from array import array
from collections.abc import Sequence
from typing import Any

from anabranch.base.failures import Failure
from anabranch.programs.runtime.loading import LoadedProgram, RouteStamp
from anabranch.vats import verbs
from anabranch.vats.bulk import CallOutcome, Singles
from anabranch.vats.references import Promise, Ref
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
    parts = [(worker, part_of(name, share, single)) for worker, share in enumerate(shares) if share]
    return bytes(workers) if count <= 256 else array("H", workers), stamp, parts


def part_of(name: str, calls: list[Any], single: bool = False) -> bytes:
    data: bytes = thread.scope.pack((single, calls), f"The calls of {name}()", "calls")
    return data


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


def send_call(
    router: LoadedProgram, workers: list[Ref[Any]], turn: int, name: str, args: Any, kwargs: Any
) -> Promise[Any]:
    """Send one call to the worker on which it starts."""
    (worker,), stamp = router.route(name, [args], kwargs, len(workers), 0, turn)
    return workers[worker].call(name, stamp, args, kwargs)


def answer_batch(resolver: Ref[Any], answers: list[Any]) -> None:
    """`answers` has two items for each chunk: the number of its first call, and then its outcomes
    or a promise of them."""
    if any(isinstance(answer, Promise) for answer in answers):
        verbs.when(verbs.when(verbs.gather(answers), _renumbered), resolver.resolve)
    else:
        resolver.resolve(_renumbered(answers))


def only_outcome(outcomes: list[CallOutcome]) -> Any:
    ((_, succeeded, result),) = outcomes
    if not succeeded:
        raise result.exception(thread.scope)
    return result


def calls_failed(calls: Any, error: Exception) -> list[CallOutcome]:
    return [(call, False, Failure.of(error, thread.scope)) for call in calls]


def flatten_outcomes(lists: list[Any]) -> list[CallOutcome]:
    return [outcome for outcomes in lists for outcome in outcomes]


def _renumbered(answers: list[Any]) -> list[CallOutcome]:
    pairs = zip(answers[::2], answers[1::2], strict=True)
    return [(first + call, *rest) for first, outcomes in pairs for call, *rest in outcomes]
