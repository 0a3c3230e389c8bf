"""Act on a store. Its hosts do the work: now if it runs, and otherwise at its next start."""

import contextlib
import pickle
import time
from collections.abc import Callable
from typing import Any

from anabranch.base.errors import Error, StuckError, TimedOutError
from anabranch.flows.job import running_job
from anabranch.flows.runtime import skipping
from anabranch.operating.troubles import hanging_effects
from anabranch.vats import verbs
from anabranch.vats.core import messages as m
from anabranch.vats.core.outcomes import summary
from anabranch.vats.core.pending import mark_observed
from anabranch.vats.owner import Owner
from anabranch.vats.references import Promise, promise_id
from anabranch.vats.store.rows import load
from anabranch.vats.store.tables import Store

_KEPT = "SELECT data FROM held WHERE vat IN (SELECT vat FROM errors WHERE failed = 1)"
_ANSWER_SECONDS = 10.0
Request = tuple[Any, ...]
"""A message without its asker and its promise."""


class Changes:
    """`cluster` is None if the store is stopped. Nobody can start it meanwhile."""

    def __init__(self, store: Store, cluster: Owner | None, now: Callable[[], float]) -> None:
        self.store, self.cluster, self.now = store, cluster, now

    def send(self, requests: list[Request]) -> list[Promise[Any]]:
        """It returns once the store has them. In a running store, it gives their answers."""
        if self.cluster is None:
            self.store.keep_for_the_next_start([(x[0], x[1], 0, 0, *x[2:]) for x in requests])
            return []
        client, answers = self.cluster.open_client(), list[Promise[Any]]()
        for kind, vat, *details in requests:
            mark_observed(answer := client.ask(kind, vat, tuple(details)))
            client.endless.add(promise_id(answer))
            answers.append(answer)
        client.wait_until_committed()
        return answers

    def let_run(self, seconds: float) -> None:
        """Wait on the cluster's own clock, which in a simulator goes on only during waits."""
        assert self.cluster is not None
        client = self.cluster.open_client()
        never, _ = client.promise()
        client.endless.add(promise_id(never))
        with contextlib.suppress(TimedOutError):
            verbs.wait(never, seconds)
        verbs.cancel(never)

    def retry(self, vats: list[int]) -> None:
        wanted = set(vats)
        failing = self.store.database.query(
            "SELECT vat, number, slot FROM effects WHERE error <> '' AND running = 0"
        )
        if self.cluster is not None:
            failing += [
                (vat, number, slot)
                for vat, _, number, slot in hanging_effects(self.store, self.now())
            ]
        effects = [
            (m.RETRY_EFFECT, m.queue_address(slot), *key)
            for *key, slot in failing
            if key[0] in wanted
        ]
        self.send([*((m.RESUME, vat) for vat in vats), *effects])

    def call(self, vats: list[int], method: str) -> None:
        """A vat that has such a call waiting in the store does not get another.

        In a running store, it raises if a vat has no such method. The others are still called.
        """
        kept = (load(data, "a message") for (data,) in self.store.database.query(_KEPT))
        called = {x[1] for x in kept if x[0] == m.CALL_AGAIN and x[4] == method}
        answers = self.send([(m.CALL_AGAIN, vat, method) for vat in vats if vat not in called])
        for answer in answers:
            with contextlib.suppress(TimedOutError, StuckError):  # then the vat is on hold
                verbs.wait(answer, _ANSWER_SECONDS)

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
    try:
        running_job(cluster, job).rescale(step, workers=workers)
    except Error:
        raise
    except Exception as error:  # that of the step, which the operator's process may not have
        raise StuckError(
            f"The job {job!r} has paused during the rescale: {summary(error)}\n"
            "The rescale goes on when the job does."
        ) from None
