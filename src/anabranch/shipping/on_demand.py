"""Send a host the code that it cannot import, when it first meets that code's name.

The owner has a `CodeServer` for each host, and the host calls `fetch_from`. A name is either that
of a global in the owner's `__main__`, or a tuple under which the owner has supplied code. Each
reply also fills in the host's own `__main__` with the globals that the code uses. From then on
pickles find those by name, on both sides.
"""

import contextlib
import inspect
import io
import pickle
import sys
import threading
import types
from collections.abc import Callable, Mapping
from typing import Any

from anabranch.base.errors import ShippingError
from anabranch.base.usercode import is_importable
from anabranch.cutting import source
from anabranch.shipping import arrival
from anabranch.shipping.bindings import names_in
from anabranch.shipping.culprit import find_culprit
from anabranch.shipping.pickling import ImportingPickler

RequestedName = str | tuple[str, ...]
PickledCode = bytes | str | None
"""The pickle, or the reason why there can be none, or None if no code has that name."""
Reducer = Callable[[Any], Any]
"""Says how to pickle an object, as `__reduce__` does, or gives NotImplemented."""

_CODE = (type, types.FunctionType)
_DATA, _UNDEFINED = object(), object()


class CodeServer:
    """The owner's side. It remembers what one host process has been sent."""

    def __init__(self, supplied: Mapping[tuple[str, ...], object], reducer: Reducer) -> None:
        self._supplied, self._reducer = supplied, reducer
        self._sent_supplied: dict[tuple[str, ...], object] = {}
        self._sent_globals: dict[str, object] = {}
        """For each global that the host's code uses: the function or class, _DATA or _UNDEFINED."""
        self._missing: set[str] = set()
        """Names that the host asked for before they were defined."""

    def answer(self, name: RequestedName) -> PickledCode:
        """Supplied code is sent as a pair: the code, and the names that have been withdrawn."""
        if isinstance(name, tuple):
            if (code := self._supplied.get(name)) is None:
                return None
            withdrawn = [old for old in list(self._sent_supplied) if old not in self._supplied]
            for old in withdrawn:
                del self._sent_supplied[old]
            self._sent_supplied[name] = code
            return self._send(name[0], (code, withdrawn))
        if (code := _main_globals().get(name, _UNDEFINED)) is _UNDEFINED:
            self._missing.add(name)
            return None
        return self._send(name, code)

    def has_new_code(self) -> bool:
        """Has a name that the host was missing been defined since this was last asked?"""
        defined = {name for name in list(self._missing) if name in _main_globals()}
        self._missing -= defined
        return bool(defined)

    def is_stale(self) -> bool:
        """Has something that the host holds been defined anew, as a notebook does?"""
        supplied = list(self._sent_supplied.items())
        if any(self._supplied.get(name, code) is not code for name, code in supplied):
            return True
        main, sent = _main_globals(), list(self._sent_globals.items())
        return any(code is not _DATA and main.get(name, code) is not code for name, code in sent)

    def _send(self, name: str, code: object) -> bytes | str:
        try:
            data, new_globals = _pack(name, code, self._sent_globals, self._reducer)
        except ShippingError as error:
            return str(error)
        self._sent_globals |= new_globals
        return data


def check(name: str, code: object, reducer: Reducer) -> None:
    """Raise now what would stop code from reaching the hosts."""
    _pack(name, code, {}, reducer)


def local_classes_in(code: object) -> list[type]:
    """Give the classes that the code uses and that were defined inside functions.

    No host could ask for one of them by its own name, so the caller must supply it under another.
    """
    pickler = ImportingPickler(io.BytesIO())
    with contextlib.suppress(Exception):  # with hosts=0, code need not pickle
        pickler.dump(code)
    classes = dict.fromkeys(thing for thing in pickler.code_seen if isinstance(thing, type))
    return [
        cls
        for cls in classes
        if "<locals>" in cls.__qualname__
        and cls.__module__.partition(".")[0] not in sys.stdlib_module_names
    ]


def fetch_from(request: Callable[[RequestedName], PickledCode]) -> Callable[[RequestedName], Any]:
    """In a host: empty `__main__`, and have it request each name that it is asked for.

    Give the function that fetches and loads a name's code, for use with supplied names.
    """
    main, lock = _main_globals(), threading.RLock()

    def fetch(name: RequestedName) -> Any:
        with lock:
            reply = request(name)
            if isinstance(reply, str):
                raise LookupError(reply)
            return None if reply is None else _unpack(reply, main)

    def fetch_global(name: str) -> Any:
        if name.startswith("__") or (code := fetch(name)) is None:
            raise AttributeError(name)
        return main.setdefault(name, code)

    for name in [name for name in main if not name.startswith("__")]:
        del main[name]
    main["__getattr__"] = fetch_global
    return fetch


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _main_global(name: str) -> Any:
    return _main_globals()[name]


class _HostGlobals:
    """Unpickles as the host's own `__main__` globals, which all fetched functions then share."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


class _MainPickler(ImportingPickler):
    """Pickles by name what the host has of `__main__`, and the rest by value."""

    def __init__(self, file: io.BytesIO, sent: dict[str, object], reducer: Reducer) -> None:
        super().__init__(file)
        self.globals_ref[id(_main_globals())] = _HostGlobals()
        self._sent, self._reducer = sent, reducer
        self.new_definitions: dict[str, object] = {}
        self.globals_used: dict[str, object] = {}

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, _CODE) and thing.__module__ == "__main__":
            name = thing.__qualname__
            on_host = self._sent.get(name, _UNDEFINED)
            if on_host is thing:
                return _main_global, (name,)
            if on_host is _UNDEFINED and _main_globals().get(name) is thing:
                self.new_definitions[name] = thing
        elif (reduced := self._reducer(thing)) is not NotImplemented:
            return reduced
        reduced = super().reducer_override(thing)
        if type(thing) is types.FunctionType and thing.__globals__ is _main_globals():
            _, attributes = reduced[2]  # cloudpickle's state of a function
            self._share_globals(thing, attributes["__globals__"])
        return reduced

    def _share_globals(self, function: types.FunctionType, copied: dict[str, Any]) -> None:
        """Leave out the globals that the host has, which its code may have changed since."""
        names = names_in(function.__code__)
        for name in names.globals_read | names.globals_assigned:
            if self._sent.get(name) is _DATA:
                copied.pop(name, None)
            elif name not in self._sent:
                value = _main_globals().get(name, _UNDEFINED)
                is_data = value is not _UNDEFINED and not isinstance(value, _CODE)
                self.globals_used[name] = _DATA if is_data else value


def _pack(
    name: str, code: object, sent: dict[str, object], reducer: Reducer
) -> tuple[bytes, dict[str, object]]:
    """Give the pickle, and the globals that the host will have gained by loading it."""
    pickler = _MainPickler(file := io.BytesIO(), sent, reducer)
    try:
        pickler.dump(code)
        pickler.dump(arrival.prepare(pickler.code_seen))
        pickler.dump(dict(pickler.new_definitions))
        pickler.dump(_async_sources(pickler.code_seen))
    except Exception as error:
        culprit = find_culprit(code, ImportingPickler)
        raise ShippingError(
            f"{name} cannot be sent to the hosts: {culprit.describe(error)}.\n"
            "Create that object inside the function that uses it, or move the code into a module, "
            "which hosts import for themselves."
        ) from None
    return file.getvalue(), pickler.globals_used | pickler.new_definitions


def _async_sources(code_seen: list[Any]) -> set[tuple[str, str]]:
    """A host cuts an `async def` from its source, and may not have the script or the cell."""
    functions = (f for f in code_seen if inspect.iscoroutinefunction(f) and not is_importable(f))
    codes = {function.__code__.co_filename: function.__code__ for function in functions}
    return {(file, text) for file, code in codes.items() for text in source.texts_of(code)}


def _unpack(data: bytes, main: dict[str, Any]) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    code = unpickler.load()
    extras = unpickler.load()
    main.update(unpickler.load())
    arrival.install(**extras)
    for file, text in unpickler.load():
        source.remember(file, text)
    return code
