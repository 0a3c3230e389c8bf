"""Find an engine by name. Each name stands for one engine in a process."""

import os
import threading
from typing import Any, TypeVar

from anabranch.base import plugins
from anabranch.base.errors import EngineError, UsageError
from anabranch.streams.engine import Chooser, Engine
from anabranch.streams.plan import EngineChoice
from anabranch.streams.tasks.context import in_task

E = TypeVar("E", bound=Engine | Chooser | str)

GROUP = "anabranch.engines"

_engines: dict[str, Engine] = {}
_lock = threading.RLock()


def check_engine(engine: E) -> E:
    if isinstance(engine, str):
        if engine not in plugins.engines:
            _factory(engine)
    elif not isinstance(engine, Engine | Chooser):
        raise UsageError(
            f'Expected an engine, such as engines.Local() or "local", not {engine!r:.60}.'
        )
    return engine


def resolve(engine: Engine | str | None) -> Engine:
    """Give the engine itself, the one of that name, or for None the default."""
    if isinstance(engine, Engine):
        return engine
    if engine is None:
        nested = getattr(in_task, "active", False)
        engine = "inline" if nested else os.environ.get("ANABRANCH_ENGINE") or "local"
    with _lock:
        if engine not in _engines:
            _engines[engine] = _factory(engine)()
        return _engines[engine]


def resolve_choice(choice: EngineChoice | str) -> Engine | Chooser:
    """Give what a `with_engine` step stands for."""
    if isinstance(choice, str):
        return resolve(choice)
    assert isinstance(choice, Engine | Chooser)
    return choice


def _factory(name: str) -> Any:
    # Looking through the installed entry points takes longer than a small job, so ours come first.
    if name in plugins.engines:
        return plugins.engines.load(name)
    from importlib.metadata import entry_points

    installed = entry_points(group=GROUP)
    if name not in installed.names:
        known = ", ".join(sorted({*plugins.engines, *installed.names}))
        raise EngineError(f"There is no engine named {name!r}.\nThe engines are: {known}.")
    return installed[name].load()
