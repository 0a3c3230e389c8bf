"""`engines.Live`: where the job's store is, and which terminals make a job that lasts."""

import contextlib
import functools
import os
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from anabranch.base import plugins
from anabranch.base.checks import require_count
from anabranch.base.errors import UsageError
from anabranch.base.usercode import calling_line
from anabranch.connectors.discard import DiscardSink
from anabranch.connectors.sink import Sink
from anabranch.engines.live import identity
from anabranch.engines.live.compiler import Compiler
from anabranch.engines.live.history import History
from anabranch.engines.live.job import LiveJob, catch_sigterm
from anabranch.engines.live.leases import Lease, close_unused
from anabranch.engines.live.query import LiveQuery
from anabranch.flows.deploying.deployment import deploy
from anabranch.flows.runtime.controller import JobController
from anabranch.flows.workflow import Workflow
from anabranch.streams.catalog import FileCatalog
from anabranch.streams.engine import Engine
from anabranch.streams.plan import Label, Plan
from anabranch.streams.planning.whole_plans import PlanEngine
from anabranch.streams.registry import resolve
from anabranch.vats.cluster import parse_memory
from anabranch.vats.owner import Owner
from anabranch.vats.store.place import place_of

plugins.host_modules.update((JobController.__module__, identity.__name__))


class Live(PlanEngine):
    """Runs a stream as a workflow, on endless input or bounded.

    With `store` or `cluster`, `start`, `write` and `for_each` make the job `name`, which goes on
    where it was each time that it is started. With neither, the store is temporary. A terminal that
    gives records back always starts afresh.

    `readers` share each source. By default a bounded one has one, which keeps it in order.
    `memory`, such as "256MB", is how much state each host keeps in memory.
    """

    name = "live"

    def __init__(
        self,
        store: str | os.PathLike[str] | None = None,
        name: str = "stream",
        *,
        hosts: int | None = None,
        cluster: Owner | None = None,
        readers: int | None = None,
        turn_timeout: float | None = None,
        memory: int | str | None = None,
    ) -> None:
        super().__init__()
        if cluster is not None and not isinstance(cluster, Owner):
            raise UsageError(f"cluster takes an ab.Cluster or a Simulator, not {cluster!r:.60}.")
        if cluster is not None and (store, hosts, turn_timeout, memory) != (None,) * 4:
            raise UsageError(
                "A cluster has its own store, hosts, turn_timeout and memory. Leave them out."
            )
        if hosts is not None:
            require_count("hosts", hosts, 0)
        if readers is not None:
            require_count("readers", readers, 1)
        self._job_name, self._cluster, self.readers = Workflow(name).name, cluster, readers
        place = None if store is None else place_of(store)
        self._home = None if place is None else str(store) if place.is_shared else place.home
        given = {"hosts": hosts, "turn_timeout": turn_timeout, "memory": parse_memory(memory)}
        self._options = {key: value for key, value in given.items() if value is not None}
        self._jobs: weakref.WeakSet[LiveJob] = weakref.WeakSet()
        self.capabilities = frozenset({"processes"} if hosts != 0 else ())  # type: ignore[misc]

    def __eq__(self, other: object) -> bool:
        """Two that name the same job are one engine, so that the sides of a join make one job."""
        return isinstance(other, Live) and self._job() == other._job()

    def __hash__(self) -> int:
        return hash(self._job())

    def _job(self) -> tuple[object, ...]:
        return self._cluster, self._home, self._job_name

    def parallelism(self) -> int:
        return 1

    def query(self, plan: Plan, inherited: Engine | None) -> LiveQuery:
        compiler = Compiler(self, f"query {os.urandom(6).hex()}", self.readers, History())
        cluster = functools.partial(self._temporary_cluster, compiler)
        return LiveQuery(self, compiler, cluster, plan, inherited)

    def start(self, plan: Plan, sink: Any, name: str | None, drop: Iterable[str]) -> LiveJob:
        temporary = self._home is None and self._cluster is None
        job_name = f"{self._job_name} {os.urandom(6).hex()}" if temporary else self._job_name
        sink, label = DiscardSink() if sink is None else sink, Label("", calling_line())

        def compiled(history: History) -> Compiler:
            compiler = Compiler(self, job_name, self.readers, history)
            compiler.write(compiler.compile(plan), sink, label, name)
            compiler.finish()
            return compiler

        compiler = compiled(History())  # a plan that cannot run is refused before a store is made
        lease = Lease(self._cluster, self._home, self._options)
        try:
            catch_sigterm(lease, True)
            self.check(compiler, lease.cluster)
            if (history := History.of(lease.cluster, job_name)).layouts:
                compiler = compiled(history)
            job = deploy(job_name, compiler.flow.plan(), lease.cluster, drop, LiveJob)
            for node in compiler.reached_limits:
                job.controller.enough(node)
        except BaseException:
            lease.release()
            catch_sigterm(lease, False)
            raise
        job.lease = lease
        self._jobs.add(job)
        return job

    def write(self, plan: Plan, sink: Sink[Any]) -> bool:
        resumes = self._home is not None or self._cluster is not None
        if not resumes and isinstance(sink, Sink) and not self.query(plan, None).endless:
            return False
        with self.start(plan, sink, None, ()) as job:
            job.wait()
        return True

    def catalog(self, *, named: bool) -> FileCatalog:
        return _LiveCatalog(self)

    def close(self) -> None:
        """Stop the jobs that it started, and the hosts."""
        for job in list(self._jobs):
            job.close()
        close_unused()

    def check(self, compiler: Compiler, cluster: Owner) -> None:
        """Name the step whose function cannot reach the hosts."""
        for label, function in compiler.functions:
            cluster.check_code(f"The step {label}", function)

    @contextlib.contextmanager
    def _temporary_cluster(self, compiler: Compiler) -> Iterator[Owner]:
        given = self._cluster
        if given is not None and given.is_shared:  # only the owner's code runs there
            given = None
        with Lease(given, None, self._options) as lease:
            self.check(compiler, lease.cluster)
            yield lease.cluster


class _LiveCatalog(FileCatalog):
    @property
    def writer(self) -> Engine:
        return resolve("inline")
