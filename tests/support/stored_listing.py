"""List what has a stored name, with its fields and methods, as the code has them.

`python tests/support/stored_listing.py` writes tests/released/stored.txt. At a release, copy that
file to the release's format folder, where it never changes again.
"""

import ast
import dataclasses
import inspect
import textwrap
from pathlib import Path
from typing import NamedTuple

FILE = Path(__file__).parents[1] / "released/stored.txt"

CALLED_BY_MESSAGES = """
    Admin Batcher EventReceiver FarFile Gateway JobController Mailbox MakerRevoker ProgramWorker
    ReaderVat Revoker ServiceController StateView SubscriberAgent Supercluster Topic VatMaker
    WorkerVat
""".split()  # noqa: SIM905
"""Messages in the store hold the names of their public methods."""


class Entry(NamedTuple):
    name: str
    positions: list[str]
    """Of a named tuple, whose fields are stored by position."""
    fields: list[str]
    methods: list[str]

    def __str__(self):
        parts = {"positions": self.positions, "fields": self.fields, "methods": self.methods}
        lines = [f"    {title}: {' '.join(names)}" for title, names in parts.items() if names]
        return "\n".join([self.name, *lines])


def read(path):
    entries = []
    for line in path.read_text().splitlines():
        if line.startswith(" "):
            title, names = line.strip().split(": ")
            getattr(entries[-1], title).extend(names.split())
        elif not line.startswith("#"):
            entries.append(Entry(line, [], [], []))
    return entries


def describe(name, thing, with_methods):
    if not inspect.isclass(thing):
        return Entry(name, [], [], [])
    if issubclass(thing, tuple):
        return Entry(name, list(thing._fields), [], [])
    methods = {
        method
        for cls in our_bases(thing)
        for method, value in vars(cls).items()
        if with_methods and inspect.isfunction(value) and not method.startswith("_")
    }
    return Entry(name, [], sorted(fields_of(thing)), sorted(methods))


def our_bases(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("anabranch.")]


def fields_of(cls):
    """Give the attributes that its methods assign. One that pickles itself has none of its own."""
    if any("__reduce__" in vars(base) for base in our_bases(cls)):
        return set()
    fields = {f.name for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    return fields | {node.attr for node in uses_of_self(cls) if isinstance(node.ctx, ast.Store)}


def uses_of_self(cls):
    """Give each `self.name` in the class and its bases. One that is called has `is_called`."""
    for base in our_bases(cls):
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))))
        called = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
        for node in nodes:
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                node.is_called = id(node) in called
                yield node


def today():
    from anabranch.base import stored

    short = {name.removeprefix(stored.PREFIX): name for name in stored.names}
    return [describe(s, stored.find(name), s in CALLED_BY_MESSAGES) for s, name in short.items()]


def text():
    head = "# Everything of ours that a store may hold. Made by tests/support/stored_listing.py."
    return "\n".join([head, *map(str, sorted(today()))]) + "\n"


if __name__ == "__main__":
    FILE.write_text(text())
