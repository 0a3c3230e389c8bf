"""The classes behind the standard collectors. Each gives what the plain Python loop would."""

import copy
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from anabranch.base.errors import EmptyError, UsageError
from anabranch.base.keys import NAN
from anabranch.streams.collecting.code import Code
from anabranch.streams.collecting.collector import Collector
from anabranch.streams.labels import Function


class Nothing:
    """No value. A class, so that it is still itself after pickling."""


def _or_default(name: str, default: Any, argument: str = "default") -> Any:
    if default is Nothing:
        raise EmptyError(
            f"{name} needs at least one record.\nPass {argument}= for an empty stream."
        )
    return default


class Reduction(Collector[Any, Any]):
    """Collects `value(record)` by the statement `template`."""

    template: str
    light = True

    def __init__(self, name: str, value: Function | None = None, default: Any = Nothing) -> None:
        self.name, self._value, self._default = name, value, default

    @property
    def value(self) -> Function | None:
        return self._value

    def state_parts(self) -> list[tuple[Any, ...]]:
        return [(self.name, self._value)]

    def emit(self, code: Code, state: str, record: str) -> None:
        value = code.let(code.call(self._value, record))
        code.add(self.template.format(state=state, value=value, record=record))

    def finish(self, state: Any) -> Any:
        return state


class Sum(Reduction):
    template, rebinds = "{state} = {state} + {value}", True
    commutative = keeps_arguments = True

    def start(self) -> Any:
        return 0

    def combine(self, left: Any, right: Any) -> Any:
        return left + right


class Count(Sum):
    template = "{state} += 1"


class Mean(Reduction):
    template = "{state}[0] = {state}[0] + {value}\n{state}[1] += 1"
    commutative = keeps_arguments = True

    def start(self) -> list[Any]:
        return [0, 0]

    def combine(self, left: list[Any], right: list[Any]) -> list[Any]:
        return [left[0] + right[0], left[1] + right[1]]

    def finish(self, state: list[Any]) -> Any:
        return state[0] / state[1] if state[1] else _or_default(self.name, self._default)


class ToList(Reduction):
    template, ordered = "{state}.append({value})", True

    def start(self) -> list[Any]:
        return []

    def combine(self, left: list[Any], right: list[Any]) -> list[Any]:
        left += right
        return left


class ToSet(Reduction):
    template, commutative = "{state}.add({value})", True

    def start(self) -> set[Any]:
        return set()

    def combine(self, left: set[Any], right: set[Any]) -> set[Any]:
        left |= right
        return left

    def finish(self, state: set[Any]) -> set[Any]:
        return {value if value == value else NAN for value in state}


class Quantile(ToList):
    light = ordered = False
    commutative = True

    def __init__(self, q: float | Sequence[float], value: Function | None, default: Any) -> None:
        super().__init__("quantile", value, default)
        self._several = isinstance(q, Sequence)
        self._shares = list(q) if isinstance(q, Sequence) else [q]
        if not all(isinstance(share, int | float) and 0 <= share <= 1 for share in self._shares):
            raise UsageError(f"q must be a number from 0 to 1, or a list of them, not {q!r:.60}.")

    def compared_values(self, state: list[Any]) -> list[Any]:
        return state

    def finish(self, state: list[Any]) -> Any:
        if not state:
            return _or_default(self.name, self._default)
        state = [NAN] if any(map(operator.ne, state, state)) else sorted(state)
        results = []
        for share in self._shares:
            position = share * (len(state) - 1)
            low, high = state[math.floor(position)], state[math.ceil(position)]
            results.append(low if low == high else low + (high - low) * _like(low, position % 1))
        return results if self._several else results[0]


def _like(number: Any, fraction: float) -> Any:
    return type(number)(str(fraction)) if type(number).__name__ == "Decimal" else fraction


class Extreme(Reduction):
    """`min` or `max`. The state is (best key, its record, first key, first record), or None.

    Python's own keeps a NaN that comes first and passes over any other, and so does this.
    """

    rebinds = keeps_arguments = True

    def __init__(self, name: str, key: Function | None, default: Any) -> None:
        super().__init__(name, key, default)
        self._beats: Function = operator.lt if name == "min" else operator.gt
        self.template = f"""\
if {{state}} is None:
    {{state}} = ({{value}}, {{record}}, {{value}}, {{record}})
elif {{value}} {"<" if name == "min" else ">"} {{state}}[0] or {{state}}[0] != {{state}}[0]:
    {{state}} = ({{value}}, {{record}}, *{{state}}[2:])"""

    def start(self) -> None:
        return None

    def compared_values(self, state: Any) -> list[Any]:
        return [state[0]]

    def combine(self, left: Any, right: Any) -> Any:
        if left and right and (self._beats(right[0], left[0]) or left[0] != left[0]):
            return (*right[:2], *left[2:])
        return left or right

    def commutes(self, one: Any, other: Any) -> bool:
        has_nan = one[2] != one[2] or other[2] != other[2]
        return not has_nan and bool(one[0] < other[0] or one[0] > other[0])

    def finish(self, state: Any) -> Any:
        if state is None:
            return _or_default(self.name, self._default)
        return state[1] if state[2] == state[2] else state[3]


class Top(ToList):
    """The k records with the greatest keys. The state is a list of (key, record), cut at times."""

    ordered = False

    def __init__(self, name: str, k: int, key: Function | None) -> None:
        super().__init__(name, key)
        self._k = k

    @property
    def k(self) -> int:
        return self._k

    def emit(self, code: Code, state: str, record: str) -> None:
        key = code.let(code.call(self._value, record))
        refuse_nan(code, key)
        self._emit_add(code, state, key, record)

    def _emit_add(self, code: Code, state: str, key: str, record: str) -> None:
        code.add(f"{state}.append(({key}, {record}))")
        code.add(f"if len({state}) > {2 * self._k + 64}: {code.bind(self._cut)}({state})")

    def compared_values(self, state: list[Any]) -> list[Any]:
        return [key for key, _ in state]

    def _cut(self, state: list[Any]) -> list[Any]:
        state.sort(key=operator.itemgetter(0), reverse=True)
        del state[self._k :]
        return state

    def combine(self, left: list[Any], right: list[Any]) -> list[Any]:
        return self._cut(left + right)

    def finish(self, state: list[Any]) -> list[Any]:
        return [record for _, record in self._cut(state)]


def nan_in_order() -> NoReturn:
    raise UsageError(
        "A key is or holds NaN, which has no place in an order.\nFilter it out or replace it."
    )


def refuse_nan(code: Code, key: str) -> None:
    in_tuple = f"type({key}) is tuple and True in map({code.bind(operator.ne)}, {key}, {key})"
    code.add(f"if {key} != {key} or {in_tuple}: {code.bind(nan_in_order)}()")


class Sample(Top):
    """A reservoir: each record draws a random key, and the k greatest win.

    Unlike reservoirs that are merged by weight, this gives the same sample however partitions are
    grouped into tasks. Each partition has draws of its own.
    """

    def __init__(self, k: int, seed: int | str | None) -> None:
        super().__init__("sample", k, None)
        self._seed = seed

    def emit(self, code: Code, state: str, record: str) -> None:
        import random

        draws = random.Random()
        if self._seed is not None:
            code.on_partition.append(lambda partition: draws.seed(f"{self._seed}/{partition}"))
        self._emit_add(code, state, f"{code.bind(draws.random)}()", record)


class Reduce(Reduction):
    """Merges values pairwise, with no start value. Without `merge`, the last one wins."""

    rebinds = True

    def __init__(
        self, name: str, value: Function | None, merge: Function | None, initial: Any = Nothing
    ) -> None:
        super().__init__(name, value, initial)
        self._merge, self.ordered = merge, merge is None
        self.light = merge is None or getattr(merge, "__module__", "") in ("_operator", "builtins")

    @property
    def keeps_last(self) -> bool:
        return self._merge is None

    def start(self) -> Any:
        return Nothing

    def emit(self, code: Code, state: str, record: str) -> None:
        value = code.let(code.call(self._value, record))
        merged = code.call(self._merge, state, value) if self._merge else value
        code.add(f"{state} = {value} if {state} is {code.bind(Nothing)} else {merged}")

    def combine(self, left: Any, right: Any) -> Any:
        if left is Nothing or right is Nothing:
            return right if left is Nothing else left
        return self._merge(left, right) if self._merge else right

    def finish(self, state: Any) -> Any:
        if self._default is not Nothing:
            return self.combine(copy.deepcopy(self._default), state)
        return _or_default(self.name, Nothing, "initial") if state is Nothing else state


class First(Reduce):
    def __init__(self, name: str) -> None:
        super().__init__(name, None, None)

    def emit(self, code: Code, state: str, record: str) -> None:
        code.add(f"if {state} is {code.bind(Nothing)}: {state} = {record}")

    def combine(self, left: Any, right: Any) -> Any:
        return right if left is Nothing else left


class Fold(Collector[Any, Any]):
    name, rebinds = "fold", True

    def __init__(
        self, initial: Any, accumulator: Function, combiner: Function, finisher: Function | None
    ) -> None:
        self._initial, self._accumulator = initial, accumulator
        self._combiner, self._finisher = combiner, finisher

    def start(self) -> Any:
        return self._initial() if callable(self._initial) else copy.deepcopy(self._initial)

    def emit(self, code: Code, state: str, record: str) -> None:
        self._check_neutral()
        code.add(f"{state} = {code.call(self._accumulator, state, record)}")

    def combine(self, left: Any, right: Any) -> Any:
        return self._combiner(left, right)

    def _check_neutral(self) -> None:
        initial = self._initial
        if not isinstance(initial, int | float | str) or initial != initial:
            return
        try:
            neutral = self._combiner(initial, initial) == initial
        except Exception:  # a combiner need not expect two empty states
            return
        if not neutral:
            raise UsageError(
                f"fold starts from {initial!r} once in each task, and the combiner would count it "
                "each time.\nStart from a neutral value, and add the rest in the finisher."
            )


class AllOf(Collector[Any, Any]):
    name = "all_of"

    _names: Sequence[str] = ()

    def __init__(
        self,
        parts: list[Collector[Any, Any]],
        names: Sequence[str],
        pack: Callable[[list[Any]], Any],
    ) -> None:
        self._parts, self._names, self._pack = parts, names, pack
        self.light = all(part.light for part in parts)
        self.ordered = any(part.ordered for part in parts)
        self.commutative = all(part.commutative for part in parts)
        self.keeps_arguments = all(part.keeps_arguments for part in parts)

    @property
    def parts(self) -> list[Collector[Any, Any]]:
        return self._parts

    @property
    def names(self) -> Sequence[str]:
        return self._names

    @property
    def shape(self) -> str:
        return f"all_of({', '.join(part.shape for part in self._parts)})"

    def state_parts(self) -> list[tuple[Any, ...]]:
        inner = [part.state_parts() for part in self._parts]
        if not self._names:
            return [part for own in inner for part in own]
        # A named part is known by its name, whatever its function has become.
        return [
            (name, *part) if len(own) > 1 else (name,)
            for name, own in zip(self._names, inner, strict=True)
            for part in own
        ]

    def start(self) -> list[Any]:
        return [part.start() for part in self._parts]

    def emit(self, code: Code, state: str, record: str) -> None:
        for index, part in enumerate(self._parts):
            inner = code.let(f"{state}[{index}]")
            part.emit(code, inner, record)
            if part.rebinds:
                code.add(f"{state}[{index}] = {inner}")

    def compared_values(self, state: list[Any]) -> list[Any]:
        pairs = zip(self._parts, state, strict=True)
        return [value for part, own in pairs for value in part.compared_values(own)]

    def combine(self, left: list[Any], right: list[Any]) -> list[Any]:
        return [part.combine(a, b) for part, a, b in zip(self._parts, left, right, strict=True)]

    def commutes(self, one: list[Any], other: list[Any]) -> bool:
        return all(part.commutes(a, b) for part, a, b in zip(self._parts, one, other, strict=True))

    def finish(self, state: list[Any]) -> Any:
        return self._pack([part.finish(s) for part, s in zip(self._parts, state, strict=True)])
