"""A shared cluster's part in owning its store: take over when the owner is lost, or hand over.

The store's own lock decides who the owner is. The store also notes the code that was last opened
or deployed on purpose. A standby with other code waits a little, so that one with this code wins.
"""

import contextlib
import logging
import threading
import time
from typing import Any, TypeVar

from anabranch.base import plugins
from anabranch.base.errors import Error, StoreError, StoreInUseError, UsageError
from anabranch.vats import checking
from anabranch.vats.attached import Attached
from anabranch.vats.core.pending import mark_observed
from anabranch.vats.hosting import Hosting, HostOptions
from anabranch.vats.owner import Deployable, Owner
from anabranch.vats.store.connection import StoreConnection
from anabranch.vats.store.place import StorePlace
from anabranch.vats.supplies import by_home

T = TypeVar("T")
log = logging.getLogger("anabranch")
_OTHER_CODE_WAITS = 2.0
_POLL_SECONDS, _FAST_POLL_SECONDS = 1.0, 0.02
_TAKE_OVER_SECONDS = 60.0
_FINISH_SECONDS = 10.0
"""For the calls of services that are under way. Edited code could not go on with them."""
_CODE = "code"
"""The setting: [the fingerprint, when a process with that code last took the store on purpose]."""


class Standby:
    """`code` is a fingerprint of the program. `deployed` may come from the parent of a fork."""

    attached: Attached

    def __init__(
        self,
        cluster: Owner,
        place: StorePlace,
        store: StoreConnection,
        options: HostOptions,
        code: str,
        deployed: dict[str, Deployable[Any]],
    ) -> None:
        self._cluster, self._place, self._store = cluster, place, store
        self._options, self._code, self._deployed = options, code, deployed
        self._unseen: set[str] = set()
        """The names in `_deployed` that the store may not have yet."""
        self.hosting: Hosting | None = None
        self._lock, self._woken = threading.RLock(), threading.Event()
        self._closed = self._hands_over = False
        self._taken_from: Any = None
        """After taking over: the setting as it was, in case this code cannot be deployed."""
        self._thread = threading.Thread(
            target=self._stand_by, name="anabranch-standby", daemon=True
        )

    def open_if_free(self) -> None:
        """Become the owner if there is none. Called while the cluster is being opened."""
        if self.hosting is None and self._try_to_own(checks_store=True):
            self._prefer([self._code, time.time()])

    def start(self, attached: Attached) -> None:
        self.attached, attached.link.on_loss = attached, self._woken.set
        if self.hosting is not None:
            self._deploy_again()
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()
        self._step_down()

    def deploy(self, deployable: Deployable[T]) -> T:
        name = deployable.vat_name
        with self._lock:
            if self.hosting is not None:
                deployed = self._apply(deployable)
                self._deployed[name] = deployable
                return deployed
            self._deployed[name] = deployable
            self._unseen.add(name)
        try:
            return self.attached.join(deployable)
        finally:
            self._unseen.discard(name)

    def _apply(self, deployable: Deployable[T]) -> T:
        try:
            return deployable.apply(self._cluster)
        except UsageError as error:
            if self._taken_from is not None:
                self._prefer(self._taken_from)
                self._step_down()
                error.add_note("The store was handed back to the code that ran it before.")
            raise

    # Taking over

    def take_over(self, attached: Attached) -> None:
        """Raises `UsageError`, and changes nothing, if this code cannot run what is stored."""
        if self.hosting is not None or self._has_just_been_taken():
            return
        if problems := checking.problems_in(self._place, thorough=False):
            raise UsageError(
                f"This code cannot take over the store in {self._place.home}, so its owner goes "
                f"on.\n{checking.listed(problems)}"
            )
        deadline, before = time.monotonic() + _TAKE_OVER_SECONDS, self._preferred()
        with self._lock:
            while not self._has_just_been_taken():
                # The owner may step down before it has answered.
                attached.link.request(_hand_over, self._code, repeats=False)
                if self._try_to_own(checks_store=False, seconds=_OTHER_CODE_WAITS):
                    self._prefer([self._code, time.time()])
                    self._taken_from = before if before and before[0] != self._code else None
                    return
                if time.monotonic() > deadline:
                    raise StoreInUseError(f"The owner of {self._place.home} does not hand over.")

    def _has_just_been_taken(self) -> bool:
        """The workers of one server start together, and only the first need take over."""
        code, at = self._preferred() or (None, 0)
        return bool(code == self._code and at > plugins.IMPORTED_AT)

    def hand_over(self, code: str) -> None:
        """Prepare to give the store to a process with this code. The standby's thread then steps
        down."""
        with self._lock:  # a deployment that is under way would open the services again
            if self.hosting is not None:
                self._prepare_to_hand_over(self.hosting, code)

    def _prepare_to_hand_over(self, hosting: Hosting, code: str) -> None:
        hosting.shorten_logs()
        if code != self._code and self._deployed:
            client = self._cluster.open_client()
            finishing = (own.finish_calls(self._cluster) for own in list(self._deployed.values()))
            mark_observed(finished := client.gather([x for x in finishing if x is not None]))
            with contextlib.suppress(Error):
                client.wait(finished, _FINISH_SECONDS)  # type: ignore[arg-type]
        self._prefer(["the process that asked", 0])  # every standby now waits
        self._hands_over = True
        self._woken.set()

    def _preferred(self) -> Any:
        with self._store.reading() as store:
            return store.setting(_CODE)

    def _prefer(self, setting: Any) -> None:
        with self._store.reading() as store:
            store.set_setting(_CODE, setting)

    # Standing by

    def _stand_by(self) -> None:
        free_since: float | None = None
        while not self._closed:
            is_disconnected = self.hosting is None and not self.attached.link.is_connected
            self._woken.wait(_FAST_POLL_SECONDS if is_disconnected or free_since else _POLL_SECONDS)
            self._woken.clear()
            try:
                with self._lock:
                    free_since = None if self._closed else self._check_owner(free_since)
            except Exception as error:
                if not isinstance(error, StoreError):  # the hosts or the calls report those
                    log.exception("This process could not take over the store, and will try again.")
                time.sleep(_POLL_SECONDS)

    def _check_owner(self, free_since: float | None) -> float | None:
        """Give since when the store has had no owner, if it still has none."""
        if hosting := self.hosting:
            if self._hands_over or hosting.has_failed or hosting.is_replaced:
                self._step_down()
            return None
        self._place.free_if_frozen()
        if self._place.owner_info() is not None:
            return None
        now, preferred = time.monotonic(), self._preferred()
        if (
            preferred
            and preferred[0] != self._code
            and now < (free_since or now) + _OTHER_CODE_WAITS
        ):
            return free_since or now
        if self._try_to_own(checks_store=False):
            log.info("This process has taken over the store in %s.", self._place.home)
            self._prefer([self._code, 0])
            self._deploy_again()
        return None

    def _try_to_own(self, *, checks_store: bool, seconds: float = 0) -> bool:
        try:
            ownership = self._place.own(shared=True, seconds=seconds)
        except StoreInUseError:
            return False
        self._hands_over = False
        self.hosting = Hosting(
            self._cluster, self._place, self._options, ownership, checks_store=checks_store
        )
        self.hosting.admit_clients()
        return True

    def _deploy_again(self) -> None:
        for name, deployable in list(self._deployed.items()):
            try:
                if name in self._unseen or self._cluster.find(name):  # skip deleted ones
                    deployable.apply(self._cluster)
            except Exception:
                log.exception("The %s cannot be deployed by the store's new owner.", name)

    def _step_down(self) -> None:
        with self._lock:
            if hosting := self.hosting:
                try:
                    hosting.close()
                finally:
                    self.hosting = self._taken_from = None
                    by_home[self._place.home].clear()


def _hand_over(cluster: Any, code: str) -> None:
    if cluster.standby is None:
        raise StoreInUseError(
            "The store's owner was opened without shared=True, so it cannot hand over.\n"
            "Stop it first. This process can stand by until then, without take_over=True."
        )
    cluster.standby.hand_over(code)
