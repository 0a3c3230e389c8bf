"""Run the first calls of the queue in their order, and commit each to the copies.

Besides transactions, a batch may have calls that are not atomic and use one key, which saves
opening the gates for them. If such a call sends something, meets a limit or cannot be committed,
it is *declined*: it has changed nothing here, and goes to its worker.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

from anabranch.base import stored
from anabranch.base.errors import TransactionLimitError
from anabranch.programs.elements import Partitioned
from anabranch.programs.runtime.loading import LoadedMethod, LoadedProgram
from anabranch.programs.runtime.looking_ahead import Missing
from anabranch.programs.runtime.transactions.attempt import Attempt
from anabranch.programs.runtime.transactions.entries import (
    MAX_BYTES,
    MAX_KEYS,
    UNCHANGING,
    FieldCopies,
    Wanted,
    too_much,
)
from anabranch.programs.runtime.transactions.field_use import FieldUse, refuse_shared_values
from anabranch.programs.runtime.transactions.time_limit import GivenUp, Watch, run_watched
from anabranch.programs.views import view_of
from anabranch.vats.core.messages import DONE, Outcome
from anabranch.vats.core.outcomes import PASS_THROUGH, as_exception
from anabranch.vats.core.vat import Vat
from anabranch.vats.references import Promise
from anabranch.vats.scope import thread

MAX_SECONDS = 5.0
"""The time limit for one run of one transaction."""
_RUN_AHEAD_SECONDS = 0.2
_TURN_SECONDS, _TURN_BYTES = 0.02, MAX_BYTES // 6
_FIRST_LOOK_AHEAD = 64
_NO_KEYWORDS: dict[str, Any] = {}


def to_queue(name: str, args: Any, kwargs: Any) -> tuple[Any, ...] | bytes:
    """Give a call's arguments in a form that no run can change."""
    if not kwargs and UNCHANGING.issuperset(map(type, args)):
        return tuple(args)
    data: bytes = thread.scope.pack_call(name, args, kwargs)
    return data


def arguments_of(queued: tuple[Any, ...] | bytes) -> Any:
    """Give (args, kwargs) again."""
    return thread.scope.loads(queued) if type(queued) is bytes else (queued, _NO_KEYWORDS)


class Copies(dict[str, FieldCopies]):
    def __init__(self, program: LoadedProgram) -> None:
        self._elements = program.graph.elements

    def __missing__(self, field: str) -> FieldCopies:
        element = self._elements[field]
        assert isinstance(element, Partitioned)
        return self.setdefault(field, FieldCopies(element))


class _Runs:
    """Runs calls on an object of the user's class whose fields are views of the copies."""

    def __init__(self, program: LoadedProgram, copies: Copies, vat: Vat) -> None:
        self.program, self._copies, self.attempt = program, copies, Attempt(vat)
        self._instance = program.new_instance()
        self._uses: dict[str, FieldUse] = {}
        self._prepared: dict[str, tuple[LoadedMethod, Callable[..., Any], list[FieldUse]]] = {}

    def prepared(self, name: str) -> tuple[LoadedMethod, Callable[..., Any], list[FieldUse]]:
        if name not in self._prepared:
            method = self.program[name]
            function = (method if method.is_atomic else method.method).functions[0]
            fields = sorted(method.method.fields)
            for field in fields:
                if field not in self._uses:
                    self._uses[field] = use = FieldUse(self._copies[field], self.attempt)
                    vars(self._instance)[field] = view_of(use.copies.element, use)
            self._prepared[name] = method, function, [self._uses[field] for field in fields]
        return self._prepared[name]

    def run(self, name: str, arguments: Any, look_ahead: int) -> tuple[Any, BaseException | None]:
        """Give the result and the error. Neither counts if the attempt `is_missing` something."""
        _, function, uses = self.prepared(name)
        self.attempt.begin(look_ahead)
        for use in uses:
            use.begin()
        try:
            args, kwargs = arguments_of(arguments)
            return function(self._instance, *args, **kwargs), None
        except (*PASS_THROUGH, GivenUp):
            raise
        except Missing:
            return None, None
        except BaseException as error:
            return None, error

    def wanted(self, name: str, *, again: bool) -> dict[str, Wanted]:
        return {use.copies.element.name: use.wanted(again=again) for use in self.prepared(name)[2]}


class BatchRun:
    """It stops at the first call that cannot end in this turn."""

    def __init__(self, program: LoadedProgram, copies: Copies, vat: Vat, clock: int) -> None:
        self._runs, self._vat, self.clock = _Runs(program, copies, vat), vat, clock
        self.outcomes: list[Outcome] = []
        self.sends: list[Callable[[], object]] = []
        self.is_stalled = False
        """The next call needs entries that have not been fetched."""
        self.is_declined = False
        """The next call is not atomic, and must go to its worker."""
        self.is_full = False
        """It has taken as much time, or as many bytes, as one turn should."""
        self.committed = self.failed = self.conflicts = self._bytes = 0
        self.conflict_keys: Counter[tuple[str, Any]] = Counter()

    def run(self, calls: list[Any], fetches: int) -> None:
        """`fetches` is how often the first call has stalled."""
        look_ahead = _FIRST_LOOK_AHEAD * 8 ** min(fetches, 4)
        alive = self._vat.host.on_progress
        if run_watched(lambda watch: self._run(calls, look_ahead, watch), MAX_SECONDS, alive):
            return
        name = calls[len(self.outcomes)][0]
        if (method := self._runs.program[name]).is_atomic:
            error = TransactionLimitError(
                f"{name} ran for more than {MAX_SECONDS:g} s, and other calls wait for a "
                "transaction. Nothing was changed.\nLook for an endless loop, and move slow work "
                "to ab.effect."
            )
            self.outcomes.append(failed(method, error))
            self.failed += 1
        else:
            self.is_declined = True

    def wanted(self, name: str, *, again: bool) -> dict[str, Wanted]:
        return self._runs.wanted(name, again=again)

    def _run(self, calls: list[Any], look_ahead: int, watch: Watch) -> None:
        runs, attempt, now = self._runs, self._runs.attempt, self._vat.now
        until = now() + _TURN_SECONDS
        with attempt:
            for name, arguments, _ in calls:
                result, error = runs.run(name, arguments, look_ahead)
                is_stalled = attempt.is_missing and attempt.refusal is None
                ending = None if is_stalled else self._ending(name, result, error)
                with watch:
                    if ending is None:
                        self.is_stalled, self.is_declined = is_stalled, not is_stalled
                        return
                    self._commit(name, *ending)
                    self.is_full = self._bytes > _TURN_BYTES or now() > until
                if self.is_full:
                    return
                look_ahead = _FIRST_LOOK_AHEAD

    def _ending(
        self, name: str, result: Any, error: BaseException | None
    ) -> tuple[Outcome, list[Any]] | None:
        """Give the call's outcome and its changes, or None if it must go to its worker."""
        attempt, (method, _, uses) = self._runs.attempt, self._runs.prepared(name)
        if not method.is_atomic and (attempt.refusal or attempt.has_used_the_vat):
            return None
        if method.is_atomic and (error := attempt.refusal or error) is not None:
            return failed(method, error), []
        try:
            changes = self._changes(name, uses)
            if isinstance(result, Promise):
                attempt.no_promises()
            if error is not None:
                return failed(method, error), changes
            if result is None:
                return DONE, changes
            return (True, attempt.pack(result, f"The result of {name}()", "result")), changes
        except Exception as trouble:
            return (failed(method, trouble), []) if method.is_atomic else None

    def _changes(self, name: str, uses: list[FieldUse]) -> list[Any]:
        found, keys, size = [], 0, 0
        for use in uses:
            changes, new = use.changes()
            keys += len(use.before) + len(new) * use.is_whole
            size += use.bytes
            if changes:
                found.append((use, changes, new, use.count_after()))
        if keys > MAX_KEYS or size > MAX_BYTES:
            raise too_much(f"{name} uses {keys:,} keys and {size:,} bytes")
        if found and (deep := self._runs.program.graph.deep):
            refuse_shared_values(uses, deep)
        return found

    def _commit(self, name: str, outcome: Outcome, changes: list[Any]) -> None:
        attempt, (method, _, uses) = self._runs.attempt, self._runs.prepared(name)
        if method.is_atomic:
            self._note_conflicts(uses)
            if outcome[0]:
                self.committed += 1
                self.sends += attempt.sends
            else:
                self.failed += 1
        for use, written, new, count in changes:
            self.clock = use.copies.write(written, new, self.clock)
            use.copies.count = count
            self._bytes += use.bytes
        self._bytes += len(outcome[1]) + attempt.bytes_sent
        self.outcomes.append(outcome)

    def _note_conflicts(self, uses: list[FieldUse]) -> None:
        """A conflict is the use of a key that an earlier call of the same batch has written."""
        keys = [
            (use.copies.element.name, key)
            for use in uses
            if not use.is_whole
            for key in use.before
            if key in use.copies.written
        ]
        self.conflicts += bool(keys)
        for key in keys:
            self.conflict_keys[key] += 1


def failed(method: LoadedMethod, error: BaseException) -> Outcome:
    return False, stored.dumps(method.failure(as_exception(error)))


def run_ahead(
    program: LoadedProgram, copies: Copies, vat: Vat, calls: list[Any]
) -> list[dict[str, Wanted] | None]:
    """Run calls ahead of their turn, only to learn what they miss: None where that is nothing.

    It may give fewer answers than there are calls. The last is None if that call was slow.
    """
    runs, found = _Runs(program, copies, vat), list[dict[str, Wanted] | None]()

    def run(watch: Watch) -> None:
        until = vat.now() + _TURN_SECONDS
        with runs.attempt:
            for name, arguments, _ in calls:
                runs.run(name, arguments, _FIRST_LOOK_AHEAD)
                with watch:
                    found.append(
                        runs.wanted(name, again=False) if runs.attempt.is_missing else None
                    )
                if vat.now() > until:
                    return

    return found if run_watched(run, _RUN_AHEAD_SECONDS, vat.host.on_progress) else [*found, None]
