"""The steps of `Stream.distinct`. With `ttl`, it is a `stateful_map` whose keys expire."""

from typing import Any

from anabranch.base.checks import require_seconds
from anabranch.streams import plan
from anabranch.streams.collecting.collector import optional
from anabranch.streams.plan import Function, Label
from anabranch.streams.windows import Duration


def distinct_steps(
    key: Function | None, ttl: Duration | None, strategy: Any, name: str | None
) -> list[plan.Step]:
    label = Label.here("distinct", key)
    if ttl is None:
        return [plan.DistinctStep(label, optional(key, "key"), strategy=strategy, name=name)]
    marked = plan.StatefulMapStep(
        label,
        _unless_seen,
        key=optional(key, "key") or _itself,
        initial=bool,
        ttl=require_seconds("ttl", ttl),
        strategy=strategy,
        name=name,
    )
    return [marked, plan.FlatMapStep(label.silent(), _itself)]


# Do not rename these two. A live job recognises its stored node by the names of its functions.


def _unless_seen(seen: bool, record: Any) -> tuple[bool, list[Any]]:
    return True, [] if seen else [record]


def _itself(record: Any) -> Any:
    return record
