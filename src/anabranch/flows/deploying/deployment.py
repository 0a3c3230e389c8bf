"""Match a workflow to the stored job of its name, supply its code, and start it.

Everything is checked before anything changes. Each change is one turn of the controller, so a
deployment that is cut short is completed by the next.
"""

import contextlib
import logging
import os
import pickle
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from anabranch.base.errors import Error, UsageError
from anabranch.connectors.following import HasFirstPositions, KeepsOnServer, Share
from anabranch.connectors.source import Track
from anabranch.flows.deploying.identity import strategy_name
from anabranch.flows.deploying.laying_out import lay_out, read_mode_of
from anabranch.flows.deploying.matching import check_nodes, must_be_replaced
from anabranch.flows.deploying.side_outputs import with_stored_names
from anabranch.flows.job import Job, RehearsedJob, job_vat_name, wait_for
from anabranch.flows.layout import Layout, NewWorker
from anabranch.flows.nodes import NodeSpec
from anabranch.flows.placing import WorkerPlacer
from anabranch.flows.plan import NodePlan
from anabranch.flows.runtime.backlog import addresses
from anabranch.flows.runtime.controller import JobController, StoredJob
from anabranch.flows.runtime.supply import (
    DeployedNode,
    JobCode,
    ReaderInput,
    Route,
    reading_name,
    supply_name,
)
from anabranch.shipping.bindings import bind_late_names
from anabranch.vats import verbs
from anabranch.vats.local_classes import local_classes
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref, vat_of
from anabranch.vats.store.schema import FORMAT
from anabranch.vats.supplies import CodeName

J = TypeVar("J", bound=Job)
Tracks = dict[str, dict[Hashable, Track]]


def deploy(job: str, plan: NodePlan, cluster: Owner, drop: Iterable[str], kind: type[J]) -> J:
    if not isinstance(cluster, Owner):
        raise UsageError(f"deploy takes an ab.Cluster or a Simulator, not {cluster!r:.60}.")
    return cluster.deploy(
        _JobToDeploy(job, plan, {drop} if isinstance(drop, str) else set(drop), kind)
    )


@dataclass
class _JobToDeploy(Generic[J]):
    """Implements `Deployable`."""

    job: str
    plan: NodePlan
    dropped: set[str]
    kind: type[J]

    @property
    def vat_name(self) -> str:
        return job_vat_name(self.job)

    def apply(self, cluster: Owner) -> J:
        with cluster.deploying:
            match = _match(self.job, self.plan, cluster, self.dropped)
            job = _deploy(self.job, match, cluster, self.kind)
        job.rescale_as_requested()
        return job

    def join(self, cluster: Owner) -> J | None:
        found = cluster.find(self.vat_name)
        if found is None or not (stored := cluster.ask(found, "stored")).deployments:
            return None
        plan = with_stored_names(self.plan, stored.layouts, self.dropped)
        return self.kind(self.job, cluster, found, plan, stored, pushes=False)

    def rehearse(self, cluster: Owner) -> tuple[J, list[str]]:
        match = _match(self.job, self.plan, cluster, self.dropped)
        lost = [
            name for name in sorted(self.dropped) if name in match.old and match.old[name].has_state
        ]
        stand_in: Any = RehearsedJob(self.job)
        return stand_in, [f"drop= deletes the state of the node {name!r}" for name in lost]

    def finish_calls(self, cluster: Owner) -> None:
        """There is nothing to wait for, since new code can take the records in flight."""


class _Match(NamedTuple):
    """A workflow, and the stored job that it has been found to fit."""

    plan: NodePlan
    old: dict[str, Layout]
    new: dict[str, Layout]
    new_workers: dict[str, list[NewWorker]]
    next_worker: int
    replaced: list[str]
    """The nodes that get other workers."""
    tracks: Tracks


def _match(job: str, plan: NodePlan, cluster: Owner, dropped: set[str]) -> _Match:
    """Check the workflow against the stored job, and lay it out. The store is not changed."""
    client = cluster.open_client()
    bind_late_names()
    for spec in plan.values():
        cluster.check_code(f"The {spec}", spec)
    found = cluster.find(job_vat_name(job))
    stored: StoredJob = cluster.ask(found, "stored") if found else StoredJob({}, {}, 0, 0)
    old, hosts = stored.layouts, cluster.hosts()
    plan = with_stored_names(plan, old, dropped)
    tracks = {
        name: _prepare_source(spec, old.get(name), cluster)
        for name, spec in plan.items()
        if spec.source
    }

    placer = WorkerPlacer(hosts, client.placement, stored.next_worker)
    new, new_workers = {}, {}
    for name, spec in plan.items():
        count = _count_of(spec, old.get(name), len(hosts))
        new[name], new_workers[name] = lay_out(plan, spec, count, placer)
    check_nodes(plan, new, old, dropped)
    replaced = [n for n in plan if n in old and must_be_replaced(plan[n], new[n], old[n])]
    return _Match(plan, old, new, new_workers, placer.number, replaced, tracks)


def _deploy(job: str, match: _Match, cluster: Owner, kind: type[J]) -> J:
    plan, old, new, new_workers, next_worker, replaced, tracks = match
    if found := cluster.find(job_vat_name(job)):
        cluster.dependents.pop(vat_of(found), None)  # they may sleep until their code is supplied
    draining = [name for name in replaced if old[name].workers]
    kept = [name for name in plan if name in old and name not in replaced]
    as_before = {name: _with_old_strategy(plan[name], old[name]) for name in draining}
    for name in plan:
        new[name].first_format = old[name].first_format if name in old else FORMAT
        if name in old and old[name].readers:
            new[name].readers = old[name].readers
            new[name].read_mode = (
                "polled" if old[name].read_mode == "polled" else new[name].read_mode
            )
        if name in old and name not in replaced:
            new[name] = new[name].routed_as(old[name])
        if isinstance(source := plan[name].source, KeepsOnServer):
            new[name].token = old[name].token if name in old else os.urandom(8).hex()
            new[name].kept_on_server = source.kept_on_server(new[name].token)
        own = (*new[name].workers, *new[name].readers)
        new_workers[name] = [
            new_worker for new_worker in new_workers[name] if new_worker.worker in own
        ]
        new_workers[name] = _with_first_positions(job, plan[name], new[name], new_workers[name])
        new[name].tracks = _assign_tracks(tracks.get(name, {}), new[name], old.get(name))
    _start_sinks(plan, old)

    controller = cluster.spawn(JobController, job, name=job_vat_name(job))
    if draining:
        # Deploy these nodes as they were, and stop the job, so that nothing is in flight to the
        # workers that are replaced.
        layouts = new | {
            name: replace(old[name], before=new[name].before, timings={}) for name in draining
        }
        others = {
            name: own_workers for name, own_workers in new_workers.items() if name not in draining
        }
        stored = verbs.wait(controller.apply(layouts, others, next_worker, kept + draining))
        _supply(cluster, job, controller, plan | as_before, stored, tracks)
        wait_for(controller.changed(), None)
        wait_for(controller.stop(), None)
        new_workers = {name: new_workers[name] for name in draining}
        kept = [name for name in plan if name not in draining]
    stored = verbs.wait(controller.apply(new, new_workers, next_worker, kept))
    _supply(cluster, job, controller, plan, stored, tracks)
    cluster.ask(controller, "start")
    _release_dropped(job, [old[name] for name in old if name not in plan], plan)
    return kind(job, cluster, controller, plan, stored)


def _release_dropped(job: str, dropped: list[Layout], plan: NodePlan) -> None:
    """A dropped source's code is gone, so only one that reads the same server can clean up."""
    sources: list[Any] = [s.source for s in plan.values() if isinstance(s.source, KeepsOnServer)]
    for layout in (layout for layout in dropped if layout.kept_on_server):
        same = (s for s in sources if s.kept_on_server(layout.token) == layout.kept_on_server)
        if (source := next(same, None)) is not None:
            with contextlib.suppress(Error):
                source.leave_server(layout.token)
                continue
        logging.getLogger("anabranch").warning(
            "The job %r has dropped a source that leaves %s. Remove that, or the server will keep "
            "its log until the disk is full.",
            *(job, layout.kept_on_server),
        )


def _prepare_source(spec: NodeSpec, old: Layout | None, cluster: Owner) -> dict[Hashable, Track]:
    """Settle its number of readers, and give its tracks. Once polled, it stays so."""
    source = spec.source
    assert source is not None
    polled = source.polled or (old is not None and old.read_mode == "polled")
    if read_mode_of(source) == "pushed" or (polled and not source.spreads and not old):
        spec.readers = 1
    elif old and old.readers and (not spec.readers or (polled and not source.spreads)):
        spec.readers = len(old.readers)
    spec.readers = spec.readers or (len(cluster.hosts()) if source.spreads else 1)
    if polled and not source.spreads and spec.readers > 1 and old and old.read_mode != "polled":
        raise UsageError(
            f"The {spec} has its positions in {spec.readers} readers, but files are followed by "
            "one, so it cannot gain follow=True.\nRun it again without follow=True to read what is "
            "new. Or follow only the new files, in a source with a new name."
        )
    tracks = {} if polled else source.tracks(spec.readers)
    for track in tracks.values():
        cluster.check_code(f"The input of {spec}", track)
    return tracks


def _with_first_positions(
    job: str, spec: NodeSpec, layout: Layout, new_workers: list[NewWorker]
) -> list[NewWorker]:
    readers = layout.readers
    are_new = any(new.worker in readers for new in new_workers)
    if not are_new or not isinstance(spec.source, HasFirstPositions):
        return new_workers
    shares = [Share(job, index, len(readers), layout.token) for index in range(len(readers))]
    positions = dict(zip(readers, spec.source.first_positions(shares), strict=True))
    return [new._replace(state=positions.get(new.worker, new.state)) for new in new_workers]


def _count_of(spec: NodeSpec, old: Layout | None, hosts: int) -> int:
    """A node that was rescaled stays so, until the code asks for another number."""
    asked = spec.strategy.workers
    if old is not None and asked in (None, old.asked):
        return old.count
    return asked or hosts


def _sample(track: Track) -> list[Any]:
    """Enough of any records that a track holds to show their classes."""
    parts = (p for partition in track.partitions[:1] if type(partition) is tuple for p in partition)
    return [part[:100] for part in parts if isinstance(part, list | tuple)]


def _with_old_strategy(spec: NodeSpec, old: Layout) -> NodeSpec:
    with contextlib.suppress(Exception):
        return replace(spec, strategy=pickle.loads(old.pickled_strategy or b""))
    if old.strategy == strategy_name(spec.strategy):
        return spec
    raise UsageError(
        f"The {spec} ran under {old.strategy}, which is needed to finish what is in flight to "
        "its workers, and cannot be found. Keep that class for this deployment."
    )


def _assign_tracks(
    tracks: dict[Hashable, Track], new: Layout, old: Layout | None
) -> dict[Hashable, int]:
    """A track stays with its reader for good. A new one goes to the reader that has fewest."""
    reader_of = dict(old.tracks) if old else {}
    held = Counter(reader_of.values())
    for name in tracks:
        if name not in reader_of:
            reader_of[name] = min(range(len(new.readers)), key=held.__getitem__)
            held[reader_of[name]] += 1
    return reader_of


def _start_sinks(plan: NodePlan, old: dict[str, Layout]) -> None:
    sinks = [(spec, spec.appender) for spec in plan.values() if spec.appender]
    places: dict[Any, NodeSpec] = {}
    for spec, appender in sinks:
        place = appender.destination
        if place is not None and places.setdefault(place, spec) is not spec:
            raise UsageError(f"The {places[place]} and {spec} both write {place}. Use one node.")
    for spec, appender in sinks:
        appender.start(first=spec.name not in old or old[spec.name].end != "sink")


def _busy_readers(plan: NodePlan, layouts: dict[str, Layout]) -> int:
    """Count those that have something to read when the job starts."""
    first = (layouts[name] for name, spec in plan.items() if spec.source and not spec.after)
    return sum(len(set(x.tracks.values())) or len(x.readers) for x in first)


def _supply(
    cluster: Owner,
    job: str,
    controller: Ref[Any],
    plan: NodePlan,
    stored: StoredJob,
    tracks: Tracks,
) -> None:
    nodes, codes = {}, dict[CodeName, Any]()
    node_addresses = addresses(plan)
    has_free_host = _busy_readers(plan, stored.layouts) < len(cluster.hosts())
    for name, spec in plan.items():
        layout = stored.layouts[name]
        version, deployment, count, workers, generation = Route.of(layout, stored.refs)
        nodes[name] = DeployedNode(
            spec,
            pickle.loads(deployment),
            count,
            workers,
            generation,
            node_addresses[name],
            version,
        )
        for index, reader in enumerate(layout.readers):
            assert spec.source is not None
            own = [item for item in tracks[name].items() if layout.tracks[item[0]] == index]
            share = Share(job, index, len(layout.readers), layout.token)
            read_mode, is_shared = str(layout.read_mode), spec.is_shared and has_free_host
            reading = ReaderInput(
                spec.source, own, read_mode, share, cluster.poll_seconds, is_shared
            )
            codes[reading_name(job, reader.number)] = reading
    samples = [_sample(t) for own in tracks.values() for t in islice(own.values(), 100)]
    classes = local_classes([*plan.values(), samples])
    codes.update((local.name, local) for local in classes)
    codes[supply_name(job)] = JobCode(
        nodes, stored.deployments, stored.next_worker, controller, classes
    )
    cluster.dependents[vat_of(controller)] = [vat_of(ref) for ref in stored.refs.values()]
    cluster.supply(codes, [controller, *stored.refs.values(), *stored.views])
