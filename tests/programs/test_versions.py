"""A method's version is stored with its calls in flight, so only an edit may change it."""

import json
import os
import random
import subprocess
import sys
import sysconfig

import pytest
from random_programs.writer import Writer
from servers import ROOT, other_python

import anabranch as ab
from anabranch.programs.runtime.loading import LoadedProgram

# The versions of Python unparse these f-strings differently.
FORMATTING = """
import anabranch as ab

class Program:
    seen = ab.partitioned(dict)

    def note(self, row, width):
        for name, (low, high) in row["ranges"].items():
            self.seen[f"{row['id']} {name}"] = f"it's {low!r:>{width}} {high:.2f}"
        return [(key, value) for key, value in self.seen.items()]
"""

# The other Python borrows our packages. xxhash is built for one version, so both use a stand-in.
PRINT_VERSIONS = """
import json, runpy, sys, types, zlib

def crc(data, seed=0):
    return zlib.crc32(data.encode() if isinstance(data, str) else data, seed)

sys.modules["xxhash"] = types.SimpleNamespace(xxh3_64_intdigest=crc)
import anabranch as ab

graphs = [ab.compile(runpy.run_path(path)["Program"]) for path in sys.argv[1:]]
print(json.dumps([{n: m.version for n, m in graph.methods.items()} for graph in graphs]))
"""


def versions(python, folder, sources):
    paths = [folder / f"program{number}.py" for number in range(len(sources))]
    for path, source in zip(paths, sources, strict=True):
        path.write_text(source)
    env = os.environ | {"PYTHONPATH": f"{ROOT / 'src'}:{sysconfig.get_path('purelib')}"}
    command = [python, "-B", "-c", PRINT_VERSIONS, *paths]
    return json.loads(subprocess.check_output(command, env=env))


@pytest.mark.parametrize("minor", [m for m in (11, 12, 13) if m != sys.version_info.minor])
@pytest.mark.slow
def test_every_python_gives_the_same_version(minor, tmp_path):
    sources = [FORMATTING, *(Writer(random.Random(seed)).program() for seed in range(5))]
    theirs = versions(other_python([minor]), tmp_path, sources)
    assert theirs == versions(sys.executable, tmp_path, sources)


def test_an_edit_changes_the_version_and_a_move_does_not(tmp_path):
    sources = [FORMATTING, "\n\n" + FORMATTING, FORMATTING.replace(".2f", ".3f")]
    original, moved, edited = versions(sys.executable, tmp_path, sources)
    assert original == moved != edited


class Tally:
    counts = ab.partitioned(dict)

    def put(self, key):
        self.counts[key] = 1


def test_the_version_of_format_1_is_accepted_too():
    loaded = LoadedProgram(ab.compile(Tally))["put"]
    method = loaded.method
    for version in (method.version, method.format_1_version):
        assert method.has_version(version) and loaded.routed((version, 2), 2)
        assert not method.has_version(version + 1) and not loaded.routed((version + 1, 2), 2)
        assert not loaded.routed((version, 2), 3)
    assert not loaded.routed(None, 2)
