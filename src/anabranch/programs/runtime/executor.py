"""Run tasks on one worker's state, for as long as their calls can stay there."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any

from anabranch.base.keys import PLAIN, stable_hash
from anabranch.programs.compiled import CompiledProgram
from anabranch.programs.elements import (
    DefaultDictReplica,
    Partitioned,
    is_lent_in_place,
    tracked,
    untracked,
)
from anabranch.programs.runtime.frames import CallFrame, pack
from anabranch.programs.runtime.guards import END, Guard
from anabranch.programs.runtime.loading import LoadedMethod, LoadedProgram
from anabranch.vats.bulk import CallOutcome, Singles
from anabranch.vats.containers import Dict, LargeDict
from anabranch.vats.containers.large.mapping import as_large, look_at
from anabranch.vats.containers.tracking import Container, is_mutable, restored
from anabranch.vats.scope import thread
from anabranch.vats.verbs import now


@dataclass
class CallProgress:
    outcomes: list[CallOutcome] = field(default_factory=list)
    leaving: dict[int, list[tuple[int, bytes]]] = field(default_factory=lambda: defaultdict(list))
    """For each other worker: (call, its pickled frame)."""
    gathering: list[CallFrame] = field(default_factory=list)


class WorkerShare:
    """A worker's share of the state."""

    def __init__(self, index: int) -> None:
        self.index, self.count = index, 1
        self.fields: Dict[str, Any] = Dict()
        self.orders: Dict[str, LargeDict[Any, int]] = Dict()
        """When each key was inserted, for the fields that are read whole."""
        self.clock = 0


class _Unroutable:
    """Stands for a field at a key that no worker has."""

    def __init__(self, error: Exception) -> None:
        self._error = error

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise self._error

    __getitem__ = __setitem__ = __delitem__ = __contains__ = _refuse

    def __getattr__(self, name: str) -> Any:
        return self._refuse


class Executor:
    def __init__(self, graph: CompiledProgram, share: WorkerShare) -> None:
        self.code = LoadedProgram(graph)
        self.elements, self._own = graph.elements, share
        self._attributes = vars(self.code.instance)
        self._budget = thread.scope.host.limits.memory
        for name, order in list(dict.items(share.orders)):
            if (paged := as_large(order)) is not order:  # store format 1 had a Dict
                share.orders[name] = paged
        for name, replica in list(dict.items(share.fields)):
            if isinstance(element := self.elements.get(name), Partitioned):
                self.page(element)
            if type(replica) is DefaultDictReplica and name in self.elements:
                replica.default_factory = getattr(
                    self.elements[name].factory(), "default_factory", None
                )

    def partitioned(self, field: str) -> Partitioned:
        element = self.elements[field]
        assert isinstance(element, Partitioned)
        return element

    def page(self, element: Partitioned) -> None:
        shard = self._own.fields[element.name]
        if (paged := element.paged(shard, self._budget)) is not shard:
            self._own.fields[element.name] = paged

    def start(
        self, method: LoadedMethod, calls: Sequence[Any], kwargs: Any, routed: bool, wanted: bool
    ) -> CallProgress:
        """Begin the calls. Unless they were `routed` here by this code, each is routed anew."""
        progress = CallProgress()
        if routed and not method.is_cut and not kwargs:
            self._run_whole(method, calls, wanted, progress.outcomes)
            return progress
        for number, args in enumerate(calls):
            try:
                variables = method.bind(*args, **kwargs)
            except Exception as error:
                progress.outcomes.append((number, False, method.failure(error)))
                continue
            try:
                key = method.route(*args, **kwargs)
            except Exception:
                key = END
            self.advance(method, CallFrame(number, 0, key, variables), wanted, progress)
        return progress

    def advance(
        self, method: LoadedMethod, frame: CallFrame, wanted: bool, progress: CallProgress
    ) -> None:
        own, tools = self._own, self.code.tools
        number: int | None
        call, number, key, variables, replica, guards = frame
        tools.replicas = own.count
        try:
            while number is not None:
                task, worker, key_error = method.tasks[number], own.index, None
                if task.access == "partitioned":
                    try:
                        worker = worker if key is END else stable_hash(key) % own.count
                    except Exception as error:
                        key, key_error = END, error
                elif task.access == "local":
                    replica = worker = own.index if replica is None else replica
                elif task.gather:
                    progress.gathering.append(
                        CallFrame(call, number, key, variables, replica, guards)
                    )
                    return
                elif task.access == "global":
                    worker = key
                if worker != own.index:
                    frame = CallFrame(call, number, key, variables, replica, guards)
                    progress.leaving[worker].append((call, pack(method, frame)))
                    return
                tools.begin(
                    task.element or "", key if task.access == "partitioned" else END, list(guards)
                )
                lent = self.borrow(task.element, [key], key_error)
                try:
                    result = method.functions[number](self.code.instance, *variables)
                finally:
                    self.give_back(task.element, [key], lent)
                number, key, variables = result if method.is_cut else (None, None, result)
                guards = tools.end(None if number is None else variables)
            if wanted:
                progress.outcomes.append((call, True, copied(variables)))
        except Exception as error:
            progress.outcomes.append((call, False, method.failure(error)))

    def _run_whole(
        self, method: LoadedMethod, calls: Sequence[Any], wanted: bool, outcomes: list[CallOutcome]
    ) -> None:
        """Run calls of a method that was not cut, borrowing the state once for the whole batch."""
        (function,) = method.functions
        element = method.tasks[0].element
        instance, tools = self.code.instance, self.code.tools
        arity, checks = method.arity, method.method.checks_keys
        keys = method.keys_of(calls) if method.is_keyed else []
        tools.begin(element or "", END, [])
        quick = not (wanted or checks) and method.takes_unbound(calls)
        lent = self.borrow(element, keys, None, to_write=quick)
        bare = calls.values if quick and isinstance(calls, Singles) else None
        left = iter(bare or list(calls))
        while length_hint(left):
            try:
                if bare:
                    for only in left:
                        function(instance, only)
                for args in left:
                    if checks:
                        tools.key = keys[-1 - length_hint(left)]
                    given = args if quick or len(args) == arity else method.bind(*args)
                    result = function(instance, *given)
                    if wanted:
                        outcomes.append((len(calls) - 1 - length_hint(left), True, copied(result)))
            except Exception as error:
                outcomes.append((len(calls) - 1 - length_hint(left), False, method.failure(error)))
        self.give_back(element, keys, lent)

    def borrow(
        self, name: str | None, keys: list[Any], key_error: Exception | None, to_write: bool = False
    ) -> Any:
        if name is None:
            return None
        element, lent = self.elements[name], self._own.fields[name]
        if isinstance(element, Partitioned):
            if keys and keys[0] is END:
                lent = _Unroutable(
                    key_error or KeyError("its key could not be computed at the cut")
                )
            elif to_write:
                lent = element.borrow_to_write(lent, keys)
            else:
                lent = element.borrow(lent, restored(keys))
        self._attributes[name] = lent
        return lent

    def give_back(self, name: str | None, keys: list[Any], lent: Any) -> None:
        if name is None:
            return
        own, element = self._own, self.elements[name]
        value = self._attributes.pop(name, END)
        if not isinstance(element, Partitioned):
            if value is not lent:
                own.fields[name] = tracked(element.factory() if value is END else value)
        elif type(lent) is not _Unroutable:
            shard = own.fields[name]
            keys = keys if lent is shard or is_lent_in_place(lent) else restored(keys)
            inserted = element.give_back(shard, keys, lent)
            if lent is shard:
                self.page(element)
            if name in own.orders:
                own.clock, order = max(own.clock, int(now() * 1e9)), own.orders[name]
                for key in keys:
                    if key not in shard:
                        order.pop(key, None)
                for key in inserted:
                    order[key] = own.clock = own.clock + 1

    # Accesses to all workers

    def part(self, method: LoadedMethod, number: int, arguments: tuple[Any, ...]) -> Any:
        """Do this worker's part of a task that runs on all workers."""
        task, fields = method.tasks[number], self._own.fields
        assert task.gather and task.element
        name = task.element
        given = method.functions[number](self.code.instance, *arguments)
        match task.gather.how:
            case "count":
                return self.partitioned(name).count(fields[name])
            case "clear":
                fields[name].clear()
                if name in self._own.orders:
                    self._own.orders[name].clear()
            case "whole":
                return self.entries(self.partitioned(name), None)
            case "copies":
                return [untracked(fields[name])]
            case "assign":
                fields[name] = tracked(given)
            case "map":
                return list(map(untracked, given(fields[name])))
        return None

    def entries(self, element: Partitioned, keys: list[Any] | None) -> list[tuple[int, Any, Any]]:
        """Give (when it was inserted, key, piece) for these keys, or for all."""
        pieces = element.pieces(self._own.fields[element.name], keys)
        order = self._own.orders.get(element.name, {})
        inserted = look_at(order, [key for key, _ in pieces], 0)
        return [(when, *piece) for when, piece in zip(inserted, pieces, strict=True)]

    def resume(self, method: LoadedMethod, frame: CallFrame, parts: list[Any]) -> CallFrame:
        """Put the workers' answers together, and give the frame of the task that follows."""
        task = method.tasks[frame.task]
        assert task.gather and task.element
        how, element, result = task.gather.how, self.elements[task.element], None
        if how == "count":
            result = sum(parts)
        elif how not in ("clear", "assign"):
            result = [item for part in parts for item in part]
        stand_ins: Any = result if task.gather.lends else ()
        if isinstance(element, Partitioned) and how == "whole":
            result = element.joined(entry[1:] for entry in sorted(stand_ins, key=lambda e: e[0]))
            stand_ins = [result]
        guards = [
            Guard(thing, task.element, END) for thing in stand_ins if type(thing) not in PLAIN
        ]
        variables = dict(zip(task.live, frame.variables, strict=True))
        variables[task.gather.result] = result
        (following,) = task.next
        live = tuple(map(variables.__getitem__, method.tasks[following].live))
        return CallFrame(frame.call, following, None, live, frame.replica, [*frame.guards, *guards])


def copied(result: Any) -> Any:
    """A result may be a part of the state, which the next call may change before it is sent."""
    if type(result) in PLAIN or not (is_mutable(result) or isinstance(result, Container | tuple)):
        return result
    return thread.scope.loads(thread.scope.pack(untracked(result), "The result", "result"))
