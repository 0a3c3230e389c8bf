"""How an operator reaches a store: a real one, running or stopped, or a simulator's."""

import contextlib
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from anabranch.base.errors import StoreInUseError, StoreVersionError
from anabranch.operating.changing import Changes
from anabranch.vats.cluster import Cluster, attach, open_clusters
from anabranch.vats.owner import Owner
from anabranch.vats.store.backups import in_todays_format
from anabranch.vats.store.place import place_of
from anabranch.vats.store.schema import FORMAT
from anabranch.vats.store.tables import Store


class Access(Protocol):
    home: str

    def is_running(self) -> bool: ...
    def now(self) -> float: ...
    def reading(self) -> AbstractContextManager[Store]: ...
    def changing(self) -> AbstractContextManager[Changes]: ...


class StoreAccess:
    def __init__(self, given: Cluster | str | os.PathLike[str]) -> None:
        self._given = given
        self._place = given.place if isinstance(given, Cluster) else place_of(given)
        self.home = self._place.home

    def is_running(self) -> bool:
        return self._place.owner_info() is not None

    def now(self) -> float:
        return time.time()

    @contextlib.contextmanager
    def reading(self) -> Iterator[Store]:
        with in_todays_format(self._place) as place, contextlib.closing(place.open()) as database:
            yield Store(database)

    @contextlib.contextmanager
    def changing(self) -> Iterator[Changes]:
        with contextlib.ExitStack() as stack:
            store = Store(stack.enter_context(contextlib.closing(self._place.open())))
            if store.database.format < FORMAT:
                raise StoreVersionError(
                    f"The store in {self.home} has format {store.database.format}, and must be "
                    "upgraded before it is changed.\n"
                    "Start your program on it once with this anabranch."
                )
            yield Changes(store, self._cluster_or_lock(stack), self.now)

    def _cluster_or_lock(self, stack: contextlib.ExitStack) -> Cluster | None:
        """Give a cluster that calls the running store. If it is stopped, lock it and give None."""
        if isinstance(self._given, Cluster):
            return self._given
        if self.home in open_clusters:
            return open_clusters[self.home]
        try:
            stack.callback(self._place.own(seconds=0.1).release)
        except StoreInUseError:
            return stack.enter_context(attach(self._given))
        return None


class SimulatedAccess:
    def __init__(self, simulator: Owner) -> None:
        self._simulator, self.home = simulator, simulator.open_client().home

    def is_running(self) -> bool:
        return True

    def now(self) -> float:
        return self._simulator.open_client().now()

    def reading(self) -> AbstractContextManager[Store]:
        return self._simulator.reading()

    @contextlib.contextmanager
    def changing(self) -> Iterator[Changes]:
        with self.reading() as store:
            yield Changes(store, self._simulator, self.now)
