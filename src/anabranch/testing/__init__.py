"""Tools for testing your own code: a fault simulator, and suites for engines and strategies.

The suites are for pytest, and need the `testing` extra.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from anabranch.base.extras import import_extra
from anabranch.testing.collected import Collected
from anabranch.testing.simulator.process import Crash
from anabranch.testing.simulator.simulator import Simulator

if TYPE_CHECKING:
    from anabranch.testing.engine.suite import EngineSuite
    from anabranch.testing.strategy import StrategySuite

__all__ = ["Collected", "Crash", "EngineSuite", "Simulator", "StrategySuite"]
_SUITES = {"EngineSuite": "engine.suite", "StrategySuite": "strategy"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _SUITES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_extra("hypothesis", "testing")
        package = f"{__name__}.{_SUITES[name].partition('.')[0]}"
        if package not in sys.modules:
            import_extra("pytest", "testing").register_assert_rewrite(package)
        return getattr(importlib.import_module(f"{__name__}.{_SUITES[name]}"), name)
