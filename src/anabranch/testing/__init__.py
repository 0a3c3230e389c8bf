"""Tools for testing your own code: a fault simulator for vats, and a conformance suite for engines.

The suite is for pytest, and needs the `testing` extra.
"""

from typing import TYPE_CHECKING, Any

from anabranch.base.extras import import_extra
from anabranch.testing.simulator.machine import Crash
from anabranch.testing.simulator.simulator import Simulator

if TYPE_CHECKING:
    from anabranch.testing.engine.suite import EngineSuite

__all__ = ["Crash", "EngineSuite", "Simulator"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "EngineSuite":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_extra("hypothesis", "testing")
        import_extra("pytest", "testing").register_assert_rewrite(f"{__name__}.engine")
        from anabranch.testing.engine.suite import EngineSuite

        return EngineSuite
