"""Skip the record that has paused a job, when an operator asks for that.

The request is a setting in the store, which the paused worker reads when it is loaded again. It
then gives each record a turn for each node. The turn that fails is undone, and its record is
written to the store's table `skipped` instead. One request skips one record.
"""

import json
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from anabranch.connectors.diverting import diverted_entry
from anabranch.connectors.source import Place
from anabranch.vats.references import Ref, vat_of
from anabranch.vats.scope import thread

MOST_TURNS = 100_000
"""A request ends after this many, since the code may have been mended meanwhile."""


class SkipRequest(NamedTuple):
    asked_at: float
    error: str
    """The name of the type of the error that has paused the job. No other is skipped."""


def setting_for(vat: int) -> str:
    return f"skip {vat}"


def requested() -> SkipRequest | None:
    vat = thread.scope
    found = vat.host.store.setting(setting_for(vat.id))
    return found and SkipRequest(*found)


def is_asked_for() -> bool:
    return getattr(thread.scope.root, "skip_request", None) is not None


def skipper() -> Callable[[object, Any, BaseException, Place | None], bool]:
    """Give `skip(step, record, error, place)` for this turn, which says if it has skipped.

    It skips each failure of the kind that was asked for, since they all stem from one record.
    """
    worker = thread.scope.root
    request = worker.skip_request

    def skip(step: object, record: Any, error: BaseException, place: Place | None) -> bool:
        worker.skip_request = worker.skip_request or request
        return bool(worker.skips(str(step), record, error, place))

    return skip


def divert(
    job: str,
    controller: Ref[Any],
    step: str,
    record: Any,
    error: BaseException,
    place: Place | None,
) -> None:
    vat, entry = thread.scope, diverted_entry(step, error, record, place)
    vat.host.group.skipped.append((vat_of(controller), vat.host.arrival_time(), json.dumps(entry)))
    text = f"The job {job!r} has skipped a record at {step!r}, as asked. See anabranch show."
    vat.notify(logging.WARNING, text)
