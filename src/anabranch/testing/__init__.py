"""Conformance suites, for pytest. They need the `testing` extra.

from anabranch.testing import EngineSuite

class TestMyEngine(EngineSuite):
    def make_engine(self):
        return MyEngine()
"""

from anabranch.base.extras import import_extra

import_extra("hypothesis", "testing")
import_extra("pytest", "testing").register_assert_rewrite(f"{__name__}.engine")

from anabranch.testing.engine.suite import EngineSuite  # noqa: E402

__all__ = ["EngineSuite"]
