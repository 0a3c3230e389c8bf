"""`ab.every`: call a method again and again, by a cron line or at an interval."""

import datetime
import functools
import logging
import math
import traceback
import zoneinfo
from collections.abc import Callable
from types import CoroutineType
from typing import Any

from anabranch.base.checks import require_seconds
from anabranch.base.errors import UsageError
from anabranch.base.usercode import name_of
from anabranch.vats.awaitables import sleep, start, step
from anabranch.vats.references import Promise
from anabranch.vats.verbs import now, require_callable, shield, vat_for

_SHORTEST = 0.001


def every(
    schedule: str | float | datetime.timedelta,
    method: Callable[..., Any],
    /,
    *args: Any,
    tz: str = "UTC",
    **kwargs: Any,
) -> Promise[None]:
    """In a vat: call a method by a cron line in the time zone `tz`, or every so many seconds.

    A run begins only after the one before has ended. Ticks that were missed run once. An error is
    logged, and the schedule goes on. `ab.cancel` of the promise ends it, but not a run that has
    begun.
    """
    vat = vat_for("every")
    require_callable("every", method)
    if not isinstance(schedule, str):
        schedule = require_seconds("schedule", schedule)
        if not _SHORTEST <= schedule < math.inf:
            raise UsageError(f"ab.every takes at least {_SHORTEST} seconds, not {schedule!r}.")
    call = functools.partial(method, *args, **kwargs)
    vat.heap.unpin(vat.pack_callbacks(call)[1])  # raises now if it cannot be stored
    return start(repeat(schedule, tz, call, next_tick(schedule, tz, now(), now())))


def next_tick(schedule: str | float, tz: str, last: float, after: float) -> float:
    """Give the first tick after a time. An interval keeps in step with the `last` tick."""
    import cronsim

    try:
        zone = zoneinfo.ZoneInfo(tz) if tz != "UTC" else datetime.UTC
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, TypeError, OSError):
        raise UsageError(
            f"There is no time zone {tz!r:.80}. Give a name such as 'Europe/Berlin'. A system "
            "that has no zones needs `pip install tzdata`."
        ) from None
    if not isinstance(schedule, str):
        return last + schedule * (math.floor((after - last) / schedule) + 1)
    try:
        ticks = cronsim.CronSim(schedule, datetime.datetime.fromtimestamp(after, zone))
        # In the hour that a change of the clocks repeats, its first answers may lie in the past.
        return next(time for time in map(datetime.datetime.timestamp, ticks) if time > after)
    except (cronsim.CronSimError, StopIteration) as error:
        raise UsageError(
            f"{schedule!r:.80} is not a cron line that has a next tick ({error or 'none is due'})."
            '\nGive minute, hour, day, month and weekday, as in "0 9 * * 1-5", or seconds.'
        ) from None


async def repeat(schedule: str | float, tz: str, call: Any, due: float) -> None:
    """Stores hold calls of it that wait, so only edits that those can follow are allowed."""
    while True:
        await step("its next tick", sleep(max(0, due - now())))
        due = next_tick(schedule, tz, due, max(due, now()))
        await step("the end of its run", shield(run_once(call)))


async def run_once(call: Any) -> None:
    try:
        result = call()
        if isinstance(result, Promise | CoroutineType):
            await step("its run", result)
    except Exception:
        vat = vat_for("every")
        text = f"{name_of(call.func)} of {vat} failed, and its schedule goes on:\n"
        vat.notify(logging.ERROR, text + traceback.format_exc().rstrip())
