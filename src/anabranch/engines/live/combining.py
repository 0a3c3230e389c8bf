"""Add up the records of each key where they are, so that one partial state crosses the shuffle.

A key's records go as they are if they are few. Combining would save nothing, and the worker can
then name a record that does not fit the key's state.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

from anabranch.base.errors import UnroutableKeyError
from anabranch.base.keys import canonical_all
from anabranch.flows.context import Context
from anabranch.flows.operation import Operation
from anabranch.flows.routing import keys_of
from anabranch.flows.runtime.blame import OnlyKey
from anabranch.streams.time.placing import Placing

Groups = defaultdict[Any, list[Any]]
Partial = tuple[Any, Any, Any]
"""A key, its pane as (start, form) or None, and the collector's state."""
Fold = Callable[[list[Any], Context], list[Any]]
"""Folds records into one state, given in a list. The list is empty if all were diverted."""
_FEWEST_TO_COMBINE = 4
_NO_PANE: tuple[float, float, int, Groups | None] = (0, 0, 0, None)


class KeyCombiner:
    """For records without a time."""

    def __init__(self, key: Callable[[Any], Any], fold: Fold) -> None:
        self._key, self._fold = key, fold
        self._groups: dict[Any, Groups] = {}
        """By pane."""
        self._as_they_are: list[Any] = []

    def add(self, records: list[Any]) -> None:
        groups = self._groups_of(None)
        for key, record in zip(keys_of(records, self._key), records, strict=True):
            try:
                groups[key].append(record)
            except TypeError:  # routing will say what is wrong with the key
                self._as_they_are.append(record)

    def finish(self, ctx: Context) -> tuple[list[Any], list[Partial]]:
        records, partials, fold = self._as_they_are, list[Partial](), self._fold
        for pane, groups in self._groups.items():
            fewest = _FEWEST_TO_COMBINE if _are_routable(groups) else float("inf")
            for key, group in groups.items():
                if len(group) < fewest:
                    records += group
                else:
                    for state in fold(group, ctx):
                        partials.append((key, pane, state))
        return records, partials

    def _groups_of(self, pane: Any) -> Groups:
        if pane not in self._groups:
            self._groups[pane] = defaultdict(list)
        return self._groups[pane]


class PaneCombiner(KeyCombiner):
    """For (key, seconds, form, record). One that may be late goes as it is."""

    def __init__(self, fold: Fold, placing: Placing, ceiling: float) -> None:
        super().__init__(itemgetter(0), fold)
        self._placing, self._ceiling = placing, ceiling

    def add(self, records: list[Any]) -> None:
        since, until, usual, groups = before = _NO_PANE
        for entry in records:
            key, time, form, record = entry  # noqa: RUF059 (an error's note names it)
            if not since <= time < until or form != usual:
                # After a record that is out of order, the next is mostly in the pane before.
                is_before = before[0] <= time < before[1] and form == before[2]
                pane = before if is_before else self._pane_of(time, form)
                before = since, until, usual, groups
                since, until, usual, groups = pane
            try:
                groups[key].append(entry)  # type: ignore[index]
            except TypeError:  # it has no groups, or routing will say what is wrong with the key
                self._as_they_are.append(entry)

    def _pane_of(self, time: float, form: int) -> tuple[float, float, int, Groups | None]:
        since, until, _, spans = self._placing.around(time, form)
        is_open = spans and spans[0][0] > self._ceiling
        return since, until, form, self._groups_of((since, form)) if is_open else None


def _are_routable(groups: Groups) -> bool:
    try:
        canonical_all(list(groups))
    except UnroutableKeyError:
        return False
    return True


class Merging(Operation):
    """Stands in for a `Collecting` operation on the port where partial states arrive."""

    key = itemgetter(0)

    def __init__(self, whole: Any) -> None:
        self._whole, self.initial = whole, getattr(whole, "initial", None)

    def react_all(self, keyed: Iterable[Any], get: Any, put: Any, ctx: Context) -> None:
        take = self._whole.take_partial
        for key, (_, pane, state) in keyed:
            try:
                take(key, pane, state, get, put, ctx)
            except Exception as error:
                record = OnlyKey(key)  # noqa: F841 (an error's note names it)
                if not self._whole.diverts_partial(key, state, error, ctx):
                    raise

    def react(self, state: Any, record: Partial, ctx: Context) -> Any:
        raise NotImplementedError
