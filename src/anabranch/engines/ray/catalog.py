"""Collections in Ray's object store.

An object dies with the process that owns it. So on a user's cluster a named collection is owned by
a detached actor; on a private one, which dies with the client, it is files.
"""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anabranch.engines.ray.connection import ray_module
from anabranch.engines.ray.held import ObjectPiece, References, held
from anabranch.streams.catalog import FileCatalog
from anabranch.streams.collection import Catalog, Collection, CollectionSource
from anabranch.streams.collection_names import check_name, name_taken, not_found
from anabranch.streams.tasks.outlets import Keep

if TYPE_CHECKING:
    from anabranch.streams.planning.stages import Stage
    from anabranch.streams.running.job import BatchJob

_OWNER = {"name": "collections-1", "namespace": "anabranch"}

Entry = tuple[str, list[Any], list[tuple[int, int]]]
"""A collection's key, its blocks, and the rows and bytes of each."""


def _owner_class() -> type:
    """The class is local, so that Ray pickles it by value and the actor needs nothing of ours."""

    class Owner:
        def __init__(self) -> None:
            self.entries: dict[str, Any] = {}

        def copy(self, blocks: list[Any]) -> list[Any]:
            """Copy by tasks, whose results this actor owns and which stay on their machines."""
            import pickle

            import ray

            again: Any = ray.remote(max_retries=0)(lambda b: pickle.PickleBuffer(b))  # noqa: PLW0108
            return [again.remote(block) for block in blocks]

        def put(self, name: str, entry: Any, overwrite: bool) -> bool:
            if allowed := overwrite or name not in self.entries:
                self.entries[name] = entry
            return allowed

        def get(self, name: str) -> tuple[Any, list[str]]:
            return self.entries.get(name), sorted(self.entries)

        def drop(self, name: str, key: str) -> None:
            if name in self.entries and self.entries[name][0] == key:
                del self.entries[name]

    return Owner


def _owner(*, create: bool) -> Any:
    ray = ray_module()
    try:
        return ray.get_actor(**_OWNER)
    except ValueError:
        if not create:
            return None
    options = {"lifetime": "detached", "get_if_exists": True, "num_cpus": 0, **_OWNER}
    return ray.remote(_owner_class()).options(**options).remote()


class ObjectCatalog(Catalog):
    outlet = Keep

    def save(
        self, job: "BatchJob", stages: Sequence["Stage"], name: str | None, overwrite: bool
    ) -> Collection[Any]:
        ray, key = ray_module(), os.urandom(8).hex()
        if name and not overwrite and self._look_up(name)[0]:
            raise name_taken(name)
        results = [result for result in job.results(stages) if result.rows]
        blocks = [result.blocks[0] for result in results]
        sizes = [(result.rows, result.report.bytes_out) for result in results]
        if name:
            owner = _owner(create=True)
            blocks = ray.get(owner.copy.remote(blocks))
            touch = ray.remote(lambda _: None)
            ray.get([touch.remote(block) for block in blocks])  # raises if a copy failed
        job.commit()
        if name and not ray.get(owner.put.remote(name, (key, blocks, sizes), overwrite)):
            raise name_taken(name)
        return self._collection(name, (key, blocks, sizes))

    def find(self, name: str) -> Collection[Any]:
        entry, names = self._look_up(check_name(name))
        if entry:
            return self._collection(name, entry)
        files = FileCatalog(self.engine)
        if name in files.names():
            return files.find(name)
        raise not_found(name, "this Ray cluster", [*names, *files.names()])

    def _look_up(self, name: str) -> tuple[Entry | None, list[str]]:
        self.engine.parallelism()  # connects
        owner = _owner(create=False)
        entry, names = ray_module().get(owner.get.remote(name)) if owner else (None, [])
        return entry, names

    def _collection(self, name: str | None, entry: Entry) -> Collection[Any]:
        key, blocks, sizes = entry
        references = held.setdefault(key, References(blocks))

        def remove() -> None:
            references.clear()
            if name and self._look_up(name)[0] and (owner := _owner(create=False)):
                ray_module().get(owner.drop.remote(name, key))

        pieces = [ObjectPiece(key, number, *size) for number, size in enumerate(sizes)]
        return Collection(
            CollectionSource(name, pieces, self.engine, self.engine, "process", remove)
        )
