"""Check the arguments of `Stream.map_async`."""

from typing import TypedDict

from anabranch.base.checks import require_count, require_seconds
from anabranch.connectors.sink import check_divert
from anabranch.shipping.bindings import freeze
from anabranch.streams.plan import Divert, Function, Label, MapAsyncStep
from anabranch.streams.windows import Duration

MAX_CONCURRENCY = 10_000


class AsyncOptions(TypedDict, total=False):
    concurrency: int
    timeout: Duration | None
    retries: int
    on_error: Divert | None
    name: str | None


def map_async_step(
    function: Function,
    concurrency: int,
    timeout: Duration | None,
    retries: int,
    on_error: Divert | None,
    name: str | None,
) -> MapAsyncStep:
    require_count("concurrency", concurrency, 1, MAX_CONCURRENCY)
    require_count("retries", retries, 0)
    return MapAsyncStep(
        Label.here("map_async", function),
        freeze(function, "The function given to map_async", awaited=True),
        int(concurrency),
        None if timeout is None else require_seconds("timeout", timeout),
        int(retries),
        check_divert(on_error),
        name=name,
    )
