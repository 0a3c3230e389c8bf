"""Match a workflow to the stored job of its name, supply its code, and start it.

Everything is checked before anything changes. Each change is one turn of the controller, so a
deployment that is cut short is completed by the next.
"""

import contextlib
import pickle
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any, TypeVar

from anabranch.base.bindings import bind_late_names
from anabranch.base.errors import UsageError
from anabranch.connectors.following import Share
from anabranch.connectors.source import Track
from anabranch.flows.controller import Controller, Stored
from anabranch.flows.job import Job, job_vat_name, wait_for
from anabranch.flows.layout import Layout, Sites, check_names, lay_out, must_be_replaced, way_of
from anabranch.flows.plan import Plan, plan_of
from anabranch.flows.supply import Deployed, Reading, Supply, reading_name, supply_name
from anabranch.flows.workflow import Step, Workflow
from anabranch.vats import verbs
from anabranch.vats.nicknames import local_classes
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref
from anabranch.vats.supplies import Name

J = TypeVar("J", bound=Job)
Tracks = dict[str, dict[Hashable, Track]]


def deploy(flow: Workflow, cluster: Owner, drop: Iterable[str], kind: type[J]) -> J:
    if not isinstance(cluster, Owner):
        raise UsageError(f"deploy takes an ab.Cluster or a Simulator, not {cluster!r:.60}.")
    client, plan = cluster._open_client(), plan_of(flow)
    bind_late_names()
    for step in plan.values():
        cluster._check_code(f"The {step}", step)
    if found := cluster.find(job_vat_name(flow.name)):
        cluster._dependents.pop(found._vat, None)  # they may sleep until their code is supplied
    stored: Stored = verbs.wait(found.stored()) if found else Stored({}, {}, 0, 0)
    old, hosts = stored.layouts, cluster.hosts()
    tracks = {
        name: _prepare_source(step, old.get(name), cluster)
        for name, step in plan.items()
        if step.source
    }

    sites = Sites(hosts, client.placement, stored.next_worker)
    new, births = {}, {}
    for name, step in plan.items():
        count = step.strategy.workers or (old[name].count if name in old else len(hosts))
        new[name], births[name] = lay_out(plan, step, count, sites)
    check_names(plan, new, old, {drop} if isinstance(drop, str) else set(drop))
    replaced = [n for n in plan if n in old and must_be_replaced(plan[n], new[n], old[n])]
    draining = [name for name in replaced if old[name].workers]
    as_before = {name: _with_old_strategy(plan[name], old[name]) for name in draining}
    for name in plan:
        if name in old and old[name].readers:
            new[name].readers = old[name].readers
            new[name].way = "polled" if old[name].way == "polled" else new[name].way
        if name in old and name not in replaced:
            new[name] = _keeping_workers(new[name], old[name])
        own = (*new[name].workers, *new[name].readers)
        births[name] = [birth for birth in births[name] if birth.worker in own]
        new[name].tracks = _deal(tracks.get(name, {}), new[name], old.get(name))
    _start_sinks(plan, old)

    controller = cluster.spawn(Controller, flow.name, name=job_vat_name(flow.name))
    if draining:  # first as it was, so that nothing is in flight to the workers that go
        layouts = new | {
            name: replace(old[name], before=new[name].before, timings={}) for name in draining
        }
        others = {name: born for name, born in births.items() if name not in draining}
        stored = verbs.wait(controller.apply(layouts, others, sites.number))
        _supply(cluster, flow.name, controller, plan | as_before, stored, tracks)
        wait_for(controller.stop(), None)
        births = {name: births[name] for name in draining}
    stored = verbs.wait(controller.apply(new, births, sites.number))
    _supply(cluster, flow.name, controller, plan, stored, tracks)
    verbs.wait(controller.start())
    return kind(flow.name, cluster, controller, plan, stored)


def _prepare_source(step: Step, old: Layout | None, cluster: Owner) -> dict[Hashable, Track]:
    """Settle its number of readers, and give its tracks. Once polled, it stays so."""
    source = step.source
    assert source is not None
    polled = source.polled or (old is not None and old.way == "polled")
    if way_of(source) == "pushed" or (polled and not source.spreads and not old):
        step.readers = 1
    elif old and old.readers and (not step.readers or (polled and not source.spreads)):
        step.readers = len(old.readers)
    step.readers = step.readers or (len(cluster.hosts()) if source.spreads else 1)
    if polled and not source.spreads and step.readers > 1 and old and old.way != "polled":
        raise UsageError(f"The {step} has several readers, and files are followed by one.")
    tracks = {} if polled else source.tracks(step.readers)
    for track in tracks.values():
        cluster._check_code(f"The input of {step}", track)
    return tracks


def _keeping_workers(new: Layout, old: Layout) -> Layout:
    return replace(new, workers=old.workers, deployment=old.deployment)


def _sample(track: Track) -> list[Any]:
    """Enough of any records that a track holds to show their classes."""
    parts = (p for partition in track.partitions[:1] if type(partition) is tuple for p in partition)
    return [part[:100] for part in parts if isinstance(part, list | tuple)]


def _with_old_strategy(step: Step, old: Layout) -> Step:
    with contextlib.suppress(Exception):
        return replace(step, strategy=pickle.loads(old.pickled_strategy or b""))
    if old.strategy == type(step.strategy).__qualname__:
        return step
    raise UsageError(
        f"The {step} ran under {old.strategy}, which is needed to finish what is in flight to "
        "its workers, and cannot be found. Keep that class for this deployment."
    )


def _deal(tracks: dict[Hashable, Track], new: Layout, old: Layout | None) -> dict[Hashable, int]:
    """A track stays with its reader for good. A new one goes to the reader that has fewest."""
    dealt = dict(old.tracks) if old else {}
    held = Counter(dealt.values())
    for name in tracks:
        if name not in dealt:
            dealt[name] = min(range(len(new.readers)), key=held.__getitem__)
            held[dealt[name]] += 1
    return dealt


def _start_sinks(plan: Plan, old: dict[str, Layout]) -> None:
    sinks = [(step, step.appender) for step in plan.values() if step.appender]
    places: dict[Any, Step] = {}
    for step, appender in sinks:
        place = appender.destination
        if place is not None and places.setdefault(place, step) is not step:
            raise UsageError(f"The {places[place]} and {step} both write {place}. Use one node.")
    for step, appender in sinks:
        appender.start(first=step.name not in old or old[step.name].end != "sink")


def _supply(
    cluster: Owner, job: str, controller: Ref[Any], plan: Plan, stored: Stored, tracks: Tracks
) -> None:
    nodes, codes = {}, dict[Name, Any]()
    for name, step in plan.items():
        layout = stored.layouts[name]
        workers = {worker.number: stored.refs[worker.number] for worker in layout.workers}
        deployment, generation = pickle.loads(layout.deployment), min(workers, default=-1)
        nodes[name] = Deployed(step, deployment, layout.count, workers, generation)
        for index, reader in enumerate(layout.readers):
            assert step.source is not None
            own = [item for item in tracks[name].items() if layout.tracks[item[0]] == index]
            share = Share(job, index, len(layout.readers))
            reading = Reading(step.source, own, str(layout.way), share, cluster._patience)
            codes[reading_name(job, reader.number)] = reading
    samples = [_sample(t) for own in tracks.values() for t in islice(own.values(), 100)]
    classes = local_classes([*plan.values(), samples])
    codes.update((nickname.name, nickname) for nickname in classes)
    codes[supply_name(job)] = Supply(
        nodes, stored.deployments, stored.next_worker, controller, classes
    )
    cluster._dependents[controller._vat] = [ref._vat for ref in stored.refs.values()]
    cluster._supply(codes, [controller, *stored.refs.values()])
