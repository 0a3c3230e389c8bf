"""Make functions of a method's generated code, in this process, and route calls with them."""

import functools
import inspect
import sys
import types
from collections.abc import Iterable, Sequence
from itertools import starmap
from operator import itemgetter
from typing import Any

from anabranch.base.errors import UnknownMethodError
from anabranch.base.failures import Failure
from anabranch.base.keys import stable_hashes
from anabranch.cutting.source import OuterNames, look_up
from anabranch.programs.compiled import CompiledMethod, CompiledProgram
from anabranch.programs.compiler.source import LINES
from anabranch.programs.fields import Field
from anabranch.programs.runtime.guards import TaskChecks
from anabranch.programs.runtime.looking_ahead import tools_for
from anabranch.shipping.bindings import names_in
from anabranch.vats.bulk import Singles
from anabranch.vats.scope import thread
from anabranch.vats.supplies import CodeName

_LEAST_TO_REMEMBER, _MOST_REMEMBERED = 100, 20_000
RouteStamp = tuple[int, int] | None
"""The method's version and the number of workers, under which a call was routed."""


class LoadedMethod:
    def __init__(self, method: CompiledMethod, instance: object, tools: TaskChecks) -> None:
        self.method, self.tasks = method, method.tasks
        original = method.functions[0]
        outers = {f"_outer{n}": OuterNames(function) for n, function in enumerate(method.functions)}
        build = types.FunctionType(method.code, original.__globals__)
        spec = method.transaction
        given = (tools_for if spec else tools.given)(method.functions) | outers
        parameters = method.code.co_varnames[: method.code.co_argcount]
        bind, route, *self.functions = build(*map(given.__getitem__, parameters))
        for function in (bind, route):
            _make_like(function, original, with_defaults=True)
        for number, function in enumerate(self.functions):
            source = method.functions[spec.originals[number]] if spec else original
            _make_like(function, source, with_defaults=spec is not None)
        self.is_atomic = spec is not None
        self.is_predictable = spec is None or spec.is_predictable
        self.sentinels = _sentinels(method, instance)
        self.bind, self.route = (types.MethodType(f, instance) for f in (bind, route))
        self.is_cut = len(self.tasks) > 1
        self.is_keyed = self.tasks[0].access == "partitioned"
        later = (task.access for task in self.tasks)
        self.keeps_callers_order = self.tasks[0].access is None and "partitioned" in later
        """Its first key is found on a worker, so one caller's calls must all start on the same."""
        positional = original.__code__.co_argcount - 1
        self.arity = positional if positional == len(self.tasks[0].live) else None
        """A call with this many positional arguments needs no `bind`. None if every call does."""
        parameters = original.__code__.co_varnames[1 : positional + 1]
        key = method.key_parameter
        self._key_at = parameters.index(key) if key in parameters else None

    def routed(self, stamp: RouteStamp, count: int) -> bool:
        """Were calls with this stamp routed by the same code, for this many workers?"""
        method = self.method
        return stamp == (method.version, count) or stamp == (method.format_1_version, count)

    def predicted(self, args: Any, kwargs: Any) -> Iterable[tuple[str, Any]]:
        """Give the (field, key) that follow from the arguments, if it is atomic or has one key."""
        keys = self.route(*args, **kwargs)
        if spec := self.method.transaction:
            return zip(spec.key_fields, keys, strict=True)
        return [(str(self.tasks[0].element), keys)]

    def keys_of(self, calls: Sequence[Any]) -> list[Any]:
        if self._key_at is None or not self.takes_unbound(calls):
            return list(starmap(self.route, calls))
        if isinstance(calls, Singles):
            return calls.values
        return list(map(itemgetter(self._key_at), calls))

    def takes_unbound(self, calls: Sequence[Any]) -> bool:
        return ({1} if isinstance(calls, Singles) else set(map(len, calls))) == {self.arity}

    def failure(self, error: BaseException) -> Failure:
        """Give it with the true file, line and name of each frame of an inlined helper."""
        whole = Failure.of(error, thread.scope)
        failure: Failure | None = whole
        while failure:
            for n, (_, line, _) in enumerate(failure.frames):
                if 0 < line // LINES < len(self.method.functions):
                    code = self.method.functions[line // LINES].__code__
                    failure.frames[n] = code.co_filename, line % LINES, code.co_name
            failure = failure.cause
        return whole


def _make_like(function: Any, original: types.FunctionType, *, with_defaults: bool) -> None:
    function.__code__ = function.__code__.replace(
        co_name=original.__name__, co_qualname=original.__qualname__
    )
    function.__qualname__ = original.__qualname__
    if with_defaults:
        function.__defaults__ = original.__defaults__
        function.__kwdefaults__ = original.__kwdefaults__


def _sentinels(method: CompiledMethod, instance: object) -> dict[str, Any]:
    """Give the globals, constants and defaults of its functions that equal only themselves."""
    named: dict[str, Any] = {}
    for n, function in enumerate(method.functions):
        code = function.__code__
        for name in (*names_in(code).globals_read, *code.co_freevars):
            named[f"{n} {name}"] = look_up(function, name)
        for name in code.co_names:
            named[f"self.{name}"] = inspect.getattr_static(instance, name, None)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        named |= {f"{n} default {index}": value for index, value in enumerate(defaults)}
    return {
        name: thing
        for name, thing in named.items()
        if type(thing).__eq__ is object.__eq__  # type: ignore[comparison-overlap]
        and not (thing is None or callable(thing) or isinstance(thing, types.ModuleType | Field))
    }


class LoadedProgram:
    """A graph's methods, on an instance that has its constants."""

    def __init__(self, graph: CompiledProgram) -> None:
        self.graph, self.tools = graph, TaskChecks(graph.deep)
        self.instance = self.new_instance()
        self.turn = 0
        self._known_workers: dict[int, dict[Any, int]] = {}
        self._loaded: dict[str, LoadedMethod] = {}

    def new_instance(self) -> Any:
        instance: Any = object.__new__(self.graph.cls)
        instance.__dict__.update(self.graph.constants)
        return instance

    def __getitem__(self, name: str) -> LoadedMethod:
        if name not in self._loaded:
            if name not in self.graph.methods:
                raise UnknownMethodError(
                    f"{self.graph.cls.__name__} has no public method {name}. It has: "
                    f"{', '.join(self.graph.methods)}."
                )
            self._loaded[name] = LoadedMethod(self.graph.methods[name], self.instance, self.tools)
        return self._loaded[name]

    def route(
        self, name: str, calls: Sequence[Any], kwargs: Any, count: int, caller: int, turn: int
    ) -> tuple[Sequence[int], RouteStamp]:
        """Give the worker on which each call starts. `turn` spreads those that any may take."""
        method = self[name]
        stamp = method.method.version, count
        if method.is_atomic:  # they stay together, in their order
            return [0] * len(calls), stamp
        if not method.is_keyed:
            spread = [n % count for n in range(turn, turn + len(calls))]
            return [caller % count] * len(calls) if method.keeps_callers_order else spread, stamp
        try:
            keys = [method.route(*c, **kwargs) for c in calls] if kwargs else method.keys_of(calls)
            return self._workers_of(keys, count), stamp
        except Exception:  # a worker will meet the error where the method would
            if len(calls) == 1:
                return [0], None
        return [self.route(name, [call], {}, count, caller, turn)[0][0] for call in calls], None

    def _workers_of(self, keys: list[Any], count: int) -> list[int]:
        """Looking a key up is several times as fast as hashing it."""
        if len(keys) < _LEAST_TO_REMEMBER or not set(map(type, keys)) <= {int, str}:
            return [code % count for code in stable_hashes(keys)]
        known = self._known_workers.setdefault(count, {})
        try:
            return list(map(known.__getitem__, keys))
        except KeyError:
            workers = [code % count for code in stable_hashes(keys)]
        if len(known) < _MOST_REMEMBERED and max(map(sys.getsizeof, keys)) < 200:
            known.update(zip(keys, workers, strict=True))
        return workers


class ProgramCode:
    """What a deployment gives the hosts."""

    def __init__(
        self, graph: CompiledProgram, count: int, classes: list[Any], controller: int
    ) -> None:
        self.graph, self.count, self.classes, self.controller = graph, count, classes, controller

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCode, (self.graph, self.count, self.classes, self.controller)

    @functools.cached_property
    def router(self) -> LoadedProgram:
        return LoadedProgram(self.graph)


def supply_name(service: str) -> CodeName:
    return (f"The program {service!r}",)
