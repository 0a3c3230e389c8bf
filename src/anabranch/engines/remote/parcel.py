"""Get a job's program to workers that may have nothing installed but their own system."""

import os
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from anabranch.engines.remote.modules import packed_modules
from anabranch.shipping.codec import PROCESS
from anabranch.streams.tasks.program import Program

Parcel = tuple[str, str, bytes]
"""The bootstrap's source, the job's id, and the rest. Plain data, which any system can carry."""

_THE_SYSTEMS_OWN = ("RAY_", "DASK_", "SPARK_", "PYSPARK_", "PYTHON", "OMP_", "TMPDIR")


def parcel(program: Program | None, *, private: bool) -> Parcel:
    """The workers of a private cluster also take the client's folder and environment."""
    setting = setting_of_client() if private else None
    data = pickle.dumps((PROCESS, packed_modules(), setting, pickle.dumps(program)))
    return bootstrap_source(), os.urandom(8).hex(), data


def setting_of_client() -> tuple[Any, ...]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith(_THE_SYSTEMS_OWN)}
    return sys.path, sys.argv, os.getcwd(), environment


@cache
def bootstrap_source() -> str:
    return Path(__file__).with_name("bootstrap.py").read_text("utf-8")


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `enter(parcel, *arguments)`, which calls `function(program, *arguments)` on a worker.

    It is a closure that refers to nothing of ours, so every system pickles it by value.
    """
    target = f"{function.__module__}:{function.__name__}"

    def enter(parcel: Any, *arguments: Any) -> Any:
        import sys
        import types
        import zlib

        source, job, data = parcel
        name = f"_anabranch_bootstrap_{zlib.crc32(source.encode())}"
        if name not in sys.modules:
            module = types.ModuleType(name)
            exec(compile(source, "<anabranch bootstrap>", "exec"), vars(module))
            sys.modules.setdefault(name, module)
        return sys.modules[name].call(job, data, target, *arguments)

    enter.__name__ = enter.__qualname__ = f"anabranch_{function.__name__}"
    return enter
