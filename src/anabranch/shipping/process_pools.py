"""Let a step use `multiprocessing` or a `ProcessPoolExecutor` with the script's functions.

Those pickle a function by name, and on a worker the script's functions have none. So a worker
numbers the code that it is sent, and teaches multiprocessing's pickler those numbers. A forked
child inherits the numbered code. Any other child gets it when it starts.
"""

import importlib.machinery
import io
import itertools
import pickle
import types
import weakref
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from anabranch.base.errors import ShippingError
from anabranch.shipping.bindings import CACHED_FUNCTION
from anabranch.shipping.culprit import pickling_error
from anabranch.shipping.pickling import CodePickler

_CODE = (type, types.FunctionType, CACHED_FUNCTION)
_by_number: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_next_numbers = itertools.count()
_inherited: list[object] = []
"""Keeps alive the code that this process got from its parent."""


def offer(code: Iterable[Any]) -> None:
    """Call it with the functions and classes that have arrived by value."""
    _number((next(_next_numbers), thing) for thing in code if thing not in _numbers)


def _number(pairs: Iterable[tuple[int, Any]]) -> None:
    for number, thing in pairs:
        _by_number[number], _numbers[thing] = thing, number
        ForkingPickler.reducer_override = _reduce  # type: ignore[method-assign]


def _reduce(self: pickle.Pickler, thing: Any) -> Any:
    if isinstance(thing, _CODE) and thing in _numbers:
        return _find, (_numbers[thing], thing.__qualname__)
    if isinstance(thing, BaseProcess) and _is_installed():
        return _start_child, (_pickled_code(), type(thing).__reduce_ex__(thing, 2)[:2]), vars(thing)
    return NotImplemented


def _is_installed() -> bool:
    """A worker that has anabranch from a bundle cannot pass it on to a new interpreter."""
    return importlib.machinery.PathFinder.find_spec("anabranch") is not None


def _pickled_code() -> bytes:
    pairs = list(_by_number.items())
    if pickling_error(pairs, CodePickler):  # since it arrived, a function has opened a file, say
        pairs = [pair for pair in pairs if not pickling_error(pair, CodePickler)]
    CodePickler(file := io.BytesIO()).dump(pairs)
    return file.getvalue()


def _start_child(data: bytes, make: tuple[Any, tuple[Any, ...]]) -> Any:
    _inherited.append(pairs := pickle.loads(data))
    _number(pairs)
    return make[0](*make[1])


def _find(number: int, name: str) -> Any:
    """An error while unpickling would kill the child, and a `Pool` would wait for it for ever."""

    def missing(*arguments: object, **keywords: object) -> NoReturn:
        raise ShippingError(
            f"This pool's processes do not have {name} of your script.\n"
            "Make the pool inside the step's function, or move the function into a module."
        )

    return _by_number.get(number, missing)
