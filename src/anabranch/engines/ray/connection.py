"""Connect this process to Ray. It can have one connection, which its Ray engines share.

Left to its defaults, a new Ray asks cloud metadata addresses where it is, looks up a public
address to find its own, and listens on every interface. A private one does none of that.
"""

import contextlib
import logging
import os
import re
import site
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from anabranch.base.errors import EngineError
from anabranch.base.extras import import_extra
from anabranch.base.system.locations import Location
from anabranch.base.system.scratch import Scratch
from anabranch.engines.ray.held import held
from anabranch.engines.remote.engine import check_reachable, environment, python_mismatch
from anabranch.engines.remote.private import start_private

_LOOPBACK = "127.0.0.1"
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
_LONGEST_FOLDER = 40  # Ray's sockets lie below it, and a socket's path has at most 107 bytes


class _SharedConnection:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.stack: contextlib.ExitStack | None = None
        """Undoes the connection, if we made it."""
        self.users = 0
        self.private = False
        self.address: str | None = None


_connection = _SharedConnection()


def ray_module() -> Any:
    return import_extra("ray", "ray")


def is_private() -> bool:
    """Is this process connected to a cluster that we started?"""
    return _connection.users > 0 and _connection.private


@contextlib.contextmanager
def connected(address: str | None, workers: int) -> Iterator[None]:
    ray = ray_module()
    with _connection.lock:
        if ray.is_initialized():
            _check_same(address)
        else:
            if _connection.stack:
                _connection.stack.close()
            with contextlib.ExitStack() as stack:
                _connection.private, _connection.address = address is None, address
                if address:
                    _attach(stack, address)
                else:
                    _start_private(stack, workers)
                _connection.stack = stack.pop_all()
        _connection.users += 1
    try:
        yield
    finally:
        with _connection.lock:
            _connection.users -= 1
            if not _connection.users and _connection.stack:
                for references in held.values():
                    references.clear()
                _connection.stack.close()
                _connection.stack = _connection.address = None
                _connection.private = False


def _check_same(address: str | None) -> None:
    current = ray_module().get_runtime_context().gcs_address
    if address is None or address == _connection.address:
        return
    if address == "auto" and not _connection.private:
        return
    if _connection.private or address.rpartition(":")[2] != current.rpartition(":")[2]:
        raise EngineError(
            f"This process is connected to the Ray at {current}, and Ray allows only one.\n"
            f"Close the other engine, or call ray.shutdown(), before using {address}."
        )


def _attach(stack: contextlib.ExitStack, address: str, **options: str) -> None:
    ray = ray_module()
    advice = "Start it with `ray start --head`, or leave the address out for a private Ray."
    if address == "local" or "://" in address:
        raise EngineError(
            f"The address {address!r} is not supported.\nRun on one of the cluster's machines "
            '(`ray job submit` does) with "auto" or HOST:PORT, or give none for a private Ray.'
        )
    if address != "auto":
        check_reachable("Ray", address, 6379, advice)
    stack.callback(ray.shutdown)
    try:
        ray.init(address, logging_level=logging.ERROR, **options)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        pythons = re.findall(r"Python: (\d+\.\d+)", str(error))
        if len(set(pythons)) > 1:
            advice = "Start the cluster and this program with the same version."
            raise python_mismatch("Ray", pythons[0], advice) from error
        hint = f"\n{advice}" if isinstance(error, ConnectionError) else ""
        raise EngineError(f"Ray at {address} cannot be used: {error}{hint}") from error


def _start_private(stack: contextlib.ExitStack, workers: int) -> None:
    stack.callback((scratch := Scratch()).close)
    folder = scratch.folder
    if len(os.fsencode(folder.path)) > _LONGEST_FOLDER:
        scratch.claim(folder := Location(f"/tmp/anabranch-ray-{os.urandom(8).hex()}"))
        os.mkdir(folder.path, 0o700)
    # Ray asks no metadata address if its home says which provider it is on.
    Path(folder.path, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    shared = {**_ON_LOOPBACK, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": os.urandom(32).hex()}
    theirs = {**shared, "HOME": folder.path, "PYTHONUSERBASE": site.getuserbase()}
    address = start_private(stack, "Ray", _start, (workers, folder.path), theirs)
    # Ray reads these two from the environment once, and may have done so already.
    ray = ray_module()
    constants = ray._private.ray_constants  # noqa: SLF001
    tokens = ray._raylet.AuthenticationTokenLoader.instance()  # noqa: SLF001
    stack.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
    constants.ENABLE_RAY_CLUSTER = False
    stack.callback(tokens.reset_cache)
    tokens.reset_cache()
    with environment(**shared):
        _attach(stack, address, _node_ip_address=_LOOPBACK)


def _start(workers: int, folder: str) -> tuple[str, object]:
    context = ray_module().init(
        address="local",
        num_cpus=workers,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        log_to_driver=False,
        logging_level=logging.ERROR,
        _node_ip_address=_LOOPBACK,
        _temp_dir=folder,
    )
    return context.address_info["gcs_address"], context
