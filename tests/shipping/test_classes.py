"""A script's classes behave on workers and hosts as they do in the script's own process."""

import json
import subprocess
import sys

import pytest
from script_classes import CASES
from servers import SUPPORT

pytestmark = pytest.mark.slow

PLACES = ["local", "warm local", "vat", "restarted vat", "live"]


@pytest.fixture(scope="module")
def differences(tmp_path_factory):
    folder, found = tmp_path_factory.mktemp("classes"), {}
    for run in ("first", "second"):
        command = [sys.executable, SUPPORT / "script_classes.py", run]
        out = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True)
        for place, name, difference in map(json.loads, out.stdout.splitlines()):
            found[place, name] = difference
    return found


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", CASES)
def test_a_class_behaves_as_it_does_inline(differences, name, place):
    assert not differences[place, name], differences[place, name]
