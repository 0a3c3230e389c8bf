"""Turn a function of one record into an expression, by following its calls.

Nothing of the user's is run. What depends only on constants is worked out here.
"""

import dataclasses
import enum
import functools
import inspect
import operator
import sys
import types
from collections.abc import Sequence
from typing import Any

from anabranch.base.usercode import is_ours, name_of
from anabranch.columns.functions import allowed
from anabranch.columns.functions import expressions as e
from anabranch.columns.functions.bytecode import Body, BoundMethod
from anabranch.columns.functions.expressions import (
    ALWAYS,
    NEVER,
    Constant,
    Expression,
    Function,
    Operation,
    Term,
    Untranslatable,
)
from anabranch.shipping.bindings import originals

MOST_OPERATIONS, DEEPEST_CALL = 2000, 10
_BUILDERS = (e.make_tuple, e.make_list, e.make_dict)
_LOOKUPS = (operator.getitem, e.Method("get"))
_MISSING: Any = object()
Keywords = dict[str, Term]


def translate(function: Function | None, *, as_test: bool = False) -> Expression:
    """None stands for the identity. With `as_test`, the result is that of `bool`."""
    translator, record = Translator(), Operation(e.the_record, (), ALWAYS)
    result: Term = record
    if function is not None:
        result = translator.call(Constant(function, False), [record], {}, ALWAYS)
    if as_test:
        result = translator.truth(result, ALWAYS)
    return Expression(record, _needed(translator.operations, result), result, translator.changeable)


def _needed(operations: list[Operation], result: Term) -> list[Operation]:
    """Any operation that could raise is needed, even if its value is not."""
    used, kept = {result}, []
    for operation in reversed(operations):
        if operation in used or not any(operation.function is f for f in e.CONTROL):
            kept.append(operation)
            used.update(operation.arguments, [operation.guard])
    return kept[::-1]


class Translator:
    """Implements `bytecode.Writer`."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.changeable: str | None = None
        self._depth = 0

    def constant(self, value: Any, name: str) -> Constant:
        is_immutable = allowed.are_immutable([value])
        is_plain = is_immutable or allowed.are_plain([value])
        if is_plain and not is_immutable:
            self.changeable = self.changeable or name
        return Constant(value, is_plain)

    def variable(self, function: types.FunctionType, name: str, value: Any) -> Constant:
        """Only a function that `freeze` has copied has its variables to itself."""
        is_code = callable(value) or isinstance(value, types.ModuleType)
        if is_ours(function.__code__.co_filename):
            return Constant(value, allowed.are_plain([value]))
        if not is_code and function not in originals:
            self.changeable = self.changeable or name
        return self.constant(value, name)

    def apply(self, function: Function, arguments: Sequence[Term], guard: Term) -> Term:
        constants = [term for term in arguments if isinstance(term, Constant)]
        only_holds = function in (*_BUILDERS, e.fail) or isinstance(function, e.MakeRecord)
        if function is e.is_none and constants:
            return Constant(constants[0].value is None)
        for term in () if only_holds else constants:
            if not term.is_plain:
                raise Untranslatable(f"it uses a {type(term.value).__name__}")
        is_known = len(constants) == len(arguments) and all(term.is_plain for term in constants)
        if is_known and not isinstance(function, e.MakeRecord):
            try:
                value = function(*(term.value for term in constants))
            except Exception:  # it will be raised for the records that get here
                value = _MISSING
            if value is not _MISSING and (function in _LOOKUPS or allowed.are_immutable([value])):
                return Constant(value)
        return self._add(function, arguments, guard)

    def truth(self, term: Term, guard: Term) -> Term:
        if isinstance(term, Operation) and term.function is e.choose:
            # The branches may have different types, which their truths do not.
            one, value, other, other_value = term.arguments
            first = self.truth(value, self.narrowed(guard, one, True))
            second = self.truth(other_value, self.narrowed(guard, other, True))
            return self.choice(one, first, other, second)
        return self.apply(bool, [term], guard)

    def narrowed(self, guard: Term, test: Term, outcome: bool) -> Term:
        if isinstance(test, Constant):
            return guard if test.value is outcome else NEVER
        if guard is NEVER:
            return NEVER
        return self._add(e.both if outcome else e.unless, [guard, test], ALWAYS)

    def widened(self, one: Term, other: Term) -> Term:
        return self._add(e.either, [one, other], ALWAYS)

    def choice(self, guard: Term, value: Term, other_guard: Term, other: Term) -> Term:
        if value is other:
            return value
        return self._add(e.choose, [guard, value, other_guard, other], ALWAYS)

    def _add(self, function: Function, arguments: Sequence[Term], guard: Term) -> Operation:
        if len(self.operations) >= MOST_OPERATIONS:
            raise Untranslatable(f"it has more than {MOST_OPERATIONS:,} operations")
        self.operations.append(Operation(function, tuple(arguments), guard))
        return self.operations[-1]

    # Attributes

    def attribute(self, term: Term, name: str, guard: Term) -> Term:
        if isinstance(term, Constant) and not term.is_plain:
            return self._attribute_of(term.value, name)
        if name.startswith("_"):
            raise Untranslatable(f"it reads the attribute {name}")
        return self.apply(e.Attribute(name), [term], guard)

    def _attribute_of(self, owner: Any, name: str) -> Constant:
        """Of a module, a class or an object. Only what is stored is read, and no property."""
        getter = type(owner).__getattribute__
        found = inspect.getattr_static(owner, name, _MISSING)
        is_stored = not hasattr(type(found), "__get__") or isinstance(found, _SAFE_DESCRIPTORS)
        is_member = isinstance(owner, enum.EnumType) and name in owner.__members__
        if not is_member and (
            found is _MISSING or not is_stored or isinstance(getter, types.FunctionType)
        ):
            raise Untranslatable(f"it reads {name} of {name_of(owner)}, which is computed")
        if (value := getattr(owner, name, _MISSING)) is _MISSING:
            raise Untranslatable(f"it reads {name} of {name_of(owner)}, which is not set")
        module = owner.__name__ if isinstance(owner, types.ModuleType) else None
        module = owner.__module__ if isinstance(owner, type) else module
        is_standard = (module or "").partition(".")[0] in sys.stdlib_module_names
        if not (is_standard or is_member or callable(value)):
            self.changeable = self.changeable or name
        return self.constant(value, name)

    # Calls

    def call(
        self, callee: Term | BoundMethod, arguments: list[Term], keywords: Keywords, guard: Term
    ) -> Term:
        if isinstance(callee, BoundMethod):
            owner, name = callee
            if isinstance(owner, Constant) and not owner.is_plain:
                return self.call(self._attribute_of(owner.value, name), arguments, keywords, guard)
            if name not in allowed.METHODS:
                raise Untranslatable(f"it calls the method {name}")
            return self._with_keywords(e.Method(name), [owner, *arguments], keywords, guard)
        if not isinstance(callee, Constant):
            raise Untranslatable("it calls something that depends on the record")
        function = callee.value
        if function is dict:
            return self._dict(arguments, keywords, guard)
        if function is isinstance and len(arguments) == 2 and not keywords:
            return self._isinstance(arguments[0], arguments[1], guard)
        if allowed.is_function(function) or _is_method_of_plain_type(function):
            return self._with_keywords(function, arguments, keywords, guard)
        if isinstance(function, types.FunctionType):
            return self._inline(function, arguments, keywords, guard)
        if (fields := allowed.fields_of(function)) is not None:
            return self._record(function, fields, arguments, keywords, guard)
        return self._call_wrapper(function, arguments, keywords, guard)

    def _call_wrapper(
        self, function: Any, arguments: list[Term], keywords: Keywords, guard: Term
    ) -> Term:
        kind, name = type(function), name_of(function)
        if kind is functools.partial:
            first = [self.constant(value, "an argument of partial") for value in function.args]
            named = {key: self.constant(value, key) for key, value in function.keywords.items()}
            return self.call(Constant(function.func), first + arguments, named | keywords, guard)
        if kind is types.MethodType:
            owner = self.constant(function.__self__, "self")
            return self.call(Constant(function.__func__), [owner, *arguments], keywords, guard)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            owner = self.constant(function.__self__, f"the owner of {name}")
            if owner.is_plain and owner.value is not None:
                return self.call(BoundMethod(owner, name), arguments, keywords, guard)
        if kind in (operator.itemgetter, operator.attrgetter) and len(arguments) == 1:
            parts = [self._get(kind, arguments[0], key, guard) for key in function.__reduce__()[1]]
            if not keywords:
                return parts[0] if len(parts) == 1 else self.apply(e.make_tuple, parts, guard)
        raise Untranslatable(f"it calls {name}")

    def _get(self, getter: type, term: Term, key: Any, guard: Term) -> Term:
        if getter is operator.itemgetter:
            return self.apply(operator.getitem, [term, self.constant(key, "a key")], guard)
        for name in key.split("."):
            term = self.attribute(term, name, guard)
        return term

    def _with_keywords(
        self, function: Function, arguments: list[Term], keywords: Keywords, guard: Term
    ) -> Term:
        if keywords:
            function = e.WithKeywords(function, tuple(keywords))
        return self.apply(function, [*arguments, *keywords.values()], guard)

    def _dict(self, arguments: list[Term], keywords: Keywords, guard: Term) -> Term:
        items = [term for name, value in keywords.items() for term in (Constant(name), value)]
        named = self.apply(e.make_dict, items, guard)
        if not arguments:
            return named
        return self.apply(e.merged, [self.apply(dict, arguments, guard), named], guard)

    def _isinstance(self, value: Term, classes: Term, guard: Term) -> Term:
        is_tuple = isinstance(classes, Operation) and classes.function is e.make_tuple
        terms = classes.arguments if isinstance(classes, Operation) and is_tuple else [classes]
        kinds = tuple(term.value if isinstance(term, Constant) else None for term in terms)
        if not all(type(kind) is type for kind in kinds):
            raise Untranslatable("it calls isinstance with something other than plain classes")
        return self.apply(isinstance, [value, Constant(kinds)], guard)

    def _record(
        self,
        cls: type,
        defaults: dict[str, Any],
        given: list[Term],
        keywords: Keywords,
        guard: Term,
    ) -> Term:
        try:
            values = inspect.signature(cls).bind(*given, **keywords).arguments
        except TypeError:
            raise Untranslatable(f"it calls {cls.__name__} with the wrong arguments") from None
        for name, default in defaults.items():
            if name not in values and default is dataclasses.MISSING:
                raise Untranslatable(f"it leaves {cls.__name__}.{name} to a default_factory")
        terms = [values.get(name) or self.constant(d, name) for name, d in defaults.items()]
        return self.apply(e.MakeRecord(cls, tuple(defaults)), terms, guard)

    def _inline(
        self, function: types.FunctionType, given: list[Term], keywords: Keywords, guard: Term
    ) -> Term:
        code, name = function.__code__, name_of(function)
        if self._depth >= DEEPEST_CALL:
            raise Untranslatable(f"it has calls more than {DEEPEST_CALL} deep")
        if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS):
            raise Untranslatable(f"{name} takes *args or **kwargs")
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        positional = names[: code.co_argcount]
        defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        variables = dict(zip(positional, given, strict=False)) | keywords
        for key, value in defaults.items():
            variables[key] = variables.get(key) or self.constant(value, key)
        by_name = names[max(len(given), code.co_posonlyargcount) :]
        if len(given) > len(positional) or {*variables} != {*names} or {*keywords} - {*by_name}:
            raise Untranslatable(f"it calls {name} with the wrong arguments")
        self._depth += 1
        result = Body(function, self).read(variables, guard)
        self._depth -= 1
        return result


def _is_method_of_plain_type(function: Any) -> bool:
    """Such as `str.upper`."""
    return (
        isinstance(function, types.MethodDescriptorType)
        and function.__objclass__ in allowed.IMMUTABLE
        and function.__name__ in allowed.METHODS
    )


_SAFE_DESCRIPTORS = (
    *(types.FunctionType, staticmethod, classmethod, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.ClassMethodDescriptorType),
)
