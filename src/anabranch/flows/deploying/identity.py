"""Describe a node, so that a later deployment can tell whether it is still the same one.

The description must outlast upgrades of Python and of anabranch. So it is made of what the user
wrote: the source of functions, and the arguments given. It leaves out byte code, and whatever
attributes our own classes keep for themselves.
"""

import functools
import types
from typing import Any

from anabranch.base import stored
from anabranch.base.keys import fingerprint
from anabranch.base.syntax import code_fingerprint
from anabranch.base.usercode import is_users
from anabranch.flows.callbacks import has
from anabranch.flows.layout import NodeIdentity, Settings
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.plan import NodePlan, senders_to
from anabranch.flows.strategy import Strategy
from anabranch.shipping.bindings import is_empty
from anabranch.shipping.hints import signature_of

_LABEL = "the label"


def identity_of(plan: NodePlan, spec: NodeSpec) -> NodeIdentity:
    code: Settings = {}
    if not spec.named:  # otherwise its name says which it is
        code = {name: _describe(value) for name, value in _given(spec.operation).items()}
        code[_LABEL] = fingerprint(spec.label)
        # Nodes without workers are left out, so that they may come and go freely.
        code["the nodes before"] = fingerprint(senders_to(plan, spec.name))
        code["the functions"] = _describe(spec.functions)
    parts = list(map(_describe, spec.state_parts))
    return NodeIdentity(code, parts, options_of(spec.strategy), has(spec.operation, "key"))


def has_label_of(spec: NodeSpec, old: NodeIdentity) -> bool:
    return old.code.get(_LABEL) == fingerprint(spec.label)


def options_of(strategy: Strategy) -> Settings:
    given = _given(strategy)
    return {name: fingerprint(value) for name, value in given.items() if name != "workers"}


def strategy_name(strategy: Strategy) -> str:
    name = stored.name_of(type(strategy))
    return name.removeprefix(stored.PREFIX) if name else type(strategy).__qualname__


def same_settings(one: Settings, other: Settings) -> bool:
    """A private attribute that only one of them has may be ours, added by another release."""
    names = [
        name
        for name in one.keys() | other.keys()
        if not name.startswith("_") or (name in one and name in other)
    ]
    return all(one.get(name) == other.get(name) for name in names)


def _given(thing: object) -> dict[str, Any]:
    """For a user's class, its attributes. For ours, the arguments that are not the defaults."""
    attributes = getattr(thing, "__dict__", {})
    if not type(thing).__module__.startswith("anabranch."):
        return dict(attributes)
    return {
        name: attributes[name]
        for name, parameter in signature_of(type(thing)).parameters.items()
        if name in attributes and repr(attributes[name]) != repr(parameter.default)
    }


def _describe(value: Any) -> int:
    if type(value) is tuple:
        return fingerprint(list(map(_describe, value)))
    if isinstance(value, functools.partial):
        return fingerprint([_describe(value.func), value.args, value.keywords])
    code = getattr(value, "__code__", None)
    if isinstance(code, types.CodeType) and is_users(code.co_filename):
        cells = [cell.cell_contents for cell in value.__closure__ or () if not is_empty(cell)]
        return fingerprint(
            [code_fingerprint(code), cells, value.__defaults__, value.__kwdefaults__]
        )
    if callable(value):
        return fingerprint(getattr(value, "__qualname__", repr(value).partition(" at 0x")[0]))
    return fingerprint(value)
