"""`ab.DROP`, which the steps of streams and the operations of workflows share."""

from typing import Any

from anabranch.base import stored


class _Drop:
    def __repr__(self) -> str:
        return "ab.DROP"

    def __reduce__(self) -> tuple[Any, ...]:
        return stored.find, ("anabranch:DROP",)


DROP: Any = _Drop()
"""Return it instead of a key's next state to forget the key."""
