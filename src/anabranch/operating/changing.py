"""Act on a store. Its hosts do the work: now if it runs, and otherwise at its next start."""

import contextlib
import pickle
import time
from collections.abc import Iterator
from typing import Any

from anabranch.base.errors import StoreInUseError, StoreVersionError
from anabranch.flows.job import running_job
from anabranch.flows.runtime import skipping
from anabranch.operating.troubles import hanging_effects
from anabranch.vats.cluster import attach
from anabranch.vats.core import messages as m
from anabranch.vats.core.pending import mark_observed
from anabranch.vats.owner import Owner
from anabranch.vats.references import promise_id
from anabranch.vats.scope import Scope
from anabranch.vats.store.place import StorePlace
from anabranch.vats.store.rows import load
from anabranch.vats.store.schema import FORMAT
from anabranch.vats.store.tables import Store

_KEPT = "SELECT data FROM held WHERE vat IN (SELECT vat FROM errors WHERE failed = 1)"
Request = tuple[Any, ...]
"""A message without its asker and its promise."""


class Changes:
    """`cluster` is None if the store is stopped. Nobody can start it meanwhile."""

    def __init__(self, store: Store, cluster: Owner | None, home: str) -> None:
        self.store, self.cluster, self._home = store, cluster, home

    def send(self, requests: list[Request]) -> None:
        """It returns once the store has them."""
        if self.cluster is None:
            self.store.keep_for_the_next_start([(x[0], x[1], 0, 0, *x[2:]) for x in requests])
            return
        client = self.cluster.open_client()
        for kind, vat, *details in requests:
            mark_observed(answer := client.ask(kind, vat, tuple(details)))
            client.endless.add(promise_id(answer))
        client.wait_until_committed()

    def retry(self, vats: list[int]) -> None:
        wanted = set(vats)
        failing = self.store.database.query(
            "SELECT vat, number, slot FROM effects WHERE error <> '' AND running = 0"
        )
        if self.cluster is not None:
            failing += [
                (vat, number, slot)
                for vat, _, number, slot in hanging_effects(self.store, time.time())
            ]
        effects = [
            (m.RETRY_EFFECT, m.queue_address(slot), *key)
            for *key, slot in failing
            if key[0] in wanted
        ]
        self.send([*((m.RESUME, vat) for vat in vats), *effects])

    def call(self, vats: list[int], method: str) -> None:
        """A vat that has such a call waiting in the store does not get another."""
        kept = (load(data, "a message") for (data,) in self.store.database.query(_KEPT))
        called = {message[1] for message in kept if message[0] == m.CALL and message[5] == method}
        arguments = Scope(self._home).pack_call(method, (), {})
        self.send([(m.CALL, vat, 0, method, arguments, None) for vat in vats if vat not in called])

    def cancel(self, vats: list[int]) -> None:
        self.send([(m.CANCEL_ALL, vat) for vat in vats])

    def ask_to_skip(self, vats: list[int]) -> None:
        """Of the workers that are paused, each skips the record that has paused it."""
        for vat in vats:
            if (hold := self.store.hold(vat)) and hold.cause:
                error = pickle.loads(hold.cause).summary.partition(":")[0].rpartition(".")[2]
                self.store.set_setting(skipping.setting_for(vat), (time.time(), error))
        self.send([(m.RESUME, vat) for vat in vats])

    def withdraw_skip(self, vats: list[int]) -> None:
        for vat in vats:
            self.store.remove_setting(skipping.setting_for(vat))

    def rescale_later(self, vat_name: str, step: str, workers: int) -> None:
        name = f"rescale {vat_name}"
        self.store.set_setting(name, (self.store.setting(name) or {}) | {step: workers})


def rescale_job(cluster: Owner, job: str, step: str, workers: int) -> None:
    running_job(cluster, job).rescale(step, workers=workers)


@contextlib.contextmanager
def changes_to(place: StorePlace, given: Any, cluster: Owner | None) -> Iterator[Changes]:
    """`given` is the store as the user has named it, and `cluster` one that is open on it."""
    with contextlib.ExitStack() as stack:
        store = Store(stack.enter_context(contextlib.closing(place.open())))
        if store.database.format < FORMAT:
            raise StoreVersionError(
                f"The store in {place.home} has format {store.database.format}, and must be "
                "upgraded before it is changed.\nStart your program on it once with this anabranch."
            )
        if cluster is None:
            try:
                stack.callback(place.own(seconds=0.1).release)
            except StoreInUseError:
                cluster = stack.enter_context(attach(given))
        yield Changes(store, cluster, place.home)
