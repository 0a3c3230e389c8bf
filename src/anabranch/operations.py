"""The built-in operations. Their functions keep the bindings that they had when they were given."""

import copy
import pickle
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from anabranch.base.awaiting import UNAWAITED, is_true, unawaited_error
from anabranch.base.chunks import send_in_pieces
from anabranch.base.dataframes import refuse_dataframe
from anabranch.base.errors import MessageTooLargeError, UsageError
from anabranch.flows.callbacks import paces
from anabranch.flows.context import Context
from anabranch.flows.operation import Operation
from anabranch.shipping.bindings import freeze
from anabranch.strategies import JoinMatrix, Keyed
from anabranch.strategies.joins import appended
from anabranch.vats import bulk
from anabranch.vats.containers.tracking import is_mutable
from anabranch.vats.scope import MAX_MESSAGE, thread

__all__ = ["Call", "Filter", "FlatMap", "Join", "KeyedReduce", "Map", "Print"]


class Stateless(Operation):
    """It is written for whole batches: a subclass needs `apply`."""

    def react(self, state: None, record: Any, ctx: Context) -> None:
        self.apply([record], ctx)


class _OfFunction(Stateless):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = freeze(function)


class Map(_OfFunction):
    """Emits `function(record)`."""

    @paces
    def apply(self, batch: list[Any], ctx: Context) -> None:
        function, results = self.function, []
        try:
            for record in ctx.pace(batch):
                results.append(function(record))
        except StopIteration as error:
            raise RuntimeError(
                f"The function raised StopIteration, for {record!r:.200}."
            ) from error
        if results and isinstance(results[0], UNAWAITED):
            raise unawaited_error(results[0])
        ctx.emit_all(results)


class FlatMap(_OfFunction):
    """Emits each item of `function(record)`."""

    @paces
    def apply(self, batch: list[Any], ctx: Context) -> None:
        function, items = self.function, list[Any]()
        checked: type = list
        for record in ctx.pace(batch):
            if type(results := function(record)) is not checked:
                checked = refuse_dataframe(results)
            items += results
        ctx.emit_all(items)


class Filter(_OfFunction):
    """Emits the records for which `function(record)` is true."""

    @paces
    def apply(self, batch: list[Any], ctx: Context) -> None:
        function, emit = self.function, ctx.emit
        checked: type = bool
        for record in ctx.pace(batch):
            if result := function(record):
                if type(result) is not checked and is_true(result):
                    checked = type(result)
                emit(record)


class Print(Operation):
    """Prints each record and passes it on. A turn that is undone has printed all the same."""

    def __init__(self, prefix: str = "") -> None:
        self.prefix = prefix

    def react(self, state: None, record: Any, ctx: Context) -> None:
        print(f"{self.prefix}{record}\n", end="")
        ctx.emit(record)


class Call(Stateless):
    """Calls a service's or a vat's `method(record)` exactly once, and emits the results in order.

    With `star`, a record is the arguments. A call that fails pauses the job.
    """

    def __init__(self, method: Any, *, star: bool = False, results: bool = True) -> None:
        self.method, self.star, self.results = bulk.check_method(method), star, results

    def apply(self, batch: list[Any], ctx: Context) -> None:
        send_in_pieces(list(batch), lambda records: ctx.then(*self._call(records)))

    def _call(self, records: list[Any]) -> tuple[Any, bytes]:
        """Give the promise of the outcomes, and the records as `resume` takes them."""
        kept = thread.scope.pack(records, "A batch of calls", "records")
        if len(records) > 1 and len(kept) >= MAX_MESSAGE // 4:
            raise MessageTooLargeError("The calls and their results need room too.")
        return bulk.call_all(self.method, records, self.star, self.results), kept

    def resume(self, kept: bytes, outcomes: list[bulk.CallOutcome], ctx: Context) -> None:
        records = [] if all(outcome[1] for outcome in outcomes) else thread.scope.loads(kept)
        for index, succeeded, result in sorted(outcomes, key=lambda outcome: outcome[0]):
            if not succeeded:
                self.failed(records[index], bulk.error_of(self.method, result), ctx)
            elif self.results:
                ctx.emit(result, "out")

    def failed(self, record: Any, error: Exception, ctx: Context) -> None:
        """Override it to go on. The call is not made again, since what it wrote has stayed."""
        if thread.scope.root.skips(thread.step, record, error, None):
            return
        error.add_note("The call is not made again. To go on past it, divert it with on_error=.")
        raise error


class KeyedReduce(Operation):
    """Folds each key's records with `reduce(state, record)`, from `initial()`.

    It emits `(key, state)` at each change, or with `running=False` once, at the end of input.
    `merge(a, b)` adds up two states, for strategies that split keys.
    """

    strategy = Keyed()

    def __init__(
        self,
        key: Callable[[Any], Any],
        reduce: Callable[[Any, Any], Any],
        initial: Callable[[], Any],
        *,
        merge: Callable[[Any, Any], Any] | None = None,
        running: bool = True,
    ) -> None:
        self.key, self.reduce = freeze(key, "key"), freeze(reduce, "reduce")
        self.initial = freeze(initial, "initial, a function such as int or list,")
        self.merge = merge and freeze(merge, "merge")
        self.running = running
        if running:
            self.finish = None  # type: ignore[method-assign,assignment]

    def react(self, state: Any, record: Any, ctx: Context) -> Any:
        state = self.reduce(state, record)
        if self.running:
            try:
                key = ctx.key
            except AttributeError:  # a strategy need not set it
                key = self.key(record)
            ctx.emit((key, state if type(state) is int else _snapshot(state)))
        return state

    def report(self, state: Any, ctx: Context) -> None:
        if self.running:
            ctx.emit((ctx.key, _snapshot(state)))

    def finish(self, state: Any, ctx: Context) -> None:
        ctx.emit((ctx.key, _snapshot(state)))


def _snapshot(state: Any) -> Any:
    """`reduce` may go on changing a state that was emitted, and so may a later node."""
    return thread.scope.copy(state) if is_mutable(state) else state


class Join(Operation):
    """Emits `(left, right)` for each pair with equal keys for which `predicate(left, right)` holds.

    Give both keys, a predicate, or all three. It keeps every record.
    """

    inputs = ("left", "right")
    why_no: ClassVar = {"key": "A join with only a predicate needs JoinMatrix or JoinBiclique."}

    def __init__(
        self,
        left_key: Callable[[Any], Any] | None = None,
        right_key: Callable[[Any], Any] | None = None,
        *,
        predicate: Callable[[Any, Any], object] | None = None,
    ) -> None:
        if (left_key is None) != (right_key is None) or not (left_key or predicate):
            raise UsageError("A join needs both left_key and right_key, or a predicate.")
        self.left_key = left_key and freeze(left_key, "left_key")
        self.right_key = right_key and freeze(right_key, "right_key")
        self.predicate = predicate and freeze(predicate, "predicate")
        self.strategy = Keyed() if left_key else JoinMatrix()
        self.key, self.is_left = self.left_key, True

    def on(self, port: str) -> "Join":
        side = copy.copy(self)
        side.is_left = port == "left"
        side.key = self.left_key if side.is_left else self.right_key
        return side

    def initial(self) -> list[Any]:
        return [[], []]

    def react(self, sides: list[Any], record: Any, ctx: Context) -> list[Any]:
        own = not self.is_left
        sides[own] = appended(sides[own], [self.keep(record)])
        if len(sides[not own]):
            self.meet([record], sides[not own], ctx)
        return sides

    def keep(self, record: Any) -> bytes:
        """As bytes, so that reading it is no change, and later nodes cannot change it."""
        return bytes(thread.scope.dumps(record))

    def _unpack(self, kept: Iterable[bytes]) -> list[Any]:
        return list(map(pickle.loads, kept))

    def meet(self, records: list[Any], kept: Iterable[bytes], ctx: Context) -> None:
        others, predicate = self._unpack(kept), self.predicate
        for record in records if others else ():
            pairs = [(record, x) for x in others] if self.is_left else [(x, record) for x in others]
            if predicate is not None:
                pairs = [
                    p for p in pairs if (met := predicate(*p)) and (met is True or is_true(met))
                ]
            ctx.emit_all(pairs)
