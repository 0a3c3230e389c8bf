"""`stateful_map` in the order of time, and its `ttl`."""

import math
from collections.abc import Iterable
from typing import Any

from anabranch.base.drop import DROP
from anabranch.base.seconds import plus
from anabranch.streams import plan
from anabranch.streams.plan import check_pair
from anabranch.streams.time.keyed_logic import Held, KeyLogic, Output
from anabranch.streams.time.waiting import first_time, split_at, with_added


class Stepping(KeyLogic):
    """A key's state is [when it expires, the user's state or DROP, the records that wait, form].

    Store format 1 had no form.
    """

    def __init__(self, step: plan.StatefulMapStep) -> None:
        self._function, self._initial, self._ttl = step.function, step.initial, step.ttl

    def hold(self, held: Held | None, time: float, form: int, record: Any) -> Held:
        """Keep a record until the watermark reaches it."""
        held = held or [math.inf, DROP, [], form]
        held[2] = with_added(held[2], time, record)
        return held

    def take(self, held: Held | None, key: Any, timed: tuple[float, int, Any], out: Output) -> Held:
        time, form, record = timed
        held = held or [math.inf, DROP, [], form]
        self._run(held, time, form, record, out)
        return held

    def take_all(self, keyed: Iterable[Any], get: Any, put: Any, out: Output) -> dict[Any, Held]:
        """For a live worker: run (key, (key, seconds, form, record)), each after all that are
        earlier. Give the keys that may now be due at another time."""
        changed, run, expires = dict[Any, Held](), self._run, self._ttl is not None
        for key, (_, time, form, record) in keyed:
            if (held := get(key)) is None:
                put(key, held := [math.inf, DROP, [], form])
            elif held[2]:
                self.advance(changed.setdefault(key, held), key, time, out)
            run(held, time, form, record, out)
            if expires or held[1] is DROP:
                changed[key] = held
        return changed

    def is_alive(self, held: Held) -> bool:
        return held[1] is not DROP or bool(held[2])

    def advance(self, held: Held, key: Any, watermark: float, out: Output) -> Held | None:
        form = held[3] if len(held) > 3 else 0
        reached, held[2] = split_at(held[2], watermark)
        for entry in reached:
            self._run(held, entry[0], form, entry[1], out)
        is_alive = held[1] is not DROP and (held[0] > watermark or held[0] == math.inf)
        return held if is_alive or held[2] else None

    def next_due(self, held: Held) -> float:
        due: float = first_time(held[2]) if held[2] else held[0]
        return due

    def view(self, held: Held) -> Any:
        return held[1]

    def _run(self, held: Held, time: float, form: int, record: Any, out: Output) -> None:
        """A record that fails leaves the key as it was, its expiry included."""
        try:
            is_fresh = held[1] is DROP or time >= held[0]
            pair = self._function(self._initial() if is_fresh else held[1], record)
            held[1], output = pair if type(pair) is tuple and len(pair) == 2 else check_pair(pair)
        except Exception as error:
            out.failed(error, record)
        else:
            held[0] = math.inf if self._ttl is None else plus(time, self._ttl)
            out.records.append((time, form, output))
