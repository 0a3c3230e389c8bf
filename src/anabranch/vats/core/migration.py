"""Bring a vat's objects up to the `state_version` of the running code."""

import io
import pickle
from collections.abc import Collection, Mapping
from typing import Any

from anabranch.vats.containers import tracking
from anabranch.vats.containers.tracking import Container
from anabranch.vats.core.outcomes import Undo
from anabranch.vats.references import Promise


def outdated(versions: Mapping[str, int], classes: dict[str, type]) -> dict[type, int]:
    """Give the stored version of each class whose code has another."""
    stored = {cls: versions.get(name, 0) for name, cls in classes.items()}
    return {cls: version for cls, version in stored.items() if version != version_of(cls)}


def migrate(objects: object, stored: dict[type, int], leaving_out: Collection[int] = ()) -> None:
    """Call `migrate` on each instance, those inside an object before it. Raises `Undo`.

    `leaving_out` has the `id` of objects not to look into.
    """
    for thing in reversed(_instances(objects, stored, leaving_out)):
        cls = type(thing)
        versions = f"state_version {stored[cls]} in the store and {version_of(cls)} in the code"
        if stored[cls] > version_of(cls):
            raise Undo(f"{cls.__qualname__} has {versions}. Run the newer code.")
        if not hasattr(cls, "migrate"):
            raise Undo(f"{cls.__qualname__} has {versions}. Add migrate(self, from_version).")
        try:
            thing.migrate(stored[cls])
        except Exception as error:
            raise Undo(f"{cls.__qualname__}.migrate({stored[cls]}) failed") from error


def version_of(cls: type) -> int:
    version = getattr(cls, "state_version", 0)
    return version if type(version) is int else 0


def _instances(
    objects: object, classes: dict[type, int], leaving_out: Collection[int]
) -> list[Any]:
    found = []

    class Walker(pickle.Pickler):
        def reducer_override(self, thing: Any) -> Any:
            if type(thing) in classes:
                found.append(thing)
            if isinstance(thing, Container):
                return list, (), None, iter(tracking.snapshot_of(thing))
            return (int, ()) if isinstance(thing, Promise) else NotImplemented

    class PartialWalker(Walker):
        def persistent_id(self, thing: Any) -> int | None:
            return 0 if id(thing) in leaving_out else None

    (PartialWalker if leaving_out else Walker)(io.BytesIO(), 5).dump(objects)
    return found
