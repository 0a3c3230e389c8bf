"""Write random programs in the subset that the compiler supports."""

HEAD = """\
from collections import Counter, defaultdict
import anabranch as ab

def add(one, other):
    return one + other

def add_counts(one, other):
    return Counter({key: one[key] + other[key] for key in {*one, *other}})

class Base:
    LIMIT = 3
    a = ab.partitioned(dict)
    c = ab.partitioned(Counter)
    d = ab.partitioned(lambda: defaultdict(list))
    s = ab.partitioned(set)
    m = ab.partitioned(ab.Matrix)
    p = ab.partial(int, merge=add)
    q = ab.partial(Counter, merge=add_counts)

    def dump(self):
        return {
            "a": list(self.a.items()),
            "c": list(self.c.items()),
            "d": list(self.d.items()),
            "s": [(key, True) for key in sorted(self.s)],
            "m": sorted(self.m.items()),
            "p": list(ab.replicas(self.p)),
            "q": [sorted(q.items()) for q in ab.replicas(self.q)],
        }

    def _clip(self, n):
        return min(n, self.LIMIT)
"""


class Writer:
    """Writes methods that use every kind of field, statement and expression."""

    first_keys = "list(self.a)[:3]"

    def __init__(self, luck):
        self.luck, self.helpers = luck, []

    def program(self):
        lines = [HEAD, "class Program(Base):"]
        for name in ("_h0", "_h1", "f0", "f1", "f2"):
            self.names, self.loops = ["x", "y", "z"], 0
            lines += [f"    def {name}(self, x, y=1):", "        z = 2"]
            lines += self.block(2, 2 if name[0] == "f" else 1)
            lines += [f"        return {self.number(2)}"] * (name[0] == "_" or self.chance(0.8))
            self.helpers += [name] * (name[0] == "_")
        return "\n".join(lines) + "\n"

    def chance(self, share):
        return self.luck.random() < share

    def pick(self, *makers):
        chosen = self.luck.choice(makers)
        return chosen() if callable(chosen) else chosen

    def block(self, indent, depth):
        lines = [line for _ in range(self.luck.randint(1, 3)) for line in self.statement(depth)]
        return ["    " * indent + line for line in lines]

    def statement(self, depth):
        n, k, v = (lambda: self.number(2)), self.key, lambda: self.pick(*"xyz")
        step = self.increment
        if depth and self.chance(0.4):
            return self.compound(depth - 1)
        if self.chance(0.12):
            jump = self.pick(*["break", "continue"] * 2 * bool(self.loops), lambda: f"return {n()}")
            return [f"if {self.test(1)}:", f"    {jump}"]
        line = self.pick(
            lambda: f"{v()} = {n()}",
            lambda: f"{v()} += {n()}",
            lambda: f"self.a[{k()}] = {n()}",
            lambda: f"self.a[{k()}] = self.c[{k()}] = {n()}",
            lambda: f"self.c[{k()}], {v()}, self.a[{k()}] = {n()}, {n()}, {n()}",
            lambda: f"self.c[{k()}] += {step()}",
            lambda: f"self.d[{k()}].append({n()})",
            lambda: f"self.d[{k()}] += [{step()}]" if len(self.helpers) == 2 else "pass",
            lambda: f"self.s.{self.pick('add', 'add', 'discard')}({k()})",
            lambda: f"self.m[{k()}, {k()}] {self.pick('=', '+=')} {step()}",
            lambda: f"del self.c[{k()}]",
            lambda: f"self.p {self.pick('=', '-=')} {step()}",
            lambda: f"self.q[{k()}] += {step()}",
            lambda: self.pick(f"ab.assign_replicas(self.p, {n()})", "self.c.clear()", n()),
            lambda: f"assert {self.test(1)} or {self.test(1)} or {v()} != 2, {n()}",
        )
        return [line]

    def increment(self):
        """The right side of an update in place."""
        return self.number(2)

    def variable_key(self):
        return self.pick(*"xy")

    def compound(self, depth):
        kind = self.pick("if", "if", "for", "for", "while", "try", "match")
        if kind == "if":
            other = ["else:", *self.block(1, depth)] * self.chance(0.5)
            return [f"if {self.test(2)}:", *self.block(1, depth), *other]
        if kind == "try":
            handler = self.pick("z = -1", "return 7", *["break", "continue"] * bool(self.loops))
            access = f"self.a[{self.variable_key()}]"
            return ["try:", f"    {access} += 1", "except KeyError:", f"    {handler}"]
        if kind == "match":
            first, other = self.block(2, depth), self.block(2, depth)
            return [f"match {self.number(1)}:", "    case 0 | 1:", *first, "    case z:", *other]
        name = f"i{len(self.names)}{self.luck.randrange(100)}"
        head = [f"for {name} in {self.items(1)}:"]
        if kind == "while":
            head = [f"{name} = 0", f"while {name} < 3 and {self.test(1)}:", f"    {name} += 1"]
        self.names.append(name)
        self.loops += 1
        body = self.block(1, depth)
        self.loops -= 1
        self.names.pop()
        return [*head, *body, *["else:", *self.block(1, 0)] * self.chance(0.25)]

    def key(self, depth=1):
        if depth > 0 and self.chance(0.15):
            return f"({self.number(depth)}) % 4"
        name = self.pick(*self.names)
        return self.pick(name, name, name, "1", f"({name} + 1) % 4")

    def items(self, depth):
        return self.pick(
            lambda: f"range({self.number(depth - 1)} % 4)",
            lambda: f"[{self.number(depth - 1)}, {self.number(depth - 1)}]",
            lambda: f"self.d[{self.key(0)}][:3]",
            lambda: f"sorted(self.m.row({self.key(0)}))[:3]",
            self.first_keys,
            "sorted(self.s)[:2]",
        )

    def each(self, depth, make):
        items, name = self.items(depth), f"j{len(self.names)}"
        self.names.append(name)
        condition = f" if {self.test(depth - 1)}" * self.chance(0.3)
        text = f"{make(depth - 1)} for {name} in {items}{condition}"
        self.names.pop()
        return text

    def number(self, depth):
        if depth <= 0:
            return self.pick(*self.names, "1", "self.LIMIT", lambda: f"self.c[{self.key(0)}]")
        n, k = (lambda: self.number(depth - 1)), lambda: self.key(depth - 1)
        return self.pick(
            n,
            lambda: f"({n()} {self.pick(*'+-+')} {n()})",
            lambda: f"self.a.{self.pick('get', 'get', 'pop', 'setdefault')}({k()}, {n()})",
            lambda: self.pick(f"self.a[{k()}]", f"(6 // {n()})", n(), n(), n()),
            lambda: f"self.m[{k()}, {k()}]",
            lambda: f"len(self.d[{k()}])",
            lambda: self.pick("self.p", f"self.q[{k()}]"),
            lambda: self.pick("len(self.a)", "len(self.m)", "sum(self.c.values())"),
            lambda: self.pick("sum(ab.replicas(self.p))", "max(r[x] for r in ab.replicas(self.q))"),
            lambda: f"({n()} if {self.test(depth - 1)} else {n()})",
            lambda: f"({n()} {self.pick('and', 'or')} {n()})",
            lambda: self.pick("sum({})", "len({{{}}})", "next(({}), 5)").format(
                self.each(depth, self.number)
            ),
            lambda: f"self._clip({n()})",
            lambda: (
                f"self.{self.pick(*self.helpers)}({n()}{self.pick('', f', y={n()}')})"
                if self.helpers
                else n()
            ),
        )

    def test(self, depth):
        n = lambda: self.number(depth)  # noqa: E731
        return self.pick(
            lambda: f"{n()} {self.pick('<', '>', '!=')} {n()}",
            lambda: f"{n()} <= {n()} < {n()}",
            lambda: f"{self.key(depth)} {self.pick('in', 'not in')} self.{self.pick(*'acs')}",
            lambda: f"not {self.pick('self.s', n)}",
            lambda: (
                f"{self.pick('any', 'all')}({self.each(depth, self.number)})" if depth > 0 else n()
            ),
        )
