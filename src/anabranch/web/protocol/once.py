"""Idempotency keys. They are `ab.once` keys, kept apart for each web-key."""

import hashlib
import json
from collections.abc import Callable
from typing import Any

from anabranch.vats.references import Once
from anabranch.vats.spawning import MAX_NAME
from anabranch.web.protocol import wire


def once_for(digest: bytes, key: Any, method: str, written: Any) -> Callable[..., Once] | None:
    """`written` is the arguments as they came, since 1, 1.0 and true differ on the wire."""
    if key is None:
        return None
    if not isinstance(key, str) or not 0 < len(key) <= 2 * MAX_NAME:
        raise wire.bad_request(f"An idempotency key has 1 to {2 * MAX_NAME:,} characters.")
    call = hashlib.sha256(json.dumps([method, written], sort_keys=True).encode()).digest()
    once = f"{digest[:12].hex()} {key!a}", int.from_bytes(call[:8])
    return lambda *call: once
