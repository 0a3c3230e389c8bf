"""Run a method of the plain class one access to a field at a time, and say which form one task.

This follows the manual, and uses nothing of the compiler. A run cannot be copied, so a method is
run again from its start, with the answers to its earlier accesses, until it makes a new one.
"""

import ast
import functools
import pickle
from dataclasses import dataclass

from random_programs.running import raised, returned

PARTIAL = ("p", "q")
KEYED_METHODS = ("get", "pop", "setdefault", "add", "discard", "remove", "row")
LOCAL, EVERYWHERE = "the local replica", "every worker"


@dataclass(frozen=True)
class Access:
    field: str
    key: object
    """A key, `LOCAL` or `EVERYWHERE`."""
    operation: str
    arguments: bytes
    continues: bool
    """Whether it is in the same task as the access before it."""
    opens: bool
    """Whether the method starts with it, so that it is at the call's first key."""


class NewAccess(BaseException):
    """Ends a run at the first access that has no answer yet."""


def field_of(node):
    """Give the field that `self.name` is, or None."""
    match node:
        case ast.Attribute(ast.Name("self"), name) if name.islower() and name[0] != "_":
            return name
    return None


def keyed_access(node):
    """If this very node is an access by key, give the nodes of the field and of the key."""
    match node:
        case (
            ast.Subscript(held, ast.Tuple([key, _]))
            | ast.Subscript(held, key)
            | ast.Compare(key, [ast.In() | ast.NotIn()], [held])
        ):
            pass
        case ast.Call(ast.Attribute(held, method), [key, *_]) if method in KEYED_METHODS:
            pass
        case _:
            return None
    return (held, key) if field_of(held) not in (None, *PARTIAL) else None


def places_in(node):
    """Give the (field, text of the key) of each access, with None for one that has no one place."""
    places, keyed = set(), set()
    for part in ast.walk(node):
        if access := keyed_access(part):
            held, key = access
            keyed.add(held)
            has_call = any(isinstance(inner, ast.Call) for inner in ast.walk(key))
            places.add(None if has_call or places_in(key) else (held.attr, ast.unparse(key)))
        elif field_of(part) and part not in keyed:
            places.add((part.attr, "") if part.attr in PARTIAL else None)
        elif getattr(part, "attr", None) in ("replicas", "assign_replicas", "_helper"):
            places.add(None)
    return places


def assigns_key(node, place):
    assigned = {getattr(part, "name", None) for part in ast.walk(node)}  # by a case
    assigned |= {
        part.id
        for part in ast.walk(node)
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)
    }
    key = ast.walk(ast.parse(place[1]))
    return any(isinstance(part, ast.Name) and part.id in assigned for part in key)


def fields_changed(method):
    """Give the fields that it may change. Reading `d` may add a key."""
    changed = {"d"} & set(map(field_of, ast.walk(method)))
    for node in ast.walk(method):
        match node:
            case ast.Attribute(ctx=ast.Store()):
                changed.add(field_of(node))
            case ast.Subscript(held, ctx=ast.Store() | ast.Del()):
                changed.add(field_of(held))
            case ast.Call(ast.Attribute(_, "assign_replicas"), [held, _]):
                changed.add(field_of(held))
            case ast.Attribute(held, name) if name not in ("get", "row", "values"):
                changed.add(field_of(held))
    return changed


def only_place(node):
    """Give the field and key on which all of the node stays, or None."""
    places = places_in(node)
    place = places.pop() if len(places) == 1 else None
    return place if place and not assigns_key(node, place) else None


def mark_tasks(block, place=None, opens=False):
    """Give the statements, with calls that say where a task begins or may end.

    Statements in a row that stay on one field and key are one task. So are the test of an `if` and
    the start of its branches. `place` is where the task that leads into the block is.
    """
    marked = []
    for statement in block:
        if not places_in(statement):
            place = None if place and assigns_key(statement, place) else place
            opens &= not assigns_key(statement, ("", "k, j"))
            marked.append(statement)
            continue
        whole = only_place(statement)
        head = whole or (only_place(statement.test) if isinstance(statement, ast.If) else None)
        if head is None:
            marked += ast.parse("self._run.end_task()").body
        elif head != place:
            from_parameters = head[1] != "" and not {"x", "y", "z"} & set(head[1])
            marked += ast.parse(f"self._run.begin_task({opens and from_parameters})").body
        if not whole:
            mark_blocks_in(statement, head)
        marked.append(statement)
        place, opens = whole, False
    return marked


def mark_blocks_in(statement, place):
    for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for name in ("body", "orelse"):
            if getattr(part, name, None):
                setattr(part, name, mark_tasks(getattr(part, name), place))
    if isinstance(statement, ast.While):
        statement.test = ast.BoolOp(ast.Or(), [run_call("end_task"), statement.test])


def run_call(name, *arguments):
    function = ast.parse(f"self._run.{name}", mode="eval").body
    return ast.Call(function, list(arguments), [])


class Redirect(ast.NodeTransformer):
    """Sends each use of a field to the `Run`."""

    def __init__(self, tree):
        self.keyed = {access[0] for access in map(keyed_access, ast.walk(tree)) if access}

    def visit_AugAssign(self, node):
        is_one_update = places_in(node.target) and not places_in(node.value)
        self.generic_visit(node)
        if is_one_update:
            node.value = run_call("stay", node.value)
        return node

    def visit_Call(self, node):
        match node:
            case ast.Call(ast.Attribute(ast.Name("ab"), "replicas"), [held]):
                return run_call("everywhere", ast.Constant(held.attr), ast.Constant("read"))
            case ast.Call(ast.Attribute(ast.Name("ab"), "assign_replicas"), [held, value]):
                name, value = ast.Constant(held.attr), self.visit(value)
                return run_call("everywhere", name, ast.Constant("assign"), value)
            case ast.Call(ast.Attribute(held, "clear")) if field_of(held):
                return run_call("everywhere", ast.Constant(held.attr), ast.Constant("clear"))
        return self.generic_visit(node)

    def visit_Attribute(self, node):
        name = field_of(node)
        if name is None:
            return self.generic_visit(node)
        if name == "p":
            return ast.Attribute(ast.Attribute(node.value, "_run"), "p")
        if name == "q" or node in self.keyed:
            return run_call("field", ast.Constant(name))
        return run_call("everywhere", ast.Constant(name), ast.Constant("read"))


class Run:
    """One run of a method. It gives the answers that it has, and then raises `NewAccess`."""

    def __init__(self, answers):
        self.answers = list(answers)
        self.in_task = self.continues = self.opens = False

    def begin_task(self, opens):
        self.in_task, self.continues, self.opens = True, False, opens

    def end_task(self):
        self.in_task = self.continues = self.opens = False

    def stay(self, value):
        self.continues = True
        return value

    def access(self, field, key, operation, *arguments):
        if not self.answers:
            packed = pickle.dumps(arguments)
            raise NewAccess(Access(field, key, operation, packed, self.continues, self.opens))
        self.continues = self.in_task
        answer = pickle.loads(self.answers.pop(0))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def everywhere(self, field, operation, *arguments):
        return self.access(field, EVERYWHERE, operation, *arguments)

    def field(self, name):
        return FieldStandIn(self, name)

    @property
    def p(self):
        return self.access("p", LOCAL, "read")

    @p.setter
    def p(self, value):
        self.access("p", LOCAL, "assign", value)


class FieldStandIn:
    def __init__(self, run, name):
        self.run, self.name = run, name

    def access(self, operation, index, *arguments):
        key = index[0] if isinstance(index, tuple) else index
        key = LOCAL if self.name in PARTIAL else key
        plain = [list(value) if isinstance(value, list) else value for value in arguments]
        answer = self.run.access(self.name, key, operation, index, *plain)
        return ListStandIn(answer, self, index) if isinstance(answer, list) else answer

    def __getattr__(self, operation):
        return functools.partial(self.access, operation)

    __getitem__ = functools.partialmethod(access, "__getitem__")
    __setitem__ = functools.partialmethod(access, "__setitem__")
    __delitem__ = functools.partialmethod(access, "__delitem__")
    __contains__ = functools.partialmethod(access, "__contains__")


class ListStandIn(list):
    """A list that is in a field, so that appending to it is an access."""

    def __init__(self, items, field, key):
        super().__init__(items)
        self.field, self.key = field, key

    def append(self, item):
        self.field.access("append", self.key, item)
        super().append(item)


class SteppedProgram:
    """One version of a program."""

    def __init__(self, source):
        exec(source, names := {})
        self.plain = names["Program"]
        tree = ast.parse(source)
        methods = [node for node in tree.body[-1].body if isinstance(node, ast.FunctionDef)]
        self.one_key_methods = {method.name for method in methods if self.has_one_key(method)}
        changed = {method.name: fields_changed(method) for method in methods}
        used = {method.name: set(map(field_of, ast.walk(method))) for method in methods}
        for method in methods:
            if "self._helper(" in ast.unparse(method):
                changed[method.name] |= changed["_helper"]
                used[method.name] |= used["_helper"]
        self.fields_changed, self.fields_used = changed, used
        for method in methods:
            body = mark_tasks(method.body, opens=method.name[0] != "_")
            redirect = Redirect(method)
            body = [redirect.visit(statement) for statement in body]
            method.body = [ast.Try(body, [], [], ast.parse("self._run.end_task()").body)]
        exec(ast.unparse(ast.fix_missing_locations(tree)), names := {})
        self.stepped, self.known = names["Program"], {}

    @staticmethod
    def has_one_key(method):
        place = only_place(method)
        return not places_in(method) or (place is not None and place[0] not in PARTIAL)

    def next_step(self, call, answers):
        """Give the call's next `Access` after these answers, or its outcome."""
        question = call.method, call.args, tuple(call.kwargs.items()), answers
        if question not in self.known:
            program = self.stepped()
            program._run = Run(answers)
            try:
                step = returned(getattr(program, call.method)(*call.args, **call.kwargs))
            except NewAccess as new:
                (step,) = new.args
            except Exception as error:
                step = raised(error)
            self.known[question] = step
        return self.known[question]
