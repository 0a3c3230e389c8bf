"""Name each await, and find a saved one again in code that may have been edited.

A waiting method keeps its label, and an *outline* of the function: four hashes for each await.
Stores hold both, so the way in which they are made must not change.
"""

import ast
import struct
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from anabranch.base.keys import stable_hash
from anabranch.base.syntax import tree_fingerprint
from anabranch.cutting.awaits.order import ANOTHER_ORDER, CannotFollow, has_crossed
from anabranch.cutting.awaits.reading import AsyncSource

_NAMING_ARGUMENTS = {
    "after": slice(1, 2),
    "send": slice(2),
    **dict.fromkeys(("effect", "first", "gather", "start", "timeout", "when"), slice(1)),
}
"""For our own functions: the arguments that say what is awaited."""
_MARK = struct.Struct("<IIII")


class Mark(NamedTuple):
    """The hashes of one await."""

    subject: int
    text: int
    step: int
    """0 if it has no `ab.step`."""
    branch: int


class Label(NamedTuple):
    subject: str
    """What it awaits, without the arguments: "ab.effect(charge)"."""
    text: int = 0
    """A fingerprint of the whole expression."""
    step: str | None = None
    branch: int = 0
    """A fingerprint of the conditions under which it is reached."""
    calls: tuple[ast.expr, ...] = ()
    """The functions that it calls."""

    def mark(self) -> Mark:
        step = 0 if self.step is None else stable_hash(self.step) % 0xFFFFFFFF + 1
        subject, text = stable_hash(self.subject) & 0xFFFFFFFF, self.text & 0xFFFFFFFF
        return Mark(subject, text, step, self.branch & 0xFFFFFFFF)


def branches_in(node: ast.AST, branch: int = 0) -> Iterator[tuple[ast.AST, int]]:
    """Give each node, with a fingerprint of the tests, cases and handlers that lead to it."""
    yield node, branch
    tests = (getattr(node, name, None) for name in ("test", "pattern", "guard", "type"))
    own = tuple(map(tree_fingerprint, filter(None, tests)))
    for field, value in ast.iter_fields(node):
        inner = stable_hash((branch, field, own)) if own and field in ("body", "orelse") else branch
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from branches_in(child, inner)


def label_of(node: ast.Await, branch: int, source: AsyncSource) -> Label:
    awaited, step = node.value, None
    if isinstance(awaited, ast.Call) and _our_name(awaited.func, source) == "step":
        match awaited.args:
            case [ast.Constant(value=str(text)), inner] if text:
                awaited, step = inner, text
            case _:
                source.refuse(
                    node,
                    "has an ab.step whose label is not plain text.\n"
                    'Write it out: await ab.step("cooling off", ab.sleep(days=14)).',
                )
    calls = tuple(part.func for part in ast.walk(awaited) if isinstance(part, ast.Call))
    return Label(describe(awaited, source), tree_fingerprint(awaited), step, branch, calls)


def describe(node: ast.AST, source: AsyncSource) -> str:
    def each(parts: Sequence[ast.AST]) -> str:
        return ", ".join(describe(part, source) for part in parts)

    match node:
        case ast.Name():
            return node.id
        case ast.Attribute():
            return f"{describe(node.value, source)}.{node.attr}"
        case ast.Subscript():
            return f"{describe(node.value, source)}[]"
        case ast.Await() | ast.Starred():
            return describe(node.value, source)
        case ast.List() | ast.Tuple():
            return f"[{each(node.elts)}]"
        case ast.ListComp() | ast.GeneratorExp():
            return f"[{describe(node.elt, source)} for ...]"
        case ast.Call() if name := _our_name(node.func, source):
            return f"ab.{name}({each(node.args[_NAMING_ARGUMENTS.get(name, slice(0))])})"
        case ast.Call():
            return f"{describe(node.func, source)}()"
    return "..."


def _our_name(node: ast.expr, source: AsyncSource) -> str | None:
    """Give the name of one of our functions, however it was imported."""
    match node:
        case ast.Attribute(value=ast.Name(id="ab" | "anabranch")):
            return node.attr
    found = source.resolve(node)
    is_ours = str(getattr(found, "__module__", "")).startswith("anabranch.vats.")
    return getattr(found, "__name__", None) if is_ours else None


def names_of(labels: list[Label]) -> list[str]:
    """Give what the status calls each await. Those of one subject are numbered."""
    total, seen, names = Counter(label.subject for label in labels), Counter[str](), []
    for subject, _, step, *_ in labels:
        seen[subject] += 1
        names.append(step or (f"{subject} #{seen[subject]}" if total[subject] > 1 else subject))
    return names


def outline_of(labels: list[Label]) -> bytes:
    return b"".join(_MARK.pack(*label.mark()) for label in labels)


def find_again(labels: list[Label], outline: bytes, index: int, name: str) -> int:
    """Give the index among `labels` of the await that had this index and name in the outline."""
    old = list(map(Mark._make, _MARK.iter_unpack(outline)))
    new, steps = [label.mark() for label in labels], [label.step for label in labels]
    way_out = f"Mark the await at which it should go on: await ab.step({name!r}, ...)."
    if name in steps:
        found = steps.index(name)
        if not old[index].step:  # the user has said where it is
            return found
    else:
        before, now = (
            [n for n, mark in enumerate(marks) if mark.subject == old[index].subject]
            for marks in (old, new)
        )
        if old[index].step or not now:
            raise CannotFollow(f"no longer has that await. {way_out}")
        place = _place(
            [(old[n].text, old[n].branch) for n in before],
            [(new[n].text, new[n].branch) for n in now],
            before.index(index),
        )
        if place is None:
            raise CannotFollow(f"has changed too much to tell which await that is now. {way_out}")
        found = now[place]
    sides = old[:index], old[index + 1 :], new[:found], new[found + 1 :]
    by_text = ([(mark.subject, mark.text) for mark in side] for side in sides)
    by_step = ([mark.step for mark in side if mark.step] for side in sides)
    if has_crossed(*by_text) or has_crossed(*by_step):
        raise CannotFollow(ANOTHER_ORDER)
    return found


def _place(old: list[Any], new: list[Any], place: int) -> int | None:
    """Follow one of the awaits of a subject, given the text and the branch of each.

    Give None if in doubt.
    """
    own = old[place]
    if len(old) == len(new):
        edited = [n for n, text in enumerate(old) if text != new[n]]
        has_moved = any(new[n] in old for n in edited)
        return place if not has_moved and (place not in edited or edited == [place]) else None
    shorter, longer = sorted((old, new), key=len)
    rest = iter(longer)
    only_added_or_removed = all(text in rest for text in shorter)
    is_distinct = old.count(own) == new.count(own) == 1
    return new.index(own) if only_added_or_removed and is_distinct else None
