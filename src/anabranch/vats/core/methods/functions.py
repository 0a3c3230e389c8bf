"""Name an `async def` for the store, find it again in the running code, and compile it."""

import ast
import contextlib
import functools
import gc
import inspect
import types
from typing import TYPE_CHECKING, Any, NamedTuple

from anabranch.base.errors import Error, UsageError
from anabranch.base.stored import MissingCode
from anabranch.base.usercode import is_ours, is_users
from anabranch.cutting.awaits.order import Around
from anabranch.cutting.source import texts_of
from anabranch.vats.core.methods import tools
from anabranch.vats.core.names import class_name, find

if TYPE_CHECKING:
    from anabranch.cutting.awaits.compiling import Resumable

OUTSIDE_WORK = "Run outside work as an effect: await ab.effect(function, ...)."


class Function(NamedTuple):
    name: str
    """As "module:qualified name", or a stored name."""
    layer: str
    """Which of the decorators' wrappers under that name it is, or "" for what they wrap."""
    shown: str
    module: str
    file: str
    code: "Resumable"


def take_apart(coroutine: Any, package: str) -> tuple[Function, dict[str, Any]]:
    """Give the function and the arguments of a coroutine that has not begun, and close it.

    `package` is that of the vat's class.
    """
    if coroutine.cr_frame is None or coroutine.cr_suspended or coroutine.cr_running:
        raise RuntimeError("cannot reuse already awaited coroutine")
    # Python offers only its code, but a wrapper's code does not say what it wraps.
    function = next(
        part
        for part in gc.get_referents(coroutine)
        if type(part) is types.FunctionType and part.__code__ is coroutine.cr_code
    )
    arguments = dict(coroutine.cr_frame.f_locals)
    coroutine.close()
    if not is_for_vats(function, package):
        raise UsageError(
            f"{function.__module__}.{function.__qualname__} cannot be awaited in a vat, which has "
            f"no event loop.\nUse ab.sleep, ab.gather or ab.Lock. {OUTSIDE_WORK}"
        )
    return compiled(function), arguments


@functools.lru_cache(maxsize=4096)
def is_for_vats(function: types.FunctionType, package: str) -> bool:
    """The user's own code may be installed as libraries are."""
    code, module = function.__code__, str(function.__globals__.get("__name__"))
    if is_users(code.co_filename) or is_ours(code.co_filename) or package_of(module) == package:
        return True
    return any("anabranch" in text for text in texts_of(code))


def package_of(module: str) -> str:
    return module.partition(":")[0].partition(".")[0]


@functools.lru_cache(maxsize=4096)
def compiled(function: types.FunctionType) -> Function:
    """Raises `CompileError`, or `UsageError` if it could not be found again."""
    from anabranch.cutting.awaits.compiling import Resumable

    name, layer = _mangled(class_name(function)), _layer_of(function)  # type: ignore[arg-type]
    try:
        _look_up(name, layer)
    except MissingCode:
        code = function.__code__
        raise UsageError(
            f"{code.co_filename}:{code.co_firstlineno}: {function.__qualname__} could not be found "
            "by its name after a restart.\nMake it a method or a top-level function. A decorator "
            "must use functools.wraps."
        ) from None
    shown, file = function.__qualname__, function.__code__.co_filename
    return Function(name, layer, shown, function.__module__, file, Resumable(function, tools))


def found_again(name: str, layer: str) -> Function:
    """Raises `MissingCode`."""
    return compiled(_look_up(name, layer))


def _look_up(name: str, layer: str) -> types.FunctionType:
    for function in layers_of(find(name)):
        if function.__code__.co_flags & inspect.CO_COROUTINE and _layer_of(function) == layer:
            return function
    lost = f"has lost its decorator {layer.partition('.')[0]}" if layer else "is no longer async"
    raise MissingCode(f"{name.partition(':')[2]} {lost}. Keep it as it was, until none waits.")


def layers_of(thing: Any) -> list[types.FunctionType]:
    """Give a function, and those that it wraps."""
    layers = []
    while thing is not None:
        if type(thing := getattr(thing, "__func__", thing)) is types.FunctionType:
            layers.append(thing)
        thing = getattr(thing, "__wrapped__", None)
    return layers


def helpers_of(function: Function, number: int, cls: object) -> list[types.FunctionType]:
    """Give the async functions that one of its awaits plainly calls. `cls` is that of `self`."""
    code, helpers = function.code, []
    for called in code.points[number - 1].calls:
        match called:
            case ast.Attribute(value=ast.Name(id=code.first_parameter), attr=name):
                helper = inspect.getattr_static(cls, name, None)
            case _:
                helper = code.resolve(called)
        helpers += async_layers(helper, package_of(function.module))
    return helpers


def async_layers(member: object, package: str) -> list[types.FunctionType]:
    if not isinstance(member, types.FunctionType | classmethod | staticmethod):
        return []
    layers = filter(inspect.iscoroutinefunction, layers_of(member))
    return [function for function in layers if is_for_vats(function, package)]


@functools.lru_cache(maxsize=4096)
def awaits_around(function: Function, number: int) -> Around:
    count = len(function.code.points)
    sides = range(1, number), range(number + 1, count + 1)
    before, after = (b"".join(_subjects(function, n, {function}) for n in side) for side in sides)
    return before, after


def _subjects(function: Function, number: int, seen: set[Function]) -> bytes:
    """Give the hashes of what one await waits for, itself and in its helpers."""
    subjects, cls = function.code.points[number - 1].subject, None
    with contextlib.suppress(MissingCode, ValueError):
        cls = find(function.name.rpartition(".")[0]) if "." in function.shown else None
    for helper in helpers_of(function, number, cls):
        with contextlib.suppress(Error):  # the error is raised when the helper is called
            if (inner := compiled(helper)) not in seen:
                seen.add(inner)
                numbers = range(1, len(inner.code.points) + 1)
                subjects += b"".join(_subjects(inner, n, seen) for n in numbers)
    return subjects


def _layer_of(function: types.FunctionType) -> str:
    if not hasattr(function, "__wrapped__"):
        return ""
    wrappers = [layer.__code__.co_qualname for layer in layers_of(function)]
    return f"{wrappers[0]} {wrappers.count(wrappers[0])}"


def _mangled(name: str) -> str:
    """Give the name under which a class holds a private method."""
    holder, _, own = name.rpartition(".")
    if ":" not in holder or not own.startswith("__") or own.endswith("__"):
        return name
    return f"{holder}._{holder.replace(':', '.').rpartition('.')[2].lstrip('_')}{own}"
