"""Look at, rescale and delete a service. Its own reference has only the program's methods."""

from typing import Any

from anabranch.base.errors import UsageError
from anabranch.programs.runtime import deployment, service
from anabranch.programs.runtime.loading import supply_name
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref, vat_of
from anabranch.vats.service_status import ServiceStatus, read_service, services_in
from anabranch.vats.supplies import by_home


class Deployment:
    """The service of this name, with the same three methods that a `Job` has for this."""

    def __init__(self, cluster: Owner, name: str) -> None:
        if not isinstance(cluster, Owner):
            raise UsageError(f'Write ab.Deployment(cluster, "name"), not {cluster!r:.60}.')
        self._cluster, self.name = cluster, name
        self._home = cluster.open_client().home
        self._controller()

    def __repr__(self) -> str:
        return f"<Deployment {self.name!r}>"

    def status(self) -> ServiceStatus:
        """Give its counts, as committed. Print it, or read its fields."""
        vat, now = vat_of(self._controller()), self._cluster.open_client().now()
        with self._cluster.reading() as store, store.database.snapshot():
            return read_service(store, self.name, vat, now)

    def rescale(self, *, workers: int) -> None:
        """Go on with this many workers. Calls wait while the keys move."""
        self._controller()
        if (code := by_home[self._home].get(supply_name(self.name))) is None:
            raise UsageError(
                f"{self.name!r} has not been deployed since the cluster started.\n"
                f"Deploy it with workers={workers}."
            )
        deployment.deploy(code.graph, self._cluster, self.name, workers, ())

    def delete(self) -> None:
        """Remove the service and all its state. Calls that have no answer yet break."""
        controller = self._controller()
        verbs.wait(service.delete(controller, deployment.routes_of(self._home, self.name)))
        self._cluster.dependents.pop(vat_of(controller), None)
        by_home[self._home].pop(supply_name(self.name), None)

    def _controller(self) -> Ref[Any]:
        if (found := self._cluster.find(deployment.controller_name(self.name))) is None:
            with self._cluster.reading() as store:
                names = ", ".join(map(repr, services_in(store))) or "none"
            raise UsageError(f"The store has no service {self.name!r}. It has: {names}.")
        return found
