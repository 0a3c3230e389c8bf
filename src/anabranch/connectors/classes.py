"""Read the fields of a record class: a dataclass, a NamedTuple, or one of attrs, pydantic or
msgspec. None of those libraries is imported here."""

import dataclasses
import functools
import types
import typing
from collections import Counter
from typing import Annotated, Any, NamedTuple

from anabranch.base.errors import UsageError

CLASS_KINDS = "a dataclass, a NamedTuple, or a class of attrs, pydantic or msgspec"


@functools.lru_cache(256)
def attributes_of(cls: type) -> dict[str, str] | None:
    """Give each field's attribute by the field's name in files, which may be an alias.

    Give None if it is no record class.
    """
    own: Any = cls
    if dataclasses.is_dataclass(cls):
        return {field.name: field.name for field in dataclasses.fields(cls)}
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return {name: name for name in own._fields}
    if hasattr(cls, "__struct_fields__"):
        return dict(zip(own.__struct_encode_fields__, own.__struct_fields__, strict=True))
    if hasattr(cls, "__attrs_attrs__"):
        return {field.name: field.name for field in own.__attrs_attrs__}
    if is_pydantic(cls):
        return {field.serialization_alias or name: name for name, field in own.model_fields.items()}
    return None


@functools.lru_cache(256)
def is_pydantic(cls: type) -> bool:
    return hasattr(cls, "__pydantic_validator__") and hasattr(cls, "__pydantic_fields_set__")


def is_record_class(cls: object) -> bool:
    return isinstance(cls, type) and attributes_of(cls) is not None


def fields_of(record: Any) -> dict[str, Any] | None:
    """Give the fields of a record class's instance, or None for anything else."""
    cls: type = type(record)
    if (attributes := attributes_of(cls)) is None:
        return None
    fields = {name: getattr(record, attribute) for name, attribute in attributes.items()}
    if is_pydantic(cls) and record.model_extra:
        fields |= record.model_extra
    if tag := _tag_of(cls):
        fields = tag | fields
    return fields


def annotations_of(cls: type) -> dict[str, Any]:
    """Give each field's type by its name in files. It is `Any` if it cannot be found."""
    own: Any = cls
    if is_pydantic(cls):
        hints = {
            name: Annotated[field.annotation, *field.metadata, None]
            for name, field in own.model_fields.items()
        }
    else:
        try:
            hints = typing.get_type_hints(cls, include_extras=True)
        except (NameError, TypeError):  # such as a name that only a type checker imports
            hints = {}
    attributes = attributes_of(cls) or {}
    tag = {name: type(value) for name, value in _tag_of(cls).items()}
    return tag | {name: hints.get(attribute, Any) for name, attribute in attributes.items()}


@functools.lru_cache(256)
def _tag_of(cls: type) -> dict[str, Any]:
    """A tagged Struct has one more field, by which msgspec tells the members of a union apart."""
    config = getattr(cls, "__struct_config__", None)
    return {} if config is None or config.tag is None else {config.tag_field: config.tag}


class Declared(NamedTuple):
    """An annotation, taken apart. `list[int] | None` is (list, (int,), True, ())."""

    cls: Any
    """`Any` for a union of several types."""
    arguments: tuple[Any, ...]
    is_optional: bool
    notes: tuple[Any, ...]
    """What `Annotated` adds."""

    @classmethod
    def of(cls, annotation: Any) -> "Declared":
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            inner = cls.of(arguments[0])
            return inner._replace(notes=(*inner.notes, *arguments[1:]))
        if origin in (typing.Union, types.UnionType):
            others = [member for member in arguments if member is not types.NoneType]
            inner = cls.of(others[0] if len(others) == 1 else Any)
            return inner._replace(is_optional=len(others) < len(arguments))
        if origin is typing.Literal:
            classes = set(map(type, arguments)) - {types.NoneType}
            return cls(classes.pop() if len(classes) == 1 else Any, (), None in arguments, ())
        if isinstance(annotation, typing.NewType):
            return cls.of(annotation.__supertype__)
        if origin is Counter and arguments:
            arguments = (*arguments, int)
        return cls(origin or annotation, arguments, False, ())

    def is_a(self, *bases: type) -> bool:
        return isinstance(self.cls, type) and issubclass(self.cls, bases)

    @property
    def item(self) -> Any:
        """The type of a list's, a set's or a uniform tuple's items, or of a dict's values."""
        kinds = [kind for kind in self.arguments if kind is not Ellipsis]
        if self.is_a(tuple) and any(kind != kinds[0] for kind in kinds):
            return Any
        return kinds[-1] if kinds else Any

    @property
    def has_zone(self) -> bool | None:
        """For a datetime: what pydantic's types or msgspec's `tz` say of its zone, if anything."""
        zones = {"AwareDatetime": True, "NaiveDatetime": False}
        found: bool | None = zones.get(getattr(self.cls, "__name__", ""), self.note("tz"))
        return found

    def note(self, name: str) -> Any:
        """Give a constraint such as msgspec's `tz` or pydantic's `decimal_places`, or None."""
        found = (getattr(note, name, None) for note in self.notes)
        return next((value for value in found if value is not None), None)


def check_record_class(argument: str, cls: Any) -> type:
    if not is_record_class(cls):
        raise UsageError(f"{argument} must be {CLASS_KINDS}, not {cls!r:.60}.")
    checked: type = cls
    return checked
