"""The engines, and the interface for writing another. Each is imported on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from anabranch.streams.engine import Done, Engine, Session, Task
from anabranch.streams.program import Program

if TYPE_CHECKING:
    from anabranch.engines.inline import Inline
    from anabranch.engines.local.engine import Local

__all__ = ["Done", "Engine", "Inline", "Local", "Program", "Session", "Task"]

_MODULES = {"Inline": "inline", "Local": "local.engine"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
