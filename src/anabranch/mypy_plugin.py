"""Let mypy check `ref.method(...)`, and infer its promise. Python's own types cannot say that.

[tool.mypy]
plugins = ["anabranch.mypy_plugin"]
"""

from collections.abc import Callable

from mypy.nodes import MemberExpr, TypeInfo
from mypy.plugin import AttributeContext, Plugin
from mypy.subtypes import find_member
from mypy.types import CallableType, FunctionLike, Instance, Overloaded, Type, get_proper_type

_REFERENCES = "anabranch.vats.references"
_REF, _PROMISE = f"{_REFERENCES}.Ref", f"{_REFERENCES}.Promise"
_AWAITED_FOR_THE_CALLER = {"typing.Coroutine": 2, _PROMISE: 0}
"""For each type that a method may return: which of its arguments is the answer."""


class ReferencesPlugin(Plugin):
    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        return self._method if fullname.startswith(f"{_REFERENCES}._Target.") else None

    def _method(self, context: AttributeContext) -> Type:
        reference = _argument_of(context.type, _PROMISE) or context.type
        target = _argument_of(reference, _REF)
        if not isinstance(target, Instance) or not isinstance(context.context, MemberExpr):
            return context.default_attr_type
        name = context.context.name
        method = get_proper_type(find_member(name, target, target))
        if isinstance(method, FunctionLike):
            forms = list(map(self._as_message, method.items))
            return Overloaded(forms) if isinstance(method, Overloaded) else forms[0]
        if method is None:
            context.api.fail(f'"{target.type.name}" has no method "{name}"', context.context)
        return context.default_attr_type

    def _as_message(self, method: CallableType) -> CallableType:
        answer = get_proper_type(method.ret_type)
        while isinstance(answer, Instance) and answer.type.fullname in _AWAITED_FOR_THE_CALLER:
            answer = get_proper_type(answer.args[_AWAITED_FOR_THE_CALLER[answer.type.fullname]])
        promise = self.lookup_fully_qualified(_PROMISE)
        assert promise is not None and isinstance(promise.node, TypeInfo)
        return method.copy_modified(ret_type=Instance(promise.node, [answer]))


def _argument_of(kind: Type, generic: str) -> Type | None:
    kind = get_proper_type(kind)
    is_it = isinstance(kind, Instance) and kind.type.fullname == generic
    return get_proper_type(kind.args[0]) if is_it else None  # type: ignore[attr-defined]


def plugin(version: str) -> type[Plugin]:
    return ReferencesPlugin
