"""Copy a `msgspec.Struct` that cannot be imported. Its fields and options are fixed at creation.

So are the functions that it calls, while a warm worker must call those of the latest job. The copy
is therefore given functions that look up the real ones in the class.
"""

import sys
import types
from collections.abc import Callable
from typing import Any

from anabranch.shipping.hints import annotations_of

_OPTIONS = (
    *("array_like", "cache_hash", "dict", "eq", "forbid_unknown_fields", "frozen", "gc"),
    *("omit_defaults", "order", "repr_omit_defaults", "tag_field", "weakref"),
)
_FACTORIES = "__default_factories__"


def is_struct(cls: type) -> bool:
    struct = getattr(sys.modules.get("msgspec"), "Struct", None)
    return struct is not None and issubclass(cls, struct)


def describe(cls: Any, attributes: dict[str, Any]) -> tuple[Any, ...]:
    """Give the last arguments of `create`. Take out of `attributes` what `create` makes."""
    import msgspec

    for name in [name for name in attributes if name.startswith(("__struct_", "__msgspec_"))]:
        del attributes[name]
    names, config, declared = cls.__struct_fields__, cls.__struct_config__, annotations_of(cls)
    defaults = dict(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
    fields, factories = {}, {}
    for name, encoded in zip(names, cls.__struct_encode_fields__, strict=True):
        if name in declared:
            default = defaults.get(name, msgspec.NODEFAULT)
            if type(default).__name__ != "Factory":
                fields[name] = {"name": encoded, "default": default}
            elif default.factory in (list, dict, set, bytearray):  # omit_defaults knows these
                fields[name] = {"name": encoded, "default_factory": default.factory}
            else:
                fields[name], factories[name] = {"name": encoded}, default.factory
    if factories:
        attributes.setdefault(_FACTORIES, factories)
    options = {name: getattr(config, name) for name in _OPTIONS if hasattr(config, name)}
    options["tag"] = False if config.tag is None else config.tag
    options["kw_only"] = fields.keys().isdisjoint(cls.__match_args__)
    return fields, list(factories), hasattr(cls, "__post_init__"), options


def create(
    metaclass: type,
    name: str,
    bases: tuple[Any, ...],
    namespace: dict[str, Any],
    fields: dict[str, dict[str, Any]],
    with_factories: list[str],
    has_post_init: bool,
    options: dict[str, Any],
) -> type:
    import msgspec

    def factory_of(field: str) -> Callable[[], Any]:
        def make_default() -> Any:
            return getattr(cls, _FACTORIES)[field]()

        return make_default

    def declare(body: dict[str, Any]) -> None:
        body.update(namespace, __annotations__=dict.fromkeys(fields, Any))
        body.pop("__slots__", None)
        for field, settings in fields.items():
            if field in with_factories:
                settings = {**settings, "default_factory": factory_of(field)}
            body[field] = msgspec.field(**settings)
        if has_post_init:
            body["__post_init__"] = lambda self: self.__post_init__()

    cls: Any = types.new_class(name, bases, {"metaclass": metaclass, **options}, declare)
    if has_post_init:
        del cls.__post_init__
    made: type = cls
    return made
