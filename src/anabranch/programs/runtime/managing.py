"""Look at, rescale and delete a service. Its own reference has only the program's methods."""

from typing import Any

from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.flows.strategy import MAX_WORKERS
from anabranch.programs.runtime import deployment, service
from anabranch.programs.runtime.loading import supply_name
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref, home_of, vat_of
from anabranch.vats.service_status import ServiceStatus, read_service
from anabranch.vats.supplies import by_home


class Deployment:
    """The service of this name. It has `status`, `rescale` and `delete`, as a `Job` does."""

    def __init__(self, cluster: Owner, name: str) -> None:
        if not isinstance(cluster, Owner):
            raise UsageError(f'Write ab.Deployment(cluster, "name"), not {cluster!r:.60}.')
        self._cluster, self.name = cluster, name
        self._controller()

    def __repr__(self) -> str:
        return f"<Deployment {self.name!r}>"

    @property
    def service(self) -> Ref[Any]:
        """The reference that `deploy` gives, for a process that does not have the class."""
        if (found := deployment.reference_to(self._cluster, self.name)) is None:
            raise UsageError(f"The service {self.name!r} is not deployed.")
        return found

    def status(self) -> ServiceStatus:
        """Give its counts, as committed. Print it, or read its fields."""
        vat, now = vat_of(self._controller()), self._cluster.open_client().now()
        with self._cluster.reading() as store, store.database.snapshot():
            return read_service(store, self.name, vat, now)

    def rescale(self, *, workers: int) -> None:
        """Go on with this many workers. Calls wait while the keys move."""
        self._controller()
        require_count("workers", workers, 1, MAX_WORKERS)
        self._cluster.at_owner(_rescale, self.name, workers)

    def delete(self) -> None:
        """Remove the service and all its state. Calls that have no answer yet break."""
        self._cluster.at_owner(_delete, self.name, self._controller())

    def _controller(self) -> Ref[Any]:
        if (found := self._cluster.find(deployment.controller_name(self.name))) is None:
            with self._cluster.reading() as store:
                names = ", ".join(map(repr, store.services())) or "none"
            raise UsageError(f"The store has no service {self.name!r}. It has: {names}.")
        return found


def _rescale(cluster: Owner, name: str, workers: int) -> None:
    if (code := by_home[cluster.open_client().home].get(supply_name(name))) is None:
        raise UsageError(
            f"{name!r} has not been deployed since the cluster started.\n"
            f"Deploy it with workers={workers}."
        )
    deployment.apply(code.graph, cluster, name, workers, set())


def _delete(cluster: Owner, name: str, controller: Ref[Any]) -> None:
    home = home_of(controller)
    verbs.wait(service.delete(controller, deployment.routes_of(home, name)))
    cluster.dependents.pop(vat_of(controller), None)
    by_home[home].pop(supply_name(name), None)
