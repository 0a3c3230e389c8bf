"""Give a host the classes and functions of the owner's `__main__`, which it cannot import.

The host asks for a name when it first meets it, and the answer fills in the host's own `__main__`,
with the globals that the code uses. From then on pickles find it by name, on both sides.
"""

import io
import pickle
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from anabranch.base.errors import ShippingError
from anabranch.shipping.bindings import names_in
from anabranch.shipping.codec import ImportingPickler, fails_alone
from anabranch.shipping.culprit import find_culprit
from anabranch.vats.references import Ref, address_of, home_of
from anabranch.vats.supplies import CodeName, Supplies

_CODE = (type, types.FunctionType)
_DATA, _UNDEFINED = object(), object()


class Lender:
    """The owner's side, for one incarnation of one host."""

    def __init__(self, supplies: Supplies) -> None:
        self._supplies = supplies
        self._supplied: dict[CodeName, object] = {}
        self.lent: dict[str, object] = {}
        """What the host has under each name that its code reads."""
        self.retired = False
        """Set it to have the host stop cleanly, and another start with fresh code."""
        self.outdated = False
        """Set it if the host lacks modules."""
        self.wanted: set[str] = set()
        """Names that the host asked for before they were defined."""

    def lend(self, name: str | CodeName) -> bytes | str | None:
        """Give the code of that name, or why it cannot be sent, or None if there is none."""
        if isinstance(name, tuple):
            if (code := self._supplies.get(name)) is None:
                return None
            withdrawn = [old for old in list(self._supplied) if old not in self._supplies]
            for old in withdrawn:
                del self._supplied[old]
            self._supplied[name], name, code = code, name[0], (code, withdrawn)
        elif (code := _program().get(name, _UNDEFINED)) is _UNDEFINED:
            self.wanted.add(name)
            return None
        try:
            data, lent = _pack(name, code, self.lent)
        except ShippingError as error:
            return str(error)
        self.lent |= lent
        return data

    def take_arrivals(self) -> bool:
        """Has a name that was wanted been defined since?"""
        arrived = {name for name in list(self.wanted) if name in _program()}
        self.wanted -= arrived
        return bool(arrived)

    def is_stale(self) -> bool:
        """Has something that the host holds been defined anew, as a notebook does?"""
        program = _program()
        supplied = list(self._supplied.items())
        if self.outdated or any(
            self._supplies.get(name, code) is not code for name, code in supplied
        ):
            return True
        codes = [item for item in list(self.lent.items()) if item[1] is not _DATA]
        return any(program.get(name, code) is not code for name, code in codes)


def check(name: str, code: object) -> None:
    """Raise now what would stop code from reaching the hosts."""
    _pack(name, code, {})


def borrow_from(ask: Callable[[str | CodeName], bytes | str | None], supplies: Supplies) -> None:
    """In a host: have `__main__` and the supplies ask the owner for the names that they lack."""
    program, lock = _program(), threading.RLock()

    def borrow(name: str | CodeName) -> Any:
        with lock:
            answer = ask(name)
            if isinstance(answer, str):
                raise LookupError(answer)
            if answer is None:
                return None
            unpickler = pickle.Unpickler(io.BytesIO(answer))
            code = unpickler.load()
            program.update(unpickler.load())
            for cls, qualified in unpickler.load():  # cloudpickle drops a nested class's
                cls.__qualname__ = qualified
            return code

    def fetch(name: str) -> Any:
        if name.startswith("__") or (code := borrow(name)) is None:
            raise AttributeError(name)
        return program.setdefault(name, code)

    supplies.fetch = borrow
    for name in [name for name in program if not name.startswith("__")]:
        del program[name]
    program["__getattr__"] = fetch


def _program() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _defined(name: str) -> Any:
    return _program()[name]


class _Globals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _program, ()


class _MainPickler(ImportingPickler):
    def __init__(self, file: io.BytesIO, lent: dict[str, object]) -> None:
        super().__init__(file)
        self.globals_ref[id(_program())] = _Globals()
        self._lent = lent
        self.new: dict[str, object] = {}
        self.read: dict[str, object] = {}

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, _CODE) and thing.__module__ == "__main__":
            name = thing.__qualname__
            if self._lent.get(name) is thing:
                return _defined, (name,)
            if _program().get(name) is thing and self._lent.get(name, _UNDEFINED) is _UNDEFINED:
                self.new[name] = thing
        elif isinstance(thing, Ref):
            return Ref, (home_of(thing), *address_of(thing))
        reduced = super().reducer_override(thing)
        if type(thing) is types.FunctionType and thing.__globals__ is _program():
            self._share_globals(thing, reduced[2][1]["__globals__"])
        return reduced

    def _share_globals(self, function: types.FunctionType, copied: dict[str, Any]) -> None:
        """Leave out the globals that the host has, which its code may have changed since."""
        names = names_in(function.__code__)
        for name in names.globals_read | names.globals_assigned:
            if self._lent.get(name) is _DATA:
                copied.pop(name, None)
            elif name not in self._lent:
                value = _program().get(name, _UNDEFINED)
                self.read[name] = (
                    value if value is _UNDEFINED or isinstance(value, _CODE) else _DATA
                )


def _pack(name: str, code: object, lent: dict[str, object]) -> tuple[bytes, dict[str, object]]:
    pickler = _MainPickler(file := io.BytesIO(), lent)
    try:
        pickler.dump(code)
        pickler.dump(dict(pickler.new))
        classes = [c for c in pickler.met if isinstance(c, type) and c.__module__ == "__main__"]
        pickler.dump([(cls, cls.__qualname__) for cls in classes])
    except Exception as error:
        path, culprit = find_culprit(code, fails_alone)
        raise ShippingError(
            f"{name} cannot be sent to the hosts: {path.lstrip('.') or 'it'} is a "
            f"{type(culprit).__qualname__} ({error}).\nCreate that object inside the function that "
            "uses it, or move the code into a module, which hosts import for themselves."
        ) from None
    return file.getvalue(), pickler.read | pickler.new
