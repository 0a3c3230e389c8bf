"""The tools that generated code calls, most of which check that a cut changes no meaning.

A variable that crosses a cut is a copy. If it was a part of the state, and either of the two is
then changed, the plain class would have seen that in both. So the call fails, and says why.
"""

import contextlib
import gc
import io
import itertools
import pickle
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from anabranch.base.errors import AliasError, UsageError
from anabranch.base.keys import PLAIN
from anabranch.shipping.hints import signature_of
from anabranch.vats.containers import tracking
from anabranch.vats.scope import thread

MAX_ITEMS = 10_000_000
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)
_ITERATORS = map(type, (iter(()), iter([]), iter(""), iter(range(0)), reversed([])))
_UNCHANGING: Any = (tuple, frozenset, enumerate, zip, map, filter, reversed, *_ITERATORS)


class END:
    """The end of a loop, a variable without a value, or a key that could not be computed."""


class Guard(NamedTuple):
    thing: Any
    element: str
    key: Any
    """END where it is not known."""


def parts_of(root: Any, stop: Container[int] = ()) -> Iterator[Any]:
    """Give the objects that can be changed in it, itself included, but none inside `stop`."""
    seen, pending = set[int](), [root]
    while pending:
        thing = pending.pop()
        if type(thing) in PLAIN or id(thing) in seen or isinstance(thing, _OPAQUE):
            continue
        seen.add(id(thing))
        if isinstance(thing, tracking.Container):
            inner: Iterable[Any] = itertools.chain(*tracking.snapshot_of(thing))
        elif tracking.is_mutable(thing):
            inner = gc.get_referents(thing)
        else:
            continue
        if not isinstance(thing, _UNCHANGING):
            yield thing
        if id(thing) not in stop:
            pending += inner


class _SnapshotPickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        return (
            (int, (id(thing),))
            if isinstance(thing, _OPAQUE) and thing is not int
            else NotImplemented
        )


def _snapshot(thing: Any) -> bytes:
    with contextlib.suppress(Exception):  # it will fail where it has to travel
        _SnapshotPickler(file := io.BytesIO(), 5).dump(thing)
        return file.getvalue()
    return b""


def _looks_like(thing: Any, other: Any) -> bool:
    with contextlib.suppress(Exception):
        return type(thing) is type(other) and (
            _snapshot(thing) == _snapshot(other) or bool(thing == other)
        )
    return False


class TaskChecks:
    """One worker's run-time checks, with what they know of the task that is running."""

    def __init__(self, deep: set[str]) -> None:
        self._deep = deep
        self.element, self.key, self.replicas = "", END, 1
        self._guards: list[Guard] = []
        self._lent: list[Guard] = []
        self._watched: list[tuple[Guard, bytes]] = []

    def given(self, functions: list[types.FunctionType]) -> dict[str, Any]:
        """Give the tools, under the names by which generated code calls them."""

        def bind(index: int, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            found = signature_of(functions[index]).bind(None, *args, **kwargs)
            found.apply_defaults()
            return tuple(found.arguments.values())[1:]

        return {
            "_END": END,
            "_bind": bind,
            "_keep": self._keep,
            "_lend": self._lend,
            "_numbers": lambda: range(self.replicas),
            "_own": self._own,
            "_replica": lambda replica, number: replica,
            "_same": self._same,
            "_super": lambda index, owner: types.MethodType(functions[index], owner),
            "_take": _take,
            "_touch": self._touch,
        }

    def begin(self, element: str, key: Any, guards: list[Guard]) -> None:
        self.element, self.key, self._guards, self._lent = element, key, guards, []
        self._watched = [(guard, _snapshot(guard.thing)) for guard in guards] if guards else []

    def end(self, variables: Any) -> list[Guard]:
        """Raise if something that is watched has changed. Give the guards that travel on."""
        for guard, snapshot in self._watched:
            if _snapshot(guard.thing) != snapshot:
                raise AliasError(
                    f"A value in self.{guard.element} ({type(guard.thing).__name__}) has a second "
                    "name across a cut, and was changed through one of the two, so that change "
                    "may be lost.\nChange it before the next access, or take a copy of it."
                )
        roots = self._guards + self._lent
        live = {id(thing) for thing in parts_of(variables)} if roots else set()
        found = {
            id(thing): root._replace(thing=thing)
            for root in (roots if live else ())
            for thing in parts_of(root.thing, live)
            if id(thing) in live
        }
        return list(found.values())

    def _lend(self, thing: Any, derived: bool) -> Any:
        """What is `derived`, such as a slice, may be new. An array then still shares its memory."""
        if type(thing) not in PLAIN:
            if not derived or hasattr(thing, "__array_interface__"):
                self._lent.append(Guard(thing, self.element, self.key))
                self._touch(thing, False)
            elif type(thing) is list:
                self._lent += [
                    Guard(x, self.element, self.key) for x in thing if type(x) not in PLAIN
                ]
        return thing

    def _own(self, thing: Any) -> None:
        """Let a copy from before a cut be changed, since the method writes it back. That is the
        same as changing the state, unless the call has another copy of the same entry."""
        parts = set(map(id, parts_of(thing)))
        own = [guard for guard in self._guards if id(guard.thing) in parts]
        for other in (*self._guards, *self._lent) if own else ():
            is_same_entry = any(other[1:] == guard[1:] for guard in own)
            if is_same_entry and parts.isdisjoint(map(id, parts_of(other.thing))):
                raise AliasError(
                    f"self.{other.element}[{other.key!r:.60}] was read twice across a cut, so the "
                    "two are copies, and a change to one would miss the other.\n"
                    "Mark the method with @ab.atomic."
                )
        self._watched = [pair for pair in self._watched if id(pair[0].thing) not in parts]

    def _touch(self, thing: Any, alone: bool) -> Any:
        """Watch what is about to be used, if the call holds a copy of it from before a cut."""
        if self._guards and type(thing) not in PLAIN:
            here = [
                g for g in self._guards if g.element == self.element and g.key in (END, self.key)
            ]
            for part in ([thing] if alone else parts_of(thing)) if here else ():
                if any(_looks_like(part, guard.thing) for guard in here):
                    self._watched.append((Guard(part, self.element, self.key), _snapshot(part)))
        return thing

    def _keep(self, thing: Any) -> Any:
        if self._guards and type(thing) not in PLAIN:
            parts = set(map(id, parts_of(thing)))
            for guard in self._guards:
                elsewhere = (guard.element, guard.key) != (self.element, self.key)
                changeable = elsewhere and self._deep & {guard.element, self.element}
                if changeable and not parts.isdisjoint(map(id, parts_of(guard.thing))):
                    raise AliasError(
                        f"One {type(guard.thing).__name__} would lie both in "
                        f"self.{guard.element} and at another key or field, where it could "
                        "only be a copy, and the program changes such values in place.\n"
                        "Store a copy, or move it with pop."
                    )
        if type(thing) not in PLAIN:
            self._lent.append(Guard(thing, self.element, self.key))
        return thing

    def _same(self, index: Any, is_cell: bool) -> Any:
        key = index[0] if is_cell else index
        if (
            self.key is not END
            and key != self.key
            and tracking.as_key(key) != tracking.as_key(self.key)
        ):
            raise UsageError(
                f"This key of self.{self.element} was {self.key!r:.60} when its task began, and "
                f"is now {key!r:.60}.\nPut it into a variable just before it is used."
            )
        return index


def _take(iterable: Any) -> Iterator[Any]:
    """Give an iterator that can cross a cut. A list stays the same list, and may still grow."""
    if type(iterable) in (list, tuple, range, str) or _can_be_pickled(iterable):
        return iter(iterable)  # type: ignore[no-any-return]
    items: list[Any] = []
    rest = iter(iterable)
    try:
        items.extend(itertools.islice(rest, MAX_ITEMS + 1))
    except Exception as error:  # the loop meets it where it would have
        return map(_unless_error, [*items, _Raised(error)])
    if len(items) > MAX_ITEMS:
        raise UsageError(
            f"A loop that is cut takes its items first, and this has over {MAX_ITEMS:,}.\n"
            "Use range or while."
        )
    if isinstance(iterable, itertools.groupby):
        raise UsageError(
            "A loop that is cut takes its items first, which empties groupby's groups.\n"
            "Make lists of them: [(key, list(group)) for key, group in groupby(...)]."
        )
    return iter(items)


def _can_be_pickled(iterable: Any) -> bool:
    """Python is taking the pickling of itertools away, so only the built-in ones count."""
    if isinstance(iterable, Iterator) and type(iterable).__module__ == "builtins":
        with contextlib.suppress(Exception):
            return b"itertools" not in thread.scope.dumps(iterable)
    return False


class _Raised(NamedTuple):
    error: Exception


def _unless_error(item: Any) -> Any:
    if type(item) is _Raised:
        raise item.error
    return item
