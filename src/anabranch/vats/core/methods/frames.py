"""The variables of a call that waits, and their pickle.

The pickle has a tuple for each frame, the method's own first, and then the
`state_version` of the classes in it. This shape is part of the store format.
"""

import contextvars
import datetime
import decimal
import importlib
import io
import pickle
import sys
import types
import uuid
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from anabranch.base import stored
from anabranch.base.errors import StateError
from anabranch.base.failures import Failure
from anabranch.base.sizes import format_size
from anabranch.cutting.awaits.order import require_same_order
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.heap import BOUND_METHODS, ROOT, Heap, name_of_method
from anabranch.vats.core.methods.functions import Function, awaits_around, found_again
from anabranch.vats.core.migration import migrate, outdated, version_of
from anabranch.vats.core.names import FindingUnpickler, class_name, find
from anabranch.vats.references import Promise, Ref
from anabranch.vats.scope import MAX_MESSAGE, Pickler, thread, why_unpicklable

_SMALL = {type(None), bool, int, float, decimal.Decimal, uuid.UUID, Ref}
_SMALL |= {datetime.date, datetime.datetime, datetime.timedelta}
_LONGEST_SPARE_TEXT = 256
_KEPT = (Container, Promise)
RANGE_ITERATOR = type(iter(range(0)))
_ALWAYS_PICKLE = {type(None), bool, int, float, str, range, RANGE_ITERATOR}
_COPYING_ITERATORS = {type(iter(view)) for view in ({0: 0}.items(), {0: 0}.values())}


class Frame(NamedTuple):
    function: Function
    number: int
    """The number of the await at which it waits, or 0 at its start."""
    variables: dict[str, Any]

    @property
    def place(self) -> str:
        return f"{self.function.file}:{self.function.code.points[self.number - 1].line}"

    @property
    def label(self) -> str:
        return self.function.code.points[self.number - 1].name


def frame_at(function: Function, number: int, values: dict[str, Any]) -> Frame:
    """Keep the live variables, and for the sake of later edits also the small ones."""
    point = function.code.points[number - 1]
    variables = {name: values[name] for name in point.live if name in values}
    for name in point.spare:
        kind = type(value := values.get(name, ...))
        is_short = kind in (str, bytes) and len(value) <= _LONGEST_SPARE_TEXT
        if kind in _SMALL or is_short or value is thread.scope.root:
            variables[name] = value
    return Frame(function, number, variables)


class FramePickler(Pickler):
    """`keep` is given each object that the vat's state must hold, and gives its number."""

    def __init__(self, heap: Heap, keep: Callable[[object], int]) -> None:
        super().__init__()
        self._heap, self._keep = heap, keep
        self._versions: dict[str, int] = {}
        self._frames: list[Frame] = []
        self.no_parts: set[int] = set()
        """The `id` of each object that it has written by number, or that only holds variables."""

    def dump_frames(self, frames: list[Frame]) -> bytes:
        self._frames = frames
        self.no_parts.update(id(frame.variables) for frame in frames)
        self.dump(tuple(map(_as_data, frames)))
        return self.file.getvalue() + pickle.dumps(self._versions, 5)

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, stored.PICKLED_BY_NAME):
            if isinstance(thing, type) and (version := version_of(thing)):
                self._versions[class_name(thing)] = version
        elif self._heap.number_of(thing) is not None or isinstance(thing, _KEPT):
            self.no_parts.add(id(thing))
            return kept_object, (self._keep(thing),)
        elif isinstance(thing, BaseException):
            return saved_error, (Failure.of(thing, thread.scope),)
        elif isinstance(thing, types.TracebackType):  # as `__aexit__` is given
            return getattr, (Exception().with_traceback(thing), "__traceback__")
        elif isinstance(thing, types.ModuleType):
            return importlib.import_module, (thing.__name__,)
        elif name := self._global_name(thing):
            return find, (name,)
        elif isinstance(thing, types.MethodType) and not isinstance(thing.__self__, type):
            return getattr, (thing.__self__, name_of_method(thing))
        elif type(thing) in _COPYING_ITERATORS:
            raise pickle.PicklingError("a restart would turn it into a copy of the dict's values")
        return super().reducer_override(thing)

    def _global_name(self, thing: Any) -> str | None:
        """A copy would not do for a sentinel such as `UNSET = object()`, or for `random.choice`."""
        if isinstance(thing, BOUND_METHODS):
            if isinstance(thing.__self__, types.ModuleType | type):
                return None
            modules = [type(thing.__self__).__module__]
        elif _is_only_its_identity(thing):
            modules = [type(thing).__module__, *(f.function.module for f in self._frames)]
        else:
            return None
        for module in filter(sys.modules.__contains__, modules):
            for name, value in vars(sys.modules[module]).items():
                if value is thing:
                    return f"{module}:{name}"
        return None


def _is_only_its_identity(thing: Any) -> bool:
    cls: Any = type(thing)
    has_no_attributes = cls is object or getattr(thing, "__dict__", None) == {}
    return has_no_attributes and cls.__eq__ is object.__eq__ and not callable(thing)


class SharingPickler(FramePickler):
    """It also keeps those whose `id` is in `shared`. Pickle asks no other hook about a list."""

    def __init__(self, heap: Heap, keep: Callable[[object], int], shared: Collection[int]) -> None:
        super().__init__(heap, keep)
        self._shared = shared

    def persistent_id(self, thing: Any) -> int | None:
        return self._keep(thing) if id(thing) in self._shared else None


def kept_object(number: int) -> Any:
    return thread.scope.heap.find(number)


def saved_error(failure: Failure) -> BaseException:
    return failure.exception(thread.scope)


def _as_data(frame: Frame) -> tuple[Any, ...]:
    function, number, variables = frame
    point = function.code.points[number - 1]
    unset = tuple(name for name in point.live if name not in variables)
    place = function.code.outline, number, point.name
    return function.name, function.layer, *place, awaits_around(function, number), variables, unset


def check(frames: list[Frame], heap: Heap, context: contextvars.Context) -> None:
    """Raise `StateError` now, at the await, if the commit could not save them."""
    for variable, value in context.items():
        # decimal sets its own when it is first used.
        if variable.get(None) is not value and not isinstance(value, decimal.Context):
            raise StateError(
                f"{frames[-1].place}: {frames[-1].function.shown} has set the context variable "
                f"{variable.name}, which cannot be saved.\nReset it before the await, and keep its "
                "value in a variable."
            )
    root = heap.find(ROOT)
    for frame in frames:
        for name, value in frame.variables.items():
            if type(value) in _ALWAYS_PICKLE or value is root:
                continue
            try:
                (pickler := FramePickler(heap, lambda _: 0)).dump(value)
            except Exception as error:
                why = why_unpicklable(value, error, "it", fine=(Promise, Container))
                raise cannot_save(
                    frame,
                    name,
                    f"{why}.\nFinish with it before the await, or make it again afterwards. For a "
                    "loop use a list, and for a task use ab.start.",
                ) from None
            if (size := pickler.file.tell()) > MAX_MESSAGE:
                too_large = f"it takes {format_size(size)}, above {format_size(MAX_MESSAGE)}"
                raise cannot_save(frame, name, f"{too_large}.\nUse ab.List or ab.Dict.")


def cannot_save(frame: Frame, variable: str, why: str) -> StateError:
    what = frame.function.code.describe(variable)
    return StateError(
        f"{frame.place}: {frame.function.shown} needs {what} after this await, but that cannot be "
        f"saved: {why}"
    )


class _Unpickler(FindingUnpickler):
    def persistent_load(self, number: int) -> Any:
        return kept_object(number)


def saved_variables(data: bytes) -> dict[str, Any]:
    """Give those of the method and of its helpers, to look at. It needs none of their code."""
    saved = _Unpickler(io.BytesIO(data), {}).load()
    return {name: value for frame in saved for name, value in frame[6].items()}


def load_frames(data: bytes, heap: Heap, kept: Collection[int]) -> list[Frame]:
    """Give them as frames of the running code. Whatever it raises, nothing has changed."""
    classes: dict[str, type] = {}
    saved, frames = _Unpickler(file := io.BytesIO(data), classes).load(), []
    for name, layer, outline, number, label, _, variables, unset in saved:
        function = found_again(name, layer)
        number = function.code.find(outline, number, label, [*variables, *unset])
        frames.append(Frame(function, number, variables))
    before, now = [data[5] for data in saved], [awaits_around(*frame[:2]) for frame in frames]
    require_same_order(frames[0].function.shown, before, now)
    if classes and (stale := outdated(pickle.load(file), classes)):
        state = {id(heap.find(number)) for number in (ROOT, *kept)}
        migrate([frame.variables for frame in frames], stale, leaving_out=state)
    return frames
