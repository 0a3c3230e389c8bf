"""Hold a private cluster in a child process.

There it has an environment of its own, never imports the user's script, and dies with the client.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Mapping
from typing import Any

from anabranch.base.errors import EngineError
from anabranch.base.system.processes import Child, MessagePipe


def start_private(
    stack: contextlib.ExitStack,
    system: str,
    start: Callable[..., tuple[str, object]],
    arguments: tuple[Any, ...],
    variables: Mapping[str, str],
) -> str:
    """`start` gives the cluster's address, and whatever must stay referenced. Give the address."""
    child = Child(__name__, "_hold", {**os.environ, **variables})
    stack.callback(child.close)
    try:
        address, problem = child.ask((start.__module__, start.__name__, arguments))
    except EOFError:
        address, problem = None, f"its process ended with {child.close()}"
    if problem:
        raise EngineError(f"A private {system} cluster could not be started: {problem}")
    return str(address)


def _hold(incoming: str, outgoing: str) -> None:
    channel = MessagePipe(int(incoming), int(outgoing))
    module, function, arguments = channel.receive()
    try:
        address, _cluster = getattr(importlib.import_module(module), function)(*arguments)
    except Exception as error:
        channel.send((None, f"{type(error).__name__}: {error}"))
        return
    channel.send((address, None))
    with contextlib.suppress(EOFError):
        channel.receive()
