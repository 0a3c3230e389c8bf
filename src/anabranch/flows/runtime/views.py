"""Answer queries of a node's state."""

from typing import Any

from anabranch.base.errors import UsageError
from anabranch.flows.runtime.supply import JobCode, supply_name
from anabranch.vats.references import Promise
from anabranch.vats.supplies import supplied


class StateView:
    """What `job.state(name)` refers to. An answer leaves after its worker's commit, so it never
    shows what a crash could take back."""

    def __init__(self, job: str, node: str) -> None:
        self._job, self._node = job, node

    def get(self, key: Any, default: Any = None) -> Promise[Any]:
        supply: JobCode = supplied(supply_name(self._job))
        if (node := supply.nodes.get(self._node)) is None:
            raise UsageError(f"The job {self._job!r} no longer has a node {self._node!r}.")
        worker = node.spec.strategy.locate(node.deployment, key)
        return node.workers[worker.number].look_up(key, default)
