"""Write the methods for overlapping calls. Each kind of scenario has a writer.

The parameters `k` and `j` hold keys, and `x`, `y` and `z` hold any numbers.
"""

from random_programs.scenario import KEYS
from random_programs.writer import HEAD, Writer

TABLE = {key: key + 5 for key in KEYS}


class MixedWriter(Writer):
    """Methods that read and write any fields at any keys."""

    first_keys = "sorted(self.a)[:3]"  # overlapping calls insert their keys in no promised order

    def method(self, name, parameters):
        self.keys = [key for key in "kj" if key in parameters]
        self.names, self.loops = ["x", "y", "z", *self.keys], 0
        start = "y, z = 1, 2" if "x" in parameters else "x, y, z = k, 1, 2"
        body = [start, *self.body(name)]
        return [f"    def {name}(self, {parameters}):", *(f"        {line}" for line in body)]

    def helper(self):
        self.keys, self.names, self.loops = ["k"], ["x", "y", "z"], 0
        body = [f"k, z = x % {len(KEYS)}, 2", *self.statement(0), f"return {self.number(1)}"]
        self.helpers.append("_helper")
        return ["    def _helper(self, x, y=1):", *(f"        {line}" for line in body)]

    def body(self, name):
        opening = self.on_one_key() * self.chance(0.6)
        return [*opening, *self.block(0, 1), f"return {self.number(1)}"]

    def on_one_key(self):
        writer = OneKeyWriter(self.luck)
        writer.names, writer.loops = self.names[:], 0
        writer.choose_place(self.pick(*"acdsm"), self.variable_key())
        return writer.statement(1)

    def statement(self, depth):
        if self.chance(0.7):
            return super().statement(depth)
        k, j = self.variable_key(), self.variable_key()
        choices = [
            self.on_one_key,
            [f"{k} = ({self.number(1)}) % {len(KEYS)}"],
            [f"y += self.table[{k}]"],
            [f"z = self.c[{k}]", f"self.c[{j}] = z + 1"],
            [f"if self.c[{k}] < 2:", f"    self.c[{k}] += 2", f"    self.c[{j}] -= 1"],
            [f"xs = self.d[{k}][-2:]", f"self.c[{j}] += 1", f"self.d[{k}] = [*xs, x]"],
        ]
        change = ["xs.append(x)", f"self.d[{k}] = xs"]
        choices.append([f"xs = self.d[{k}]", f"self.c[{j}] = 1", *change])
        return self.pick(*choices)

    def increment(self):
        # In `self.c[k] += self.c[j]`, the manual does not say when the old value is read.
        return self.pick(*self.names, "1")

    def variable_key(self):
        return self.pick(*self.keys)

    def key(self, depth=1):
        if depth > 0 and self.chance(0.15):
            return f"({self.number(depth - 1)}) % {len(KEYS)}"
        key = self.variable_key()
        return self.pick(key, key, key, "1", f"({self.pick(*self.names)} + 1) % {len(KEYS)}")

    def number(self, depth):
        return super().number(min(depth, 1))  # long methods have too many interleavings


class OneKeyWriter(MixedWriter):
    """Methods that touch one field at one key, and whose results depend on their order."""

    def __init__(self, luck):
        super().__init__(luck)
        self.fields, self.places = luck.sample("acdsm", 2), {}

    def choose_place(self, field, key):
        self.field, self.place = field, key

    def body(self, name):
        key = self.pick(*self.keys, "k", f"(k + 1) % {len(KEYS)}")
        self.choose_place(*self.places.setdefault(name, (self.pick(*self.fields), key)))
        whole_list = [f"self.d[{self.place}]"] * (self.field == "d")
        result = self.pick(f"y, {self.read()}", *whole_list)
        return [*self.write(), *self.block(0, 1), f"return {result}"]

    def statement(self, depth):
        if depth and self.chance(0.4):
            head = self.pick(f"if {self.read()} % 2:", "if x > 1:", "for _ in range(x % 3):")
            return [head, *self.block(1, 0)]
        return self.pick(
            self.write,
            self.write,
            [f"y += {self.read()}"],
            [f"if {self.read()} % 4 == 3:", self.pick("    return y", "    raise ValueError(y)")],
        )

    def read(self):
        k = self.place
        reads = {
            "a": [f"self.a.get({k}, 0)", f"self.a.setdefault({k}, x)", f"self.a[{k}]"],
            "c": [f"self.c[{k}]"],
            "d": [f"len(self.d[{k}])", f"sum(self.d[{k}][-2:])"],
            "s": [f"int({k} in self.s)"],
            "m": [f"self.m[{k}, 1]", f"sum(self.m.row({k}).values())"],
        }
        return self.pick(*reads[self.field])

    def write(self):
        k, mixed = self.place, f"({self.read()} * 3 + x + 1) % 101"
        writes = {
            "a": [[f"self.a[{k}] = {mixed}"], [f"self.a[{k}] = x"], [f"y += self.a.pop({k}, 7)"]],
            "c": [[f"self.c[{k}] = {mixed}"], [f"self.c[{k}] += x"], [f"del self.c[{k}]"]],
            "d": [
                [f"self.d[{k}].append(x)"],
                [f"self.d[{k}] += [y]"],
                [f"xs = self.d[{k}]", "xs.append(x + len(xs))"],
            ],
            "s": [[f"self.s.{change}({k})"] for change in ("add", "add", "discard", "remove")],
            "m": [[f"self.m[{k}, 1] = {mixed}"], [f"self.m[{k}, x % 2] += 1"]],
        }
        return self.pick(*writes[self.field])


class CommutingWriter(MixedWriter):
    """Methods that add to many keys and replicas, and read only a field that never changes."""

    def body(self, name):
        return [*self.block(0, 2), *self.block(0, 0), f"return {self.number(1)}"]

    def statement(self, depth):
        if depth and self.chance(0.4):
            return self.compound(depth - 1)
        n, k = self.number(1), self.key()
        # The helper writes, so `self.c[k] += self._helper(x)` would be a read and a later write.
        helped = [[f"y += self._helper({n}, y={self.number(0)})"]] * len(self.helpers)
        return self.pick(
            *helped,
            [f"{self.pick(*'xyz')} {self.pick('=', '+=')} {n}"],
            [f"{self.variable_key()} = ({n}) % {len(KEYS)}"],
            [f"self.c[{k}] {self.pick('+=', '-=')} {n}"],
            [f"self.c[{k}] += 1"],
            [f"self.a[{self.keys[0]}] = self.a.get({self.keys[0]}, 0) + x"],
            [f"self.d[{k}].append({n})"],
            [f"self.s.add({k})"],
            [f"self.m[{k}, {self.key()}] += abs({n}) + 1"],
            [f"self.p += {n}"],
            [f"self.q[{k}] += {n}"],
            [f"if {n} % 4 == 3:", self.pick("    return y", "    raise ValueError(y)")],
        )

    def compound(self, depth):
        if self.chance(0.5):
            other = ["else:", *self.block(1, depth)] * self.chance(0.5)
            return [f"if {self.number(1)} % 2:", *self.block(1, depth), *other]
        name = f"i{len(self.names)}"
        head = f"for {name} in range({self.number(1)} % 4):"
        self.names.append(name)
        body = self.block(1, depth)
        self.names.pop()
        return [head, *body]

    def number(self, depth):
        if depth <= 0:
            return self.pick(*self.names, "1", f"self.table[{self.variable_key()}]")
        one, other = self.number(0), self.number(0)
        return self.pick(one, f"({one} + {other})", f"self._clip({one})")


def source_of(methods):
    table = f"    table = ab.partitioned(lambda: {TABLE})"
    lines = [line for method in methods for line in ["", *method]]
    return "\n".join([HEAD, "class Program(Base):", table, *lines, ""])
