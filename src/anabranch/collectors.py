"""The standard collectors: `from anabranch import collectors as c`."""

from anabranch.streams.collecting.standard import *  # noqa: F403
from anabranch.streams.collecting.standard import __all__ as __all__
