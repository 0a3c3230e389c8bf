"""The terminals of a `Stream`. Each runs a job, and blocks."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from anabranch.base.awaiting import is_true
from anabranch.base.errors import EmptyError, UsageError
from anabranch.connectors.dataframes import data_frame
from anabranch.connectors.discard import DiscardSink
from anabranch.connectors.rows import check_columns
from anabranch.connectors.sink import Sink
from anabranch.shipping.bindings import freeze
from anabranch.streams import plan
from anabranch.streams.calls import CallSink
from anabranch.streams.collecting import standard
from anabranch.streams.collecting.collector import (
    Collector,
    check_collector,
)
from anabranch.streams.collecting.reductions import Nothing, Reduce
from anabranch.streams.collection_names import check_name
from anabranch.streams.plan import Label, Plan
from anabranch.streams.planning.planner import flow_of
from anabranch.streams.planning.whole_plans import plan_engine
from anabranch.streams.running import terminals

if TYPE_CHECKING:
    # For the return type of `persist` only. The engine's catalog makes the collection.
    from anabranch.streams.collection import Collection

T = TypeVar("T", covariant=True)
U = TypeVar("U")
R = TypeVar("R")


class Runnable(Generic[T]):
    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def explain(self, collector: Collector[T, Any] | None = None) -> str:
        """Describe the stages of `to_list()` or `collect(collector)`. It lists the input files."""
        checked = None if collector is None else check_collector(collector)
        return terminals.describe(self._plan, Label.here("explain"), checked)

    def collect(self, collector: Collector[T, R]) -> R:
        label = Label.here("collect", check_collector(collector).name)
        result: R = terminals.collect(self._plan, label, collector)
        return result

    def reduce(self, function: Callable[[T, T], T], initial: Any = Nothing) -> T:
        """Like `functools.reduce`, for an associative function of two records."""
        reduction = Reduce("reduce", None, freeze(function), initial)
        result: T = terminals.collect(self._plan, Label.here("reduce", function), reduction)
        return result

    def count(self) -> int:
        return self.collect(standard.count())

    def to_list(self) -> list[T]:
        return terminals.to_list(self._plan, Label.here("to_list"))

    def to_pandas(self, columns: list[str] | None = None) -> Any:
        """Give a `pandas.DataFrame` with a row for each record."""
        return data_frame(self.to_list, columns)

    def to_arrow(self, columns: Sequence[str] | None = None, *, schema: Any = None) -> Any:
        """Give a `pyarrow.Table` with a row for each record. Types are as in `sinks.parquet`."""
        return terminals.to_arrow(
            self._plan, Label.here("to_arrow"), check_columns(columns), schema
        )

    def __arrow_c_stream__(self, requested_schema: object = None) -> Any:
        """For Polars, DuckDB, pandas and pyarrow. Each call runs the job."""
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def __iter__(self) -> Iterator[T]:
        """Give the records as their tasks finish. Leaving the loop stops the job."""
        return terminals.iterate(self._plan, Label.here("iter"))

    @overload
    def first(self) -> T: ...
    @overload
    def first(self, default: U) -> T | U: ...
    def first(self, default: Any = Nothing) -> Any:
        """Give the first record. With none it is `default`, or an `ab.EmptyError`."""
        found: list[T] = Runnable(
            self._plan.then(plan.LimitStep(Label.here("limit", 1), 1))
        ).to_list()
        if not found and default is Nothing:
            raise EmptyError("first needs at least one record.\nPass default= for an empty stream.")
        return found[0] if found else default

    def any(self, predicate: Callable[[T], object] = bool) -> bool:
        """Is the predicate true of some record? It stops at the first."""
        return self._finds("any", predicate, True)

    def all(self, predicate: Callable[[T], object] = bool) -> bool:
        """Is the predicate true of every record? It stops at the first exception to that."""
        return not self._finds("all", predicate, False)

    def _finds(self, name: str, predicate: Callable[[T], object], truth: bool) -> bool:
        label = Label.here(name, predicate)
        answers = self._plan.then(plan.MapStep(label, partial(_is, truth, freeze(predicate))))
        return bool(Runnable(answers.then(plan.FilterStep(label, bool))).first(False))

    def for_each(self, action: Callable[[T], object]) -> None:
        """Call `action(record)` on the workers."""
        frozen = freeze(action, "The function given to for_each")
        peeked = self._plan.then(plan.PeekStep(Label.here("for_each", action), frozen))
        if plan_engine(self._plan):
            nothing = peeked.then(plan.FilterStep(Label.here("for_each"), _never))
            Runnable(nothing).write(DiscardSink())
        else:
            Runnable(peeked).count()

    def write(self, sink: Sink[T]) -> None:
        """Write the records. A batch job's output appears whole, or not at all."""
        whole, into = with_calls_as_step(self._plan, sink)
        terminals.write(whole, Label.here("write", sink), into)

    def start(
        self, sink: Sink[T] | None = None, *, name: str | None = None, drop: Iterable[str] = ()
    ) -> Any:
        """On the live engine: give the running job. `name` is that of the sink's node, and `drop`
        names the stored nodes that are gone for good."""
        if (engine := plan_engine(self._plan)) is None:
            raise UsageError("start needs .with_engine(engines.Live(...)). A batch job uses write.")
        return engine.start(*with_calls_as_step(self._plan, sink), name, drop)

    def persist(self, name: str | None = None, *, overwrite: bool = False) -> "Collection[T]":
        """Compute the records once and keep them. With a name, they outlive this process."""
        name = None if name is None else check_name(name)
        label = Label.here("persist", name)
        flow = flow_of(self._plan).require_end(label)
        catalog = flow.engine.catalog(named=name is not None)
        return catalog.persist(flow, label, name, overwrite)


def with_calls_as_step(whole: Plan, sink: Any) -> tuple[Plan, Any]:
    """Give the plan and the sink to run. Calls become a step, to take part in the job's turns."""
    if isinstance(sink, CallSink):
        return whole.then(sink.step()), DiscardSink()
    return whole, sink


def _never(record: object) -> bool:
    return False


def _is(truth: bool, predicate: Callable[[Any], object], record: object) -> bool:
    result = predicate(record)
    return (result if type(result) is bool else is_true(result)) is truth
