"""Get a job to another system's workers, which may have nothing installed but that system.

The client calls `make_bundle(program)`, and has the system call `entry(function)` with the bundle.
On the worker, that runs `bootstrap.py`, which installs the modules and unpickles the program.
"""

import os
import pickle
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from anabranch.shipping.class_tokens import PROCESS
from anabranch.shipping.module_sources import packed_modules

Bundle = tuple[str, str, bytes]
"""The bootstrap's source, the job's id, and the pickled modules, environment and program.
It is plain data, which any system can carry."""

_VARIABLES_NOT_SENT = ("RAY_", "DASK_", "SPARK_", "PYSPARK_", "PYTHON", "OMP_", "TMPDIR")
"""Prefixes of the environment variables that a system sets for its own workers."""


def make_bundle(program: object, *, private: bool) -> Bundle:
    """The workers of a private cluster also take the client's folder and environment."""
    environment = client_environment() if private else None
    data = pickle.dumps((PROCESS, packed_modules(), environment, pickle.dumps(program)))
    job_id = os.urandom(8).hex()
    return bootstrap_source(), job_id, data


def client_environment() -> tuple[list[str], list[str], str, dict[str, str]]:
    variables = {k: v for k, v in os.environ.items() if not k.startswith(_VARIABLES_NOT_SENT)}
    return sys.path, sys.argv, os.getcwd(), variables


@cache
def bootstrap_source() -> str:
    return Path(__file__).with_name("bootstrap.py").read_text("utf-8")


def entry(function: Callable[..., Any]) -> Callable[..., Any]:
    """Give `enter(bundle, *arguments)`, which calls `function(program, *arguments)` on a worker.

    It is a closure that refers to nothing of ours, so every system pickles it by value.
    """
    target = f"{function.__module__}:{function.__name__}"

    def enter(bundle: Any, *arguments: Any) -> Any:
        import sys
        import types
        import zlib

        source, job, data = bundle
        name = f"_anabranch_bootstrap_{zlib.crc32(source.encode())}"
        if name not in sys.modules:
            module = types.ModuleType(name)
            exec(compile(source, "<anabranch bootstrap>", "exec"), vars(module))
            sys.modules.setdefault(name, module)
        return sys.modules[name].call(job, data, target, *arguments)

    enter.__name__ = enter.__qualname__ = f"anabranch_{function.__name__}"
    return enter
