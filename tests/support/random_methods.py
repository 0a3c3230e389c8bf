"""Random `async def` methods, which run alike under asyncio and in a vat.

python -m random_methods SEED prints the module of a seed.
"""

import random
import sys
import textwrap

PRELUDE = """
import functools

class Refused(Exception):
    pass

def outcome(n):
    if n % 11 == 0:
        raise Refused(n)
    if n % 17 == 0:
        raise KeyError(n)
    return n * 7 % 10

def logged(method):
    @functools.wraps(method)
    async def wrapper(self, *args, **kwargs):
        self.note("before")
        try:
            return await method(self, *args, **kwargs)
        finally:
            self.note("after")
    return wrapper

class Manager:
    def __init__(self, owner, n):
        self.owner, self.n = owner, n
    def __enter__(self):
        return self.owner.note(self.n)
    def __exit__(self, kind, error, trace):
        self.owner.note(repr(error))
        return self.n % 3 == 0 and kind is Refused
    async def __aenter__(self):
        return await self.owner.ask(self.n)
    async def __aexit__(self, kind, error, trace):
        await self.owner.ask(self.n + 1)
        return self.__exit__(kind, error, trace)

class Countdown:
    def __init__(self, owner, n):
        self.owner, self.left = owner, n % 3
    def __aiter__(self):
        return self
    async def __anext__(self):
        if not self.left:
            raise StopAsyncIteration
        self.left -= 1
        return await self.owner.ask(self.left + 1)

def total(*values, extra=0):
    return sum(values) + extra

async def twice(owner, n):
    return await owner.ask(n) + await owner.ask(n + 1)

class Base:
    '''`ask` is left to the test. Each answer also changes the state, as another call might.'''
    def __init__(self):
        self.log, self.count, self.items, self.table = [], 0, [1, 2], {0: 1, 1: 2}
    def note(self, value):
        self.log.append(value)
        return value
    def meanwhile(self):
        self.count += 1
        self.table[1] += 1
        self.items[0] += 1
    async def inherited(self, n):
        return await self.ask(n) + 1
"""
VARIABLES = ("a", "b", "c", "self.count", "self.table[0]", "self.items[0]", "alias[0]", "own[0]")


def module_of(seed):
    luck, methods = random.Random(seed), []
    for level, name in enumerate(("_leaf", "__middle", "run")):
        helpers = [
            "twice(self, {})",
            "super().inherited({})",
            "self._leaf({})",
            "self.__middle({})",
        ]
        writer = Writer(luck, helpers[: level + 2])
        start = ["b, c, alias, own = 2, 3, self.items, [5]"]
        body = [*start, *writer.block(2 + (level == 2), 2 + level), "return a + b + own[0]"]
        decorators = ["@logged"] * luck.choice((0, 0, 1, 2))
        methods += [*decorators, f"async def {name}(self, a):", *indented(body)]
    return "\n".join([PRELUDE, "class Subject(Base):", *indented(methods), ""])


def indented(lines):
    return [textwrap.indent(line, "    ") for line in lines]


class Writer:
    def __init__(self, luck, helpers):
        self.luck, self.helpers, self.loops, self.handlers, self.names = luck, helpers, 0, 0, 0

    def number(self):
        return self.luck.randrange(1, 40)

    def value(self, depth=2, inner=False):
        """Give an expression whose value is an int. `inner` is within a comprehension."""
        pick = self.luck.choice

        def part():
            return self.value(depth - 1, inner)

        def each():
            return self.value(depth - 1, True)

        if depth <= 0 or self.luck.random() < 0.2:
            simple = [pick(VARIABLES), f"self.note({self.number()})", str(self.number())]
            return pick([*simple, *[f"(await self.ask({self.number()}))"] * 2])
        helpers = [h for h in self.helpers if not (inner and "super" in h)]
        forms = [
            lambda: f"(await self.ask({part()}))",
            lambda: f"(await {pick(helpers).format(part())})",
            lambda: f"({part()} {pick('+-^')} {part()})",
            lambda: f"({part()} % 2 {pick(('and', 'or'))} {part()})",
            lambda: f"({part()} if {part()} % 2 else {part()})",
            lambda: f"int({part()} < {part()} <= {part()})",
            lambda: f"total({part()}, *self.items, {part()}, extra={part()})",
            lambda: f"len(self.note(f'{{self.items}} {{{part()}:>3}}'))" if depth == 1 else part(),
            lambda: f"[{part()}, {part()}][{part()} % 2]",
            lambda: f"sum({{{part()}: {part()}, {part()}: {part()}}}.values())",
            lambda: f"sum([{each()} + a for a in range({each()} % 3) if {each()} % 3])",
            lambda: f"len({{{each()}: b for b in (1, 2) for c in range(b)}})",
            lambda: f"sum({{c async for c in Countdown(self, {each()})}})",
            lambda: part() if inner else f"({pick('abc')} := {part()})",
        ]
        return pick(forms)()

    def block(self, depth, most=2):
        return [x for _ in range(self.luck.randint(1, most)) for x in self.statement(depth)]

    def under(self, head, depth, counter=None):
        if counter:
            setattr(self, counter, getattr(self, counter) + 1)
        body = self.block(depth - 1)
        if counter:
            setattr(self, counter, getattr(self, counter) - 1)
        return [head, *indented(body)]

    def maybe(self, head, depth, counter=None):
        return self.under(head, depth, counter) if self.luck.random() < 0.45 else []

    def statement(self, depth):
        pick, value = self.luck.choice, self.value
        if depth and self.luck.random() < 0.65:
            return pick([self.branch, self.loop, self.attempt, self.attempt, self.managed])(depth)
        jumps = [f"return {value(1)}", f"raise Refused({value(1)})"]
        jumps += ["break", "continue"] * 2 * bool(self.loops) + ["raise"] * 2 * bool(self.handlers)
        return pick(
            [
                [f"{pick(VARIABLES)} = {value()}"],
                [f"{pick(VARIABLES)} += {value()}"],
                [f"self.note({value()})"],
                [f"a, self.table[{value(1)} % 2] = {value(1)}, {value(1)}"],
                [f"self.table[{value(1)} % 2] -= {value(1)}"],
                [f"b = own[0] = {value()}"],
                ["self.note((a, b, c, own[0], alias is self.items))"],
                [f"if {value(1)} % 2:", f"    late = {value(1)}"],
                ["try:", "    self.note(late)", "except NameError:", "    self.note('unset')"],
                [f"assert {value(1)} % 7, {value(1)}"],
                *[[f"if {value(1)} % 2:", f"    {pick(jumps)}"]] * 3,
            ]
        )

    def branch(self, depth):
        if self.luck.random() < 0.3:
            cases = [
                *self.under("case (0, c):", depth),
                *self.maybe("case (1, _) if a % 2:", depth),
            ]
            return [f"match {self.value(1)} % 3, b:", *indented(cases)]
        return [
            *self.under(f"if {self.value()} % 2:", depth),
            *self.maybe(f"elif {self.value(1)} % 2:", depth),
            *self.maybe("else:", depth),
        ]

    def loop(self, depth):
        self.names += 1
        turns = f"turns{self.names}"
        head = self.luck.choice(
            [
                f"for c in range({self.value(1)} % 3):",
                "for b in self.items:",
                "for _, a in self.table.items():",
                "for b, (_, c) in enumerate(zip(alias, self.table.values())):",
                f"async for a in Countdown(self, {self.value(1)}):",
                f"while ({turns} := {turns} + 1) < 3 and {self.value(1)} % 4:",
                f"while ({turns} := {turns} + 1) < 3:",
            ]
        )
        return [f"{turns} = 0", *self.under(head, depth, "loops"), *self.maybe("else:", depth)]

    def attempt(self, depth):
        lines = self.under("try:", depth)
        handlers = self.maybe("except Refused as error:", depth, "handlers")
        if handlers:
            handlers.insert(1, "    caught = error")
            handlers.append("    self.note(caught.args)")
        handlers += self.maybe("except (KeyError, AssertionError):", depth, "handlers")
        if handlers:
            return [*lines, *handlers, *self.maybe("else:", depth), *self.maybe("finally:", depth)]
        return [*lines, *self.under("finally:", depth)]

    def managed(self, depth):
        items = [f"Manager(self, {self.value(1)}){t}" for t in self.luck.sample(["", " as b"], 2)]
        head = (
            f"{self.luck.choice(('', 'async '))}with {', '.join(items[: self.luck.randint(1, 2)])}:"
        )
        return self.under(head, depth)


if __name__ == "__main__":
    print(module_of(int(sys.argv[1])))
