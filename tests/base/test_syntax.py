"""Fingerprints of code tell edits apart, and nothing else."""

import json
import subprocess
import sys

import pytest
from servers import ROOT, other_python

from anabranch.base.syntax import code_fingerprint

FUNCTIONS = """
import functools

def decorated(function):
    return function

@decorated
def step(state, record, *, scale=2):
    '''Keep a running total.'''
    total = sum(x * scale for x in record["values"] if x not in (None, 3))
    for name, (low, high) in {"a": (1, 2), "b": (3, 4)}.items():
        state[name] = f"{record['id']!r:>{low}} it's {total:.2f}{''}" "done"
    return state, record[1:2]

functions = [step, lambda r: 1, lambda r: 2, lambda r: r, lambda r: r + 1, lambda r: r - 1]
functions += [lambda r: r["a"], lambda r: r["b"], lambda a: lambda b: a < b, lambda r: None]
functions += [functions[-2](0), lambda r: [x for x in r], lambda r: (r.a, r.b), lambda r: -1]
"""

# It loads only the two modules under test, since the other Python has no packages installed.
PRINT = """
import hashlib, json, sys, types
sys.modules["xxhash"] = types.SimpleNamespace(
    xxh3_64_intdigest=lambda data, seed=0: int.from_bytes(hashlib.md5(data).digest()[:8], "big")
)
sys.modules["anabranch"] = package = types.ModuleType("anabranch")
package.__path__ = [sys.argv[1]]
from anabranch.base.syntax import code_fingerprint
print(json.dumps([code_fingerprint(function.__code__) for function in functions]))
"""


def fingerprints(python, folder, source):
    (folder / "script.py").write_text(source + PRINT)
    command = [python, folder / "script.py", ROOT / "src/anabranch"]
    return json.loads(subprocess.check_output(command))


def test_different_functions_differ_even_on_one_line(tmp_path):
    found = fingerprints(sys.executable, tmp_path, FUNCTIONS)
    assert len(set(found)) == len(found) == 14


def test_lines_layout_and_comments_do_not_count(tmp_path):
    moved = "# A comment.\n\n" + FUNCTIONS.replace(", lambda", ",\n    lambda").replace(
        '"a"', "'a'"
    )
    assert fingerprints(sys.executable, tmp_path, moved) == fingerprints(
        sys.executable, tmp_path, FUNCTIONS
    )


@pytest.mark.parametrize("minor", [m for m in (11, 12, 13) if m != sys.version_info.minor])
def test_every_python_agrees(minor, tmp_path):
    theirs = fingerprints(other_python([minor]), tmp_path, FUNCTIONS)
    assert theirs == fingerprints(sys.executable, tmp_path, FUNCTIONS)


def test_functions_without_source_are_still_told_apart():
    sources = ["r + 1", "r - 1", "r + 2", "r['a']", "r['b']", "r.a", "r < 1", "[abs(x) for x in r]"]

    def of(source):
        return code_fingerprint(eval(f"lambda r: {source}").__code__)

    assert len(set(map(of, sources))) == len(sources)
    assert of("r+1") == of("r + 1")
