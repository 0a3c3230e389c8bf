"""List the classes, functions and methods of anabranch that a store names, without loading them."""

import contextlib
import functools
import io
import pickle

_CALL = 0
"""The first item of a message that calls a method."""
_BLOBS_OF_A_VAT = ("vats", "changes", "promises", "timers", "effects", "once", "holds")


def names_in(tables):
    """Give "module:name" for a class or a function, "Class.method" for a callback, and
    "Class.method()" for a call. Class is that of the vat in which the method is to run."""
    classes = {row[0]: row[2] for row in tables["vats"]}
    ours = {vat: name.partition(":")[2] for vat, name in classes.items() if _is_ours(name)}
    names = set(filter(_is_ours, classes.values()))
    names |= {f"{ours.get(row[0], 'a vat')} before its constructor" for row in _unborn(tables)}
    for table, rows in tables.items():
        for row in rows:
            vat = row[0] if table in _BLOBS_OF_A_VAT else None
            for blob in (value for value in row if isinstance(value, bytes)):
                for kind, owner, name in _read(blob):
                    if kind == "global":
                        names.add(name)
                    elif (owner or vat) in ours:
                        names.add(f"{ours[owner or vat]}.{name}")
    return names


def _unborn(tables):
    return [row for row in tables["vats"] if not row[3]]


def _is_ours(name):
    return name.startswith("anabranch.")


@functools.cache
def _read(blob):
    """Give (kind, the vat that a message is for or None, name) for all that the pickles name."""
    found, file = set(), io.BytesIO(blob)
    with contextlib.suppress(pickle.UnpicklingError, EOFError):
        while blob[file.tell() : file.tell() + 2] == b"\x80\x05":
            _walk(_Reader(file, found).load(), None, found, set())
    return frozenset(found)


def _walk(thing, vat, found, seen):
    if isinstance(thing, bytes):
        found.update((kind, owner or vat, name) for kind, owner, name in _read(thing))
    elif id(thing) not in seen:
        seen.add(id(thing))
        if _is_message(thing):
            vat = thing[1]
            if thing[0] == _CALL:
                found.add(("method", vat, f"{thing[5]}()"))
        if isinstance(thing, _Placeholder):
            if thing.name.endswith(":_method"):
                found.add(("method", vat, thing.parts[1]))
            thing = thing.parts
        if isinstance(thing, dict):
            thing = [*thing, *thing.values()]
        for part in thing if isinstance(thing, list | tuple | set | frozenset) else ():
            _walk(part, vat, found, seen)


def _is_message(thing):
    is_long = type(thing) is tuple and len(thing) > 5
    return is_long and all(type(n) is int for n in thing[:4]) and thing[1] >= 1024


class _Placeholder:
    """Stands for any object, and keeps all that the pickle gives it."""

    name = ""

    def __new__(cls, *arguments, **named):
        self = super().__new__(cls)
        self.parts = [*arguments, named]
        return self

    def __setstate__(self, state):
        self.parts.append(state)

    def __setitem__(self, key, value):
        self.parts += [key, value]

    def __call__(self, *arguments):
        return _Placeholder(self, *arguments)

    append = extend = add = __setstate__


class _Reader(pickle.Unpickler):
    def __init__(self, file, found):
        super().__init__(file)
        self._found = found

    def find_class(self, module, name):
        if _is_ours(module):
            self._found.add(("global", None, f"{module}:{name}"))
        return _placeholder(f"{module}:{name}")


@functools.cache
def _placeholder(name):
    return type("Placeholder", (_Placeholder,), {"name": name})
