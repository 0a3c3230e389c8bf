"""Make a function keep the bindings it has now, so that a pipeline built in a loop works.

    for d in (2, 3):
        stream = stream.filter(lambda x: x % d)     # each filter keeps its own d

`freeze` copies the function with its own closure and globals, and likewise the user's helper
functions that it names. The objects bound are shared, not copied.
"""

import builtins
import dis
import functools
import types
import weakref
from typing import Any, NamedTuple, TypeVar, cast

from anabranch.base.awaiting import refuse_async
from anabranch.base.errors import UsageError
from anabranch.base.usercode import is_importable, is_users

F = TypeVar("F")

originals: weakref.WeakKeyDictionary[Any, types.FunctionType] = weakref.WeakKeyDictionary()
"""For each frozen copy, the function it was made from."""

CACHED_FUNCTION = type(functools.lru_cache(len))

_unbound: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()
_MODULE_NAMES = ("__builtins__", "__name__", "__package__", "__file__", "__spec__")


def freeze(function: F, argument: str = "The function", *, awaited: bool = False) -> F:
    """An async function is refused, unless what it returns will be `awaited`."""
    if not callable(function):
        raise UsageError(f"{argument} must be callable, not {function!r:.60}.")
    refuse_async(function, argument, awaited=awaited)
    call = type(function).__call__
    if isinstance(call, types.FunctionType) and is_users(call.__code__.co_filename):
        function = cast(F, types.MethodType(call, function))
    return cast(F, _Snapshot().copy(function))


def bind_late_names() -> None:
    """Bind globals that did not exist yet at `freeze`, such as a helper defined further down."""
    for copy in filter(None, (reference() for reference in _unbound.keyrefs())):
        defined, snapshot = originals[copy].__globals__, _Snapshot()
        for name in _unbound[copy]:
            if name in defined and name not in copy.__globals__:
                copy.__globals__[name] = snapshot.copy(defined[name])


class Names(NamedTuple):
    globals_read: frozenset[str]
    globals_assigned: frozenset[str]
    cells_assigned: frozenset[str]
    imported: frozenset[str]
    everything: frozenset[str]
    """Globals and attributes alike."""


@functools.lru_cache(maxsize=1024)
def names_in(code: types.CodeType) -> Names:
    """Give the names that the code uses, with those of the functions nested in it."""
    by_operation: dict[str, set[str]] = {}
    for instruction in dis.get_instructions(code):
        if instruction.opname.endswith(("_GLOBAL", "_NAME", "_DEREF")):
            by_operation.setdefault(instruction.opname, set()).add(instruction.argval)

    def of(*operations: str) -> frozenset[str]:
        return frozenset().union(*(by_operation.get(name, ()) for name in operations))

    read, assigned = of("LOAD_GLOBAL", "LOAD_NAME"), of("STORE_GLOBAL")
    found = [Names(read, assigned, of("STORE_DEREF"), of("IMPORT_NAME"), frozenset(code.co_names))]
    found += [names_in(inner) for inner in code.co_consts if isinstance(inner, types.CodeType)]
    return Names(*(frozenset().union(*column) for column in zip(*found, strict=True)))


def globals_read(function: types.FunctionType) -> dict[str, Any]:
    defined = function.__globals__
    names = sorted(names_in(function.__code__).globals_read)
    return {name: defined[name] for name in names if name in defined}


def _needs_its_module(function: types.FunctionType, seen: set[object]) -> bool:
    """Would a copy behave differently, for not sharing its module's state or sentinels?"""
    seen.add(function)
    names = names_in(function.__code__)
    if names.globals_assigned or names.globals_read & {"globals", "eval", "exec"}:
        return True
    return any(
        type(value) is object
        or (
            isinstance(value, types.FunctionType)
            and value.__globals__ is function.__globals__
            and value not in seen
            and _needs_its_module(value, seen)
        )
        for value in globals_read(function).values()
    )


class _Snapshot:
    """Copies of functions that share among themselves what the originals shared."""

    def __init__(self) -> None:
        self._functions: dict[object, Any] = {}
        self._cells: dict[int, types.CellType] = {}
        self._modules: dict[int, dict[str, Any]] = {}

    def copy(self, thing: Any) -> Any:
        if type(thing) is functools.partial:
            keywords = {name: self.copy(value) for name, value in thing.keywords.items()}
            return functools.partial(self.copy(thing.func), *map(self.copy, thing.args), **keywords)
        if isinstance(thing, types.MethodType):
            return types.MethodType(self.copy(thing.__func__), thing.__self__)
        if type(thing) is CACHED_FUNCTION and not is_importable(thing):
            return self._copy_cached(thing)
        if not isinstance(thing, types.FunctionType) or thing in originals:
            return thing
        if thing in self._functions:
            return self._functions[thing]
        if not is_users(thing.__code__.co_filename):
            return thing
        if is_importable(thing) and _needs_its_module(thing, set()):
            return thing
        return self._copy_function(thing)

    def _copy_cached(self, cached: Any) -> Any:
        if cached not in self._functions:
            function = self.copy(cached.__wrapped__)  # a recursive one comes back here
            again = functools.lru_cache(**cached.cache_parameters())(function)
            self._functions.setdefault(cached, again)
        return self._functions[cached]

    def _cell_for(self, cell: types.CellType, *, is_assigned: bool) -> types.CellType:
        """A variable that the function assigns is state, and an empty one is not bound yet.

        Both stay shared with the original. Any other gets a new cell.
        """
        stays_shared = is_assigned or is_empty(cell)
        return self._cells.setdefault(id(cell), cell if stays_shared else types.CellType())

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        code, defined = function.__code__, function.__globals__
        names = names_in(code)
        module = self._modules.setdefault(
            id(defined), {name: defined[name] for name in _MODULE_NAMES if name in defined}
        )
        old_cells = function.__closure__ or ()
        cells = tuple(
            self._cell_for(cell, is_assigned=name in names.cells_assigned)
            for name, cell in zip(code.co_freevars, old_cells, strict=True)
        )
        copy = types.FunctionType(code, module, function.__name__, None, cells)
        self._functions[function], originals[copy] = copy, function
        copy.__qualname__, copy.__module__ = function.__qualname__, function.__module__
        copy.__dict__.update(function.__dict__)
        copy.__defaults__ = function.__defaults__ and tuple(map(self.copy, function.__defaults__))
        if function.__kwdefaults__:
            copy.__kwdefaults__ = {k: self.copy(v) for k, v in function.__kwdefaults__.items()}
        for old, new in zip(old_cells, cells, strict=True):
            if new is not old:
                new.cell_contents = self.copy(old.cell_contents)
        for name, value in globals_read(function).items():
            module[name] = self.copy(value)
        unknown = (name for name in names.globals_read if name not in defined)
        if missing := [name for name in unknown if not hasattr(builtins, name)]:
            _unbound[copy] = missing
        return copy


def is_empty(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return True
    return False
