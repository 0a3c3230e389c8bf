"""The picklers that send functions and classes by value."""

import dataclasses
import enum
import functools
import io
import marshal
import types
from typing import Any

import cloudpickle

from anabranch.base import stored
from anabranch.base.usercode import is_importable
from anabranch.shipping import classes, enums, hints
from anabranch.shipping.bindings import CACHED_FUNCTION, originals
from anabranch.shipping.class_tokens import needs_token
from anabranch.shipping.culprit import pickling_error

_MADE_IN_PYTHON = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_CODE = (type, types.FunctionType, types.ModuleType, CACHED_FUNCTION)


def _cache_again(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _is_single_dispatch(thing: Any) -> bool:
    return isinstance(thing, types.FunctionType) and {"registry", "dispatch"} <= vars(thing).keys()


def _register(function: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        function.register(kind, implementation)


def _reduce_single_dispatch(function: Any) -> tuple[Any, ...]:
    registry = dict(function.registry)
    return functools.singledispatch, (function.__wrapped__,), registry, None, None, _register


def _reduce_cached_property(attribute: Any) -> tuple[Any, ...]:
    """Before Python 3.12 it holds a lock."""
    return functools.cached_property, (attribute.func,), {"attrname": attribute.attrname}


def _reduce_code(code: types.CodeType) -> tuple[Any, ...]:
    """cloudpickle drops the file's name, which tracebacks need."""
    return marshal.loads, (marshal.dumps(code),)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle, with our stored names, and our own way for classes, caches and types."""

    def __init__(self, file: io.BytesIO, protocol: int = 5) -> None:
        # cloudpickle's ChainMap would cost two failed look-ups in Python for each instance.
        self.dispatch_table = {}
        for table in reversed(cloudpickle.Pickler.dispatch_table.maps):
            self.dispatch_table.update(table)
        self.dispatch_table[types.CodeType] = _reduce_code
        self.dispatch_table[functools.cached_property] = _reduce_cached_property
        self.dispatch_table[type(dataclasses.MISSING)] = lambda _: (
            getattr,
            (dataclasses, "MISSING"),
        )
        self.dispatch_table.update(hints.REDUCERS)
        super().__init__(file, protocol)
        self.code_seen: list[Any] = []
        """The functions, classes and modules that were pickled."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, _CODE):
            self.code_seen.append(thing)
        if isinstance(thing, stored.PICKLED_BY_NAME) and (name := stored.name_of(thing)):
            return stored.find, (name,)
        if needs_token(thing) and thing.__flags__ & _MADE_IN_PYTHON:
            return classes.reduce_class(thing)
        if isinstance(thing, enum.Enum) and needs_token(type(thing)):
            return enums.reduce_member(thing)
        if _is_single_dispatch(thing) and not is_importable(thing):
            return _reduce_single_dispatch(thing)
        if type(thing) is CACHED_FUNCTION and not is_importable(thing):
            return _cache_again, (thing.__wrapped__, thing.cache_parameters())
        try:
            return super().reducer_override(thing)
        except NameError:
            if not isinstance(thing, types.FunctionType):
                raise
            return super().reducer_override(hints.with_plain_annotations(thing))


class ImportingPickler(CodePickler):
    """Lets the worker import a function whose module holds, say, a lock or a connection."""

    def reducer_override(self, thing: Any) -> Any:
        original = originals.get(thing) if isinstance(thing, types.FunctionType) else None
        if is_importable(original) and pickling_error(thing, CodePickler):
            return hints.same, (original,)
        return super().reducer_override(thing)
