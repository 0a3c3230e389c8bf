"""Run the passes over each public method of a class."""

import ast
import inspect
import types

from anabranch.base.keys import stable_hash
from anabranch.base.syntax import tree_fingerprint
from anabranch.cutting.source import definition_of, inner_codes
from anabranch.programs.compiled import CompiledMethod, TaskElement
from anabranch.programs.compiler import cutting
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.aliases import AliasCheck, with_mutable_defaults
from anabranch.programs.compiler.control import control_graph
from anabranch.programs.compiler.dependencies import warn_if_not_atomic
from anabranch.programs.compiler.describing import describe_task
from anabranch.programs.compiler.flatten import Flattener
from anabranch.programs.compiler.generate import Generator
from anabranch.programs.compiler.source import SourceClass, SourceMethod
from anabranch.programs.compiler.transactions import compile_transaction
from anabranch.programs.fields import atomic_function, is_marked_not_atomic


def compile_methods(subject: SourceClass) -> tuple[dict[str, CompiledMethod], set[str]]:
    """Give the methods, and the fields whose entries they may change in place."""
    methods: dict[str, CompiledMethod] = {}
    deep: set[str] = set()
    for name, member in subject.members.items():
        if name.startswith("_") or not callable(member) or isinstance(member, type | staticmethod):
            continue
        marked, member = member, atomic_function(member) or member
        if not isinstance(member, types.FunctionType) or inspect.unwrap(member) is not member:
            if isinstance(inspect.unwrap(member), types.FunctionType):
                why = "is decorated, and the compiler cannot see what that does to it"
                subject.refuse(name, f"{name} {why}.\nDecorate a helper that touches no state.")
            continue
        try:
            unit = SourceMethod(subject, name, member, is_atomic=marked is not member)
            methods[name] = (compile_transaction if unit.is_atomic else _compile_method)(unit, deep)
        except RecursionError:
            subject.refuse(name, f"{name} is nested too deeply.\nSplit its longest expression.")
    if not methods:
        subject.refuse("", f"{subject.cls.__name__} has no public method.\nAdd one.")
    for task in (task for method in methods.values() for task in method.tasks):
        if task.gather and task.gather.how == "whole":
            subject.elements[str(task.element)].ordered = True
    return methods, deep


def _compile_method(unit: SourceMethod, deep: set[str]) -> CompiledMethod:
    function, accesses = unit.functions[0], Accesses(unit)
    body, names = unit.read(function, inlined=False)
    accesses.check(body)
    flat_body = Flattener(accesses).block(body)
    ops = control_graph(flat_body, accesses, definition_of(function))
    cut = cutting.cut(ops, list(names.values()), accesses)

    aliases = AliasCheck(accesses)
    aliases.check(ops, cut, with_mutable_defaults(function, names))
    deep |= aliases.deep

    if not is_marked_not_atomic(function):
        warn_if_not_atomic(ops, cut, accesses)

    generator = Generator(cut, accesses, names, aliases.written_back)
    module = generator.module()
    code = compile(module, function.__code__.co_filename, "exec", dont_inherit=True)
    (build,) = inner_codes(code)
    tasks = [describe_task(unit.name, task, cut) for task in cut.tasks]
    return CompiledMethod(
        unit.name,
        tasks,
        build,
        unit.functions,
        version=_version(tree_fingerprint(module), tasks),
        format_1_version=_version(ast.unparse(module), tasks),
        checks_keys=generator.checks_keys,
        key_parameter=_key_parameter(cut, names),
    )


def _version(code: int | str, tasks: list[TaskElement]) -> int:
    """Calls in flight are stored with it, so this formula must not change."""
    return stable_hash((code, *((task.element, task.access, task.gather) for task in tasks)))


def _key_parameter(cut: cutting.Cut, names: dict[str, str]) -> str | None:
    place = cut.tasks[0].place
    if cut.routing or place is None or not isinstance(place.key, ast.Name):
        return None
    return next((old for old, new in names.items() if new == place.key.id), None)
