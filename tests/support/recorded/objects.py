"""Vats with each thing that can wait: timers, effects, callbacks, held messages and spawns."""

from functools import partial

import anabranch as ab
from recorded import in_second_half, lines, pause, require_second_half, wait

WAITING = ("held", "holds", "timers", "effects", "promises", "once", "changes")
CENTURIES = 1e10
ERRORS = """AliasError CollectionError DamagedStoreError DivertLimitError EmptyError EngineError
Error MessageTooLargeError MissingExtraError NoSuchVatError OutputExistsError PoisonError
ReadError RevokedError ShippingError StateError StoreError StoreInUseError StoreVersionError
StuckError TimedOutError UnavailableError Undo UnknownMethodError UnroutableKeyError
UsageError WorkerLostError WriteError""".split()  # noqa: SIM905


class Tally:
    def __init__(self, count=0):
        self.count = count

    def add(self, amount=1):
        self.count += amount
        return self.count

    def fail(self):
        raise ab.ReadError("planned", file="in.txt", line=3, text="oops") from KeyError("cause")


class Paused(Tally):
    def add(self, amount=1):
        require_second_half()
        return super().add(amount)

    def child(self):
        require_second_half()
        return ab.export(Tally(100))


class Unborn(Tally):
    def __init__(self, count):
        require_second_half()
        super().__init__(count)


class Declined(Exception):
    def __init__(self, card, *, reason):
        super().__init__(card)
        self.reason = reason


class Uncompilable:
    def set(self):
        self.undeclared = 1


def charge(amount):
    with open("effect-keys.txt", "a") as file:
        file.write(f"{ab.effect_key()}\n")
    require_second_half(ConnectionError)
    return amount


def labelled(label, value):
    return label, value


def describe(error):
    return type(error).__name__


def values():
    message = ab.KafkaMessage(b"key", 1, "topic", 0, 5, 1.5, [])
    return [ab.Window(0, 10), ab.Timing(1, 2), message, ab.DROP]


class Containers:
    def __init__(self):
        self.dict, self.set, self.list, self.matrix = ab.Dict(), ab.Set(), ab.List(), ab.Matrix()
        self.dict["nested"] = ab.List([ab.Dict(owner=self)])
        self.dict[float("nan")] = "not a number"
        self.values = values()
        self.errors = [getattr(ab, name)("kept") for name in ERRORS]
        self.declined = Declined("4242", reason="expired")
        try:
            ab.compile(Uncompilable)
        except ab.CompileError as error:
            self.errors.append(error)

    def change(self, n):
        change(self.dict, self.set, self.list, self.matrix, n)

    def contents(self):
        assert self.dict["nested"][0]["owner"] is self
        assert self.dict[float("nan")] == "not a number"
        assert (self.declined.args, self.declined.reason) == (("4242",), "expired")
        assert self.values == values()
        assert list(map(type, self.errors)) == [getattr(ab, n) for n in [*ERRORS, "CompileError"]]
        numbered = {key: value for key, value in self.dict.items() if isinstance(key, int)}
        return numbered, set(self.set), list(self.list), dict(self.matrix.items())


def change(mapping, members, items, cells, n):
    mapping.setdefault(n % 7, []).append("x" * n)
    members.add(n)
    items.append(n)
    cells[n % 3, n % 4] = n + 1
    if n % 5 == 4:
        del mapping[n % 7], items[0]
        members.discard(n - 2)


class Caller:
    """Starts everything in its constructor, and keeps the promises."""

    def __init__(self, paused, tally, containers):
        delay = 0.01 if in_second_half() else 20
        approval, self.approver = ab.promise()
        self.notes, self.own = ab.List(), ab.export(Tally(10))
        self.method = tally.add
        doomed = ab.spawn(Paused)
        self.broken = tally.fail()
        ab.when(self.broken, None, describe)
        self.promises = {
            "timer": ab.after(delay, self._note, "timer"),
            "function timer": ab.after(delay, labelled, "late", 1),
            "effect": ab.when(ab.effect(charge, 30, retries=10**6), partial(labelled, "charged")),
            "held": ab.gather([paused.add(1), paused.add(2), 7]),
            "once": ab.gather([ab.once("key", paused).add(4), ab.once("key", paused).add(4)]),
            "pipelined": paused.child().add(5),
            "far callback": ab.when(paused.add(0), self.own.add),
            "container callback": ab.when(paused.add(0), self.notes.append),
            "once callback": ab.when(paused.add(0), ab.once("callback", ab.spawn(Tally)).add),
            "in time": ab.timeout(approval, CENTURIES),
            "too late": ab.when(ab.timeout(ab.promise()[0], delay), None, describe),
            "unborn": ab.spawn(Unborn, 50).add(),
            "unknown": ab.when(paused.missing(), None, describe),
            "destroyed": ab.when(ab.after(delay, ab.destroy, doomed), partial(self._call, doomed)),
            "changes": ab.gather([containers.change(n) for n in range(40)]),
        }

    def _note(self, text):
        self.notes.append(text)
        return text

    def _call(self, ref, result):
        return ab.when(ref.add(), None, describe)

    def results(self):
        self.approver.resolve("approved")
        return ab.when(ab.gather(self.promises.values()), self._by_name)

    def _by_name(self, results):
        named = dict(zip(self.promises, results, strict=True))
        return named | {"notes": sorted(map(str, self.notes))}

    def failure(self):
        return self.broken

    def use_method(self):
        return self.method(0)


def start(cluster):
    classes = {"paused": Paused, "tally": Tally, "containers": Containers}
    refs = [cluster.spawn(cls, name=name) for name, cls in classes.items()]
    assert wait(ab.once(("invoice", 17), refs[1]).add(100)) == 100
    return cluster.spawn(Caller, *refs, name="caller"), refs[2]


def begin(cluster):
    start(cluster)
    pause(cluster, 1)


def finish(cluster):
    cluster.resume()
    caller, containers = start(cluster)
    assert wait(caller.results()) == {
        "timer": "timer",
        "function timer": ("late", 1),
        "effect": ("charged", 30),
        "held": [1, 3, 7],
        "once": [7, 7],
        "pipelined": 105,
        "far callback": 17,
        "container callback": None,
        "once callback": 7,
        "in time": "approved",
        "too late": "TimedOutError",
        "unborn": 51,
        "unknown": "UnknownMethodError",
        "destroyed": "NoSuchVatError",
        "changes": [None] * 40,
        "notes": ["7", "timer"],
    }
    assert wait(caller.use_method()) == 100
    assert len(set(lines("effect-keys.txt"))) == 1
    error = wait(ab.when(caller.failure(), None, lambda error: error))
    assert (type(error), error.file, error.line, error.text) == (ab.ReadError, "in.txt", 3, "oops")
    plain = {}, set(), [], {}
    for n in range(40):
        change(*plain, n)
    assert wait(containers.contents()) == plain
