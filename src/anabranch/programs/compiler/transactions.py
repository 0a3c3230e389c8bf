"""Compile an atomic method. It is not cut: it runs in one place, on copies of the entries it uses.

Its code stays as it was written, and meets a `FieldView` in place of each field, except that:

- A use of a whole field becomes `_whole(self.field)`.
- A key that has not been fetched raises `_Missing`, which no handler of the user's may catch.
- After that, a loop goes on with its next items, so that one fetch brings the keys of all of them.
  Such a run changes nothing, and the method is run again.
"""

import ast
import copy
import types
from typing import Any

from anabranch.base.keys import stable_hash
from anabranch.base.syntax import tree_fingerprint
from anabranch.cutting import trees
from anabranch.cutting.source import definition_of, inner_codes
from anabranch.cutting.trees import at, call, load
from anabranch.programs.compiled import CompiledMethod, TaskElement, TransactionSpec
from anabranch.programs.compiler.accesses import Accesses
from anabranch.programs.compiler.generate import function_name, module_of, with_signature
from anabranch.programs.compiler.predicting import Prediction
from anabranch.programs.compiler.source import SourceMethod
from anabranch.programs.compiler.transaction_checks import TransactionReader

TOOLS = "_Missing _each _go_on _method _stop_if_missing _super _unless_missing _whole".split()  # noqa: SIM905
_WHOLE, _COUNT = "whole", "count"
_FUNCTIONS_BEFORE = 2
"""`bind` and `route` come before the method and its helpers."""


def compile_transaction(unit: SourceMethod, deep: set[str]) -> CompiledMethod:
    """`deep` gains the fields whose entries the method may change in place."""
    accesses, method = Accesses(unit), unit.functions[0]
    reader = TransactionReader(accesses)
    reader.read(method, may_be_caught=False)
    deep |= reader.aliases.deep
    prediction = Prediction(accesses, reader.bodies)
    rewriter = _Rewriter(accesses, list(reader.bodies))
    functions = []
    for function, (body, names) in reader.bodies.items():
        rewritten = rewriter.statements(copy.deepcopy(body)) or [ast.Pass()]
        functions.append(with_signature(definition_of(function), names, rewritten))
    definition, (_, names) = definition_of(method), reader.bodies[method]
    keys = ast.Tuple(list(prediction.keys.values()), ast.Load())
    bind = with_signature(definition, {}, [ast.Pass()])
    route = with_signature(definition, names, [ast.Return(keys)])
    module = module_of(unit, TOOLS, [bind, route, *functions])
    try:
        code = compile(module, method.__code__.co_filename, "exec", dont_inherit=True)
    except SyntaxError:  # Python allows 20 blocks inside each other, and a loop now takes three
        unit.refuse(definition, "is nested too deeply.\nMove its inner loops to a helper.")
    (build,) = inner_codes(code)
    uses = {field: list(ways) for field, ways in rewriter.uses.items()}
    spec = TransactionSpec(
        fields=uses,
        whole_fields=frozenset(field for field, ways in uses.items() if _WHOLE in ways),
        key_fields=tuple(field for field, _ in prediction.keys),
        is_predictable=prediction.is_complete,
        originals=tuple(map(unit.index_of, reader.bodies)),
    )
    for field in spec.whole_fields:
        unit.subject.elements[field].ordered = True
    statements = definition.body[bool(ast.get_docstring(definition)) :]
    shown = tuple(map(ast.unparse, statements))
    task = TaskElement(unit.name, None, "atomic", "", shown, tuple(names), ())
    version = stable_hash(("atomic", tree_fingerprint(module)))
    return CompiledMethod(
        unit.name,
        [task],
        build,
        unit.functions,
        version=version,
        format_1_version=version,
        checks_keys=False,
        key_parameter=None,
        transaction=spec,
    )


class _Rewriter(ast.NodeTransformer):
    def __init__(self, accesses: Accesses, functions: list[types.FunctionType]) -> None:
        self._accesses, self._functions = accesses, functions
        self.uses: dict[str, dict[str, None]] = {}
        """For each field, the ways in which it is used."""
        self._by_view: set[ast.AST] = set()
        """The places where a field is used in a way that its view can serve."""

    def statements(self, body: list[ast.stmt]) -> list[ast.stmt]:
        return list(map(self.visit, body))

    def visit(self, node: Any) -> Any:
        accesses = self._accesses
        self._note_views(node)
        if element := accesses.element(node):
            if node in self._by_view:
                return node
            self.uses.setdefault(element.name, {})[_WHOLE] = None
            return at(call("_whole", node), node)
        if helper := accesses.helper(node):
            generated = load(function_name(_FUNCTIONS_BEFORE + self._functions.index(helper)))
            member = accesses.unit.subject.members.get(trees.attribute_of_self(node) or "")
            if isinstance(member, property):
                return at(ast.Call(generated, [load("self")], []), node)
            return at(call("_method", generated, load("self")), node)
        return super().visit(node)

    def _note_views(self, node: Any) -> None:
        accesses = self._accesses
        match node:
            case ast.Compare(
                ops=[ast.In() | ast.NotIn()],
                comparators=[ast.Call(func=ast.Attribute(value=held, attr="keys"), args=[])],
            ) if accesses.whole(held):
                node.comparators = [held]
        if (key := accesses.key_of(node)) is not None:
            holder: Any = node.func if isinstance(node, ast.Call) else node
            held = node.comparators[0] if isinstance(node, ast.Compare) else holder.value
            self._note_view(held, f"by {ast.unparse(key)}")
        match node:
            case ast.Call(func=ast.Name(id="len" | "bool"), args=[held]):
                self._note_view(held, _COUNT)
            case ast.If(test=test) | ast.While(test=test) | ast.IfExp(test=test):
                for held in test.values if isinstance(test, ast.BoolOp) else [test]:
                    self._note_view(held, _COUNT)
            case ast.UnaryOp(op=ast.Not(), operand=held):
                self._note_view(held, _COUNT)

    def _note_view(self, node: ast.AST, way: str) -> None:
        if element := self._accesses.whole(node):
            self._by_view.add(node)
            self.uses.setdefault(element.name, {})[way] = None

    def visit_Try(self, node: ast.Try) -> ast.AST:
        self.generic_visit(node)
        if node.handlers:
            node.handlers.insert(0, at(_on_missing(ast.Raise(None, None)), node))
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        is_stateless = self._accesses.is_stateless(*node.body)
        self.generic_visit(node)
        if is_stateless:
            return node
        item = ast.Try(node.body, [_on_missing(ast.Pass())], [], [])
        node.body = [ast.Expr(call("_go_on")), item]
        if node.orelse:
            node.orelse.insert(0, ast.Expr(call("_stop_if_missing")))
        return at(ast.Try([node], [], [], [ast.Expr(call("_stop_if_missing"))]), node)

    def visit_ListComp(self, node: Any) -> ast.AST:
        """`[x for k in keys if c]` becomes `[v for k in _each(keys) if ... for v in ...]`."""
        first, last = node.generators[0], node.generators[-1]
        results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
        tests = [test for generator in node.generators for test in generator.ifs]
        binds = any(isinstance(part, ast.NamedExpr) for part in ast.walk(node))
        is_stateless = self._accesses.is_stateless(*results, *tests)
        self.generic_visit(node)
        if is_stateless or binds:  # in a lambda, `:=` would bind another variable
            return node  # type: ignore[no-any-return]
        first.iter = call("_each", first.iter)
        for generator in node.generators:
            generator.ifs = [
                ast.Compare(ast.Constant(False), [ast.In()], [_unless_missing(_negated(test))])
                for test in generator.ifs
            ]
        name = self._accesses.unit.fresh()
        if isinstance(node, ast.DictComp):
            result: ast.expr = ast.Tuple([node.key, node.value], ast.Load())
            node.key = ast.Subscript(load(name), ast.Constant(0), ast.Load())
            node.value = ast.Subscript(load(name), ast.Constant(1), ast.Load())
        else:
            result, node.elt = node.elt, load(name)
        target = ast.Name(name, ast.Store())
        node.generators.append(
            ast.comprehension(target, _unless_missing(result), [], last.is_async)
        )
        return at(node, node)  # type: ignore[no-any-return]

    visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_ListComp


def _on_missing(statement: ast.stmt) -> ast.ExceptHandler:
    return ast.ExceptHandler(load("_Missing"), None, [statement])


def _negated(test: ast.expr) -> ast.expr:
    return ast.UnaryOp(ast.Not(), test)


def _unless_missing(value: ast.expr) -> ast.expr:
    """Give an expression for `(value,)`, or for `()` once a key is missing."""
    no_parameters = ast.arguments([], [], None, [], [], None, [])
    return call("_unless_missing", ast.Lambda(no_parameters, value))
