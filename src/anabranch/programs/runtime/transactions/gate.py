"""A worker's side of taking turns with transactions: while its gate is closed, calls wait here."""

from functools import partial
from typing import Any

from anabranch.programs.compiled import CompiledProgram
from anabranch.vats import verbs
from anabranch.vats.containers import List
from anabranch.vats.references import Promise, Ref


class Gate:
    """A worker has one from when it is closed until all that waited has started.

    A call that has waited is sent to the worker again, so that it has a turn of its own.
    """

    def __init__(self, worker: Ref[Any], controller: Ref[Any]) -> None:
        self._worker, self._controller = worker, controller
        self._closed_for: int | None = None
        """The version of the program whose transactions run. None while the gate is open."""
        self._calls: List[tuple[tuple[Any, ...], Ref[Any]]] = List()
        """(the arguments of `start_call`, resolver)"""
        self._queue_waits: bool | None = None
        """If the worker's queue waits: whether its next slice is a careful one."""
        self._has_asked = False
        self._releases = 0
        """How many groups of calls are on their way back to the worker."""
        self._quiet: Ref[Any] | None = None
        """The resolver by which the coordinator hears that no call is under way."""

    def guards(self, method: str, program: CompiledProgram) -> bool:
        """Must calls of this method wait? All must if the gate was closed for another version of
        the program, whose writes may be on their way to fields that this version does not guard."""
        return method in program.guarded or self._closed_for not in (None, program.version)

    @property
    def is_closed(self) -> bool:
        return self._closed_for is not None

    @property
    def is_unused(self) -> bool:
        return not (self.is_closed or self._releases or len(self._calls))

    @property
    def awaits_quiet(self) -> bool:
        return self._quiet is not None and not self._releases

    def tell_quiet(self, clock: int) -> None:
        assert self._quiet is not None
        self._quiet.resolve(clock)
        self._quiet = None

    def close(self, version: int) -> Promise[int]:
        if self._closed_for is None:  # those that came while it was open go first
            self._release()
        self._closed_for = version
        answer, self._quiet = verbs.promise()
        return answer

    def open(self) -> None:
        self._closed_for, self._has_asked = None, False
        self._release()

    def hold(self, *call: Any) -> Promise[Any]:
        answer, resolver = verbs.promise()
        self._calls.append((call, resolver))
        self._ask_to_open()
        return answer

    def hold_queue(self, careful: bool) -> None:
        self._queue_waits = careful
        self._ask_to_open()

    def note_released(self) -> None:
        self._releases -= 1
        if not self.is_closed:
            self._release()

    def _ask_to_open(self) -> None:
        if self.is_closed and not self._has_asked:
            self._has_asked = True
            self._controller.open_gates()

    def _release(self) -> None:
        careful, self._queue_waits, worker = self._queue_waits, None, self._worker
        if len(self._calls) or careful is not None:
            for call, resolver in self._calls:
                verbs.when(worker.start_call(*call), resolver.resolve, resolver.reject)
            self._calls.clear()
            if careful is not None:
                verbs.when(
                    worker.resume_queue(careful), None, partial(worker.queue_failed, careful)
                )
            self._releases += 1
            worker.released()
