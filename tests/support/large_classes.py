"""Vats with more state than their tests' budgets."""

import dataclasses

import anabranch as ab


@dataclasses.dataclass
class Profile:
    visits: list


def act(entries, action, key, value):
    """The same for a dict and for a LargeDict."""
    match action:
        case "set":
            entries[key] = value
        case "update":
            entries.update({key: value, (key, 0): 0})
        case "pop":
            return entries.pop(key, None)
        case "poke":
            poke(entries.get(key))
        case "poke default":
            poke(entries.setdefault(key, []))
        case "poke all":
            for found in entries.values():
                poke(found)
        case "drop half":
            for found in [found for found in entries if len(repr(found)) % 2]:
                del entries[found]
        case "clear":
            entries.clear()
    return key in entries, len(entries)


def poke(value):
    inner = value[0] if type(value) is tuple else getattr(value, "visits", value)
    if isinstance(inner, list | ab.List):
        inner.append(1)


class Archive:
    def __init__(self):
        self.entries = ab.LargeDict()

    def act(self, *action):
        return act(self.entries, *action)

    def fill(self, start, stop, size=200):
        self.entries.update((n, str(n).rjust(size)) for n in range(start, stop))

    def get(self, *keys):
        self.entries.fetch(keys)
        return [self.entries.get(key) for key in keys]

    def remove(self, start, stop):
        self.entries.fetch(range(start, stop))
        for key in range(start, stop):
            del self.entries[key]

    def everything(self):
        return self.entries

    def next_keys(self, cursor):
        return self.entries.next_keys(cursor)

    def replace(self):
        self.entries = ab.LargeDict(kept=1)

    def spoil(self, key):
        """It changes an entry in place, and leaves a state that cannot be saved."""
        self.entries[key].append("spoiled")
        del self.entries[key + 1]
        self.entries["new"] = lambda: None

    def promise(self, key):
        self.entries[key], self.resolver = ab.promise()

    def keep_promise(self, key):
        self.resolver.resolve("kept")
        return self.entries[key]
