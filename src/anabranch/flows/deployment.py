"""Match a workflow to the stored job of its name, supply its code, and start it.

Everything is checked before anything changes. Each change is one turn of the controller, so a
deployment that is cut short is completed by the next.
"""

import contextlib
import pickle
from collections import Counter
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from anabranch.base.bindings import bind_late_names
from anabranch.base.errors import UsageError
from anabranch.connectors.source import Track
from anabranch.flows.controller import Controller, Stored
from anabranch.flows.job import Job, job_vat_name, wait_for
from anabranch.flows.layout import Layout, Sites, check_names, lay_out, must_be_replaced
from anabranch.flows.plan import Plan, plan_of
from anabranch.flows.program import Deployed, Program, Reading, program_name, reading_name
from anabranch.flows.workflow import Step, Workflow
from anabranch.vats import verbs
from anabranch.vats.owner import Owner
from anabranch.vats.references import Ref
from anabranch.vats.supplies import Name

Tracks = dict[str, dict[Hashable, Track]]


def deploy(flow: Workflow, cluster: Owner, drop: set[str]) -> Job:
    if not isinstance(cluster, Owner):
        raise UsageError(f"deploy takes an ab.Cluster or a Simulator, not {cluster!r:.60}.")
    client, plan = cluster._open_client(), plan_of(flow)
    bind_late_names()
    tracks = {name: step.source.tracks(step.readers) for name, step in plan.items() if step.source}
    for step in plan.values():
        cluster._check_code(f"The {step}", step)
        for track in tracks.get(step.name, {}).values():
            cluster._check_code(f"The input of {step}", track)
    found = cluster.find(job_vat_name(flow.name))
    stored: Stored = verbs.wait(found.stored()) if found else Stored({}, {}, 0, 0)
    old, hosts = stored.layouts, cluster.hosts()

    sites = Sites(hosts, client.placement, stored.next_worker)
    new, births = {}, {}
    for name, step in plan.items():
        count = step.strategy.workers or (old[name].count if name in old else len(hosts))
        new[name], births[name] = lay_out(plan, step, count, sites)
    check_names(plan, new, old, drop)
    replaced = [n for n in plan if n in old and must_be_replaced(plan[n], new[n], old[n])]
    draining = [name for name in replaced if old[name].workers]
    as_before = {name: _with_old_strategy(plan[name], old[name]) for name in draining}
    for name in plan:
        if name in old and old[name].readers:
            new[name].readers = old[name].readers
        if name in old and name not in replaced:
            new[name] = _keeping_workers(new[name], old[name])
        own = (*new[name].workers, *new[name].readers)
        births[name] = [birth for birth in births[name] if birth.worker in own]
        new[name].tracks = _deal(tracks.get(name, {}), new[name], old.get(name))
    _start_sinks(plan, old)

    controller = cluster.spawn(Controller, flow.name, name=job_vat_name(flow.name))
    if draining:  # first as it was, so that nothing is in flight to the workers that go
        layouts = new | {name: replace(old[name], before=new[name].before) for name in draining}
        others = {name: born for name, born in births.items() if name not in draining}
        stored = verbs.wait(controller.apply(layouts, others, sites.number))
        _supply(cluster, flow.name, controller, plan | as_before, stored, tracks)
        wait_for(controller.stop(), None)
        births = {name: births[name] for name in draining}
    stored = verbs.wait(controller.apply(new, births, sites.number))
    _supply(cluster, flow.name, controller, plan, stored, tracks)
    verbs.wait(controller.start())
    return Job(flow.name, cluster, controller, plan, stored)


def _keeping_workers(new: Layout, old: Layout) -> Layout:
    return replace(new, workers=old.workers, deployment=old.deployment)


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
            codes[reading_name(job, reader.number)] = Reading(step.source, own)
    codes[program_name(job)] = Program(nodes, stored.deployments, stored.next_worker)
    cluster._dependents[controller._vat] = [ref._vat for ref in stored.refs.values()]
    cluster._supply(codes, [controller, *stored.refs.values()])
