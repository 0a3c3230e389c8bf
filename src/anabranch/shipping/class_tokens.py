"""Give each class that cannot be imported a token, so that it keeps its identity between processes.

Such a class, one of `__main__` for example, is pickled by value. When a record of it comes back,
the token tells the process to use its own class and not a copy.
"""

import os
import weakref

from anabranch.base.usercode import is_importable

PROCESS = os.urandom(8).hex()
"""Identifies this process. Each token that it makes starts with this."""

_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def needs_token(thing: object) -> bool:
    return isinstance(thing, type) and thing.__module__ != "builtins" and not is_importable(thing)


def token_of(cls: type) -> str:
    """Give the class's token, and make one if it has none."""
    if cls not in _tokens:
        _tokens[cls] = f"{PROCESS}-{os.urandom(8).hex()}"
        _classes[_tokens[cls]] = cls
    return _tokens[cls]


def has_token(cls: type, token: str) -> bool:
    return _tokens.get(cls) == token


def adopt(cls: type, token: str) -> None:
    """Record the token under which a class arrived from another process."""
    _tokens.setdefault(cls, token)


def own_class(token: str) -> type | None:
    """Give the class, if this process made the token."""
    return _classes.get(token)


def known_classes() -> dict[str, type]:
    """Give the classes whose tokens this process made, by token, for a `Codec` elsewhere."""
    return dict(_classes)


def process_of(token: str) -> str:
    return token.partition("-")[0]
