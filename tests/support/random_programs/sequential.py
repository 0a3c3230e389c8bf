"""What the plain class gives for calls that are made one after another."""

import copy
import re

WORKERS = 3


class Model:
    """The plain class, with a replica of each partial field for each worker."""

    def __init__(self, source):
        source = re.sub(r"ab\.replicas\(self\.(\w)\)", r"self.all('\1')", source)
        source = re.sub(r"ab\.assign_replicas\(self\.(\w),", r"self.assign('\1',", source)
        exec(source, names := {})

        class Replicated(names["Program"]):
            def all(self, name):
                return [
                    getattr(self, name) if n == self.chosen else r[name]
                    for n, r in enumerate(self.others)
                ]

            def assign(self, name, value):
                for replica in (vars(self), *self.others):
                    replica[name] = copy.deepcopy(value)

        self.plain = Replicated()
        self.plain.others = [{"p": 0, "q": names["Counter"]()} for _ in range(WORKERS)]

    def agrees(self, method, args, outcome, dump):
        """Take the call on whichever replica gives what was seen."""
        for chosen in range(WORKERS):
            trial = copy.deepcopy(self.plain)
            vars(trial).update(trial.others[chosen], chosen=chosen)
            expected = outcome_of(lambda trial=trial: getattr(trial, method)(*args))
            trial.others[chosen] = {"p": trial.p, "q": trial.q}
            if (expected, trial.dump()) == (outcome, dump):
                self.plain = trial
                return True
        print("expected", expected, trial.dump(), "\ngot     ", outcome, dump)
        return False


def outcome_of(call):
    try:
        return call()
    except (ArithmeticError, AssertionError, LookupError, TypeError) as error:
        return type(error), error.args
