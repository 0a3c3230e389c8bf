"""Let a job's records be of classes that were defined inside functions.

Pickle cannot find such a class by name, so the job supplies it under one.
"""

import contextlib
import io
import sys
import weakref

from anabranch.shipping.codec import ImportingPickler
from anabranch.vats.scope import nicknames
from anabranch.vats.supplies import CodeName, supplied


class LocalClass:
    """Wherever it arrives, pickles use the name from then on."""

    def __init__(self, cls: type, name: CodeName) -> None:
        self.cls, self.name = cls, name
        nicknames[cls], _known[cls] = (_class, (name,)), self

    def __reduce__(self) -> tuple[type, tuple[type, CodeName]]:
        return LocalClass, (self.cls, self.name)


_known: weakref.WeakValueDictionary[type, LocalClass] = weakref.WeakValueDictionary()
"""Supplying another object for the same class would restart the hosts."""


def _class(name: CodeName) -> type:
    nickname: LocalClass = supplied(name)
    return nickname.cls


def local_classes(code: object) -> list[LocalClass]:
    pickler = ImportingPickler(io.BytesIO())
    with contextlib.suppress(Exception):  # with hosts=0, code need not pickle
        pickler.dump(code)
    classes = [c for c in pickler.met if isinstance(c, type) and "<locals>" in c.__qualname__]
    return [
        _known.get(cls) or LocalClass(cls, (f"The class {cls.__qualname__}", cls.__module__))
        for cls in dict.fromkeys(classes)
        if cls.__module__.partition(".")[0] not in sys.stdlib_module_names
    ]
