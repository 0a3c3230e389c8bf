"""Feed a method of a service or a vat from a stream. In a batch job the client makes the calls."""

from functools import partial
from typing import Any, NoReturn

from anabranch.base.errors import UsageError
from anabranch.connectors.sink import Sink, check_divert
from anabranch.streams import plan
from anabranch.streams.plan import Divert, Label
from anabranch.streams.tasks.context import FailedCall


class CallSink(Sink[Any]):
    """Calls `method(record)`, or with `star`, `method(*record)`. From a live job, exactly once."""

    def __init__(self, method: Any, *, star: bool = False, on_error: Divert | None = None) -> None:
        from anabranch.vats.bulk import check_method

        self._details = check_method(method), bool(star), check_divert(on_error)

    def __str__(self) -> str:
        return f"calls({self._method_name()})"

    def _method_name(self) -> str:
        from anabranch.vats.references import method_name

        return method_name(self._details[0])

    def step(self, *, wanted: bool = False) -> plan.CallStep:
        method, star, on_error = self._details
        label = Label.here("call", self._method_name())
        return plan.CallStep(label, method, star, on_error, wanted)

    def begin(self) -> NoReturn:
        raise UsageError(
            f"{self} is for write, start and tee. In a workflow, use operations.Call(method)."
        )

    def writer(self, ticket: Any) -> NoReturn:
        self.begin()

    def commit(self, ticket: Any, receipts: list[Any]) -> NoReturn:
        self.begin()

    def appender(self) -> NoReturn:
        self.begin()


def in_client(step: plan.CallStep) -> list[plan.RecordStep]:
    calling = plan.MapBatchesStep(step.label, partial(_call, step), size=4096)
    return [calling, plan.MapStep(step.label, result_of_call, step.on_error, timed=step.timed)]


def _call(step: plan.CallStep, batch: list[Any]) -> list[Any]:
    from anabranch.vats import bulk, verbs

    records = [timed[2] for timed in batch] if step.timed else batch
    outcomes = verbs.wait(bulk.call_all(step.method, records, step.star, step.wanted))
    results = [
        (n, result if succeeded else FailedCall(records[n], bulk.error_of(step.method, result)))
        for n, succeeded, result in sorted(outcomes, key=lambda outcome: outcome[0])
        if step.wanted or not succeeded
    ]
    return [(*batch[n][:2], result) if step.timed else result for n, result in results]


def result_of_call(result: Any) -> Any:
    if type(result) is FailedCall:
        raise result.error
    return result
