"""Find the record that an error is about."""

import traceback
from typing import Any

from anabranch.base.usercode import is_ours


def record_in(error: BaseException) -> list[Any]:
    """Find the record in the traceback, so that naming it costs nothing until it is needed."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]
    for frame in frames:
        if "record" in frame.f_locals:
            return [frame.f_locals["record"]]
    for frame in frames:
        if not is_ours(frame.f_code.co_filename) and "ctx" in frame.f_locals:
            ctx = frame.f_locals["ctx"]
            return [OnlyKey(ctx.key)] if hasattr(ctx, "key") else []
    return []


class OnlyKey:
    def __init__(self, key: Any) -> None:
        self._key = key

    def __repr__(self) -> str:
        return f"none; the key is {self._key!r}"
