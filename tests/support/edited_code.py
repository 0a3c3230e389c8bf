"""Load source text as a module, again and again under one name, as deployments of edits would."""

import importlib.util
import sys
import textwrap

import pytest

NAME = "edited_module"


@pytest.fixture
def load(tmp_path):
    """Gives the function that loads a text. Each text gets a file of its own."""

    def load(text):
        path = tmp_path / f"version{len(list(tmp_path.glob('version*')))}.py"
        path.write_text("import anabranch as ab\n" + textwrap.dedent(text))
        spec = importlib.util.spec_from_file_location(NAME, path)
        module = sys.modules[NAME] = importlib.util.module_from_spec(spec)
        exec(compile(path.read_text(), str(path), "exec"), vars(module))
        return module

    yield load
    sys.modules.pop(NAME, None)
