"""Run an atomic method on a plain object, and undo its writes if it raises.

Each entry is copied before the method first uses it, so a call costs what it touches. Where the
compiler cannot say what the method touches, all of the object's fields are copied.
"""

import copy
import types
import weakref
from typing import Any

from anabranch.base.errors import CompileError, UsageError
from anabranch.programs.compiled import TransactionSpec
from anabranch.programs.compiler.source import SourceClass, SourceMethod
from anabranch.programs.compiler.transactions import compile_transaction
from anabranch.programs.elements import Element, Partitioned
from anabranch.programs.fields import Field
from anabranch.programs.views import FieldView, view_of
from anabranch.vats.containers.tracking import Container, is_mutable

_ABSENT: Any = object()
Analysis = tuple[TransactionSpec, dict[str, Element]] | None
_analyses: weakref.WeakKeyDictionary[type, dict[types.CodeType, Analysis]]
_analyses = weakref.WeakKeyDictionary()


def call_with_undo(function: types.FunctionType, instance: Any, args: Any, kwargs: Any) -> Any:
    attributes = vars(instance)
    if any(isinstance(value, FieldView) for value in attributes.values()):
        return function(instance, *args, **kwargs)  # the atomic method that called it will undo
    if (analysis := _analysis(function, instance)) is None:
        return _call_with_all_copied(function, instance, args, kwargs)
    spec, elements = analysis
    logs = {}
    for name in spec.fields:
        element = elements[name]
        assert isinstance(element, Partitioned)
        logs[name] = log = _UndoLog(element, getattr(instance, name))
        if name in spec.whole_fields:
            log.whole()
    by_key = [name for name in logs if name not in spec.whole_fields]
    attributes.update((name, view_of(logs[name].element, logs[name])) for name in by_key)
    try:
        return function(instance, *args, **kwargs)
    except BaseException:
        for log in logs.values():
            log.undo()
        raise
    finally:
        attributes.update((name, log.container) for name, log in logs.items())


def _analysis(function: types.FunctionType, instance: Any) -> Analysis:
    cls = type(instance)
    known = _analyses.setdefault(cls, {})
    if function.__code__ not in known:
        fields = _field_names(cls)
        constants = {name: x for name, x in vars(instance).items() if name not in fields}
        try:
            subject = SourceClass(cls, lambda: constants)
            unit = SourceMethod(subject, function.__name__, function, is_atomic=True)
            spec = compile_transaction(unit, set()).transaction
            known[function.__code__] = spec and (spec, subject.elements)
        except (CompileError, RecursionError):
            known[function.__code__] = None
    return known[function.__code__]


def _field_names(cls: type) -> list[str]:
    return [name for name in dir(cls) if isinstance(getattr(cls, name, None), Field)]


def _call_with_all_copied(function: Any, instance: Any, args: Any, kwargs: Any) -> Any:
    if not (names := _field_names(type(instance))):
        raise UsageError(
            f"@ab.atomic undoes writes to declared fields, and {type(instance).__name__} has none."
            "\nDeclare its state with ab.partitioned, or remove the mark. No other call sees half "
            "of a vat's call anyway."
        )
    fields = {name: getattr(instance, name) for name in names}
    attributes, saved = dict(vars(instance)), copy.deepcopy(fields)
    try:
        return function(instance, *args, **kwargs)
    except BaseException:
        vars(instance).clear()
        vars(instance).update(attributes)
        vars(instance).update((name, _refilled(fields[name], saved[name])) for name in names)
        raise


def _refilled(container: Any, saved: Any) -> Any:
    """Give what the field is to hold. A dict or a set stays the same object."""
    if not isinstance(container, dict | set):
        return saved
    container.clear()
    if isinstance(container, set):
        container.update(saved)
    else:
        for key, value in saved.items():
            container[key] = value
    return container


class _UndoLog:
    """Implements `FieldAccess`."""

    def __init__(self, element: Partitioned, container: Any) -> None:
        self.element, self.container = element, container
        self._before: dict[Any, Any] = {}
        self._order: list[Any] | None = None
        """The keys that were there before one was removed, so that it gets its place back."""
        self._is_whole = False

    def at(self, key: Any) -> Any:
        if key not in self._before:
            self._before[key] = _copy(self.element.piece_of(self.container, key, _ABSENT))
        return self.container

    to_assign = at

    def to_remove(self, key: Any) -> Any:
        if self._order is None and self.element.has_order:
            self._order = list(self.container)
        return self.at(key)

    def count(self) -> int:
        return len(self.container)

    def whole(self) -> Any:
        self._before = {key: _copy(piece) for key, piece in self.element.split(self.container)}
        self._is_whole = True
        return self.container

    def undo(self) -> None:
        element, before = self.element, self._before
        if not self._is_whole:
            pairs = before.items()
            if self._order is None and all(
                element.piece_of(self.container, key, _ABSENT) is old for key, old in pairs
            ):
                return
            before = dict.fromkeys(self._order or ()) | dict(element.split(self.container)) | before
        pieces = [(key, piece) for key, piece in before.items() if piece is not _ABSENT]
        self.container = _refilled(self.container, element.joined(pieces))


def _copy(piece: Any) -> Any:
    can_change = piece is not _ABSENT and (
        is_mutable(piece) or isinstance(piece, Container | tuple)
    )
    return copy.deepcopy(piece) if can_change else piece
