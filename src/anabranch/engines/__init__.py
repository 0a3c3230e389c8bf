"""The engines, and the interface for writing another. Each is imported on first use."""

from typing import TYPE_CHECKING

from anabranch.base.lazy import lazy_names
from anabranch.streams.engine import Done, Engine, Offer, Session, Task
from anabranch.streams.tasks.program import Program

if TYPE_CHECKING:
    from anabranch.engines.auto import Auto
    from anabranch.engines.dask.engine import Dask
    from anabranch.engines.inline import Inline
    from anabranch.engines.live.engine import Live
    from anabranch.engines.local.engine import Local
    from anabranch.engines.mapreduce.engine import MapReduce
    from anabranch.engines.ray.engine import Ray
    from anabranch.engines.spark.engine import Spark

__all__ = [
    "Auto",
    "Dask",
    "Done",
    "Engine",
    "Inline",
    "Live",
    "Local",
    "MapReduce",
    "Offer",
    "Program",
    "Ray",
    "Session",
    "Spark",
    "Task",
]

_MODULES = {
    "Auto": "auto",
    "Dask": "dask.engine",
    "Inline": "inline",
    "Live": "live.engine",
    "Local": "local.engine",
    "MapReduce": "mapreduce.engine",
    "Ray": "ray.engine",
    "Spark": "spark.engine",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_names(__name__, {n: f"engines.{m}:{n}" for n, m in _MODULES.items()})
