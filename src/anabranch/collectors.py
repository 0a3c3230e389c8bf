"""The standard collectors: `from anabranch import collectors as c`."""

from anabranch.streams.collectors import *  # noqa: F403
from anabranch.streams.collectors import __all__ as __all__
