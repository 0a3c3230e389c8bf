"""The default catalog, which keeps an engine's collections as files.

    STORAGE/NAME.json        the format's version, the data's folder, and each partition's place
    STORAGE/NAME.ID/*.frames pickled frames, as `frames` writes them

The data is complete before the JSON file appears, so a collection is whole or absent.
"""

import json
import os
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

from anabranch.base.errors import CollectionError
from anabranch.base.system.home import user_folder
from anabranch.base.system.locations import Location
from anabranch.base.system.scratch import Scratch
from anabranch.streams.collection import Catalog, Collection, CollectionSource
from anabranch.streams.collection_names import check_name, name_taken, not_found
from anabranch.streams.engine import Engine
from anabranch.streams.planning.pieces import FilePiece
from anabranch.streams.planning.stages import Stage
from anabranch.streams.registry import resolve
from anabranch.streams.running.job import BatchJob
from anabranch.streams.tasks.outlets import Save

FORMAT = 2
"""Format 1 named our classes by their paths, and format 2 by their stored names."""


class FileCatalog(Catalog):
    outlet = Save

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        staging = None if engine.shares_disk() else os.environ.get("ANABRANCH_STAGING")
        self._shared = engine.storage or (Location.of(staging) if staging else None)
        self._folder = self._shared or Location.of(user_folder()) / "collections"

    @property
    def writer(self) -> Engine:
        reached = self.engine.storage or self.engine.reaches(self._folder.scope)
        return self.engine if reached else resolve("inline")

    def accepts(self, engine: Engine) -> bool:
        return engine is self.writer or engine.reaches(self._folder.scope)

    def save(
        self, job: BatchJob, stages: Sequence[Stage], name: str | None, overwrite: bool
    ) -> Collection[Any]:
        if name and not overwrite and self._manifest(name).exists():
            raise name_taken(name)
        scratch = Scratch()
        try:
            folder = scratch.folder
            if name or self._shared:
                folder = self._folder / f"{name or '.unnamed'}.{os.urandom(8).hex()}"
                scratch.claim(folder)
                folder.make_folder()
            results = job.results(stages, (folder,))
            spans = [span[1:] for result in results for span in result.summary]
            job.commit()
            if name is None:
                return self._collection(None, folder, spans, scratch.close)
            self._publish(name, folder, spans, scratch, overwrite)
        except BaseException:
            scratch.close()
            raise
        scratch.close()
        return self._collection(name, folder, spans, partial(self._drop, name, folder))

    def find(self, name: str) -> Collection[Any]:
        manifest = self._read(check_name(name))
        if manifest is None:
            raise not_found(name, self._folder, self.names())
        folder = self._folder / manifest["folder"]
        return self._collection(name, folder, manifest["pieces"], partial(self._drop, name, folder))

    def names(self) -> list[str]:
        return [name[:-5] for name in self._folder.children() if name.endswith(".json")]

    def _collection(
        self, name: str | None, folder: Location, spans: list[Any], remove: Any
    ) -> Collection[Any]:
        pieces = [FilePiece(folder / file, *rest) for file, *rest in spans]
        return Collection(
            CollectionSource(name, pieces, self.engine, self.writer, folder.scope, remove)
        )

    def _manifest(self, name: str) -> Location:
        return self._folder / f"{name}.json"

    def _read(self, name: str) -> dict[str, Any] | None:
        location = self._manifest(name)
        try:
            with location.open() as file:
                manifest: dict[str, Any] = json.load(file)
            if manifest["format"] > FORMAT:
                raise CollectionError(f"{location} is of a newer format.\nUpgrade anabranch.")
            if not re.fullmatch(rf"{re.escape(name)}\.\w+", manifest["folder"]):
                raise ValueError("it names a folder that is not its own")
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError) as error:
            raise CollectionError(
                f"{location} is damaged ({error}).\nDelete it, and persist the stream again."
            ) from error
        return manifest

    def _publish(
        self, name: str, folder: Location, spans: list[Any], scratch: Scratch, overwrite: bool
    ) -> None:
        draft = folder / "manifest"
        with draft.open("wb") as file:
            file.write(
                json.dumps({"format": FORMAT, "folder": folder.name, "pieces": spans}).encode()
            )
        for location in (*(folder / file for file in {span[0] for span in spans}), draft, folder):
            location.sync()
        old = self._read(name)
        if old and not overwrite:
            raise name_taken(name)
        scratch.release(folder)
        draft.move_to(self._manifest(name))
        self._folder.sync()
        if old:
            scratch.claim(self._folder / old["folder"])

    def _drop(self, name: str, folder: Location) -> None:
        manifest = self._read(name)
        if manifest and manifest["folder"] == folder.name:  # else another has the name by now
            self._manifest(name).remove()
        folder.remove()
