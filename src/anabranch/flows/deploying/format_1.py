"""Match nodes that were last deployed under store format 1, and so have no `NodeIdentity`.

Format 1 kept two fingerprints instead, made from byte code and from all attributes. This computes
them again. A match proves that nothing has changed, but a mismatch proves nothing, since Python or
anabranch may have been upgraded. After one deployment the node has an identity.
"""

import contextlib
import pickle
import types
from collections.abc import Iterator
from typing import Any

from anabranch.base.keys import fingerprint
from anabranch.flows.callbacks import has
from anabranch.flows.deploying.identity import options_of, same_settings
from anabranch.flows.layout import Layout
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.strategy import Strategy
from anabranch.shipping.bindings import is_empty


def has_same_options(spec: NodeSpec, old: Layout) -> bool:
    keyed = has(spec.operation, "key")
    with contextlib.suppress(Exception):  # its class may be gone, or have no name
        old_strategy = pickle.loads(old.pickled_strategy or b"")
        if _options(old_strategy, keyed) == old.options:
            return same_settings(options_of(old_strategy), options_of(spec.strategy))
    return _options(spec.strategy, keyed) == old.options


def is_unchanged(spec: NodeSpec, new: Layout, old: Layout) -> bool:
    """Is it certainly the stored node, in the same place?"""
    return _signature(spec, new.before) == old.signature


def has_code_of(spec: NodeSpec, old: Layout) -> bool:
    """Does it certainly have the stored node's code, wherever it now is?"""
    return _signature(spec, old.before) == old.signature


def _options(strategy: Strategy, keyed: bool) -> int:
    return fingerprint([vars(strategy) | {"workers": None}, keyed])


def _signature(spec: NodeSpec, before: list[str]) -> int:
    return fingerprint([spec.label, before, *_code_of(spec.operation)])


def _code_of(operation: object) -> Iterator[Any]:
    for value in getattr(operation, "__dict__", {}).values():
        code = getattr(value, "__code__", None)
        if isinstance(code, types.CodeType):
            cells = [cell.cell_contents for cell in value.__closure__ or () if not is_empty(cell)]
            yield code.co_name, code.co_code, code.co_names, code.co_consts
            yield cells, value.__defaults__, value.__kwdefaults__
        elif callable(value):
            yield getattr(value, "__qualname__", repr(value).partition(" at 0x")[0])
        else:
            yield value
