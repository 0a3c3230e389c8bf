"""Collectors reduce records in parallel: each task fills a state, and the states are combined.

A collector does not loop over records. It writes the statements that add one record into the
stage's own loop, so that it costs no more than the same statements written by hand.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar, overload

from anabranch.base.awaiting import PlainMethods
from anabranch.base.errors import UsageError
from anabranch.base.keys import PLAIN, canonical, canonical_all
from anabranch.shipping.bindings import freeze
from anabranch.streams.collecting.code import Code
from anabranch.streams.labels import Function

T = TypeVar("T", contravariant=True)
R = TypeVar("R", covariant=True)
K = TypeVar("K")
V = TypeVar("V")
S = TypeVar("S")
U = TypeVar("U")

_MISSING = object()


class Collector(PlainMethods, Generic[T, R]):
    """Reduces records of type T to a result of type R.

    `supplier()` makes an empty container, and `accumulator(container, record)` adds to it in
    place. `combiner(left, right)` joins two containers, `left` holding the earlier records; it
    must be associative, and either returns the result or changes `left` and returns None.
    `finisher(container)` gives the result. `batch(container, records)`, if given, adds a whole
    list at once, and is used where the records are not split by key.
    """

    name = "Collector"
    rebinds = False
    """Does `emit` assign to the state's variable, and not only change the state in place?"""
    light = False
    """Are states small, and combined and finished without user code? Then the client does it."""
    batch: Function | None = None
    ordered = False
    """Does the result depend on the order of the records? Then no strategy may split a key."""
    commutative = False
    """Is it certain that `combine` gives the same either way round, even for ties?"""
    keeps_arguments = False
    """Is it certain that `combine` and `finish` leave the states that they are given unchanged?"""

    @overload
    def __init__(
        self: "Collector[U, S]",
        supplier: Callable[[], S],
        accumulator: Callable[[S, U], object],
        combiner: Callable[[S, S], S | None],
        *,
        batch: Callable[[S, list[U]], object] | None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        supplier: Callable[[], S],
        accumulator: Callable[[S, T], object],
        combiner: Callable[[S, S], S | None],
        finisher: Callable[[S], R],
        *,
        batch: Callable[[S, list[T]], object] | None = None,
    ) -> None: ...

    def __init__(
        self,
        supplier: Function,
        accumulator: Function,
        combiner: Function,
        finisher: Function | None = None,
        *,
        batch: Function | None = None,
    ) -> None:
        self._supplier = freeze(supplier, "The supplier")
        self._accumulator = freeze(accumulator, "The accumulator")
        self._combiner = freeze(combiner, "The combiner")
        self._finisher = optional(finisher, "The finisher")
        self.batch = optional(batch, "batch")

    @property
    def shape(self) -> str:
        """Tells collectors apart whose states could not stand in for each other."""
        return self.name

    def state_parts(self) -> list[tuple[Any, ...]]:
        """Say what each part of its state is for, by names and functions, in their order."""
        return [(self.name, getattr(self, "_accumulator", None))]

    def start(self) -> Any:
        return self._supplier()

    def emit(self, code: Code, state: str, record: str) -> None:
        """Write the statements that add the variable `record` to the variable `state`."""
        if type(empty := self.start()) in (*PLAIN, float, complex, tuple, frozenset):
            raise UsageError(
                f"The accumulator must change its container in place, and {empty!r} cannot be.\n"
                "For one that returns the next state, use c.fold(initial, accumulator, combiner)."
            )
        code.add(code.call(self._accumulator, state, record))

    def compared_values(self, state: Any) -> list[Any]:
        """Given the state of one record, give the values that it will compare with later ones."""
        return []

    def combine(self, left: Any, right: Any) -> Any:
        combined = self._combiner(left, right)
        return left if combined is None else combined

    def commutes(self, one: Any, other: Any) -> bool:
        """Is it certain that these two states, neither of them empty, combine in either order?"""
        return self.commutative

    def finish(self, state: Any) -> R:
        result: R = state if self._finisher is None else self._finisher(state)
        return result


class ByKeyCollector(Collector[T, dict[K, V]]):
    """A collector with one container for each `key(record)`. Its result is a dict.

    The other arguments are those of `Collector`. Keys are collected apart from each other, so the
    work is spread over workers and spills to disk.
    """

    name = "ByKeyCollector"
    add_all: Function | None = None
    """`add_all(table, records)`, where there is a faster way to add many."""

    def __init__(
        self,
        key: Callable[[T], K],
        supplier: Callable[[], S],
        accumulator: Callable[[S, T], object],
        combiner: Callable[[S, S], S | None],
        finisher: Callable[[S], V] | None = None,
    ) -> None:
        self.key: Function | None = freeze(key, "The key")
        make: Function = Collector
        self.downstream: Collector[T, V] = make(supplier, accumulator, combiner, finisher)

    @classmethod
    def of(
        cls, name: str, key: Callable[[T], K] | None, downstream: Collector[T, V]
    ) -> "ByKeyCollector[T, K, V]":
        self = cls.__new__(cls)
        self.name, self.key = name, key
        self.downstream, self.light = check_collector(downstream), downstream.light
        self.ordered, self.commutative = downstream.ordered, downstream.commutative
        return self

    @property
    def shape(self) -> str:
        return f"{self.name}({self.downstream.shape})"

    def state_parts(self) -> list[tuple[Any, ...]]:
        return [(self.name, *part) for part in self.downstream.state_parts()]

    def start(self) -> dict[Any, Any]:
        return {}

    def emit(self, code: Code, state: str, record: str) -> None:
        key, inner = code.variable(), code.variable()
        missing, settle = code.bind(_MISSING), code.bind(canonical)
        code.add(f"""\
{key} = {code.call(self.key, record)}
try:
    {inner} = {state}.get({key}, {missing})
except TypeError:
    {inner} = {missing}
if {inner} is {missing}:
    if type({key}) not in {code.bind(PLAIN)}:
        {key} = {settle}({key})
        {inner} = {state}.get({key}, {missing})
    if {inner} is {missing}:
        {inner} = {state}[{key}] = {code.bind(self.downstream.start)}()""")
        self.downstream.emit(code, inner, record)
        if self.downstream.rebinds:
            code.add(f"{state}[{key}] = {inner}")

    def merge(self, table: dict[Any, Any], keys: list[Any], states: Iterable[Any]) -> None:
        """Combine later states into `table`, whose own keys are canonical."""
        settled = canonical_all(keys)
        if not table and settled is keys:
            table.update(zip(keys, states, strict=True))
            return
        combine, missing = self.downstream.combine, _MISSING
        for key, state in zip(settled, states, strict=True):
            earlier = table.get(key, missing)
            table[key] = state if earlier is missing else combine(earlier, state)

    def settled(self, table: dict[Any, Any]) -> dict[Any, Any]:
        """Give the table with canonical keys. Pickling makes each NaN a key of its own again."""
        if PLAIN.issuperset(map(type, table)):
            return table
        merged: dict[Any, Any] = {}
        self.merge(merged, list(table), table.values())
        return merged

    def combine(self, left: Any, right: Any) -> Any:
        left = self.settled(left)
        self.merge(left, list(right), right.values())
        return left

    def results(self, table: dict[Any, Any]) -> Iterator[tuple[K, V]]:
        return zip(table, map(self.downstream.finish, table.values()), strict=True)

    def finish(self, state: Any) -> dict[K, V]:
        return dict(self.results(self.settled(state)))


def optional(function: Function | None, argument: str) -> Function | None:
    return None if function is None else freeze(function, argument)


def check_collector(collector: Collector[U, S]) -> Collector[U, S]:
    if not isinstance(collector, Collector):
        call = getattr(collector, "__module__", "") == "anabranch.streams.collecting.standard"
        example = f"c.{collector.__name__}()" if call else "c.to_list()"
        raise UsageError(f"Expected a collector, such as {example}, not {collector!r:.60}.")
    return collector
