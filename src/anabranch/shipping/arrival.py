"""What a worker or a host does with code once it has loaded it."""

import io
import types
from collections.abc import Sequence
from typing import Any

from anabranch.base.usercode import is_importable
from anabranch.shipping import string_annotations
from anabranch.shipping.class_tokens import PROCESS, needs_token
from anabranch.shipping.pickling import ImportingPickler


def prepare(code_seen: Sequence[Any]) -> dict[str, Any]:
    """Give the arguments of `install`. Pickle them after the code, with the same pickler."""
    names, more = string_annotations.names_needed(code_seen, _code_in)
    by_value = [*filter(_travels_by_value, code_seen), *filter(needs_token, more)]
    return {"sender": PROCESS, "names": names, "by_value": by_value}


def install(sender: str, names: dict[str, Any], by_value: list[Any]) -> None:
    if sender != PROCESS:  # else this worker is a thread of the client
        from anabranch.shipping import process_pools

        string_annotations.define(names)
        process_pools.offer(by_value)


def _code_in(value: object) -> list[object]:
    (pickler := ImportingPickler(io.BytesIO())).dump(value)
    return pickler.code_seen


def _travels_by_value(thing: Any) -> bool:
    if isinstance(thing, type):
        return needs_token(thing)
    return not isinstance(thing, types.ModuleType) and not is_importable(thing)
