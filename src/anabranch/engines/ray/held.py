"""Let a collection in Ray's object store travel inside our own pickles.

Ray tracks a reference only while it serialises it itself. So a piece carries a key, and each task
is handed the references under those keys as an argument of its own.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from anabranch.base.errors import CollectionError
from anabranch.base.extras import import_extra
from anabranch.engines.remote.blocks import frames_in
from anabranch.streams.tasks.frames import Frame, checked


class References(list[Any]):
    """A collection's object references. Unlike a list, it can be held weakly."""


held: weakref.WeakValueDictionary[str, References] = weakref.WeakValueDictionary()


class ObjectPiece(NamedTuple):
    key: str
    number: int
    rows: int
    size: int

    @property
    def block(self) -> Any:
        references = held.get(self.key)
        if not references or not import_extra("ray", "ray").is_initialized():
            raise _gone("it has been dropped, or its Ray engine has been closed")
        return references[self.number]

    def frames(self) -> Iterator[Frame]:
        ray = import_extra("ray", "ray")
        try:
            yield from checked(frames_in(ray.get(self.block)), self.rows)
        except ray.exceptions.ObjectLostError as error:
            raise _gone("Ray has lost a part of it") from error


def _gone(reason: str) -> CollectionError:
    return CollectionError(f"The collection cannot be read: {reason}.\nPersist the stream again.")
