"""Pick an engine for each stage, by a rough estimate of what it would cost on each."""

from collections.abc import Iterable, Mapping
from typing import Any

from anabranch.base.errors import CollectionError, EngineError, MissingExtraError, UsageError
from anabranch.base.sizes import MB, format_size
from anabranch.streams.collection import Collection
from anabranch.streams.engine import Chooser, Engine, Situation
from anabranch.streams.registry import check_engine, resolve

_WORKER_SPEED = 20 * MB
_MOVES = {
    "none": (float("inf"), "reads the data in place"),
    "storage": (100 * MB, "gets the data through storage"),
    "client": (30 * MB, "gets the data through the client"),
}
_UNKNOWN_SIZE = 100 * MB
_FEWEST_WORKERS = 0.1  # a full cluster still gives a share, in time


class Auto(Chooser):
    """Chooses among `engines` the one with the least estimated seconds times price.

    The seconds are for starting the engine, moving the input to it, and working through the input
    on its free workers. `prices` maps an engine or its name to the relative price of a second on
    it; the default is 1. An engine that is not installed or cannot be reached is passed over.
    """

    def __init__(
        self, engines: Iterable[Engine | str], *, prices: Mapping[Any, float] | None = None
    ) -> None:
        self._engines = [] if isinstance(engines, str) else list(map(check_engine, engines))
        if not self._engines or any(isinstance(engine, Chooser) for engine in self._engines):
            raise UsageError('Auto takes a list of engines, such as Auto(["local", "ray"]).')
        self._prices = dict(prices or {})
        for key, price in self._prices.items():
            if key not in self._engines and key not in map(str, self._engines):
                raise UsageError(f"prices names {key}, which is not among the engines.")
            if not isinstance(price, int | float) or not price > 0:
                raise UsageError(f"The price of {key} must be a number above 0, not {price!r}.")

    def __str__(self) -> str:
        return "auto"

    def choose(self, situation: Situation) -> tuple[Engine, str]:
        size = situation.size or _UNKNOWN_SIZE
        costs, lines = {}, []
        for given in self._engines:
            try:
                engine = resolve(given)
                offer, (speed, move) = engine.offer(), _MOVES[situation.route(engine)]
            except (EngineError, MissingExtraError) as error:
                lines.append(f"  {given}: passed over. {str(error).splitlines()[0]}")
                continue
            seconds = offer.seconds_to_start + offer.seconds_per_stage + size / speed
            seconds += size / _WORKER_SPEED / max(offer.free_workers, _FEWEST_WORKERS)
            price = self._prices.get(given, self._prices.get(str(given), 1))
            costs[engine] = seconds * price
            start = ", not started yet" if offer.seconds_to_start else ""
            lines.append(
                f"  {engine}: {seconds:.3g} s at price {price:g}; "
                f"{offer.free_workers:g} free workers{start}; {move}"
            )
        if not costs:
            raise EngineError("\n".join(["None of Auto's engines can be used.", *lines]))
        best = min(costs, key=costs.__getitem__)
        amount = f"about {format_size(size)}" + ("" if situation.size else " (a guess)")
        return best, "\n".join([f"auto chose {best} for {amount}:", *lines])

    def collection(self, name: str) -> Collection[Any]:
        """Find a named collection on the first of the engines that has it."""
        problems = []
        for engine in self._engines:
            try:
                return resolve(engine).collection(name)
            except (CollectionError, EngineError, MissingExtraError) as error:
                problems.append(f"{engine}: {error}")
        raise CollectionError("\n".join(problems))
