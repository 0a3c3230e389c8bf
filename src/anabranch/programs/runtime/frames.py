"""Carry a call from one task to the next, keeping what a plain pickle would lose: the memory that
NumPy arrays share, and the identity of a sentinel such as `MISSING = object()`."""

import pickle
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, cast

from anabranch.base import stored
from anabranch.base.extras import if_imported
from anabranch.programs.runtime.guards import Guard
from anabranch.programs.runtime.loading import LoadedMethod
from anabranch.vats.scope import Pickler, thread, within_limit


class CallFrame(NamedTuple):
    """A call between two tasks."""

    call: int
    task: int
    key: Any
    variables: tuple[Any, ...]
    replica: int | None = None
    guards: Sequence[Guard] = ()


def pack(method: LoadedMethod, frame: CallFrame) -> bytes:
    try:
        pickler = _Packer(method, set())
        pickler.dump(frame)
        if shared := {owner for owner, count in pickler.owners.items() if count > 1}:
            pickler = _Packer(method, shared)
            pickler.dump(frame)
        return within_limit(pickler.file.getvalue(), "A call")
    except Exception:
        task = method.tasks[frame.task]
        for name, value in zip(task.live, frame.variables, strict=True):
            thread.scope.pack(value, f"A variable that crosses the cut before {task.name}", name)
        raise


def unpack(method: LoadedMethod, data: bytes) -> CallFrame:
    if not method.sentinels:
        return cast(CallFrame, pickle.loads(data))
    unpickler = stored.ReplacingUnpickler(data, _sentinel, method.sentinels.__getitem__)
    return cast(CallFrame, unpickler.load())


class _Packer(Pickler):
    def __init__(self, method: LoadedMethod, shared: set[int]) -> None:
        super().__init__()
        self._sentinels, self._shared = method.sentinels, shared
        self._array: Any = if_imported("numpy", "ndarray", None)
        self.owners: Counter[int] = Counter()

    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is self._array and not thing.dtype.hasobject:
            owner = thing
            while type(owner.base) is self._array:
                owner = owner.base
            self.owners[id(owner)] += 1
            if id(owner) in self._shared and thing is not owner and owner.flags.forc:
                offset = thing.ctypes.data - owner.ctypes.data
                return _view, (owner, thing.shape, thing.dtype, offset, thing.strides)
        for name, sentinel in self._sentinels.items():
            if thing is sentinel:
                return _sentinel, (name,)
        return super().reducer_override(thing)


def _sentinel(name: str) -> Any:
    raise LookupError(f"{name} is no longer an object that the method names.")


def _view(owner: Any, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return type(owner)(shape, dtype, owner.ravel("K"), offset, strides)
