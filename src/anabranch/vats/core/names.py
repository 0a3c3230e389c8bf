"""Find code by the name that the store holds, and tell missing code from other trouble."""

import io
import operator
import pickle
import sys
from typing import Any

from anabranch.base import stored
from anabranch.base.stored import MissingCode
from anabranch.vats.core import stand_ins
from anabranch.vats.scope import Scope


class NotSupplied(MissingCode):
    """Code that the program supplies as it goes, so its absence is no cause for a warning."""


def class_name(cls: type) -> str:
    return stored.name_of(cls) or f"{cls.__module__}:{cls.__qualname__}"


def find(name: str) -> Any:
    if name.startswith(stored.PREFIX):
        return stored.find(name)
    module, _, qualified_name = name.partition(":")
    try:
        return operator.attrgetter(qualified_name)(sys.modules[module])
    except Exception:  # import it, or say what is missing
        return FindingUnpickler(io.BytesIO()).find_class(module, qualified_name)


class FindingUnpickler(pickle.Unpickler):
    """Raises `MissingCode`, and notes each class that it finds under its stored name."""

    def __init__(self, file: io.BytesIO, classes: dict[str, type] | None = None) -> None:
        super().__init__(file)
        self._classes = {} if classes is None else classes

    def find_class(self, module: str, name: str) -> Any:
        if stand_ins.are_wanted.get() and stand_ins.is_users_module(module):
            return stand_ins.stand_in_for(module, name)
        try:
            found = super().find_class(module, name) if "." not in name else _nested(module, name)
        except Exception as error:
            if stand_ins.are_wanted.get():
                return stand_ins.stand_in_for(module, name)
            why = f" ({type(error).__name__}: {error})"
            if str(error).startswith("Can't get attribute"):
                why = " in the running program"
            raise MissingCode(
                f"{module}.{name} cannot be found{why}. If it was renamed or moved, keep its old "
                f"name too: `{name} = NewName` in {module}."
            ) from error
        if isinstance(found, type):
            self._classes[f"{module}:{name}"] = found
        return found


def _nested(module: str, name: str) -> Any:
    outer, *inner = name.split(".")
    found = pickle.Unpickler(io.BytesIO()).find_class(module, outer)
    for part in inner:
        found = getattr(found, part)
    return found


def unpack(data: bytes, scope: Scope) -> Any:
    """Unpickle a value, raising `MissingCode` where that is what is wrong."""
    try:
        return scope.loads(data)
    except Exception:
        with scope:
            return FindingUnpickler(io.BytesIO(data)).load()
