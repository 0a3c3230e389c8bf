"""Cope with what newer Pythons define lazily, or pickle only by name.

A script's type aliases and sentinels have no name that a worker could import, and since Python 3.14
an annotation may name what does not exist, or hold on to all the globals.
"""

import builtins
import contextlib
import functools
import importlib
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

_annotations: Any = sys.version_info >= (3, 14) and importlib.import_module("annotationlib")
_UNEVALUATED = {"format": _annotations.Format.FORWARDREF} if _annotations else {}
_Sentinel: Any = getattr(builtins, "sentinel", None)


def signature_of(thing: Callable[..., Any]) -> inspect.Signature:
    """`inspect.signature`, whatever its annotations name."""
    options = {f"annotation_{name}": value for name, value in _UNEVALUATED.items()}
    return inspect.signature(thing, **options)


def annotations_of(cls: type) -> dict[str, Any]:
    """Give the class's own annotations, whatever they name."""
    if _annotations:
        return dict(_annotations.get_annotations(cls, **_UNEVALUATED))
    own = vars(cls).get("__annotations__")
    return own if isinstance(own, dict) else {}


def with_plain_annotations(function: types.FunctionType) -> types.FunctionType:
    """Give a copy whose annotations can be read, although they name what is not defined."""
    copy = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__dict__"):
        setattr(copy, name, getattr(function, name))
    copy.__annotations__ = _annotations.get_annotations(function, **_UNEVALUATED)
    return copy


def _unless_importable(reduce: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def reducer(thing: Any) -> Any:
        name, module = thing.__name__, thing.__module__
        found = module != "__main__" and getattr(sys.modules.get(module), name, None) is thing
        return name if found else reduce(thing)

    return reducer


def _define(statement: str, name: str, module: str, given: dict[str, Any]) -> Any:
    """Run a statement as though in that module, so that the result belongs to it."""
    exec(statement, namespace := {"__name__": module, **given})
    return namespace[name]


def _reduce_alias(alias: Any) -> Any:
    """The value is filled in afterwards, since it may mention the alias."""
    value, box = Any, list[Any]()
    with contextlib.suppress(NameError):
        value = alias.__value__
    arguments = alias.__name__, alias.__module__, bool(alias.__type_params__), box
    return _alias, arguments, (box, value), None, None, _fill


def _alias(name: str, module: str, generic: bool, box: list[Any]) -> Any:
    name = name if name.isidentifier() else "Alias"
    return _define(f"type {name}{'[*Ts]' * generic} = _box[0]", name, module, {"_box": box})


def _fill(alias: Any, state: tuple[list[Any], Any]) -> None:
    box, value = state
    box.append(value)


def _reduce_sentinel(sentinel: Any) -> Any:
    return _sentinel, (sentinel.__name__, sentinel.__module__)


def _sentinel(name: str, module: str) -> Any:
    """A process has one for each name, so that `is` holds for records and code alike."""
    own = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    return own if type(own) is _Sentinel else _new_sentinel(name, module)


@functools.cache
def _new_sentinel(name: str, module: str) -> Any:
    return _define("made = sentinel(name)", "made", module, {"name": name})


def same(thing: object) -> object:
    return thing


def _reduce_new_type(new: Any) -> Any:
    return typing.NewType, (new.__name__, new.__supertype__)


def _reduce_forward(reference: Any) -> Any:
    return typing.ForwardRef, (reference.__forward_arg__,)


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    typing.NewType: _unless_importable(_reduce_new_type),
    typing.ParamSpec: _unless_importable(lambda spec: (typing.ParamSpec, (spec.__name__,))),
    typing.TypeVarTuple: _unless_importable(lambda ts: (typing.TypeVarTuple, (ts.__name__,))),
    getattr(typing, "TypeAliasType", None): _unless_importable(_reduce_alias),
    getattr(_annotations, "ForwardRef", None): _reduce_forward,
    getattr(types, "LazyImportType", None): lambda lazy: (same, (lazy.resolve(),)),
    _Sentinel: _unless_importable(_reduce_sentinel),
}
REDUCERS = {kind: reducer for kind, reducer in _REDUCERS.items() if kind is not None}
"""For a pickler's `dispatch_table`."""
