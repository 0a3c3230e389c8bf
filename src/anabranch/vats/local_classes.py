"""Let a job's records be of classes that were defined inside functions.

Pickle cannot find such a class by name, so the job supplies it under one.
"""

import weakref

from anabranch.shipping.on_demand import local_classes_in
from anabranch.vats.scope import local_class_reductions
from anabranch.vats.supplies import CodeName, supplied


class LocalClass:
    """A class and its supplied name. A process that holds one pickles the class by that name."""

    def __init__(self, cls: type, name: CodeName) -> None:
        self.cls, self.name = cls, name
        local_class_reductions[cls] = _class, (name,)
        _known[cls] = self

    def __reduce__(self) -> tuple[type, tuple[type, CodeName]]:
        return LocalClass, (self.cls, self.name)


_known: weakref.WeakValueDictionary[type, LocalClass] = weakref.WeakValueDictionary()
"""Supplying another object for the same class would restart the hosts."""


def _class(name: CodeName) -> type:
    local: LocalClass = supplied(name)
    return local.cls


def local_classes(code: object) -> list[LocalClass]:
    """Give what must be supplied for the local classes that the code uses."""
    return [
        _known.get(cls) or LocalClass(cls, (f"The class {cls.__qualname__}", cls.__module__))
        for cls in local_classes_in(code)
    ]
